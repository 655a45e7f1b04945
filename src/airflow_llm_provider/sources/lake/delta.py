"""Opens a snapshot of a Delta Lake table."""

import re
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError
from pyroaring import BitMap64

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.sources.base import Pin
from airflow_llm_provider.sources.lake import deletion_vectors
from airflow_llm_provider.sources.lake.projection import by_id
from airflow_llm_provider.sources.lake.snapshot import DataFile, Snapshot, chosen_partitions
from airflow_llm_provider.storage import Storage, join, normalise
from airflow_llm_provider.threads import in_parallel

_COMMIT = re.compile(r"(\d{20})\.json")
#: The second group is the number of files in a checkpoint that has several.
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[0-9a-f-]{36})?\.(?:parquet|json)")
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def open_delta(
    root: str, version: int | str | None, partitions: Mapping[str, Any] | None, storage: Storage, pin: Pin | None
) -> Snapshot | None:
    """Return the snapshot that is named or pinned, or else the latest. None means that nothing is there."""
    names = [entry.url.partition(f"{root}/_delta_log/")[2] for entry in storage.scan(join(root, "_delta_log"))]
    if not (versions := [int(match[1]) for match in map(_in_log, names) if match]):
        if any(storage.scan(root)):
            raise InvalidInput(f"{root} is no Delta Lake table: it has no _delta_log with a commit. Check the path.")
        return None
    pin = pin or Pin("delta", root, max(versions) if version is None else int(version))
    if pin.snapshot not in versions:
        raise InvalidInput(
            f"There is no {pin}: its log has the versions {min(versions)} to {max(versions)}. "
            "Name one of those in Delta(url, version=...)."
        )
    # deltalake reads a copy of the log, since it knows neither every kind of Connection nor our retries.
    with tempfile.TemporaryDirectory(prefix="delta-log-") as folder:
        list(in_parallel(partial(_copy, storage, root, folder), _needed(names, pin.snapshot)))
        try:
            delta = DeltaTable(folder, version=pin.snapshot)
            _check_features(delta, pin)
            schema, metadata = pa.schema(delta.schema().to_arrow()), delta.metadata()
            actions = pa.table(delta.get_add_actions())
        except (DeltaError, OSError) as error:
            raise InvalidInput(
                f"deltalake can't read {pin}: {str(error).replace(folder, root)[:500]}. "
                "Read another version, upgrade deltalake, or export the table to plain Parquet."
            ) from None
    partitioned = pa.schema([schema.field(name) for name in metadata.partition_columns])
    chosen = chosen_partitions(partitions, partitioned, root)
    used = [name for name in ("path", "size_bytes", "partition", "deletion_vector") if name in actions.column_names]
    files = [_data_file(storage, root, action) for action in actions.select(used).to_pylist()]
    files = [file for file in files if all(file.constants[name] in values for name, values in chosen.items())]
    mapping = metadata.configuration.get("delta.columnMapping.mode", "none")
    # The log has a partition's values, whatever a data file may hold under the same name.
    from_log = [pa.field(each.name, each.type, metadata={"partition": ""}) for each in partitioned]
    schema = reduce(lambda schema, each: schema.set(schema.get_field_index(each.name), each), from_log, schema)
    return Snapshot(storage, pin, root, schema, partial(_find_field, mapping), files)


def _in_log(name: str) -> re.Match[str] | None:
    return _COMMIT.fullmatch(name) or _CHECKPOINT.fullmatch(name)


def _needed(names: list[str], version: int) -> list[str]:
    """Choose the log's files that make a version: the last whole checkpoint up to it, and the commits from there."""
    pieces = Counter(match.groups() for match in map(_CHECKPOINT.fullmatch, names) if match)
    whole = [int(at) for (at, parts), found in pieces.items() if found >= int(parts or 1) and int(at) <= version]
    first = max(whole, default=0)
    matches = map(_in_log, names)
    sidecars = [name for name in names if re.fullmatch(r"_sidecars/[^/]+\.parquet", name)]
    return [*(match[0] for match in matches if match and first <= int(match[1]) <= version), *sidecars]


def _copy(storage: Storage, root: str, folder: str, name: str) -> None:
    (path := Path(folder, "_delta_log", name)).parent.mkdir(parents=True, exist_ok=True)
    with storage.open(join(root, "_delta_log", name)) as stored, path.open("wb") as copy:
        shutil.copyfileobj(stored, copy)


def _check_features(delta: DeltaTable, pin: Pin) -> None:
    unknown = sorted(set(delta.protocol().reader_features or ()) - _READER_FEATURES)
    if re.search(r'"(type|elementType|valueType)":\s*"variant"', delta.schema().to_json()):
        unknown.append("variant columns")
    if unknown:
        raise InvalidInput(
            f"Can't read {pin} rightly, since it uses {', '.join(unknown)}. Export it to plain Parquet first."
        )


def _find_field(mapping: str, field: pa.Field, stored: Iterable[pa.Field]) -> pa.Field | None:
    about = field.metadata or {}
    if b"partition" in about:
        return None
    if mapping == "id" and (known := by_id(stored)):
        return known.get(about[b"delta.columnMapping.id"])
    name = field.name if mapping == "none" else about[b"delta.columnMapping.physicalName"].decode()
    return next((each for each in stored if each.name.lower() == name.lower()), None)


def _data_file(storage: Storage, root: str, action: dict[str, Any]) -> DataFile:
    url, vector = _url(root, action["path"]), action.get("deletion_vector")
    deleted = partial(_deleted, storage, root, url, vector) if vector else BitMap64
    return DataFile(url, action["size_bytes"], action.get("partition") or {}, repr(vector), deleted)


def _url(root: str, path: str) -> str:
    """The log has a URI, which is absolute where a table is a shallow clone of another."""
    if path.startswith("file:"):
        return normalise(path)
    return normalise(unquote(path)) if re.match(r"/|[a-z0-9]+://", path) else join(root, unquote(path))


def _deleted(storage: Storage, root: str, url: str, vector: dict[str, Any]) -> BitMap64:
    """Read one file's deletion vector. deltalake would load all of the table's at once, at a byte for each row."""
    kind, place, size = vector["storageType"], vector["pathOrInlineDv"], vector["sizeInBytes"]
    if kind == "i":
        return deletion_vectors.from_bytes(_from_z85(place)[:size], f"the log's entry for {url}")
    if kind == "u":
        place = join(root, place[:-20], f"deletion_vector_{uuid.UUID(bytes=_from_z85(place[-20:]))}.bin")
    else:
        place = _url(root, place)
    with storage.open(place) as file:
        file.seek(1 if vector["offset"] is None else vector["offset"])
        return deletion_vectors.from_blob(file.read(size + 8), place)


def _from_z85(text: str) -> bytes:
    groups = (map(_Z85.index, text[start : start + 5]) for start in range(0, len(text), 5))
    return b"".join(reduce(lambda total, digit: total * 85 + digit, group).to_bytes(4, "big") for group in groups)
