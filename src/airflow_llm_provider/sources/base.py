"""Every kind of source has the ``Source`` interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Endpoint, Login

_PINNED = {"delta": "version", "iceberg": "snapshot"}


@dataclass(frozen=True)
class Shard:
    """A shard is one piece of a source, such as a file. Its stamp changes whenever its rows do."""

    #: The name is the shard's path below the source.
    name: str
    url: str
    size: int
    stamp: str
    #: Whatever else than the file decides which rows it gives, such as the options for a CSV file.
    read_as: str = ""
    #: What the source must know to read the shard again, such as which files it packs. The plan keeps this.
    contents: bytes = b""

    @property
    def partitions(self) -> dict[str, str | None]:
        """Return the columns and values that the ``key=value`` folders in the shard's name give."""
        folders = (folder.partition("=") for folder in self.name.split("/")[:-1])
        return {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, equals, value in folders
            if key and equals
        }


@dataclass(frozen=True)
class Pin:
    """A pin names one state of a source that moves on: a table's snapshot, or the copy of a query's rows."""

    kind: str
    #: The table's URL, or its name in its catalog.
    table: str
    snapshot: int
    #: An Iceberg table's columns can change without a new snapshot.
    schema_id: int = 0

    def __str__(self) -> str:
        return f"{_PINNED.get(self.kind, 'copy')} {self.snapshot} of {self.table}"


class Span(NamedTuple):
    """A span is a run of rows that is small, or whose rows are of about one size. ``size`` is their decoded bytes."""

    rows: int
    size: int


@dataclass(frozen=True)
class Layout:
    """A layout says what a shard holds. Its spans cover the rows in order, and so show where the large ones are."""

    schema: pa.Schema
    spans: Sequence[Span]
    #: The shard's ``contents`` from now on.
    contents: bytes = b""

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """All that a source may need of its job. The defaults are those of a reader without a job."""

    #: The store of the source's URLs.
    storage: Storage
    logins: Mapping[str, Login] = field(default_factory=dict)
    #: The ``csv`` argument.
    csv: Mapping[str, Any] = field(default_factory=dict)
    #: The names of the columns that will be used, which show where a CSV file's header is.
    columns: Collection[str] = ()
    #: The folder ``_source`` in the job's own destination, where a source may keep what it made, and its store.
    copies: str = ""
    copies_storage: Storage = field(default_factory=Storage)
    #: Whether nothing may be written to ``copies``, as in a check or an estimate.
    scratch_only: bool = True
    #: In a preview, only this many rows will be used.
    first_rows: int | None = None
    #: Leads ``models/tokenizer.py`` to the engine's tokenizer.
    tokenizer: Endpoint | None = None
    #: For each destination that the same task only previews, the folder to read in its place.
    previews: Mapping[str, str] = field(default_factory=dict)
    #: A source that is slow to describe calls this, in any thread, when it has found a row to ask and is nearly done.
    nearly_described: Callable[[], None] = lambda: None


class Source(ABC):
    """A source lists its shards and reads their rows. Messages name it by ``str(source)``."""

    #: The state that is read, if the source moves on. Listing the shards sets it, unless ``stay_at`` has.
    pin: Pin | None = None
    #: Its columns, if they are known before anything is read.
    schema: pa.Schema | None = None
    #: The files behind the shards that were listed, where those aren't the shards' own URLs.
    files_read: Sequence[str] = ()

    def recall(self, shards: Sequence[Shard]) -> None:  # noqa: B027
        """Take note of the previous plan's shards, before the shards are listed. One that packs keeps its packs."""

    def stay_at(self, pin: Pin) -> bool:
        """Read this earlier state and return True, unless it is another source's, or the user has chosen one."""
        return False

    def explain_no_rows(self, shards: int) -> str:
        """Say why these shards, which may be none, give no rows."""
        if shards:
            return f"The {shards} file(s) in {self} hold no rows."
        return f"There is no file in {self}. Check the path."

    def tidy(self) -> None:  # noqa: B027
        """Remove the copies that don't belong to ``pin``. It is called once the job has finished."""

    @abstractmethod
    def shards(self) -> list[Shard]:
        """List the shards as they are now, sorted by name."""

    @abstractmethod
    def describe(self, shard: Shard) -> Layout:
        """Find a shard's columns, and the number and size of its rows."""

    @abstractmethod
    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield rows ``start`` up to ``stop`` in exactly this schema. A column that the shard lacks is null."""
