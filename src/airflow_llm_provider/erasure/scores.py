"""Erases rows from what evals and suites have written: their pages, their summaries and their scored rows."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.checkpoint.destination import REPORT
from airflow_llm_provider.erasure.search import matching_rows
from airflow_llm_provider.erasure.where import Where, as_text
from airflow_llm_provider.errors import NotFound
from airflow_llm_provider.pages import rendering
from airflow_llm_provider.storage import Storage, join

SCORES, SUMMARY = "scores.parquet", "_summary.json"
_NO_PAGE = "This report was removed, since it may have shown rows that were erased. Run the eval again for a new one."


@dataclass(frozen=True)
class Scored:
    """The scored rows of one eval, or of one benchmark in a suite."""

    url: str
    #: The matching rows. It is None if the table lacks one of the columns.
    rows: list[int] | None


def search_scores(storage: Storage, url: str, where: Where) -> Scored | None:
    """Return None if the folder's ``scores.parquet`` isn't an eval's."""
    try:
        with storage.open(join(url, SCORES), "rb") as file:
            is_ours = "eval_status" in pq.read_schema(file).names
    except pa.ArrowInvalid:
        return None
    return Scored(url, matching_rows(storage, join(url, SCORES), where)) if is_ours else None


def erase_scores(storage: Storage, scored: Collection[Scored], summaries: Iterable[str], where: Where) -> None:
    """Erase the rows, and their traces in the evals that were compared with them. The tables go last.

    :param summaries: The folders that have a summary.
    """
    if not (scored := [one for one in scored if one.rows]):
        return
    saved = {url: summary for url in summaries if (summary := _read_summary(storage, url))}
    names, addresses, pages = set[str](), set[str](), set[str]()
    for one in scored:
        suite, _, benchmark = one.url.rpartition("/")
        own = saved.get(one.url) or saved.get(suite, {}).get("benchmarks", {}).get(benchmark) or {}
        names |= _names_that_go(_read_table(storage, one.url), set(one.rows or ()), own)
        addresses |= {json.dumps(url) for url in (one.url, own.get("destination")) if url}
        # A run that was killed has a page and no summary. A suite's page lies above its benchmarks.
        pages |= {one.url} if one.url in saved else {suite} if own else {one.url, suite}
    for url, summary in saved.items():
        text = json.dumps(summary)
        if url in pages or any(address in text for address in addresses):
            _replace_page(storage, url)
            storage.write(join(url, SUMMARY), json.dumps(_without(summary, names, where), indent=2).encode())
    for url in pages - saved.keys():
        _replace_page(storage, url)
    for one in scored:
        table = _read_table(storage, one.url)
        gone = set(where.rows_in(table))
        with storage.open(join(one.url, SCORES), "wb") as file:
            rest = table.filter(pa.array([row not in gone for row in range(len(table))], pa.bool_()))
            pq.write_table(rest, file, compression="zstd", row_group_size=65_536)


def _read_table(storage: Storage, url: str) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(storage.read(join(url, SCORES)))).read()


def _read_summary(storage: Storage, url: str) -> dict[str, Any] | None:
    try:
        summary = json.loads(storage.read(join(url, SUMMARY)))
    except (NotFound, ValueError):
        return None
    return summary if isinstance(summary, dict) and {"format_version", "verdict"} <= summary.keys() else None


def _replace_page(storage: Storage, url: str) -> None:
    if storage.stat(join(url, REPORT)):
        page = rendering.render(rendering.__package__ or "", "refusal.html", {}, reason=_NO_PAGE, link=None)
        storage.write(join(url, REPORT), page.encode())


def _names_that_go(table: pa.Table, rows: set[int], summary: dict[str, Any]) -> set[str]:
    """Return the ids and the groups that only these rows have."""
    names = set[str]()
    for name in filter(None, [summary.get("columns", {}).get("id"), *summary.get("groups", ())]):
        if columns := Where({name: []}).columns_in(table.schema):
            values = table[columns[0]].to_pylist()
            for field in name.split(".")[1:] if pa.types.is_struct(table[columns[0]].type) else ():
                values = [value and value.get(field) for value in values]
            texts = [as_text(value).strip() for value in values]
            names |= {texts[row] for row in rows} - {text for row, text in enumerate(texts) if row not in rows}
    return names


def _without(value: Any, names: set[str], where: Where, key: str = "") -> Any:
    """Take the names out of a summary's lists of ids, its groups and its sentences. Its figures stay."""
    if isinstance(value, dict) and key == "groups":
        return {
            column: {name: one for name, one in groups.items() if name not in names} for column, groups in value.items()
        }
    if isinstance(value, dict):
        return {name: _without(one, names, where, name) for name, one in value.items()}
    if isinstance(value, list) and key.endswith("_ids"):
        shortened = {name[:200] for name in names}
        return [one for one in value if one not in shortened and not where.names(one)]
    if isinstance(value, list):
        return [_without(one, names, where, key) for one in value]
    for name in names if isinstance(value, str) and key in ("message", "notes") else ():
        value = value.replace(repr(name[:80]), "(erased)")
    return value
