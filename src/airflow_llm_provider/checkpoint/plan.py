"""The format of ``_plan.json``, which says which job the destination belongs to, and which rows make each part."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.sources.as_written import from_stored, typed_columns
from airflow_llm_provider.sources.base import Pin, Shard

FORMAT_VERSION = 1
#: The version of the plan, the parts' footers and the journal.
RESULTS_VERSION = 3
#: Raise this whenever a file that was read before would now give other rows, or a row another prompt.
READING_VERSION = 2
PART_NAME = re.compile(r"part-(\d{8})-\d{6}\.parquet")
#: It stands for the stamp of the user's code where a part's rows were made under several.
MIXED_CODE = "mixed"
_MOST_READS = 100


def short_hash(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value, order="deterministic", enc_hook=str)).hexdigest()[:24]


def row_id(shard: str, row: int) -> str:
    return f"{shard}:{row}"


def model_digest(fingerprint: Mapping[str, Any]) -> str:
    """Hash what a fingerprint says of the model."""
    further = [fingerprint[name] for name in ("files", "served_as") if name in fingerprint]
    return short_hash([fingerprint["engine"], fingerprint["revision"], *further])


class PlannedShard(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int
    name: str
    url: str
    size: int
    stamp: str
    rows: int
    part_rows: int
    #: Formats 1 and 2 have here what ``Plan.verified`` holds, without the parts' names.
    digests: frozenset[str] = msgspec.field(default=frozenset(), name="verified")
    #: The rows at which a part starts, besides the multiples of ``part_rows``. They divide runs of large rows.
    cuts: tuple[int, ...] = ()
    read_as: str = ""
    #: If the shard is a part of another job's results, the rows that have failed there. A retry may mend them.
    gaps: tuple[int, ...] = ()
    contents: bytes = b""

    def source_shard(self) -> Shard:
        return Shard(self.name, self.url, self.size, self.stamp, self.read_as, self.contents)


class Formerly(msgspec.Struct, frozen=True):
    """How a destination's results know a model that was identified less exactly when they were begun."""

    revision: str | None
    #: The digest that went into their rows' keys.
    model: str


