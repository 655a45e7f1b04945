"""The task's half of a report in Airflow's UI: the XCom that says where it is, and the button that opens it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

import msgspec
from airflow.configuration import conf
from airflow.sdk import BaseOperatorLink

from airflow_llm_provider.errors import ProviderError, Stopped
from airflow_llm_provider.types import Login, RunInfo, StoredReport

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_llm_provider.operators.base import ProviderOperator

log = logging.getLogger(__name__)

XCOM_KEY = "report"
URL_PREFIX = "/llm-reports"
FILE_NAME = "_report.html"
#: Below this folder of a destination, each try of a batch job keeps a report of its own.
RUNS = "/_runs/"
#: The attribute in which a task that has written a report holds its link.
_LINK = "report_page"


class ReportLink(BaseOperatorLink):
    """Opens the report that the task has named in its XCom."""

    @property
    def name(self) -> str:
        return "Report"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        """Airflow asks as the task ends, in its process. A look-up of a missing XCom would log an error."""
        return getattr(operator, _LINK, "")


def base_url() -> str:
    return conf.get("api", "base_url", fallback="").rstrip("/")


def page_url(ti: Any, report: StoredReport) -> str:
    """Airflow deletes a task's XComs before each try, so the link itself says which try's report it means."""
    _, is_kept, path = report.url.rpartition(RUNS)
    task = {"run_id": ti.run_id, "map_index": -1 if ti.map_index is None else ti.map_index}
    query = urlencode(task | ({"path": path} if is_kept else {}) | {"sha256": report.sha256}, safe="/")
    return f"{base_url()}{URL_PREFIX}/{quote(ti.dag_id)}/{quote(ti.task_id)}?{query}"


def task_url(ti: Any) -> str:
    """Return the address of a task's own page in Airflow's UI."""
    mapped = "" if ti.map_index in (None, -1) else f"/mapped/{ti.map_index}"
    return f"{base_url()}/dags/{quote(ti.dag_id)}/runs/{quote(ti.run_id, safe='')}/tasks/{quote(ti.task_id)}{mapped}"


def push_report(task: ProviderOperator, context: Context, url: str, login: Login | None) -> str:
    """Let the Dag's readers open the ``_report.html`` that this task has just written. Return its link."""
    from airflow_llm_provider.storage import Storage

    digest = hashlib.sha256(Storage(login).read(url)).hexdigest()
    return _push(task, context, StoredReport(url, login.conn_id if login else None, digest))


@contextlib.contextmanager
def linking_report(task: ProviderOperator, context: Context) -> Iterator[RunInfo]:
    """Describe the task's run, and link to the report that it writes within the block, even if it fails."""
    from airflow_llm_provider.hooks.runs import run_of

    run, written = run_of(context), list[StoredReport]()
    if not run.dag_id:  # A test that calls ``execute({})``.
        yield run
        return
    ti = context["ti"]
    try:
        yield dataclasses.replace(run, task_url=task_url(ti), on_report=written.append)
    except ProviderError as error:
        if written and not isinstance(error, Stopped):
            # The exception is the last thing that Airflow logs.
            error.args = (f"{error}\nThe report in Airflow: {_push(task, context, written[-1])}",)
        raise
    if written:
        log.info("The report in Airflow: %s", _push(task, context, written[-1]))


def _push(task: ProviderOperator, context: Context, report: StoredReport) -> str:
    context["ti"].xcom_push(XCOM_KEY, msgspec.structs.asdict(report))
    setattr(task, _LINK, link := page_url(context["ti"], report))
    return link
