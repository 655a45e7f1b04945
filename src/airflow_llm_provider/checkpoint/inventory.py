"""The one inventory of a destination. Planning, working, the report, the estimate and ``status`` all read it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from airflow_llm_provider.checkpoint.counts import Counts, total
from airflow_llm_provider.checkpoint.destination import CALLS, MANIFEST, PLAN, SUCCESS, Destination, Footer, accepted
from airflow_llm_provider.checkpoint.journal import JournalEntry, decode_answers, read_journal
from airflow_llm_provider.checkpoint.plan import Part, Plan, Provenance
from airflow_llm_provider.checkpoint.row_keys import is_erased
from airflow_llm_provider.scratch import Kept, Scratch, disk_room
from airflow_llm_provider.types import TRANSIENT_KINDS, Answer


@dataclass(frozen=True, slots=True)
class Saved:
    """Some of a part's results: its Parquet file, or one entry of the journal."""

    name: str
    provenance: Provenance
    #: An entry's encoded results, which wait on the worker's disk. A Parquet file is read when it is needed.
    entry: Kept | None = None
    reused: bool = False


@dataclass
class PartResults:
    """One part's results, from all tries together, by their output row."""

    answers: dict[int, Answer] = field(default_factory=dict)
    #: The rows whose answers were carried over from results that the plan replaces.
    reused: set[int] = field(default_factory=set)
    #: What the results were made from.
    provenances: set[Provenance] = field(default_factory=set)


def is_settled(error_kind: str, provenance: Provenance, engine_stamp: str) -> bool:
    """Say whether an error stands, because asking an engine with this stamp again wouldn't mend it."""
    return error_kind not in TRANSIENT_KINDS and provenance.engine_stamp == engine_stamp


