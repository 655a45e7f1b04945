"""Adds up every try below a folder, for ``airflow-llm cost``."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, date
from typing import Any

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.destination import MANIFEST, Destination
from airflow_llm_provider.checkpoint.paid import cost_of, money, paid_by
from airflow_llm_provider.checkpoint.tries import RUNS, Try, is_try, read_try, try_of_manifest
from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import in_parallel

log = logging.getLogger(__name__)

_NO_DAG = "(no Dag)"
GROUPS: dict[str, Callable[[Try], str]] = {
    "dag": lambda one: one.dag_id or _NO_DAG,
    "task": lambda one: f"{one.dag_id}.{one.task_id}" if one.dag_id else _NO_DAG,
    "model": lambda one: one.model or "(unknown)",
    "day": lambda one: _day(one).isoformat(),
}


def tries_below(storage: Storage, folder: str) -> list[Try]:
    """Read the record of every try below a folder. One that was copied with its destination counts once."""
    names, finished = defaultdict[str, list[str]](list), set[str]()
    for entry in storage.scan(folder):
        url, _, rest = entry.url.rpartition(f"/{RUNS}/")
        if url and is_try(name := f"{RUNS}/{rest}"):
            names[url].append(name)
        elif entry.url.endswith(f"/{MANIFEST}"):
            finished.add(entry.url.removesuffix(f"/{MANIFEST}"))
    if not (names or finished):
        raise InvalidInput(f"No job has run below {folder}. Check the path.")
    found = in_parallel(lambda url: list(_tries(Destination(storage, url), names[url])), sorted({*names, *finished}))
    return list({(one.run_id, one.id): one for tries in found for one in tries}.values())


def _tries(destination: Destination, names: Sequence[str]) -> Iterator[Try]:
    yield from try_of_manifest(destination)
    model = None
    for name in names:
        if not (one := read_try(destination, name)):
            log.warning("%s/%s is damaged, so that try isn't counted.", destination.url, name)
        elif one.model:
            yield one
        else:  # Format 2 has the model only in the plan.
            plan = None if model else destination.read_plan()
            model = plan.fingerprint["engine"].get("model") if plan else model
            yield replace(one, model=model)


def add_up(tries: Sequence[Try], by: str, since: date | None = None, until: date | None = None) -> dict[str, Any]:
    """Return the figures as JSON values. A try belongs to the day, in UTC, on which it began."""
    tries = [one for one in tries if (since or date.min) <= _day(one) <= (until or date.max)]
    groups = defaultdict(list)
    for one in tries:
        groups[GROUPS[by](one)].append(one)
    in_batches = [one for one in tries if one.through_batch]
    discounts = [
        cost_of(one.stats.billed, price) * price.batch_discount
        for one in in_batches
        if (price := one.price) and price.batch_discount
    ]
    return {
        "total": paid_by(tries).as_json(),
        "groups": {name: paid_by(groups[name]).as_json() for name in sorted(groups)},
        "tries": len(tries),
        "tries_without_end": sum(one.state == "running" for one in tries),
        "tries_without_price": sum(one.price is None for one in tries),
        "saved": {
            "cache": _saved_by_cache(tries),
            "batch_api": {
                "tokens": paid_by(in_batches).tokens,
                "cost": round(sum(discounts), 9) if discounts else None,
            },
        },
    }


def _saved_by_cache(tries: Sequence[Try]) -> dict[str, Any]:
    """Value the cache's answers as if they had been asked for, at the pace that their model has had."""
    seconds, tokens = defaultdict[str | None, float](float), defaultdict[str | None, int](int)
    for one in tries:
        if one.stats.accelerator_seconds:
            seconds[one.model] += min(one.stats.accelerator_seconds, one.stats.run_seconds * one.stats.accelerators)
            tokens[one.model] += one.stats.billed.tokens
    # The try after one that broke off finds many of the same answers in the cache again.
    ended = [one for one in tries if one.state in ("finished", "paused")]
    costs = [
        cost_of(saved, one.price, one.through_batch)
        + saved.tokens * seconds[one.model] / max(1, tokens[one.model]) / 3600 * one.price.accelerator_hour
        for one in ended
        for saved in [one.stats.from_cache]
        if one.price
    ]
    return {
        "rows": sum(one.stats.reused for one in ended),
        "tokens": sum(one.stats.from_cache.tokens for one in ended),
        "cost": round(sum(costs), 9) if costs else None,
    }


def describe_cost(figures: dict[str, Any], by: str) -> str:
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "prompt_tokens": ("Prompt tokens", "{:,}".format),
        "cached_tokens": ("of them cached", "{:,}".format),
        "completion_tokens": ("Completion tokens", "{:,}".format),
        "audio_seconds": ("Audio minutes", lambda seconds: f"{seconds / 60:,.1f}"),
        "accelerator_hours": ("Accelerator-hours", "{:,.3f}".format),
        "cost": ("Cost", money),
    }
    shown = {name: column for name, column in columns.items() if figures["total"][name] or name == "cost"}
    rows = [[by.capitalize(), *(title for title, _ in shown.values())]]
    for group, paid in [*figures["groups"].items(), ("Total", figures["total"])]:
        rows.append(
            [group, *("no price" if paid[name] is None else say(paid[name]) for name, (_, say) in shown.items())]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join([*lines, "", *_remarks(figures)])


def _remarks(figures: dict[str, Any]) -> Iterator[str]:
    cache, batches = figures["saved"]["cache"], figures["saved"]["batch_api"]
    yield f"Tries: {figures['tries']:,}."
    if count := figures["tries_without_end"]:
        yield f"Killed, or still running: {count:,}. Each counts up to its last record."
    if (count := figures["tries_without_price"]) and figures["total"]["cost"] is not None:
        yield f"Without a price: {count:,}. Their tokens and hours are counted, and their cost is missing."
    if cache["rows"] or cache["tokens"]:
        worth = f", worth about {money(cache['cost'])}" if cache["cost"] else ""
        saved = f" The cache saved {cache['tokens']:,} tokens{worth}." if cache["tokens"] else ""
        yield f"Rows that reused a stored answer: {cache['rows']:,}.{saved}"
    if batches["tokens"]:
        saved = f"saved {money(batches['cost'])}" if batches["cost"] else "has no batch_discount in its price"
        yield f"The batch API answered {batches['tokens']:,} tokens, and {saved}."


def _day(one: Try) -> date:
    return one.started_at.astimezone(UTC).date()
