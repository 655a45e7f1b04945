"""A job that isn't finished may yet write the rows again. So an erasure waits in its destination for the last step."""

import logging
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from airflow_llm_provider.checkpoint.destination import CALLS, MANIFEST, Destination
from airflow_llm_provider.checkpoint.dropping import drop_answers
from airflow_llm_provider.checkpoint.erased import Erasure, read_erasures, write_erasure
from airflow_llm_provider.checkpoint.in_use import KeysInUse
from airflow_llm_provider.checkpoint.journal import save_interval
from airflow_llm_provider.checkpoint.tries import Try, TryReader, read_tries
from airflow_llm_provider.erasure.results import erase, unwanted_calls
from airflow_llm_provider.erasure.search import Found, search
from airflow_llm_provider.erasure.where import Where
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.storage import Storage, join

log = logging.getLogger(__name__)

# Machines' clocks may differ by this much. A try that missed three saves in a row is taken for dead.
_CLOCK_SECONDS, _MISSED_SAVES = 120, 3


def is_running(destination: Destination) -> bool:
    """Say whether a try is at work. A killed one looks the same at first, so this watches for its next record."""
    reader, deadline = TryReader(destination), time.monotonic() + _MISSED_SAVES * save_interval()
    before = reader.read()
    if not any(_may_be_running(one) for one in {one.worker: one for one in before}.values()):
        return False
    while time.monotonic() < deadline:
        time.sleep(0.25)
        if reader.read() != before:
            return True
    return False


def _may_be_running(one: Try) -> bool:
    return one.state == "running" and (datetime.now(UTC) - one.saved_at).total_seconds() < _CLOCK_SECONDS


def leave_for_the_job(destination: Destination, where: Where) -> None:
    if not any(erasure.where == where.hashes for erasure in read_erasures(destination).values()):
        write_erasure(destination, Erasure(where=where.hashes))


def caches_of(destination: Destination) -> set[str]:
    """Name the caches that a destination's jobs have used. Format 2 names only the last, once it has finished."""
    last = (destination.read_json(MANIFEST, dict[str, Any]) or {}).get("job", {}).get("answer_cache")
    return set(filter(None, [last, *(one.answer_cache for one in read_tries(destination))]))


def keys_to_drop(storage: Storage, all_found: Iterable[Found], in_use: KeysInUse) -> tuple[set[bytes], int]:
    """Return the keys under which a cache may hold the rows' answers, and the number of calls that go with them."""
    keys, calls = set[bytes](), 0
    for found in (found for found in all_found if found.rows):
        of_calls = drop_answers(storage, join(found.url, CALLS), unwanted_calls(found, in_use), dry_run=True)
        keys, calls = keys | found.keys | of_calls, calls + len(of_calls)
    return {key for key in keys if key not in in_use}, calls


def erase_what_waits(planned: PlannedJob, files: Iterable[str]) -> bool:
    """Carry out the erasures that wait in a destination whose parts are all written. Return whether rows went."""
    destination, storage, has_erased = planned.destination, planned.outputs, False
    shards = {(shard.name, shard.rows) for shard in planned.plan.shards}
    for name, erasure in read_erasures(destination, files).items():
        if erasure.where:
            found = search(storage, destination, where := Where(erasure.where), in_use := KeysInUse())
            found.is_finished = True
            keys, _ = keys_to_drop(storage, [found], in_use)
            for cache in caches_of(destination) if keys else ():
                drop_answers(storage, cache, lambda key, _: key in keys)  # noqa: B023
            erase(storage, destination, found, where, in_use)
            if found.count:
                has_erased = True
                log.info("%s row(s) were erased from %s, as `forget` had asked.", f"{found.count:,}", found.url)
            if found.unsearched:
                log.warning(
                    "Some results in %s can't be searched for the rows that `forget` named. Run it again.", found.url
                )
        if not any((shard, rows) in shards for shard, rows, _ in erasure.shards):
            destination.delete([name])
    return has_erased
