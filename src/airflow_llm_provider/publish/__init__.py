"""Writes whole results into a table by key, all at once. ``merge.py`` has the rules."""

import logging
import random
import time
from collections.abc import Mapping
from typing import Any

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.publish.merge import MergeCounts
from airflow_llm_provider.publish.opening import open_table
from airflow_llm_provider.publish.results import Results
from airflow_llm_provider.publish.spec import Publication
from airflow_llm_provider.publish.staging import Staging
from airflow_llm_provider.publish.table import Overtaken
from airflow_llm_provider.sources import SQL
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import Stop
from airflow_llm_provider.types import Login

__all__ = ["Publication", "publish"]

log = logging.getLogger(__name__)

_TRIES = 5


def publish(publication: Publication, logins: Mapping[str, Login], stop: Stop) -> dict[str, Any]:
    """Return the summary. A preview's results are checked against the table, and not written."""
    results = Results(Storage(logins.get(publication.results_conn_id or "")), publication.results)
    if not results.rows:
        if publication.delete_missing is True:
            raise InvalidInput(
                f"The results in {results} have no rows, so delete_missing would empty the table. Nothing was written."
            )
        log.info("The results in %s have no rows, so the table stays as it is.", results)
        return _summary(publication, results, MergeCounts(), failed=0, nuls_dropped=0)
    for tried in range(1, _TRIES):
        try:
            return _publish(publication, results, logins, stop)
        except Overtaken:
            log.info("Another writer changed the table first. Comparing the results with it again.")
            time.sleep(random.uniform(0, tried))
    return _publish(publication, results, logins, stop)


def _publish(publication: Publication, results: Results, logins: Mapping[str, Login], stop: Stop) -> dict[str, Any]:
    with open_table(publication, logins) as table:
        staging = Staging(publication, results, table)
        columns = zip(staging.merge.columns, staging.paths, strict=True)
        log.info(
            "%s %s rows of %s to %s%s, as %s.",
            "A real run would publish these" if publication.preview else "Publishing",
            f"{results.rows:,}",
            results,
            table.name,
            ", which is still to be made" if table.columns is None else "",
            ", ".join(f"{column.name!r} ({column.type}) from {'.'.join(path)!r}" for column, path in columns),
        )
        failed = staging.load(stop.check)
        results.confirm()
        stop.check()
        if publication.preview:
            log.info("They fit the table, and %s have failed. Nothing is written, since they are a preview.", failed)
            return {"table": _name(publication), "rows": results.rows, "failed": failed, "preview": True}
        if table.columns is None and failed == results.rows and 0 in map(results.dimensions, staging.paths):
            log.info("Every row has failed, so the embeddings' length is unknown. A later publish makes the table.")
            return _summary(publication, results, MergeCounts(), failed, nuls_dropped=0)
        summary = _summary(publication, results, table.merge(staging.merge), failed, table.nuls_dropped)
    counts = "{inserted:,} inserted, {updated:,} updated, {unchanged:,} unchanged and {deleted:,} deleted"
    log.info("Published: %s.", counts.format(**summary))
    if failed:
        log.info("%s failed row(s) were left out. The table keeps what it had for them.", f"{failed:,}")
    if table.nuls_dropped:
        log.info("%s NUL character(s) were dropped, since PostgreSQL can't hold them.", f"{table.nuls_dropped:,}")
    return summary


def _summary(
    publication: Publication, results: Results, counts: MergeCounts, failed: int, nuls_dropped: int
) -> dict[str, Any]:
    return {
        "table": _name(publication),
        "rows": results.rows,
        **counts._asdict(),
        "unchanged": results.rows - failed - counts.inserted - counts.updated,
        "failed": failed,
        "nuls_dropped": nuls_dropped,
    }


def _name(publication: Publication) -> str:
    return str(publication.to.table if isinstance(publication.to, SQL) else publication.to)
