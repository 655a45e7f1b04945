"""Notes that rows may have left a destination. They stay until its job has finished, and has removed their traces."""

import msgspec

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.plan import FORMAT_VERSION
from airflow_llm_provider.checkpoint.tries import RUNS

REPLACED = f"{RUNS}/replaced-"
STRAYS = f"{REPLACED}strays.json"


class Replaced(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    #: The hash of each replaced part's rows.
    rows: set[str]


def note_strays(destination: Destination) -> None:
    """Note that the calls have answers of which nothing says whose they are, such as those of a cancelled batch."""
    destination.write(STRAYS, msgspec.json.encode(Replaced(rows={"unknown"})))
