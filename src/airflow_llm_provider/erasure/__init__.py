"""Erases rows from all that jobs and evals have written below a folder, and from the caches that they used."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from airflow_llm_provider.checkpoint.batches import Batches
from airflow_llm_provider.checkpoint.destination import COPIES, PLAN, Destination
from airflow_llm_provider.checkpoint.dropping import drop_answers
from airflow_llm_provider.checkpoint.in_use import KeysInUse
from airflow_llm_provider.checkpoint.plan import PART_NAME
from airflow_llm_provider.erasure.results import erase
from airflow_llm_provider.erasure.scores import SCORES, SUMMARY, erase_scores, search_scores
from airflow_llm_provider.erasure.search import Found, search
from airflow_llm_provider.erasure.waiting import caches_of, is_running, keys_to_drop, leave_for_the_job
from airflow_llm_provider.erasure.where import Where
from airflow_llm_provider.errors import InvalidInput, PlanReplaced, ProviderError
from airflow_llm_provider.reporting.report.blanking import blank_reports, reports_of_runs
from airflow_llm_provider.storage import TEMPORARY_NAME, Entry, Storage, normalise
from airflow_llm_provider.threads import in_parallel

__all__ = ["Forgotten", "Where", "forget"]

_NEVER_REACHED = (
    "Tables that the results were published to, and copies of the results outside the folder.",
    "Old versions of files, if the bucket or the disk keeps them, and backups.",
    "Tasks' logs and XComs, which may show a row in a preview or an error, and whatever a hosted service keeps.",
)
_OLD_ANSWERS = (
    "Answers that an earlier release cached for an earlier prompt. They name no row, and stay until they expire."
)
# A file that is being written gets its name well within this time.
_WRITING_SECONDS = 2


@dataclass
class Forgotten:
    """What was erased, or in a dry run what would be."""

    #: The number of rows in each destination and eval that has any.
    rows: dict[str, int] = field(default_factory=dict)
    calls: int = 0
    cached_answers: int = 0
    #: Where such rows may still be, and what to do about it. All of these are sentences.
    not_erased: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    beyond_reach: list[str] = field(default_factory=list)

    def check(self) -> None:
        if self.not_erased:
            raise ProviderError(f"Such rows may be left in {len(self.not_erased):,} place(s). {self.not_erased[0]}")

    def describe(self, *, dry_run: bool) -> str:
        amounts = [f"{rows:,} row(s) in {url}" for url, rows in self.rows.items()]
        amounts += [f"{self.calls:,} saved call(s)"] * bool(self.calls)
        amounts += [f"{self.cached_answers:,} cached answer(s)"] * bool(self.cached_answers)
        lists = {
            "This would erase" if dry_run else "Erased": amounts or ["Nothing, since no row matches."],
            "Could not be erased" if not dry_run else "It could not erase": self.not_erased,
            "Notes": self.notes,
            "Beyond its reach": self.beyond_reach,
        }
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in lists.items() if lines)


def forget(storage: Storage, folder: str, where: Where, caches: Iterable[str] = (), *, dry_run: bool) -> Forgotten:
    """Erase the matching rows. Each step can be repeated, and what shows where a row is goes only after its traces.

    :param caches: Further answer caches, besides those below the folder and those that its destinations name.
    """
    folder, outcome, in_use = normalise(folder), Forgotten(), KeysInUse()
    below = _Listing(storage, folder)
    destinations = {url: Destination(storage, url) for url in below.destinations}
    checks = () if dry_run else zip(destinations, in_parallel(is_running, destinations.values()), strict=True)
    running = {url for url, is_at_work in checks if is_at_work}
    all_found = [search(storage, one, where, in_use) for url, one in destinations.items() if url not in running]
    scored = list(filter(None, in_parallel(lambda url: search_scores(storage, url, where), below.scores, 4)))
    lacking = [one.url for one in all_found if one.lacks_columns]
    lacking += [one.url for one in scored if one.rows is None]
    if not running and len(lacking) == len(all_found) + len(scored):
        raise InvalidInput(
            f"No destination or eval below {folder} has the column(s) {', '.join(where.hashes)}. Check the names."
        )
    outcome.rows = {one.url: one.rows for one in all_found if one.rows}
    outcome.rows |= {one.url: len(one.rows) for one in scored if one.rows}

    keys, outcome.calls = keys_to_drop(storage, all_found, in_use)
    under_way = {one.url for one in all_found if not (one.is_finished or one.rows)}
    spared = running | under_way | set(lacking)

    def unwanted(key: bytes, origin: str | None) -> bool:
        """An answer that no stored row uses any more, as one to an earlier prompt, can't be told from the rows' own."""
        is_from_here = origin is not None and f"{origin}/".startswith(f"{folder}/") and origin not in spared
        return key in keys or (is_from_here and key not in in_use)

    named = in_parallel(caches_of, (one for url, one in destinations.items() if url not in lacking))
    all_caches = sorted(below.caches.union(map(normalise, caches), *named))
    outcome.cached_answers = sum(len(drop_answers(storage, url, unwanted, dry_run=dry_run)) for url in all_caches)
    if not dry_run:
        _remove_half_written(storage, [folder, *all_caches])
        erase_scores(storage, scored, below.summaries, where)
        # A task's report lies in its first job's destination, and shows the rows of all.
        for url in destinations.keys() - running if any(one.rows for one in all_found) else ():
            blank_reports(destinations[url], reports_of_runs(destinations[url]), only_of_several_jobs=True)
        for found in sorted(all_found, key=lambda one: not one.needed_source):
            if not _erase_unless_running(storage, found, where, in_use):
                running.add(found.url)
        for url in running:
            leave_for_the_job(Destination(storage, url), where)

    outcome.not_erased = list(_not_erased(storage, all_found, running))
    outcome.notes = list(_notes(all_found, lacking, where))
    is_old = all_caches and any(one.count and one.has_unknown_keys and one.is_finished for one in all_found)
    outcome.beyond_reach = [*dict.fromkeys(_sources(all_found)), *[_OLD_ANSWERS] * bool(is_old), *_NEVER_REACHED]
    return outcome


class _Listing:
    """The folders below a folder that hold something of ours."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.scores, self.summaries, self.caches, planned = list[str](), list[str](), set[str](), set[str]()
        for entry in storage.scan(folder):
            url, _, name = entry.url.rpartition("/")
            if name == PLAN or PART_NAME.fullmatch(name):
                planned.add(url)
            elif f"/{COPIES}/" in entry.url:  # A query is copied before the plan is written.
                planned.add(entry.url.rpartition(f"/{COPIES}/")[0])
            elif name in (SCORES, SUMMARY):
                (self.scores if name == SCORES else self.summaries).append(url)
            elif name.endswith(".answers") and not url.endswith("/_calls"):
                self.caches.add(url)
        self.destinations = sorted(planned)
        if not (planned or self.scores):
            raise InvalidInput(f"No job or eval has written below {folder}. Check the path.")


