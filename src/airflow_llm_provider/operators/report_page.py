"""The API server's half of a report in Airflow's UI: serve it to those who may read its Dag."""

import contextlib
import hashlib
import hmac
import logging
from urllib.parse import quote, urlencode

import msgspec
from airflow.api_fastapi.core_api.security import DagAccessEntity, requires_access_dag  # type: ignore[attr-defined]
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from sqlalchemy import select
from starlette.exceptions import HTTPException

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.hooks.connections import login_for
from airflow_llm_provider.operators.report_link import FILE_NAME, RUNS, URL_PREFIX, XCOM_KEY, base_url
from airflow_llm_provider.pages.policy import POLICY
from airflow_llm_provider.pages.rendering import render
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import StoredReport

log = logging.getLogger(__name__)

MAX_BYTES = 64 << 20
HEADERS = {
    # The sandbox gives the page an origin of its own, so that it can't act as the user who reads it.
    "Content-Security-Policy": f"{POLICY}; sandbox allow-scripts; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-store",
}

app = FastAPI(openapi_url=None)


@app.exception_handler(HTTPException)
def explain(request: Request, error: HTTPException) -> HTMLResponse:
    """Say why there is no report. Airflow's own sign-in leads back to it."""
    reason, link = error.detail, None
    here = f"{base_url()}{URL_PREFIX}{quote(request.url.path.partition(URL_PREFIX)[2])}"
    if error.status_code in (401, 403):
        reason = "Sign in to Airflow as a user who may read this Dag, to see its report."
        link = "Sign in", f"{base_url()}/api/v2/auth/login?{urlencode({'next': f'{here}?{request.url.query}'})}"
    elif error.status_code == 410:
        task = {name: value for name, value in request.query_params.items() if name in ("run_id", "map_index")}
        link = "Open the latest try's report", f"{here}?{urlencode(task)}"
    page = render("airflow_llm_provider.pages", "refusal.html", {}, reason=reason, link=link)
    return HTMLResponse(page, error.status_code, HEADERS)


@app.exception_handler(RequestValidationError)
def explain_address(request: Request, _: RequestValidationError) -> HTMLResponse:
    reason = "This address doesn't name a run of the task. Use the Report button on the task's Details tab."
    return explain(request, HTTPException(400, reason))


@app.get("/{dag_id}/{task_id}", dependencies=[Depends(requires_access_dag("GET", DagAccessEntity.XCOM))])
def report(
    dag_id: str, task_id: str, run_id: str, map_index: int = -1, sha256: str = "", path: str = ""
) -> HTMLResponse:
    """Serve the latest try's report or, given its ``sha256`` and ``path``, that of an earlier one."""
    # The stored value, and never its deserialised form, which could build objects on the API server.
    with create_session() as session:
        value = session.scalar(
            select(XComModel.value).filter_by(
                dag_id=dag_id, task_id=task_id, run_id=run_id, map_index=map_index, key=XCOM_KEY
            )
        )
    if value is None:
        raise HTTPException(404, "This task has no report.")
    try:
        pointer = (
            msgspec.json.decode(value, type=StoredReport)
            if isinstance(value, str)
            else msgspec.convert(value, StoredReport)
        )
        page = _read(pointer) if sha256 in ("", pointer.sha256) else _read_earlier(pointer, path, sha256)
        return HTMLResponse(page, headers=HEADERS)
    except (ProviderError, ValueError) as error:
        # One answer for every cause, so that an edited XCom learns nothing of what exists.
        log.warning("Can't serve the report of %r in %r: %r", task_id, dag_id, error)
        raise HTTPException(
            404,
            "The report can't be shown: it was replaced or deleted, or the API server can't read it. "
            "The task's log has its address, and the API server's log has the cause.",
        ) from None


def _read_earlier(latest: StoredReport, path: str, sha256: str) -> bytes:
    """An earlier try's report lies beside the latest one. Only its own log has the digest that opens it."""
    destination, is_kept, _ = latest.url.rpartition(RUNS)
    if is_kept and ".." not in path.split("/"):
        with contextlib.suppress(ProviderError, ValueError):
            return _read(StoredReport(f"{destination}{RUNS}{path}", latest.conn_id, sha256))
    raise HTTPException(410, "This report is of an earlier try of the task, and a later try has replaced it.")


def _read(pointer: StoredReport) -> bytes:
    if not pointer.url.endswith(f"/{FILE_NAME}"):
        raise ValueError(f"its name isn't {FILE_NAME}")
    storage = Storage(login_for(pointer.conn_id), patience=5)
    if not (entry := storage.stat(pointer.url)) or entry.size > MAX_BYTES:
        raise ValueError(f"there is no file of up to {MAX_BYTES >> 20} MB at its address")
    with storage.open(pointer.url, entry=entry) as file:
        page = file.read(MAX_BYTES)
    if not hmac.compare_digest(hashlib.sha256(page).hexdigest().encode(), pointer.sha256.encode()):
        raise ValueError("it isn't the file that the task wrote")
    return page
