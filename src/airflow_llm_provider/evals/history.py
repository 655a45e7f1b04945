"""An eval or a suite is saved in a destination of its own. A history is a folder of such destinations."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.checkpoint.destination import PLAN
from airflow_llm_provider.errors import InvalidInput, InvalidJob, NotFound
from airflow_llm_provider.evals.spec import Places
from airflow_llm_provider.job.job import is_preview
from airflow_llm_provider.storage import Storage, join, normalise
from airflow_llm_provider.threads import in_parallel

FORMAT_VERSION = 1
SCORES, REPORT, SUMMARY = "scores.parquet", "_report.html", "_summary.json"


@dataclass(frozen=True)
class SavedEval:
    """This is a finished eval or suite. ``url`` is where it was found, which may not be where it was written."""

    url: str
    as_of: datetime
    summary: Mapping[str, Any]
    is_of_preview: bool = False

    @property
    def is_suite(self) -> bool:
        return "benchmarks" in self.summary

    @property
    def is_conclusive(self) -> bool:
        return bool(self.summary["verdict"] != "inconclusive" or self.summary["accepted"])

    def description(self) -> dict[str, Any]:
        return {"destination": self.url, "as_of": self.as_of.isoformat(), "model": self.summary["model"]}

    def benchmark(self, name: str) -> SavedEval | None:
        """Return one of a suite's benchmarks as an eval of its own."""
        summary = self.summary["benchmarks"].get(name)
        return SavedEval(join(self.url, name), self.as_of, summary) if summary else None


@dataclass(frozen=True)
class History:
    """These are the finished runs that one run is compared with."""

    as_of: datetime
    #: The runs of the history before this one, oldest first.
    earlier: list[SavedEval]
    #: The run that ``baseline`` names.
    baseline: SavedEval | None
    #: The runs that ``baselines`` names.
    others: dict[str, SavedEval]
    notes: list[str]

    @classmethod
    def read(cls, storage: Storage, place: Places, *, suite: bool = False) -> History:
        """Check the destination, and read the others. A rerun with no ``as_of`` keeps the date that it had."""
        destination, url = normalise(place.destination), place.history and normalise(place.history)
        _check_destination(storage, place, destination)
        saved = [each for each in _load_all(storage, url) if each.is_suite == suite] if url else []
        as_of = place.as_of or next((each.as_of for each in saved if each.url == destination), datetime.now(UTC))
        outside = f"The destination isn't inside {url}, so this run won't become a baseline there."
        return cls(
            as_of=as_of,
            earlier=[each for each in saved if each.as_of < as_of and each.url != destination],
            baseline=_load_named(storage, place.baseline, suite) if place.baseline else None,
            others={name: _load_named(storage, each.destination, suite) for name, each in place.baselines.items()},
            notes=[outside] if url and not is_below(destination, url) else [],
        )


def save(storage: Storage, url: str, tables: Mapping[str, pa.Table], report: str, summary: Mapping[str, Any]) -> None:
    """Write each table to its folder. Delete the summary first and write it last, so half a run is never a baseline."""
    text = json.dumps(summary, indent=2, allow_nan=False)
    storage.delete(join(url, SUMMARY))
    for folder, table in tables.items():
        with storage.open(join(folder, SCORES), "wb") as file:
            pq.write_table(table, file, compression="zstd", row_group_size=65_536)
    storage.write(join(url, REPORT), report.encode(errors="replace"))
    storage.write(join(url, SUMMARY), text.encode())


def last_passed(evals: list[SavedEval]) -> SavedEval | None:
    """Return the latest eval that passed or was accepted, so that a regression never becomes the baseline."""
    return next((x for x in reversed(evals) if x.summary["verdict"] == "passed" or x.summary["accepted"]), None)


def is_below(url: str, folder: str) -> bool:
    """Say whether reading ``folder`` would come upon ``url``."""
    below = url.removeprefix(folder.rstrip("/"))
    return url != below and below.startswith("/") and _is_visible(below)


def _is_visible(path: str) -> bool:
    return not any(name.startswith(("_", ".")) for name in path.split("/"))


def _check_destination(storage: Storage, place: Places, destination: str) -> None:
    named = {f"baseline {name!r}": each.destination for name, each in place.baselines.items()}
    for option, url in {"baseline": place.baseline, "history": place.history, **named}.items():
        if url and normalise(url) == destination:
            raise InvalidJob(
                f"{destination} is both the destination and the {option}, so each run would replace what it is to be "
                "compared with. Give each run a destination of its own, such as one that ends in the date."
            )
    if storage.stat(join(destination, PLAN)):
        raise InvalidJob(f"{destination} holds a batch job's results. Give the eval a destination of its own.")


def _load(storage: Storage, url: str) -> SavedEval:
    path = join(url, SUMMARY)
    try:
        summary = json.loads(storage.read(path))
        if (version := summary["format_version"]) != FORMAT_VERSION:
            raise InvalidInput(f"{path} has format_version {version}. Upgrade airflow-llm-provider to read it.")
        if "benchmarks" in summary:
            benchmarks = {name: _compared_parts(each) for name, each in dict(summary["benchmarks"]).items()}
            kept = {"model": summary["model"], "benchmarks": benchmarks}
        else:
            kept = _compared_parts(summary)
        is_of_preview = any(map(is_preview, summary.get("results", ())))
        return SavedEval(url, datetime.fromisoformat(summary["as_of"]), kept, is_of_preview)
    except NotFound:
        raise InvalidInput(
            f"There is no finished eval at {url}: it has no {SUMMARY}. A baseline is an earlier eval's destination, "
            "so score those answers first, with no baseline."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} is not an eval's summary ({error!r}). Run that eval again, or move it.") from None


def _compared_parts(summary: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: summary[key] for key in ("as_of", "verdict", "accepted", "columns", "scores")}
    return kept | {key: summary.get(key) for key in ("model", "definition")}


def _load_named(storage: Storage, url: str, suite: bool) -> SavedEval:
    saved = _load(storage, normalise(url))
    if saved.is_suite != suite:
        found, wanted = ("one eval", "a suite") if suite else ("a suite", "one eval")
        raise InvalidJob(f"{saved.url} holds {found}, so it can't be the baseline of {wanted}. Name another.")
    if saved.is_of_preview:
        raise InvalidJob(f"The eval at {saved.url} scored a preview, so it can't be a baseline. Name another.")
    if not (suite or saved.is_conclusive):
        raise InvalidJob(f"The eval at {saved.url} was inconclusive, so it can't be a baseline. Name another.")
    return saved


def _load_all(storage: Storage, url: str) -> list[SavedEval]:
    """Load the runs at any depth below a folder, oldest first. A name that starts with ``_`` or ``.`` hides one."""
    files = (entry.url.rpartition("/") for entry in storage.scan(url, enter=_is_visible))
    folders = [folder for folder, _, name in files if name == SUMMARY and is_below(folder, url)]
    found = in_parallel(lambda folder: _load(storage, folder), folders)
    return sorted((each for each in found if not each.is_of_preview), key=lambda each: (each.as_of, each.url))
