"""The task that writes results into a table."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.operators import publishing
from airflow_llm_provider.operators.base import AirflowSkipException, ProviderOperator, failing_without_needless_retries
from airflow_llm_provider.threads import Stop

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_llm_provider.publish import Publication
    from airflow_llm_provider.sources import SQL, Delta, Iceberg


class PublishOperator(ProviderOperator):
    """Writes a job's whole results into a table by key, in one transaction. A repeat changes nothing.

    :param results: A finished destination, or a task's output. After a preview, the task is skipped.
    :param to: ``SQL`` on PostgreSQL, SQLite or DuckDB, ``Delta`` or ``Iceberg``. A table that is missing is made.
    :param key: The column or columns of the table that tell its rows apart.
    :param columns: Maps each of the table's columns to a result column, or to a field such as ``llm_parsed.label``.
        By default all result columns are written under their own names.
    :param version_column: A row is replaced only by one whose value here is no older.
    :param delete_missing: True deletes the rows whose key the results lack. A column's name deletes them only where
        the results have that column's value.
    :param max_delete_share: A publish that would delete more of the table is refused. By default it is 0.5.
    :param results_conn_id: A Connection to the store of the results.
    :param to_conn_id: A Connection to the store of a Delta or Iceberg table.
    """

    def __init__(
        self,
        *,
        results: Any,
        to: SQL | Delta | Iceberg | Mapping[str, Any],
        key: str | Sequence[str],
        columns: Mapping[str, str] | Sequence[str] | None = None,
        version_column: str | None = None,
        delete_missing: bool | str | None = None,
        max_delete_share: float | str | None = None,
        results_conn_id: str | None = None,
        to_conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = dict(locals())
        super().__init__(**kwargs)
        for name in self.template_fields:
            setattr(self, name, arguments[name])
        self._stop = Stop()

    template_fields: Sequence[str] = tuple(inspect.getfullargspec(__init__).kwonlyargs)

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_llm_provider.hooks.connections import logins
        from airflow_llm_provider.publish import publish

        with failing_without_needless_retries(), self._stop.on_signals():
            publication = self.parse()
            summary = publish(publication, logins(publication.conn_ids()), self._stop)
        if publication.preview:
            raise AirflowSkipException("The results are a preview, so nothing was published.")
        publishing.asset_events(context, self.outlets, summary)
        publishing.name_table(context, self.outlets, publication.to, summary)
        return summary

    def on_kill(self) -> None:
        self._stop.request()

    def get_openlineage_facets_on_start(self) -> Any:
        publication = self.parse()
        return publishing.lineage_of([publication.results], [] if publication.preview else [publication.to])

    def parse(self) -> Publication:
        from airflow_llm_provider.publish import Publication

        given = {name: value for name in self.template_fields if (value := getattr(self, name)) is not None}
        if "results" not in given:
            raise InvalidJob(
                "results is None. If it is another task's .output, that task returned nothing or hasn't run. "
                "`airflow tasks test` runs no upstream task: use `airflow dags test`."
            )
        return Publication.parse(given)
