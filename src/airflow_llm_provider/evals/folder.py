"""An eval's destination, and a history of them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow.parquet as pq

from airflow_llm_provider.errors import InvalidInput, NotFound
from airflow_llm_provider.evals.answers import Answers, Columns
from airflow_llm_provider.storage import Storage, join
from airflow_llm_provider.tables import read_table
from airflow_llm_provider.threads import in_parallel

FORMAT_VERSION = 1
SCORES, REPORT, SUMMARY = "scores.parquet", "_report.html", "_summary.json"


@dataclass(frozen=True)
class Saved:
    """A finished eval, under the address where it was found, which may not be where it was written."""

    url: str
    as_of: datetime
    summary: Mapping[str, Any]

    @property
    def sets_the_standard(self) -> bool:
        return bool(self.summary["verdict"] == "passed" or self.summary["accepted"])

    def answers(self, storage: Storage) -> Answers:
        table = read_table(storage, [join(self.url, SCORES)])
        return Answers(table, Columns(**self.summary["columns"]), f"the baseline {self.url}")


def load(storage: Storage, url: str) -> Saved:
    path = join(url, SUMMARY)
    try:
        summary = json.loads(storage.read(path))
        if (version := summary["format_version"]) != FORMAT_VERSION:
            raise InvalidInput(f"{path} has format_version {version}. Upgrade airflow-llm-provider to read it.")
        kept = {key: summary[key] for key in ("as_of", "verdict", "accepted", "columns", "scores")}
        return Saved(url, datetime.fromisoformat(summary["as_of"]), kept)
    except NotFound:
        raise InvalidInput(
            f"There is no finished eval at {url}: it has no {SUMMARY}. `baseline` is an earlier eval's destination, "
            "so score those answers first, with no baseline."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} is not an eval's summary ({error!r}). Run that eval again, or move it.") from None


def history(storage: Storage, url: str) -> list[Saved]:
    """The evals at any depth below a folder, oldest first. A name that starts with ``_`` or ``.`` hides one."""
    folders = [entry.url.rpartition("/")[0] for entry in storage.list(url) if entry.url.endswith(f"/{SUMMARY}")]
    visible = [folder for folder in folders if is_below(folder, url)]
    return sorted(in_parallel(lambda folder: load(storage, folder), visible), key=lambda each: (each.as_of, each.url))


def last_standard(earlier: Iterable[Saved]) -> Saved | None:
    """The latest that passed or was accepted, so that a regression never becomes the new normal."""
    return next((each for each in reversed(list(earlier)) if each.sets_the_standard), None)


def is_below(url: str, folder: str) -> bool:
    """Whether reading ``folder`` would come upon ``url``."""
    below = url.removeprefix(folder.rstrip("/"))
    return url != below and below.startswith("/") and "/_" not in below and "/." not in below


def save(storage: Storage, url: str, table: Any, report: str, summary: Mapping[str, Any]) -> None:
    """The summary goes first and comes back last, so that half of an eval is never a baseline."""
    text = json.dumps(summary, indent=2, allow_nan=False)
    storage.delete(join(url, SUMMARY))
    with storage.open(join(url, SCORES), "wb") as file:
        pq.write_table(table, file, compression="zstd")
    storage.write(join(url, REPORT), report.encode(errors="replace"))
    storage.write(join(url, SUMMARY), text.encode())
