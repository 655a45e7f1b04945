"""Holds stored results that no stamp vouches for against today's job, and refuses to drop paid work unasked."""

import asyncio
import dataclasses
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from functools import partial

import msgspec

from airflow_llm_provider.checkpoint.erased import read_erasures, shards_without_erased_rows, with_rows_left_out
from airflow_llm_provider.checkpoint.inventory import Inventory, PartResults, Saved
from airflow_llm_provider.checkpoint.journal import encode_answers
from airflow_llm_provider.checkpoint.plan import Part, Plan
from airflow_llm_provider.errors import WouldMixResults
from airflow_llm_provider.job import Job
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.planning.difference import describe_row
from airflow_llm_provider.planning.fingerprint import FUNCTION, differences
from airflow_llm_provider.planning.listing import is_result_part
from airflow_llm_provider.planning.planned import PlannedJob
from airflow_llm_provider.planning.reading import RenderedPart
from airflow_llm_provider.planning.replay import NewRequest, Replay
from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 64


def confirm_or_refuse(planned: PlannedJob, inventory: Inventory, caches: Caches) -> PlannedJob:
    """Return the job with the results that have proved right, unless others differ and ``overwrite`` forbids that."""
    if not (inventory.plan and inventory.paid):
        return planned
    recheck = Recheck(planned, inventory, inventory.plan, caches)
    recheck.compare(saved for saved in inventory.paid if not planned.plan.accepts(saved.name, saved.provenance))
    # Erased rows may leave the source with no overwrite, since the other rows' answers are carried over by their keys.
    erasures = read_erasures(inventory.destination, inventory.files) if inventory.plan.reading > 1 else {}
    expected = shards_without_erased_rows(erasures, inventory.plan, planned.plan)
    of_inputs = [change for shard, change in recheck.of_inputs.items() if shard not in expected]
    refuse_unless_allowed(planned.job, recheck.of_job, of_inputs, recheck.notes)
    plan = with_rows_left_out(planned.plan, expected) if planned.job.steps else planned.plan
    return dataclasses.replace(planned, plan=plan, confirmed=recheck.confirmed)


def refuse_unless_allowed(
    job: Job, of_job: Sequence[str], of_inputs: Sequence[str] = (), notes: Sequence[str] = ()
) -> None:
    if not (changes := [*of_job, *of_inputs]):
        return
    listed = "".join(f"\n  - {change}" for change in changes[:10])
    listed += f"\n  - and {len(changes) - 10:,} more" if changes[10:] else ""
    listed += "".join(f"\n{note}" for note in notes)
    if job.overwrite is True or (job.overwrite == "inputs" and not of_job):
        log.info("Some results in %s will be replaced or removed, as overwrite allows:%s", job.folder, listed)
        return
    allow = "overwrite=True" if of_job else 'overwrite="inputs"'
    raise WouldMixResults(
        f"{job.folder} holds results that this run would make differently:{listed}\n"
        f"Nothing was changed. Use another destination, or set {allow} to redo what differs."
    )


