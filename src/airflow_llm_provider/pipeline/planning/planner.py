"""Plans the jobs that share one load of a model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from airflow_llm_provider.models.weights import is_hub_name
from airflow_llm_provider.pipeline.context import Context
from airflow_llm_provider.pipeline.planning.draft import Draft, draft_plan
from airflow_llm_provider.pipeline.planning.saved import Saved, read_saved
from airflow_llm_provider.wire import client_class

log = logging.getLogger(__name__)

#: Says which weights the model's name stands for today.
Identify = Callable[[], str | None]


def check(contexts: Sequence[Context], identify: Identify, *, loaded: bool = False) -> list[Draft | None]:
    """Every cheap check, with nothing written. None stands for a job that is skipped for want of rows.

    :param loaded: Whether the model is loaded already, so that its weights are no longer ours to choose.
    """
    client_class(contexts[0].job.engine)  # Names a missing extra now, and not after the load.
    saved = [read_saved(context.destination, context.job) for context in contexts]
    weights = _weights(contexts[0], saved, identify, loaded)
    return [draft_plan(context, found, weights) for context, found in zip(contexts, saved, strict=True)]


def plan(contexts: Sequence[Context], identify: Identify, *, loaded: bool = False) -> list[Draft | None]:
    """Check all the jobs, and then take their destinations over."""
    drafts = check(contexts, identify, loaded=loaded)
    for context, draft in zip(contexts, drafts, strict=True):
        if draft:
            draft.commit(context)
            log.info("Planned for %s: %s", context.job.folder, draft)
    return drafts


def _weights(context: Context, saved: Sequence[Saved], identify: Identify, loaded: bool) -> str | None:
    """A model on the Hub stays at the commit that the destination first used."""
    engine = context.job.engine
    earlier = [
        found.plan.weights
        for found in saved
        if found.plan and found.paid
        if (found.plan.fingerprint["engine"].get("model"), found.plan.revision) == (engine.model, engine.revision)
    ]
    if earlier and is_hub_name(str(engine.model)) and not (loaded and earlier[0]):
        return earlier[0]
    return identify() or next(iter(earlier), None)
