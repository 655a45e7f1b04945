"""Chooses an Iceberg table's data files by their partitions, whose values are spelt as in the table's folders."""

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.table import FileScanTask, Table
from pyiceberg.types import UUIDType

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.sources.lake.snapshot import chosen_partitions

#: The manifests count these from 1970. Each has the pattern of its folder, and an example.
_PERIODS = {
    "year": (r"\d{4}", "2024"),
    "month": (r"\d{4}-(0[1-9]|1[0-2])", "2024-06"),
    "hour": (r"\d{4}-(0[1-9]|1[0-2])-[0-3]\d-([01]\d|2[0-3])", "2024-06-07-13"),
}


class _Field:
    """A field of one of the table's partition specs."""

    def __init__(self, table: Table, spec_id: int, index: int) -> None:
        self._field, self._index = table.specs()[spec_id].fields[index], index
        # An earlier spec may use a column that has been dropped since.
        schema = next(each for each in reversed(table.schemas().values()) if self._field.source_id in each.field_ids)
        self._source = schema.find_type(self._field.source_id)
        stored = self._field.transform.result_type(self._source)
        self.name, self.period = self._field.name, _PERIODS.get(str(self._field.transform))
        self._as_text = bool(self.period) or isinstance(stored, UUIDType)
        self.type = pa.string() if self._as_text else schema_to_pyarrow(stored)

    def value(self, task: FileScanTask) -> Any:
        value = task.file.partition[self._index]
        if self._as_text and value is not None:
            return self._field.transform.to_human_string(self._source, value)
        return pa.scalar(value, self.type).as_py()


def chosen_tasks(
    table: Table, name: str, tasks: list[FileScanTask], partitions: Mapping[str, Any] | None
) -> list[FileScanTask]:
    if not (partitions and tasks):
        return tasks
    specs = {
        spec: {each.name: _Field(table, spec, index) for index, each in enumerate(table.specs()[spec].fields)}
        for spec in {task.file.spec_id for task in tasks}
    }
    known = {column: field for fields in specs.values() for column, field in fields.items()}
    chosen = chosen_partitions(partitions, pa.schema((column, field.type) for column, field in known.items()), name)
    for column, values in chosen.items():
        for value in values:
            if value in (None, "null") or not (period := known[column].period):
                continue
            if not re.fullmatch(period[0], value):
                raise InvalidJob(f"partitions gives {column!r} the value {value!r}. Write it as in {period[1]!r}.")
        if known[column].period and "null" in values:
            values.append(None)
    return [task for task in tasks if _is_chosen(task, specs[task.file.spec_id], chosen, name)]


def _is_chosen(task: FileScanTask, fields: Mapping[str, _Field], chosen: Mapping[str, list[Any]], name: str) -> bool:
    for column, values in chosen.items():
        if column not in fields:
            raise InvalidInput(
                f"{task.file.file_path} was written while {name} wasn't partitioned by {column!r}, so it may hold "
                "rows of any partition. Rewrite the table's older files, or leave partitions out."
            )
        if fields[column].value(task) not in values:
            return False
    return True
