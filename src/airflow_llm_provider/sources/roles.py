"""Columns that a source brings for the job itself. They are read whatever the job names, and aren't carried."""

import pyarrow as pa

_KEY = b"airflow_llm_provider.role"

#: Null for an ordinary row. A row that can't be asked has the reason here, and one with nothing to ask has "".
PROBLEM = pa.field("llm source problem", pa.string(), metadata={_KEY: "problem"})
#: A picture of what the column ``text`` holds. It is sent with the prompt.
IMAGE = pa.field("image", pa.binary(), metadata={_KEY: "image"})
AUDIO = pa.field("audio", pa.binary(), metadata={_KEY: "audio"})


def has_role(field: pa.Field) -> bool:
    return _KEY in (field.metadata or ())


def brings(schema: pa.Schema, role: pa.Field) -> bool:
    """Say whether the schema has this column of a source's, and not just a user's of the same name."""
    return role.name in schema.names and has_role(schema.field(role.name))


def problems(rows: pa.Table | pa.RecordBatch) -> list[str | None]:
    return rows[PROBLEM.name].to_pylist() if brings(rows.schema, PROBLEM) else [None] * len(rows)
