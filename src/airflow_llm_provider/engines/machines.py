"""What the engines that can span machines have in common."""

from collections.abc import Mapping, Sequence

from airflow_llm_provider.engines.base import Engine, flag_value
from airflow_llm_provider.errors import InvalidJob

# Gloo's own limit, which is the longest of the engines' defaults.
_LEAST_PATIENCE = 1800


def refuse_other_machines(args: Sequence[str], flags: Mapping[str, str | None]) -> None:
    """Refuse the flags with which an engine would wait for machines that we haven't started.

    :param flags: Each flag, with the value at which it does nothing, if it has one.
    """
    # Both engines' parsers take any beginning of a flag that no other flag has.
    nodes = {"--nnodes"[:length]: "1" for length in range(4, 9)}
    for name, harmless in {**nodes, "--node-rank": "0", **flags}.items():
        if flag_value(args, name) not in (None, harmless):
            raise InvalidJob(
                f"args holds {name}, with which the engine would wait for other machines. Leave it out. To divide a "
                "model between machines, give VLLM or SGLang the option nodes."
            )


def refuse_own_layout(engine: Engine, *flags: str) -> None:
    """With several nodes, refuse the flags that say how they are laid out and where they meet."""
    for name in ("--nnodes", "--node-rank", *flags) if engine.nodes > 1 else ():
        if flag_value(engine.args, name) is not None:
            raise InvalidJob(f"args holds {name}, which the provider decides when there are nodes. Leave it out.")


def patience_of(engine: Engine) -> int:
    """Return the seconds for which one node waits for another, which may still be downloading the model."""
    return int(min(max(engine.startup_timeout, _LEAST_PATIENCE), 86_400))
