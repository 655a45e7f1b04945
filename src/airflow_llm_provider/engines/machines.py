"""Refuses the flags with which an engine would wait for other machines."""

from collections.abc import Mapping, Sequence

from airflow_llm_provider.engines.base import flag_value
from airflow_llm_provider.errors import InvalidJob


def refuse_other_machines(args: Sequence[str], flags: Mapping[str, str | None]) -> None:
    """:param flags: Each flag, with the value at which it does nothing, if it has one."""
    # Both engines' parsers take any beginning of a flag that no other flag has.
    nodes = {"--nnodes"[:length]: "1" for length in range(4, 9)}
    for name, harmless in {**nodes, "--node-rank": "0", **flags}.items():
        if flag_value(args, name) not in (None, harmless):
            raise InvalidJob(
                f"args holds {name}, with which the engine would wait for other machines, and a replica has only one. "
                "Use replicas for several copies of the model, and tensor_parallel to split one."
            )
