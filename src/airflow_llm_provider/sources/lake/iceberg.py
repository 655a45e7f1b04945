"""Opens a snapshot of an Iceberg table."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
from pyiceberg.exceptions import ValidationError
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import FileFormat
from pyiceberg.schema import Schema
from pyiceberg.table import FileScanTask, Table
from pyiceberg.transforms import IdentityTransform

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.sources.base import Pin
from airflow_llm_provider.sources.lake.iceberg_catalog import load_table, storage_url
from airflow_llm_provider.sources.lake.iceberg_deletes import Deletes
from airflow_llm_provider.sources.lake.iceberg_partitions import chosen_tasks
from airflow_llm_provider.sources.lake.projection import FIELD_ID, by_id
from airflow_llm_provider.sources.lake.snapshot import DataFile, Snapshot
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login


def open_iceberg(
    name: str,
    wanted: int | str | None,
    partitions: Mapping[str, Any] | None,
    storage: Storage,
    pin: Pin | None,
    catalog: Login | None,
) -> Snapshot | None:
    """Return the snapshot that is named or pinned, or else the current one. None means that there is none."""
    with _explained(name):
        table = load_table(name, storage, catalog)
    return snapshot_of(table, name, storage, pin or _choose(table, name, wanted), partitions) if table else None


def snapshot_of(
    table: Table, name: str, storage: Storage, pin: Pin | None = None, partitions: Mapping[str, Any] | None = None
) -> Snapshot | None:
    if (pin := pin or _choose(table, name, None)) is None:
        return None
    with _explained(name):
        if table.snapshot_by_id(pin.snapshot) is None or pin.schema_id not in table.schemas():
            raise InvalidInput(f"There is no {pin}: it may have expired. Name another in Iceberg(table, snapshot=...).")
        tasks = list(table.scan(snapshot_id=pin.snapshot).plan_files())
        schema = table.schemas()[pin.schema_id]
        columns = schema_to_pyarrow(schema)
    _check_readable(name, schema, tasks)

    deletes = Deletes(storage, table, pin.snapshot)
    files = [_data_file(deletes, table, schema, task) for task in chosen_tasks(table, name, tasks, partitions)]
    find_field = partial(_find_field, name, _names_by_id(table.name_mapping() or ()))
    return Snapshot(storage, pin, storage_url(table.location()), columns, find_field, files)


def _choose(table: Table, name: str, given: int | str | None) -> Pin | None:
    wanted = str(given).strip()
    if given is None:
        current = table.current_snapshot()
        return Pin("iceberg", name, current.snapshot_id, table.schema().schema_id) if current else None
    snapshot = table.snapshot_by_name(wanted) or (table.snapshot_by_id(int(wanted)) if wanted.isdecimal() else None)
    if snapshot is None:
        raise InvalidJob(f"{name} has no snapshot, tag or branch {wanted}. It may have expired: name another.")
    schema_id = table.schema().schema_id if snapshot.schema_id is None else snapshot.schema_id
    return Pin("iceberg", name, snapshot.snapshot_id, schema_id)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, ValidationError, NotImplementedError, EOFError) as error:
        raise _unreadable(name, f"pyiceberg says: {str(error)[:500]}") from None


def _unreadable(name: str, cause: str) -> InvalidInput:
    return InvalidInput(f"Can't read the Iceberg table {name} rightly ({cause}). Compact it, or export it to Parquet.")


def _check_readable(name: str, schema: Schema, tasks: list[FileScanTask]) -> None:
    for task in tasks:
        others = [each for each in task.delete_files if each.file_format != FileFormat.PUFFIN]
        for file in (task.file, *others):
            if file.file_format != FileFormat.PARQUET:
                raise _unreadable(name, f"{file.file_path} is not Parquet")
            if file.key_metadata:
                raise _unreadable(name, f"{file.file_path} is encrypted")
    for field in map(schema.find_field, schema.field_ids):
        if field.initial_default is not None and field not in schema.fields:
            raise _unreadable(name, f"the nested field {field.name!r} has a default")


def _data_file(deletes: Deletes, table: Table, schema: Schema, task: FileScanTask) -> DataFile:
    file, names = task.file, {field.field_id: field.name for field in schema.fields}
    constants = {field.name: field.initial_default for field in schema.fields if field.initial_default is not None}
    for index, field in enumerate(table.specs()[file.spec_id].fields):
        if isinstance(field.transform, IdentityTransform) and field.source_id in names:
            constants[names[field.source_id]] = file.partition[index]
    files = sorted((each.file_path, each.file_format == FileFormat.PUFFIN) for each in task.delete_files)
    deleted = partial(deletes.of, file.file_path, files)
    return DataFile(storage_url(file.file_path), file.file_size_in_bytes, constants, repr(files), deleted)


def _names_by_id(mapping: Iterable[Any]) -> dict[bytes, list[str]]:
    found: dict[bytes, list[str]] = {}
    for field in mapping:
        found |= {b"%d" % (field.field_id or 0): field.names, **_names_by_id(field.fields)}
    return found


def _find_field(
    table: str, names: Mapping[bytes, list[str]], field: pa.Field, stored: Iterable[pa.Field]
) -> pa.Field | None:
    if known := by_id(stored):
        return known.get(field.metadata[FIELD_ID])
    # A file that was added to the table, and not written by it, has no ids.
    if not names:
        raise _unreadable(table, "a data file has no field ids, and the table has no name mapping")
    return next((each for each in stored if each.name in names.get(field.metadata[FIELD_ID], ())), None)