class Recheck:
    """Compares results that were right under the ``old`` plan with what the planned job would make. This blocks."""

    def __init__(self, planned: PlannedJob, inventory: Inventory, old: Plan, caches: Caches | None) -> None:
        self._planned, self._inventory, self._old = planned, inventory, old
        self._replay = Replay(planned, lambda: caches.open(planned.job) if caches else None)
        self._scratch = Scratch(bool(disk_room()))
        #: What has changed in the job, and in each shard.
        self.of_job: list[str] = []
        self.of_inputs = _recounted(old, planned.plan)
        #: What else a message should say, such as one row's difference.
        self.notes: list[str] = []
        self.confirmed: list[Saved] = []

    def compare(self, doubtful: Iterable[Saved]) -> None:
        old, plan = self._old, self._planned.plan
        by_name = {saved.name: saved for saved in doubtful}
        if by_name and old.sealed != plan.sealed:
            pair = (old.sealed, plan.sealed) if plan.formerly else (old.fingerprint, plan.fingerprint)
            self.of_job += differences(*pair)
        elif parts := [plan.parts[name] for name, saved in by_name.items() if self._has_its_rows(saved)]:
            asyncio.run(self._compare_parts(parts))
        if old.reading != plan.reading:
            self.notes.append(
                "An earlier release made these results, and it misread some files that this one reads as written."
            )

    def _has_its_rows(self, saved: Saved) -> bool:
        """Say whether a part is worth comparing row by row. If it isn't, note what has become of its rows."""
        plan, before = self._planned.plan, self._old.parts[saved.name]
        part, shard = plan.parts.get(saved.name), before.shard.name
        if part and (part.start, part.stop) == (before.start, before.stop):
            digest = plan.verified.get(saved.name, saved.provenance.digest)
            # Another job's part is written anew when a retry mends one of its rows.
            if digest.split("-")[0] == saved.provenance.digest.split("-")[0] or is_result_part(part.shard.url):
                return True
        is_there = part or any(one.name == shard for one in plan.shards)
        self.of_inputs.setdefault(
            shard, f"the rows of {shard} have changed" if is_there else f"{shard} is gone from the source"
        )
        return False

    async def _compare_parts(self, parts: Sequence[Part]) -> None:
        if self._planned.job.steps:
            log.info("The steps function may have changed, so finished rows run again on their stored answers.")
        for rendered in self._planned.render(parts, self._replay.mode):
            await self._compare_part(rendered)
            if self.of_job:
                return

    async def _compare_part(self, rendered: RenderedPart) -> None:
        part, planned = rendered.part, self._planned
        provenance = await off_loop(planned.provenance, rendered)  # Files are stamped before they are read.
        is_right = partial(self._old.accepts, part.name)
        stored = self._inventory.results(part.name, is_right, planned.plan.engine_stamp, planned.columns.fields)
        digests = [one.digest.split("-") for one in stored.provenances]
        same_rows = all(digest[0] == rendered.of_rows for digest in digests)
        same_requests = same_rows and all(digest[1] == rendered.of_requests for digest in digests)
        as_before = same_rows if planned.job.steps else same_requests
        gaps, right = set(self._old.parts[part.name].shard.gaps), dict[int, Answer]()
        async for number, row, now in self._replayed(rendered, stored, same_requests):
            saved = stored.answers[number]
            if isinstance(now, NewRequest) and as_before and _was_never_stored(row, saved, stored, self._inventory):
                now = saved
            is_same = isinstance(now, Answer) and _outcome(now, saved) == _outcome(saved, saved)
            # A row that had failed, here or in the job before this one, loses no paid answer.
            if is_same or saved.error or part.start + number // planned.plan.samples in gaps:
                right |= {number: now} if isinstance(now, Answer) else {}
                continue
            if not self.notes:
                self.notes += describe_row(planned, self._replay, rendered, number, saved, now)
            self._note_change(part, row, same_rows, same_requests)
            if self.of_job or not same_requests:
                return
        reads = self._replay.mode.reads()
        provenance = provenance.having_read(None if reads is None else reads.items())
        self.confirmed.append(Saved(part.name, provenance, self._scratch.keep(encode_answers(right)), reused=True))

    async def _replayed(
        self, rendered: RenderedPart, stored: PartResults, same_requests: bool
    ) -> AsyncIterator[tuple[int, Prepared | Answer, Answer | NewRequest]]:
        plan, result = self._planned.plan, partial(self._replay.result, same_requests=same_requests)
        rows = ((number, row) for number, row in enumerate(rendered.rows) if number in stored.answers)
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            results = await asyncio.gather(
                *(
                    result(row, stored.answers[number], plan.row_id(rendered.part, number), number % plan.samples)
                    for number, row in some
                )
            )
            for (number, row), now in zip(some, results, strict=True):
                yield number, row, now

    def _note_change(self, part: Part, row: Prepared | Answer, same_rows: bool, same_requests: bool) -> None:
        job, plan, shard = self._planned.job, self._planned.plan, part.shard.name
        if not same_rows:
            self.of_inputs.setdefault(shard, f"the rows of {shard} have changed")
        elif changed := list(differences(_without_stamps(self._old.prompt), plan.prompt)):
            self.of_job += changed
        elif job.steps:
            self.of_job.append("the steps function makes other requests, or gives other results")
        elif same_requests and isinstance(row, Prepared) and not row.direct:
            self.of_inputs.setdefault(shard, f"a file that a row of {shard} names has changed")
        elif same_requests:
            self.of_job.append("the response_schema's model judges an answer differently")
        elif callable(job.prompt) and self._old.reading == plan.reading:
            self.of_job.append("the prompt function gives other prompts")
        else:
            self.of_inputs.setdefault(shard, f"the rows of {shard} give other prompts")


def _outcome(answer: Answer, saved: Answer) -> tuple[object, ...]:
    """Formats 1 and 2 didn't store what a pydantic model made of a text. It is encoded, as NaN equals nothing."""
    value = None if saved.parsed is None else msgspec.msgpack.encode(answer.parsed)
    return answer.text, answer.finish_reason, answer.error is None, value


def _was_never_stored(row: Prepared | Answer, saved: Answer, stored: PartResults, inventory: Inventory) -> bool:
    """Formats 1 and 2 stored no failed call, and not always what a named file held. Such a row keeps its result."""
    if isinstance(row, Answer) or row.direct or any(one.plan for one in stored.provenances):
        return False
    if not row.requests:
        return bool(saved.error and saved.error.kind != "step_failed")
    return saved.input_truncated or not inventory.has_calls or b'"http' in msgspec.json.encode(row.requests[0].prompt)


def _without_stamps(templates: dict[str, object]) -> dict[str, object]:
    """Formats 1 and 2 kept stamps of the user's code among the templates."""
    found = {name: FUNCTION if name == "steps" else value for name, value in templates.items() if name != "validators"}
    return found | ({"prompt": FUNCTION} if str(found["prompt"]).startswith(f"{FUNCTION} (") else {})


def _recounted(old: Plan, new: Plan) -> dict[str, str]:
    """Describe the shards that haven't changed, but in which another number of rows is found now."""
    before = {(shard.name, shard.stamp): shard.rows for shard in old.shards}
    return {
        shard.name: f"{shard.name} was read as {rows:,} row(s), and is now read as {shard.rows:,}"
        for shard in new.shards
        if (rows := before.get((shard.name, shard.stamp), shard.rows)) != shard.rows
    }