def _erase_unless_running(storage: Storage, found: Found, where: Where, in_use: KeysInUse) -> bool:
    """Return False if a run has begun in the destination since it was searched."""
    destination = Destination(storage, found.url)
    try:
        if found.plan:
            destination.join(found.plan.id)
        if not found.is_finished and (found.rows or found.unsearched):
            leave_for_the_job(destination, where)
        erase(storage, destination, found, where, in_use)
        destination.check_plan()
    except PlanReplaced:
        return False
    return True


def _remove_half_written(storage: Storage, folders: Sequence[str]) -> None:
    """Remove the half files that killed writers have left on a disk. One that is being written soon changes."""

    def listed() -> set[Entry]:
        return {entry for url in folders for entry in storage.scan(url) if TEMPORARY_NAME.search(entry.url)}

    if before := listed():
        time.sleep(_WRITING_SECONDS)
        for entry in before & listed():
            storage.delete(entry.url)


def _not_erased(storage: Storage, all_found: Sequence[Found], running: set[str]) -> Iterator[str]:
    for url in sorted(running):
        yield f"A job is running in {url}. It erases the rows as it finishes. Run this again once it has ended."
    for found in all_found:
        if names := found.unsearched:
            yield (
                f"The results of {len(names):,} part(s) in {found.url} can't be searched, such as {names[0]}. They are "
                "damaged, or don't hold the columns while the source is no longer as it was. Run the job to its end, "
                "and then this again. If the source is gone, name a column that the results have, or delete them."
            )
        if found.has_strays:
            yield (
                f"{found.url} has answers of a cancelled batch or of a source that has changed, and nothing says yet "
                "whose they are. Run the job to its end, and then this again. If the job is no longer wanted, delete "
                "its _calls folder."
            )
        may_hold_rows = not found.is_finished and any((found.rows, found.in_shards, found.unsearched, found.has_unread))
        if may_hold_rows and any(batch.state != "deleted" for batch in Batches(Destination(storage, found.url)).all):
            yield f"A service still holds batches of {found.url}. Run `airflow-llm cancel` there, and then this again."


def _notes(all_found: Sequence[Found], lacking: Sequence[str], where: Where) -> Iterator[str]:
    for url in lacking:
        yield f"{url} wasn't searched, since it lacks the column(s) {', '.join(where.hashes)}."
    for found in all_found:
        plan = found.plan
        if plan and found.count and found.has_unknown_keys and "steps" in plan.prompt and found.is_finished:
            yield (
                f"An earlier release made {found.url}, and didn't record which row made which call, so all its calls "
                "go. Its other results stay. A rerun there needs overwrite=True, and pays for those calls again."
            )
        if plan and found.rows and not (found.is_finished or plan.format_version > 2):
            yield f"An earlier release began {found.url}, and didn't record its answer_cache. If it has one, name it."


def _sources(all_found: Sequence[Found]) -> Iterator[str]:
    erased = {found.url for found in all_found}
    for found in all_found:
        if not (found.plan and found.in_shards):
            continue
        urls = [shard.url for shard in found.plan.shards if shard.name in found.in_shards]
        urls = [url for url in urls if url.rpartition("/")[0] not in erased]
        if found.plan.pin or urls:
            more = f" and {len(urls) - 1:,} more file(s)" if urls[1:] else ""
            source = found.plan.pin.table if found.plan.pin else urls[0] + more
            yield f"The source, {source}. Unless the rows go there too, a new job asks them again."