class Inventory:
    """Making one lists the destination, and reads the parts' footers and the journal. All of this blocks.

    :param wanted: Says which parts to look at, by their names. A group's worker needs only its own.
    :param with_journal: Whether to read the journal at all.
    :param empty: Takes the destination for an empty one, as a preview does.
    """

    def __init__(
        self,
        destination: Destination,
        wanted: Callable[[str], bool] = lambda name: True,
        *,
        with_journal: bool = True,
        empty: bool = False,
    ) -> None:
        self.destination, self.files = destination, {} if empty else destination.files()
        self.footers = destination.footers({name: entry for name, entry in self.files.items() if wanted(name)})
        self.has_calls = any(name.startswith(f"{CALLS}/") for name in self.files)
        self._saved: dict[str, list[Saved]] = defaultdict(list)
        self._scratch, self._one_copy = Scratch(bool(disk_room())), dict[Provenance, Provenance]()
        for name, footer in self.footers.items():
            if footer:
                self._saved[name].append(Saved(name, footer.provenance))
        self._journal: dict[str, list[tuple[str, Provenance]]] = {}
        for file, entries in read_journal(destination, self.files if with_journal else ()):
            self._journal[file] = [(name, self._shared(entry.provenance)) for name, entry in entries.items()]
            for name in filter(wanted, entries):
                self.add(name, entries[name])

    def add(self, name: str, entry: JournalEntry) -> None:
        """Count an entry in, whether the journal has it already or a run would write it."""
        kept = self._scratch.keep(bytes(entry.answers))
        self._saved[name].append(Saved(name, self._shared(entry.provenance), kept, entry.reused))

    def __iter__(self) -> Iterator[Saved]:
        return (saved for name in sorted(self._saved) for saved in self._saved[name])

    @functools.cached_property
    def plan(self) -> Plan | None:
        """The plan that the destination has now."""
        return self.destination.read_plan() if PLAN in self.files else None

    @functools.cached_property
    def paid(self) -> list[Saved]:
        """The work that was paid for: one of each provenance that holds an answer, and is right under ``plan``."""
        found: dict[tuple[str, Provenance], Saved] = {}
        for saved in self:
            is_right = self.plan and self.plan.accepts(saved.name, saved.provenance)
            if is_right and (saved.name, saved.provenance) not in found and self._has_answer(saved):
                found[saved.name, saved.provenance] = saved
        return list(found.values())

    @property
    def is_finished(self) -> bool:
        # A run withdraws _SUCCESS just before it writes its own plan, and may have been killed in between.
        return SUCCESS in self.files or bool(MANIFEST in self.files and self.plan and not self.pending(self.plan))

    def right_parts(self, plan: Plan) -> dict[str, Footer]:
        return accepted(plan, self.footers)

    def final_parts(self, plan: Plan) -> dict[str, Footer]:
        """Return the footers of the parts that are right, and hold no error that asking again could mend."""
        return {
            name: footer
            for name, footer in self.right_parts(plan).items()
            if all(is_settled(kind, footer.provenance, plan.engine_stamp) for kind in footer.counts.errors)
        }

    def pending(self, plan: Plan) -> list[Part]:
        """Return the parts that must be made, or mended."""
        final = self.final_parts(plan)
        return [part for name, part in plan.parts.items() if name not in final]

    def journal_needs(self, plan: Plan) -> dict[str, set[str]]:
        """Name the journal's files, each with the parts that still need it."""
        final = self.final_parts(plan)
        return {
            file: {name for name, provenance in entries if name not in final and plan.accepts(name, provenance)}
            for file, entries in self._journal.items()
        }

    def read(self, saved: Saved, fields: Mapping[str, str] = {}) -> dict[int, Answer]:
        """Return the results by their output row. A part of format 1 doesn't say which ``fields`` its columns hold."""
        if saved.entry:
            return decode_answers(saved.entry.read())
        provenance, answers = self.destination.read_answers(saved.name, fields) or (None, [])
        return dict(enumerate(answers)) if provenance == saved.provenance else {}

    def results(
        self,
        name: str,
        is_right: Callable[[Provenance], bool],
        engine_stamp: str | None,
        fields: Mapping[str, str] = {},
    ) -> PartResults:
        """Join what all tries have saved of a part. Where they left a row an error and an answer, the answer counts.

        :param engine_stamp: Errors that this engine might mend are left out. With None, all are there.
        """
        found = PartResults()
        for saved in (saved for saved in self._saved.get(name, ()) if is_right(saved.provenance)):
            found.provenances.add(saved.provenance)
            for number, answer in self.read(saved, fields).items():
                if answer.error and engine_stamp and not is_settled(answer.error.kind, saved.provenance, engine_stamp):
                    continue
                if (
                    not (present := found.answers.get(number))
                    or (present.error and not answer.error)
                    or is_erased(answer)
                ):
                    found.answers[number] = answer
                    if saved.reused:
                        found.reused.add(number)
        return found

    def only_in_journal(self, plan: Plan, *, settled: bool) -> Iterator[tuple[Part, dict[int, Answer]]]:
        """Yield the results of the parts that have no right file yet, with all errors or the ``settled`` ones."""
        right, engine_stamp = self.right_parts(plan), plan.engine_stamp if settled else None
        for name in sorted(self._saved.keys() & plan.parts.keys() - right.keys()):
            yield plan.parts[name], self.results(name, functools.partial(plan.accepts, name), engine_stamp).answers

    def count(self, plan: Plan) -> tuple[Counts, Counts]:
        """Count the rows that are right under the plan: those in parts, and those that only the journal has."""
        in_journal = Counts()
        for part, answers in self.only_in_journal(plan, settled=True):
            for number, answer in answers.items():
                in_journal.count(answer, part.shard.name, part.start + number // plan.samples)
        return total(footer.counts for footer in self.right_parts(plan).values()), in_journal

    def _has_answer(self, saved: Saved) -> bool:
        if not saved.entry and (footer := self.footers[saved.name]):
            return footer.counts.answered > 0
        return any(answer.error is None for answer in self.read(saved).values())

    def _shared(self, provenance: Provenance) -> Provenance:
        """Return one copy of each provenance, since a journal may have a hundred thousand entries."""
        return self._one_copy.setdefault(provenance, provenance)
