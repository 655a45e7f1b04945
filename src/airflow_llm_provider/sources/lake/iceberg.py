"""Opens a snapshot of an Iceberg table."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.exceptions import ValidationError
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import FileFormat
from pyiceberg.schema import Schema
from pyiceberg.table import FileScanTask, Table
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform
from pyroaring import BitMap64

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.sources.base import Pin
from airflow_llm_provider.sources.files import explaining_damage
from airflow_llm_provider.sources.lake import deletion_vectors
from airflow_llm_provider.sources.lake.iceberg_catalog import load_table, storage_url
from airflow_llm_provider.sources.lake.projection import FIELD_ID, by_id
from airflow_llm_provider.sources.lake.snapshot import DataFile, Snapshot, chosen_partitions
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
    try:
        if (table := load_table(name, storage, catalog)) is None or (
            pin := pin or _choose(table, name, wanted)
        ) is None:
            return None
        if table.snapshot_by_id(pin.snapshot) is None or pin.schema_id not in table.schemas():
            raise InvalidInput(f"There is no {pin}: it may have expired. Name another in Iceberg(table, snapshot=...).")
        tasks = list(table.scan(snapshot_id=pin.snapshot).plan_files())
        schema = table.schemas()[pin.schema_id]
        columns = schema_to_pyarrow(schema)
    except (ValueError, ValidationError, NotImplementedError, EOFError) as error:
        raise _unreadable(name, f"pyiceberg says: {str(error)[:500]}") from None
    _check_readable(name, schema, tasks)

    fields = {spec: _partition_fields(table, spec) for spec in {task.file.spec_id for task in tasks}}
    known = {field.name: field for some in fields.values() for field in some}
    chosen = chosen_partitions(partitions, pa.schema(known.values()), name) if tasks else {}
    files = [
        _data_file(storage, table, schema, task)
        for task in tasks
        if _is_chosen(task, fields[task.file.spec_id], chosen, name)
    ]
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


def _partition_fields(table: Table, spec_id: int) -> pa.Schema:
    spec = table.specs()[spec_id]
    sources = {field.source_id for field in spec.fields}
    # An earlier spec may use a column that has been dropped since.
    schema = next(schema for schema in reversed(table.schemas().values()) if sources <= schema.field_ids)
    return pa.schema(schema_to_pyarrow(spec.partition_type(schema), include_field_ids=False))


def _is_chosen(task: FileScanTask, fields: pa.Schema, chosen: Mapping[str, list[Any]], name: str) -> bool:
    for column, values in chosen.items():
        if (index := fields.get_field_index(column)) < 0:
            raise InvalidInput(
                f"{task.file.file_path} was written while {name} wasn't partitioned by {column!r}, so it may hold "
                "rows of any partition. Rewrite the table's older files, or leave partitions out."
            )
        if pa.scalar(task.file.partition[index], fields.field(index).type).as_py() not in values:
            return False
    return True


def _data_file(storage: Storage, table: Table, schema: Schema, task: FileScanTask) -> DataFile:
    file, names = task.file, {field.field_id: field.name for field in schema.fields}
    constants = {field.name: field.initial_default for field in schema.fields if field.initial_default is not None}
    for index, field in enumerate(table.specs()[file.spec_id].fields):
        if isinstance(field.transform, IdentityTransform) and field.source_id in names:
            constants[names[field.source_id]] = file.partition[index]
    deletes = sorted((each.file_path, each.file_format == FileFormat.PUFFIN) for each in task.delete_files)
    deleted = partial(_deleted, storage, file.file_path, deletes)
    return DataFile(storage_url(file.file_path), file.file_size_in_bytes, constants, repr(deletes), deleted)


def _deleted(storage: Storage, data_file: str, deletes: list[tuple[str, bool]]) -> BitMap64:
    """Gather a data file's deleted rows from the files of position deletes and deletion vectors that may name it."""
    positions = BitMap64()
    for location, is_puffin in deletes:
        with explaining_damage(url := storage_url(location)), storage.open(url) as file:
            if is_puffin:
                puffin = PuffinFile(file.read())
                for blob in puffin.footer.blobs:
                    if blob.properties.get("referenced-data-file") == data_file:
                        file.seek(blob.offset)
                        positions |= deletion_vectors.from_blob(file.read(blob.length), url)
                continue
            for batch in pq.ParquetFile(file).iter_batches(columns=["file_path", "pos"], use_threads=False):
                positions.update(batch["pos"].filter(pc.equal(batch["file_path"], data_file)).to_pylist())
    return positions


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
