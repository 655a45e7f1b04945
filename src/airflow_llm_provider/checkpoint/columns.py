"""Turns a part's rows and answers into its table, and back. Every part of a job has the same columns."""

import pyarrow as pa

from airflow_llm_provider.checkpoint.plan import Part, row_id
from airflow_llm_provider.checkpoint.row_keys import RowKeys
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import Job
from airflow_llm_provider.modes import Mode
from airflow_llm_provider.sources.as_written import typed_columns
from airflow_llm_provider.sources.columns import folded, require_column
from airflow_llm_provider.sources.roles import has_role
from airflow_llm_provider.types import Answer

# Above this, a row's samples share its carried values in memory, which is slower than copying them.
_COPIED_BYTES = 32 << 20


class ResultColumns:
    """:param source: The source's columns. It has none if there is no file in it."""

    def __init__(self, job: Job, mode: Mode, source: pa.Schema) -> None:
        self._prefix, self._samples = job.column_prefix, job.samples
        self._results = mode.columns()
        #: The columns that hold a field of ``Answer``, with its name.
        self.fields = {
            self._prefix + name: column.field or name
            for name, column in self._results.items()
            if column.field or not column.build
        }
        self.carried = _carried(job, typed_columns(source)) if source else source
        own = {"row_id": pa.string()} | ({"sample": pa.int32()} if job.samples > 1 else {})
        own |= {name: column.type for name, column in self._results.items()}
        taken = {folded(field.name): field.name for field in self.carried}  # Spark and DuckDB ignore letter case.
        if clash := next((taken[key] for name in own if (key := folded(self._prefix + name)) in taken), None):
            raise InvalidJob(
                f"The source already has a column {clash!r}, which the results would need. Give this job another "
                'column_prefix, such as "second_", or leave the column out of keep_columns.'
            )
        self.schema = pa.schema([*self.carried, *((self._prefix + name, kind) for name, kind in own.items())])

    def table(self, part: Part, rows: pa.Table, answers: list[Answer]) -> pa.Table:
        numbers = [number for number in range(len(rows)) for _ in range(self._samples)]
        carried = rows.select(self.carried.names)
        if self._samples > 1 and carried.nbytes * self._samples > _COPIED_BYTES:
            carried = pa.concat_tables(carried.slice(number, 1) for number in numbers)
        elif self._samples > 1:
            carried = carried.take(numbers)
        arrays = carried.columns
        arrays.append(pa.array([row_id(part.shard.name, part.start + number) for number in numbers], pa.string()))
        if self._samples > 1:
            arrays.append(pa.array(list(range(self._samples)) * len(rows), pa.int32()))
        arrays += [column.array(name, answers) for name, column in self._results.items()]
        return pa.Table.from_arrays(arrays, schema=self.schema)

    def row_keys(self, answers: list[Answer]) -> RowKeys:
        return RowKeys.of(answers, self.fields)


def _carried(job: Job, source: pa.Schema) -> pa.Schema:
    names = [field.name for field in source if not has_role(field)]
    if job.keep_columns is not None:
        names = list(dict.fromkeys(require_column(name, source, "keep_columns") for name in job.keep_columns))
    # Readers take these from the folder's name, and fail on a file that has them too.
    in_path = {folder.partition("=")[0] for folder in job.destination.split("/") if "=" in folder}
    return pa.schema([source.field(name) for name in names if name not in in_path])
