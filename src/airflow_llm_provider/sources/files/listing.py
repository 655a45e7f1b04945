"""This module finds the files that a source's URLs stand for, and names each as a shard."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice, takewhile

from airflow_llm_provider.errors import InvalidInput, StorageError
from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.base import Shard
from airflow_llm_provider.storage import Entry, Storage, join, normalise

log = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(r"(readme|license)(\.(md|txt|rst))?|.*\.crc|thumbs\.db|desktop\.ini|~\$.*", re.IGNORECASE)
_TABLE_LOGS = {"_delta_log": "delta", ".hoodie": "hudi"}
_ICEBERG_LOG = re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$")


class FoundTable(InvalidInput):
    """Files were to be read that belong to a Delta Lake or Iceberg table."""

    url: str
    kind: str


def find_shards(storage: Storage, sources: Sequence[str]) -> list[Shard]:
    """Expand files, folders and globs into shards, whose names start at the folder that all of them share."""
    roots, missing = [], []
    entries: dict[str, Entry] = {}
    for source in dict.fromkeys(map(normalise, sources)):
        root, found = _expand(storage, source)
        roots.append(root)
        entries |= {entry.url: entry for entry in found or ()}
        if len(entries) > limits.SHARDS:
            raise InvalidInput(
                f"{source} takes the job past the limit of {limits.SHARDS:,} files. Merge them, or split the job."
            )
        if found is None:
            missing.append(source)
    if missing and len(missing) < len(roots):
        raise InvalidInput(f"Nothing is at {', '.join(missing[:10])}. Correct it, or take it out of the sources.")
    levels = zip(*(root.rstrip("/").split("/") for root in roots), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    shards = (
        Shard("/".join(filter(None, entry.url.split("/")[shared:])), entry.url, entry.size, entry.stamp)
        for entry in entries.values()
    )
    return sorted(shards, key=lambda shard: shard.name)


def _expand(storage: Storage, source: str) -> tuple[str, list[Entry] | None]:
    """Return the folder at which names start, and the files. In place of those, None means that nothing is there."""
    parent, _, name = source.rpartition("/")
    # A name that really holds a wildcard character means itself. The listing comes first, since a policy
    # that grants `in/*` forbids a look at `in`, unless the name looks like a file's.
    if "*" not in source:
        if "." in name and (file := storage.stat(source)):
            return parent, [file]
        if (found := _files_below(storage, source, [])) is not None:
            return source, found
        if "." not in name and (file := storage.stat(source)):
            return parent, [file]
    elif "[" in name and (file := storage.stat(source)):  # As a glob, such a name wouldn't even match itself.
        return parent, [file]
    # So does a folder with brackets in its name above the first star, if anything is found in it.
    marks = [source.find("*"), *(mark.start() for mark in islice(_WILDCARD.finditer(source), 1))]
    for cut in dict.fromkeys(source.rindex("/", 0, mark) for mark in marks if mark >= 0):
        root = source[:cut] or "/"
        if found := _files_below(storage, root, source[cut + 1 :].split("/")):
            if found[1:] and any(entry.url == source for entry in found):
                raise InvalidInput(
                    f"{source} is the name of a file, and also a glob that matches others. Rename that file or, to "
                    "read it alone, write its * as [*]."
                )
            return root, found
    return source, None


def _files_below(storage: Storage, root: str, pattern: list[str]) -> list[Entry] | None:
    def enter(folder: str) -> bool:
        parts = folder.split("/")
        return parts[-1] in _TABLE_LOGS or matches(parts, pattern, partly=True)

    files, folder_exists = list[Entry](), False
    for entry in storage.scan(root, prefix=_WILDCARD.split(pattern[0])[0] if pattern else "", enter=enter):
        parts, folder_exists = entry.url[len(root) :].lstrip("/").split("/"), True
        _refuse_tables(root, parts, pattern)
        if not matches(parts, pattern):
            continue
        if _NOT_DATA.fullmatch(parts[-1]) or (not entry.size and "." not in parts[-1]):
            log.info("Skipping %s, which holds no rows.", entry.url)
        else:
            if not entry.url.isascii():
                normalise(entry.url)  # This refuses a name that isn't text.
            files.append(entry)
        if len(files) > limits.SHARDS:
            break
    if files:
        _refuse_part_of_a_table(storage, root, probe_root=bool(pattern))
    return files if files or (folder_exists and not pattern) else None


def matches(parts: Sequence[str], pattern: Sequence[str], *, partly: bool = False) -> bool:
    """Say whether a path, or a folder above it, fits a glob. With ``partly``, say whether something below it could."""
    if not pattern:
        return not any(part.startswith(("_", ".")) for part in parts)
    if not parts:
        return partly
    visible = not parts[0].startswith(("_", ".")) or pattern[0].startswith(("_", "."))
    if pattern[0] == "**":
        return matches(parts, pattern[1:], partly=partly) or (visible and matches(parts[1:], pattern, partly=partly))
    return visible and fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:], partly=partly)


def _refuse_tables(root: str, parts: list[str], pattern: list[str]) -> None:
    for depth, part in enumerate(parts[:-1]):
        kind = _TABLE_LOGS.get(part) or ("iceberg" if _ICEBERG_LOG.match("/".join(parts[depth:])) else None)
        if kind and matches(parts[:depth], pattern, partly=True):
            raise _found_table(join(root, *parts[:depth]), kind)


def _refuse_part_of_a_table(storage: Storage, root: str, *, probe_root: bool) -> None:
    """A partition, a glob or Iceberg's ``data`` folder leaves the table's log out of the listing."""
    top = re.sub(r"(/[^/=]+=[^/]*)+$", "", root)
    # The credentials may not reach above the source.
    with suppress(StorageError):
        if top and (top != root or probe_root):
            for folder, kind in _TABLE_LOGS.items():
                if any(storage.scan(join(top, folder))):
                    raise _found_table(top, kind)
        table = top.removesuffix("/data")
        if table != top and not table.endswith(":/"):
            logs = islice(storage.scan(f"{table}/metadata"), 1000)
            if any(_ICEBERG_LOG.search(entry.url) for entry in logs):
                raise _found_table(table, "iceberg")


def _found_table(url: str, kind: str) -> InvalidInput:
    problem = "its files hold deleted and replaced rows too, so reading them would give wrong rows"
    if kind == "hudi":
        return InvalidInput(f"{url} is a Hudi table: {problem}. Export the table to plain Parquet first.")
    error = FoundTable(
        f"{url} is {'a Delta Lake' if kind == 'delta' else 'an Iceberg'} table: {problem}. Make that folder a job's "
        f"only source, or choose a part of it with {kind.title()}(..., partitions=...)."
    )
    error.url, error.kind = url, kind
    return error
