"""Carries answers over from the results that a new plan replaces, so that only changed rows are asked again."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from airflow_llm_provider.checkpoint.grouping import groups_of_size
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.journal import JournalEntry, encode_answers
from airflow_llm_provider.checkpoint.lookup import KeyIndex, LocalTable, answer_table
from airflow_llm_provider.checkpoint.reuse import follow_up_key, stored_key
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning.planned import PlannedJob
from airflow_llm_provider.planning.replay import checked_again
from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.types import Answer

_TABLE_BYTES = 16 << 20


def carry_over(planned: PlannedJob, inventory: Inventory) -> Iterator[tuple[str, JournalEntry]]:
    """Yield entries for the journal, with the replaced results that are still right, wherever their rows are now."""
    for saved in planned.confirmed:
        assert saved.entry
        yield saved.name, JournalEntry(saved.provenance, msgspec.Raw(saved.entry.read()), reused=True)
    confirmed = {saved.name for saved in planned.confirmed}
    parts = [part for part in planned.pending if part.name not in confirmed]
    if not (parts and planned.replaces_answers and (replaced := _ReplacedAnswers(planned, inventory, confirmed))):
        return
    plan, mode, reuse = planned.plan, planned.new_mode(), planned.reuse(None)
    follows_up = bool(planned.job.ask_again or planned.job.truncate_column)
    before = inventory.plan.fingerprint if inventory.plan else {}
    more_patient = _is_more_patient(plan.fingerprint, before)
    for rendered in planned.render(parts, mode):
        answers = {}
        for number, row in enumerate(rendered.rows):
            if not (isinstance(row, Prepared) and row.direct):
                continue
            request, key = row.requests[0], reuse.key(row.requests, number % plan.samples)
            followed, shared = follow_up_key(key, plan.fingerprint) if follows_up else b"", request.deterministic
            if followed and (stored := replaced.take(followed, shared=shared)):
                result = checked_again(mode, stored)
            elif more_patient and (stored := replaced.take(follow_up_key(key, before), shared=shared)):
                result = mode.result_of(replace(stored, key=followed))
            elif stored := replaced.take(stored_key(key), shared=shared):
                if not (result := mode.result_of(stored)) and planned.writes:  # The row will go on from this reply.
                    reuse.add_call(request, key, plan.row_id(rendered.part, number), stored)
            else:
                continue
            if result:
                answers[number] = result
        if reuse.calls:
            reuse.calls.save()
        if answers:
            entry = JournalEntry(planned.provenance(rendered), msgspec.Raw(encode_answers(answers)), reused=True)
            yield rendered.part.name, entry


def _is_more_patient(now: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
    """Say whether ``ask_again`` has only been given more room, so that an answer which it had mended stays the same."""
    if not (new := now.get("ask_again")) or not (old := before.get("ask_again")):
        return False
    most = now["sampling"].get("max_tokens", 0)
    old_sampling, new_sampling = ({"max_tokens": most, **one.get("sampling", {})} for one in (old, new))
    old_when, new_when = (set(one.get("when", ("length", "invalid_output"))) for one in (old, new))
    return (
        old_sampling.pop("max_tokens") <= new_sampling.pop("max_tokens")
        and old_sampling == new_sampling
        and old_when <= new_when
        and old.get("times", 1) <= new.get("times", 1)
        and now.get("truncate_column") == before.get("truncate_column")
    )


class _ReplacedAnswers:
    """The answers in the destination that the plan doesn't accept, by their keys."""

    def __init__(self, planned: PlannedJob, inventory: Inventory, confirmed: set[str]) -> None:
        scratch = Scratch(bool(disk_room()))
        self._index, self._tables = KeyIndex(scratch), list[LocalTable]()
        #: For each table, a flag for each row whose answer has been taken.
        self._taken: list[bytearray] = []
        pairs = _replaced(planned, inventory, confirmed)
        for some, _ in groups_of_size(_TABLE_BYTES, pairs, lambda pair: len(pair[1]) + 150):
            table = answer_table(some)
            self._index.add(table["key"])
            self._tables.append(LocalTable(table, scratch))
            self._taken.append(bytearray(len(some)))
        self._index.sort()

    def __bool__(self) -> bool:
        return bool(self._tables)

    def take(self, key: bytes, *, shared: bool) -> Answer | None:
        """Return an answer with this key. One that isn't ``shared``, because it was sampled, is given only once."""
        for table, row in self._index.places(key):
            if (shared or not self._taken[table][row]) and (answer := self._tables[table].read(row, key)):
                self._taken[table][row] = 1
                return answer
        return None


def _replaced(planned: PlannedJob, inventory: Inventory, confirmed: set[str]) -> Iterator[tuple[bytes, bytes]]:
    plan = planned.plan
    for name, provenance in dict.fromkeys((saved.name, saved.provenance) for saved in inventory):
        if name in confirmed or plan.accepts(name, provenance):
            continue
        same_engine = provenance.engine_stamp == plan.engine_stamp
        for answer in inventory.results(name, provenance.__eq__, None).answers.values():
            # Other errors cost nothing to get again, and the change of the job may have mended them. How much of a
            # long row fits depends on the engine's options.
            is_worth_keeping = not answer.error or (answer.error.kind == "invalid_output" and same_engine)
            if answer.key and is_worth_keeping and (same_engine or not answer.input_truncated):
                yield answer.key, msgspec.msgpack.encode(replace(answer, cached_tokens=None))
