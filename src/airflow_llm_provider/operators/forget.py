"""The task that erases rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_llm_provider.operators.base import ProviderOperator, failing_without_needless_retries

if TYPE_CHECKING:
    from airflow.sdk import Context


class ForgetOperator(ProviderOperator):
    """Erases rows from every destination and eval below a folder, and from the caches that their jobs used.

    It fails if any may be left, as in the destination of a job that is running, and a retry carries on.

    :param folder: A destination, or a folder above many.
    :param where: Maps each column to a value, or to a list of them. A row must match in every column.
    :param conn_id: A Connection to the folder's store. By default the SDK's own credentials.
    :param caches: Further answer caches, which lie outside the folder and which no destination there names.
    """

    template_fields: Sequence[str] = ("folder", "where", "conn_id", "caches")

    def __init__(
        self,
        *,
        folder: Any,
        where: Mapping[str, Any],
        conn_id: str | None = None,
        caches: Sequence[str] | str = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.folder = folder
        self.where = where
        self.conn_id = conn_id
        self.caches = caches

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_llm_provider.erasure import Where, forget
        from airflow_llm_provider.hooks.connections import login_for
        from airflow_llm_provider.storage import Storage

        with failing_without_needless_retries():
            caches = [self.caches] if isinstance(self.caches, str) else self.caches
            storage, where = Storage(login_for(self.conn_id)), Where.parse(self.where)
            forgotten = forget(storage, str(self.folder or ""), where, caches, dry_run=False)
            self.log.info("%s", forgotten.describe(dry_run=False))
            forgotten.check()
        return dataclasses.asdict(forgotten)
