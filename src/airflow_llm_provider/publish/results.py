"""The whole results of one or more jobs, read as the columns of a table."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_llm_provider.checkpoint.destination import SUCCESS
from airflow_llm_provider.checkpoint.whole import require_whole
from airflow_llm_provider.errors import InvalidInput, InvalidJob, StorageError, nearest
from airflow_llm_provider.job.job import is_preview
from airflow_llm_provider.sources.base import Shard
from airflow_llm_provider.sources.columns import find_column
from airflow_llm_provider.sources.files import FileSource, explaining_damage
from airflow_llm_provider.sources.schemas import unify
from airflow_llm_provider.storage import Storage, join
from airflow_llm_provider.threads import in_parallel

#: A result column's name, followed by those of the fields that lead into it.
Path = tuple[str, ...]


class Results:
    def __init__(self, storage: Storage, folders: Sequence[str]) -> None:
        self._storage, self._folders = storage, folders
        self._parts = self._whole_parts()
        footers = list(in_parallel(self._footer, self._parts))
        self.rows = sum(rows for _, rows in footers)
        self.schema = unify((part.url, schema) for part, (schema, _) in zip(self._parts, footers, strict=True))
        prefixes = {_prefix(schema) for schema, rows in footers if rows}
        if len(prefixes) > 1 or None in prefixes:
            raise InvalidInput(f"The files in {self} aren't the results of jobs with one column_prefix.")
        self.prefix = next(filter(None, prefixes), "")

    def __str__(self) -> str:
        return ", ".join(self._folders)

    def find(self, name: str, argument: str) -> tuple[Path, pa.DataType]:
        """Find a column, or a field in one such as ``llm_parsed.label``. A name may hold a dot itself."""
        path: list[str] = []
        fields, rest = self.schema, name
        while (last := find_column(rest, fields)) is None:
            heads = (rest[:at] for at, letter in enumerate(rest) if letter == ".")
            structs = pa.schema(field for field in fields if pa.types.is_struct(field.type))
            if (head := next((each for each in heads if find_column(each, structs)), None)) is None:
                known = [".".join([*path, each]) for each in fields.names]
                raise InvalidJob(f"{argument} names {name!r}, which the results lack. {nearest(name, known)}")
            path.append(str(find_column(head, structs)))
            fields, rest = pa.schema(list(structs.field(path[-1]).type)), rest[len(head) + 1 :]
        return (*path, last), fields.field(last).type

    def batches(self, paths: Sequence[Path]) -> Iterator[tuple[list[pa.Array], pa.Array]]:
        """Yield the values at these paths, and which of their rows have failed."""
        error = f"{self.prefix}error"
        schema = pa.schema(map(self.schema.field, dict.fromkeys([error, *(path[0] for path in paths)])))
        source = FileSource(self._storage, self._folders)
        for part in self._parts:
            for batch in source.read(part, schema):
                columns = [pc.struct_field(batch[top], inner) if inner else batch[top] for top, *inner in paths]
                yield columns, batch[error].is_valid()

    def dimensions(self, path: Path) -> int | None:
        """Return the length of the first embedding, if that is what the path leads to. It is 0 if no row has one."""
        if path != (f"{self.prefix}embedding",):
            return None
        return next((len(each[0]) for (column,), _ in self.batches([path]) if len(each := column.drop_null())), 0)

    def row_name(self, place: int) -> str:
        """Name a row without showing any of its values."""
        for (ids,), _ in self.batches([(f"{self.prefix}row_id",)]):
            if place < len(ids):
                return f"the row whose {self.prefix}row_id is {ids[place].as_py()!r}"
            place -= len(ids)
        raise IndexError(place)

    def confirm(self) -> None:
        """Make sure that no job has begun to change the results while they were read."""
        try:
            same = self._whole_parts() == self._parts
        except InvalidInput:
            same = False
        if not same:
            raise StorageError(f"The results in {self} changed while they were read. Publish them again.")

    def _whole_parts(self) -> list[Shard]:
        parts = [part for folder in self._folders for part in FileSource(self._storage, [folder]).shards()]
        require_whole(self._storage, self._folders, (part.url for part in parts))
        for folder in self._folders:
            if not (is_preview(folder) or self._storage.stat(join(folder, SUCCESS))):
                raise InvalidInput(
                    f"{folder} is not the destination of a finished job: it has no {SUCCESS}. Give the job's "
                    "destination, or its task's output, as results."
                )
        return parts

    def _footer(self, part: Shard) -> tuple[pa.Schema, int]:
        with explaining_damage(part.url), self._storage.open(part.url) as file:
            parquet = pq.ParquetFile(file)
            return parquet.schema_arrow.remove_metadata(), parquet.metadata.num_rows


def _prefix(schema: pa.Schema) -> str | None:
    """A job's own columns come last, after those that it has carried over from an earlier job."""
    prefixes = (name.removesuffix("row_id") for name in reversed(schema.names) if name.endswith("row_id"))
    return next((prefix for prefix in prefixes if f"{prefix}error" in schema.names), None)