class Plan(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    format_version: int = RESULTS_VERSION
    #: The version of the rules by which the rows were counted and rendered.
    reading: int = 1
    #: New for each run, which owns the destination for as long as its id stands here.
    id: str
    #: All that makes a result what it is, but for the rows and their prompts.
    fingerprint: dict[str, Any]
    #: The revision that the job asked for. The one it got is in the fingerprint.
    revision: str | None
    #: The templates of the prompt and the system message, and their variables.
    prompt: dict[str, Any]
    #: It goes into every part's stamp. It is the plan's id where no stamp can prove that the prompts are the same.
    occasion: str = msgspec.field(name="prompt_sample")
    #: Stamps the engine's options. A row with a permanent error is asked again once they change.
    engine_stamp: str = msgspec.field(name="settings")
    #: The input columns that the job needs, as a serialised Arrow schema, and the names that chose them.
    columns: bytes
    wanted: list[str] | None
    shards: list[PlannedShard]
    next_number: int
    #: The snapshot that the shards belong to, if the source is a table.
    pin: Pin | None = None
    #: The digests of the parts that were rendered again, because their stamps had changed.
    verified: dict[str, str] = {}
    #: Each ``Provenance.evidence`` in the destination that no longer proves the user's code to be the same.
    outdated: frozenset[str] = frozenset()
    #: The names under which a remote server answers now, if it was asked. The cache's answers must have one of them.
    served: frozenset[str] = frozenset()
    formerly: Formerly | None = None
    #: For each shard, where erased rows stood before they left it. The rows after them keep their sampled calls.
    erased: dict[str, list[int]] = {}

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return from_stored(pa.ipc.read_schema(pa.py_buffer(self.columns)))

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        """The parts by name, in order."""
        return {part.name: part for shard in self.shards for part in self.parts_of(shard)}

    @property
    def weights(self) -> str | None:
        weights: str | None = self.fingerprint["revision"]
        return weights

    @property
    def samples(self) -> int:
        return int(self.fingerprint.get("samples", 1))

    @property
    def rows(self) -> int:
        """The number of output rows."""
        return sum(shard.rows for shard in self.shards) * self.samples

    @property
    def model(self) -> str:
        """The digest of the model's identity, which goes into every row's key."""
        return self.formerly.model if self.formerly else model_digest(self.fingerprint)

    @functools.cached_property
    def sealed(self) -> dict[str, Any]:
        """The fingerprint as it goes into stamps and digests."""
        if not self.formerly:
            return self.fingerprint
        others = {name: value for name, value in self.fingerprint.items() if name != "files"}
        return others | {"revision": self.formerly.revision}

    def row_id(self, part: Part, number: int) -> str:
        """Return the id of the input row behind one of a part's output rows."""
        return row_id(part.shard.name, part.start + number // self.samples)

    def former_row(self, shard: str, row: int) -> int:
        """Return the place that a row had before any erased rows left its shard."""
        places, before = self.erased.get(shard, ()), 0
        while (more := bisect.bisect_right(places, row + before)) > before:
            before = more
        return row + before

    def parts_of(self, shard: PlannedShard) -> Iterator[Part]:
        later = [self.reading, shard.cuts, shard.read_as] if self.reading > 1 else []
        stamp = short_hash([self._stamp, shard.name, shard.stamp, shard.part_rows, *later])
        bounds = sorted({*range(0, shard.rows, shard.part_rows), *(cut for cut in shard.cuts if cut < shard.rows)})
        for index, (start, stop) in enumerate(itertools.pairwise([*bounds, shard.rows])):
            yield Part(f"part-{shard.number:08}-{index:06}.parquet", shard, start, stop, stamp)

    def accepts(self, name: str, provenance: Provenance) -> bool:
        """Whether what was saved under this part's name is what this plan would make."""
        if (part := self.parts.get(name)) is None or provenance.plan == self.id:
            return part is not None
        is_verified = provenance.digest == self.verified.get(name) or provenance.digest in part.shard.digests
        return (provenance.stamp == part.stamp or is_verified) and provenance.evidence not in self.outdated

    @functools.cached_property
    def _stamp(self) -> str:
        columns = [(field.name, str(field.type)) for field in typed_columns(self.schema)]
        return short_hash([self.sealed, self.prompt, self.occasion, columns])


@dataclass(frozen=True, slots=True)
class Part:
    """A fixed range of one shard's rows."""

    name: str
    shard: PlannedShard
    start: int
    stop: int
    stamp: str


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a part's results, or an entry of the journal, were made from."""

    #: Combines the fingerprint with the prompt and the shard's stamp. While it matches, nothing need be read. It is
    #: empty if the rows name files, since only the rows can say which.
    stamp: str = msgspec.field(name="origin")
    #: A hash of the rows, one of the fingerprint and the requests, and one of any named files' stamps, with hyphens.
    digest: str = msgspec.field(name="key")
    engine_stamp: str = msgspec.field(name="settings")
    #: The id of the plan under which they were made.
    plan: str = ""
    #: The stamp of the user's code that decided the results, and the files that it had opened, each with its hash.
    #: The files are None if it has touched what can't be seen.
    code: str = ""
    reads: tuple[tuple[str, str], ...] | None = ()

    def having_read(self, reads: Iterable[tuple[str, str]] | None) -> Provenance:
        """Add files that the user's code has opened."""
        both = None if reads is None or self.reads is None else tuple(sorted({*self.reads, *reads}))
        # No stamp is kept of many files, nor of one that has changed meanwhile. A rerun then replays the rows.
        is_kept = both is not None and len(dict(both)) == len(both) <= _MOST_READS
        return msgspec.structs.replace(self, reads=both if is_kept else None)

    def joined_with(self, earlier: Provenance) -> Provenance:
        """Describe a part that keeps some results of an earlier try."""
        both = self.having_read(earlier.reads)
        return both if earlier.code == self.code else msgspec.structs.replace(both, code=MIXED_CODE)

    @property
    def evidence(self) -> str:
        """A name for what these results know of the user's code. Those of formats 1 and 2 know nothing."""
        return short_hash([self.code, self.reads]) if self.plan else "none"
