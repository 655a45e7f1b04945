"""What the user pays for an engine's work. It changes no answer, so no stamp or key holds it."""

import math
from collections.abc import Mapping
from typing import Self

import msgspec

from airflow_llm_provider.errors import InvalidJob, nearest


class Price(msgspec.Struct, frozen=True, omit_defaults=True):
    """All of these are in the user's own currency. What has no price is free."""

    #: These three are for a million tokens. Cached tokens cost as much as other input, unless they have a price.
    input: float = 0
    output: float = 0
    cached_input: float | None = None
    audio_minute: float = 0
    accelerator_hour: float = 0
    #: The share that a service takes off those prices for what goes through its batch API.
    batch_discount: float = 0

    @classmethod
    def of(cls, given: Mapping[str, float] | None) -> Self | None:
        """Check an engine's ``price``."""
        for name, value in (given or {}).items():
            if name not in cls.__struct_fields__:
                raise InvalidJob(f"The engine's price has no {name!r}. {nearest(name, cls.__struct_fields__)}")
            if not 0 <= value < (1 if name == "batch_discount" else math.inf):
                allowed = "a share below 1, such as 0.5" if name == "batch_discount" else "a number from 0 up"
                raise InvalidJob(f"In the engine's price, {name} is {value:g}, and must be {allowed}.")
        return cls(**given) if given else None
