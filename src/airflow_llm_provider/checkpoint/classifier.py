"""The one place that says whether a row is paid for. A worker, ``check`` and the estimate all ask here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.inventory import Inventory, PartResults
from airflow_llm_provider.checkpoint.plan import Part, Plan, Provenance
from airflow_llm_provider.checkpoint.reuse import Reuse, other_key, stored_key
from airflow_llm_provider.modes.base import Mode, Prepared
from airflow_llm_provider.types import Answer


@dataclass
class Classified:
    """Some of a part's output rows, by what a run would do with them."""

    #: The rows that have their result without the engine.
    results: dict[int, Answer] = field(default_factory=dict)
    #: How many of those needed no request, and how many have an answer from the cache or from replaced results.
    unasked: int = 0
    reused: int = 0
    #: The rows that must be asked, each with its number and its key. One may go on from a stored reply.
    unanswered: list[tuple[int, Prepared, bytes]] = field(default_factory=list)


@dataclass(frozen=True)
class Classifier:
    """All of this blocks."""

    inventory: Inventory
    plan: Plan
    mode: Mode
    reuse: Reuse
    #: The result columns that hold a field of ``Answer``.
    fields: Mapping[str, str]

    def earlier(self, part: Part, digest: str) -> PartResults:
        """Return what earlier tries have saved for exactly these rows and requests."""

        def is_right(provenance: Provenance) -> bool:
            return provenance.digest == digest and self.plan.accepts(part.name, provenance)

        return self.inventory.results(part.name, is_right, self.plan.engine_stamp, self.fields)

    def classify(self, part: Part, rows: Sequence[Prepared | Answer], start: int, earlier: PartResults) -> Classified:
        """Classify the part's output rows from ``start`` on."""
        found, samples, key_of = Classified(), self.plan.samples, self.reuse.key
        for number, row in enumerate(rows, start):
            if saved := earlier.answers.get(number):
                found.results[number] = saved
                found.reused += number in earlier.reused
            elif isinstance(row, Answer):
                found.results[number] = row
                found.unasked += 1
            else:
                found.unanswered.append((number, row, key_of(row.requests, number % samples)))
        if self.reuse.cache or self.inventory.has_calls:
            self._look_up(part, found)
        return found

    def _look_up(self, part: Part, found: Classified) -> None:
        direct = [(number, row, key) for number, row, key in found.unanswered if row.direct]
        wanted = ((row.requests[0], key, self.plan.row_id(part, number)) for number, row, key in direct)
        replies = dict(zip((number for number, _, _ in direct), self.reuse.find_first(wanted), strict=True))
        unanswered, found.unanswered = found.unanswered, []
        for number, row, key in unanswered:
            if (reply := replies.get(number)) and (result := self.mode.result_of(reply)):
                self.reuse.adopt(row.requests[0], key, result)
                found.results[number] = replace(result, key=stored_key(key), used=other_key(key), origin=None)
                found.reused += 1
            else:
                found.unanswered.append((number, replace(row, reply=reply) if reply else row, key))
