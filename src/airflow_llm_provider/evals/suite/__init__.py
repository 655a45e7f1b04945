"""A suite runs many benchmarks on one load of a model, and gives one verdict.

It has three steps, of which only the second needs the model: ``prepare``, ``answer`` and ``judge``.
"""

from collections.abc import Mapping
from typing import Any

from airflow_llm_provider.errors import needs_extra
from airflow_llm_provider.evals.suite.spec import Planned, Suite
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Login, RunInfo

__all__ = ["Planned", "Suite", "answer", "judge", "prepare"]


def prepare(suite: Suite, logins: Mapping[str, Login]) -> list[Planned]:
    """Make every check that needs no model, and write the requests of the harness's tasks."""
    with needs_extra("evals", "A suite"):
        from airflow_llm_provider.evals.suite import preparing

    return preparing.prepare(suite, logins)


async def answer(
    suite: Suite, plan: list[Planned], logins: Mapping[str, Login], info: RunInfo | None = None
) -> list[dict[str, Any]]:
    """Run the benchmarks' jobs on one load of the model, and return their summaries in the order of ``Suite.jobs``."""
    from airflow_llm_provider.evals.suite.lengths import longest_first
    from airflow_llm_provider.run import run

    jobs = await off_loop(longest_first, suite, plan, logins)
    summaries = await run(jobs, logins, info=info)
    by_folder = {job.folder: summary for job, summary in zip(jobs, summaries, strict=True)}
    return [by_folder[job.folder] for job in suite.jobs(plan)]


def judge(
    suite: Suite,
    plan: list[Planned],
    failures: Mapping[str, str],
    logins: Mapping[str, Login],
    task: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Score the answers, write the report and the summary, and return the summary.

    :param failures: Why each job that didn't finish failed, by its destination.
    :raises EvalGateFailed: After everything is written, if the gate fails the run.
    """
    with needs_extra("evals", "A suite"):
        from airflow_llm_provider.evals.suite import verdict

    return verdict.run(suite, plan, failures, logins, task)
