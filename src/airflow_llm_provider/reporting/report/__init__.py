"""Writes the reports of a run, however it ends, unless it is told to stop and so has no time.

A destination's ``_report.html`` shows its own job as the latest run left it. Each try's own report shows all the
task's jobs, and lies below ``_runs/`` in the first destination, where no later try replaces it.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

from airflow_llm_provider.checkpoint.destination import REPORT
from airflow_llm_provider.checkpoint.tries import RUNS
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.planning import OpenJob, PlannedJob
from airflow_llm_provider.reporting.report.blanking import blank_reports, reports_of_runs
from airflow_llm_provider.reporting.report.page import render_page
from airflow_llm_provider.reporting.report.section import Section
from airflow_llm_provider.reporting.report.survey import CUT_OFF
from airflow_llm_provider.reporting.report.verdict import verdict_of
from airflow_llm_provider.storage import join
from airflow_llm_provider.threads import in_parallel, off_loop
from airflow_llm_provider.types import StoredReport

log = logging.getLogger(__name__)

#: A report lists this many rows of each kind. A task's jobs share them.
_MOST_ROWS, _FEWEST_ROWS = 500, 20
_MANY_CUT_OFF = 0.05
_SECONDS = 180


class RunReport:
    """:param worker: The number of a group's worker. It reports only if it fails, since no last task then runs."""

    def __init__(self, jobs: Sequence[OpenJob], worker: int | None = None) -> None:
        self._worker, self._began = worker, datetime.now(UTC)
        # The rest is by the jobs' folders.
        self._jobs = {one.job.folder: one for one in jobs}
        self._failures: dict[str, ProviderError] = {}
        self._sections: dict[str, Section] = {}

    def expect(self, planned: PlannedJob) -> None:
        """Take note of a job's plan, without which there is nothing to say of its destination."""
        self._jobs[planned.job.folder] = planned

    def failed(self, opened: OpenJob, error: ProviderError) -> None:
        self._failures[opened.job.folder] = error

    def blank_earlier(self, planned: PlannedJob) -> None:
        """Take a job's rows out of the reports of its earlier runs, which may lie in another job's destination."""
        blank_reports(planned.destination, reports_of_runs(planned.destination))
        if (first := next(iter(self._jobs.values()))).job.folder != planned.job.folder:
            blank_reports(first.destination, reports_of_runs(first.destination), only_of_several_jobs=True)

    def write_job(self, planned: PlannedJob, error: ProviderError | None = None) -> None:
        """Write a destination's report. This blocks."""
        section = Section.read(planned, self._began, error, max(_FEWEST_ROWS, _MOST_ROWS // len(self._jobs)))
        planned.destination.write(REPORT, render_page([section]))
        self._sections[planned.job.folder] = section

    @contextlib.asynccontextmanager
    async def at_the_end(self) -> AsyncIterator[None]:
        """Write the run's report when the block ends or fails, and not when it is cancelled."""
        try:
            yield
        except ProviderError as error:
            await self._try_to_write(error)
            raise
        if self._worker is None:
            await self._try_to_write(None)

    async def _try_to_write(self, error: ProviderError | None) -> None:
        try:
            await asyncio.wait_for(off_loop(self._write_run, error), _SECONDS)
        except Exception as failure:  # It must neither fail a finished run, nor hide why another failed.
            log.warning("The run's report could not be written: %r", failure)

    def _write_run(self, error: ProviderError | None) -> None:
        sections = list(in_parallel(lambda opened: self._section(opened, error), self._jobs.values(), 4))
        if not (home := next((section.opened for section in sections if section.survey), None)):
            return
        for section in sections:
            _log_steps(section, f"{section.name}: " if sections[1:] else "")
        run, page = home.run, render_page(sections)
        index = run.map_index if self._worker is None else self._worker
        task = run.task_id if index is None else f"{run.task_id or 'worker'}-{index}"
        name = "/".join(filter(None, [RUNS, run.id, task, f"try-{run.try_number}" if run.try_number else "", REPORT]))
        home.destination.write(name, page)
        url = join(home.job.folder, name)
        log.info("%s Report: %s", verdict_of(sections), url)
        if run.on_report:
            run.on_report(StoredReport(url, home.job.destination_conn_id, hashlib.sha256(page).hexdigest()))

    def _section(self, opened: OpenJob, of_run: ProviderError | None) -> Section:
        """Return the section of a job that has finished, or write the report of one that hasn't."""
        folder = opened.job.folder
        error = self._failures.get(folder)
        if not isinstance(opened, PlannedJob):
            return Section(opened, self._began, error)
        if error or folder not in self._sections:
            try:
                self.write_job(opened, error or of_run)
            except ProviderError as failure:
                log.info("No report can be written to %s: %s", folder, failure)
                return Section(opened, self._began, error or of_run or failure)
        return self._sections[folder]


def _log_steps(section: Section, prefix: str) -> None:
    for step in section.steps:
        is_minor = step.kinds.keys() == {CUT_OFF} and step.kinds[CUT_OFF] <= _MANY_CUT_OFF * section.planned_rows
        rows = " and ".join(
            f"{number:,} answer(s) were cut off" if kind == CUT_OFF else f"{number:,} row(s) failed as {kind}"
            for kind, number in step.kinds.items()
        )
        log.log(logging.INFO if is_minor else logging.WARNING, "%s%s. %s", prefix, rows, step)
