"""The journal holds answers whose part isn't complete yet. Every few seconds it gains a file, which never changes."""

import asyncio
import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

import msgspec

from airflow_llm_provider.checkpoint.destination import Destination, Versioned
from airflow_llm_provider.checkpoint.grouping import groups_of_size
from airflow_llm_provider.checkpoint.plan import RESULTS_VERSION, Provenance
from airflow_llm_provider.threads import in_parallel, in_thread, off_loop
from airflow_llm_provider.types import Answer

FILE_BYTES = 16 << 20

_FILE_NAME = re.compile(r"_journal/[0-9a-f]{32}\.msgpack")


class JournalEntry(msgspec.Struct, omit_defaults=True):
    """One part's results in one file of the journal."""

    provenance: Provenance = msgspec.field(name="seal")
    #: The results by their row in the part. They stay encoded until they are needed.
    answers: msgspec.Raw
    #: Whether they were carried over from results that the plan replaces.
    reused: bool = False


class JournalFile(msgspec.Struct, kw_only=True):
    format_version: int = RESULTS_VERSION
    entries: dict[str, JournalEntry] = msgspec.field(name="pages")


def save_interval() -> float:
    return float(os.environ.get("AIRFLOW_LLM_JOURNAL_SECONDS") or 5)


def encode_answers(answers: dict[int, Answer]) -> bytes:
    return msgspec.msgpack.encode(answers)


def decode_answers(data: bytes | msgspec.Raw) -> dict[int, Answer]:
    """Decode an entry's answers. A damaged entry holds none, so its rows are asked again."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.msgpack.decode(data, type=dict[int, Answer])
    return {}


def journal_names(files: Iterable[str]) -> list[str]:
    return [name for name in files if _FILE_NAME.fullmatch(name)]


def read_journal(destination: Destination, files: Iterable[str]) -> Iterator[tuple[str, dict[str, JournalEntry]]]:
    """Read the journal. A file that is gone or damaged holds nothing: its rows are in a part, or are asked again."""

    def read(name: str) -> tuple[str, dict[str, JournalEntry]]:
        data = destination.read(name) or b""
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            destination.check_version(name, msgspec.msgpack.decode(data, type=Versioned), RESULTS_VERSION)
            return name, msgspec.msgpack.decode(data, type=JournalFile).entries
        return name, {}

    return in_parallel(read, journal_names(files), 8)


def journal_files(entries: Iterable[tuple[str, JournalEntry]]) -> Iterator[tuple[str, JournalFile]]:
    """Share entries, each with its part's name, out among new files of a moderate size."""
    for some, _ in groups_of_size(FILE_BYTES, entries, lambda named: len(named[1].answers)):
        yield f"_journal/{uuid.uuid4().hex}.msgpack", JournalFile(entries=dict(some))


def write_journal(destination: Destination, files: Iterable[tuple[str, JournalFile]]) -> None:
    for _ in in_parallel(lambda named: destination.write(named[0], msgspec.msgpack.encode(named[1])), files, 4):
        pass


class Journal:
    """Writes one worker's files of the journal. It is used only on the event loop.

    :param inherited: The files that earlier tries left, each with the parts that still need it.
    """

    def __init__(self, destination: Destination, inherited: dict[str, set[str]]) -> None:
        self._destination = destination
        #: The seconds between two saves.
        self.interval = save_interval()
        self._needed_by = inherited
        self._unsaved: dict[str, JournalFile] = {}
        self._upload: Future[None] | None = None

    def written(self, part: str) -> None:
        for parts in self._needed_by.values():
            parts.discard(part)

    def add(self, entries: Iterable[tuple[str, JournalEntry]]) -> None:
        for name, file in journal_files(entries):
            self._unsaved[name], self._needed_by[name] = file, set(file.entries)

    async def save(self) -> None:
        """Save the entries that were added, also those that an interrupted call has left."""
        if self._unsaved:
            self._upload = in_thread(write_journal, self._destination, list(self._unsaved.items()))
            await asyncio.wrap_future(self._upload)
            self._unsaved.clear()

    async def settle(self) -> None:
        """Wait for a file that is on its way, which would otherwise land in a finished destination."""
        if self._upload:
            await asyncio.wrap_future(self._upload)

    async def prune(self) -> None:
        spent = [name for name, parts in self._needed_by.items() if not parts and name not in self._unsaved]
        for name in spent:
            del self._needed_by[name]
        if spent:
            await off_loop(self._destination.delete, spent)
