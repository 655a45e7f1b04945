"""What the runtimes that start an engine on another machine share.

A *site* is a cluster or a host, and a *place* is what it grants: a pod, a Slurm job or a process. In each place runs
our *agent*, which calls the launcher as the task tells it to. The task talks to the agent over one *link*, in TLS,
which also carries the engine's requests. When the task dies, its *remover* gives the places back. When the link falls
silent, the agent ends by itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Runtime, Servable
from airflow_llm_provider.runtimes.local.installation import Installation

if TYPE_CHECKING:
    from airflow_llm_provider.runtimes.far.fleet import Fleet
    from airflow_llm_provider.runtimes.far.site import Site


@dataclass(kw_only=True)
class FarRuntime(Runtime):
    """:param orphan_timeout: After this many seconds without a word from the task, the far side ends itself.
    :param pending_timeout: Seconds to wait for a place, which ``startup_timeout`` doesn't count.
    :param trusted_network: Allows an engine that listens on every interface without a key.
    """

    orphan_timeout: float = 60
    pending_timeout: float = 3600
    trusted_network: bool = False

    def check(self, engine: Servable) -> None:
        super().check(engine)
        self.check_timeouts()

    def check_timeouts(self) -> None:
        for option in ("orphan_timeout", "pending_timeout"):
            if not 0 < getattr(self, option) < float("inf"):
                raise InvalidJob(f"The runtime's {option} is {getattr(self, option)}. Give it seconds, above 0.")

    def fleet(self, sites: Sequence[Site], installation: Installation) -> Fleet:
        from airflow_llm_provider.runtimes.far.fleet import Fleet

        trusted = replace(installation, trusted_network=self.trusted_network or installation.trusted_network)
        return Fleet(sites, trusted, self.orphan_timeout, self.pending_timeout)

    def refuse_auto(self, engine: Servable) -> None:
        for option in ("tensor_parallel", "replicas"):
            if getattr(engine, option) == "auto":
                raise InvalidJob(f'On {type(self).__name__}, {option} can\'t be "auto". Say how many to ask for.')
