"""Puts the pieces that ``Joined`` joins in order. Pieces that were mended late stand after the others in a source."""

import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.sources.batches import decoded
from airflow_llm_provider.sources.schemas import plain

#: The id of a row that was read from a job's part, or from one of the shards into which ``Mending`` divides that.
_FROM_A_PART = r"^(?P<part>.*part-\d{8}-\d{6}\.parquet)(?P<shard>#mended-\d+|):\d+$"
_ROW = r":(?P<row>\d{1,18})$"


class PieceOrder:
    """Pieces go by ``path``, ``page`` and ``start``, then by ``chunk``, and then as their first source had them."""

    def __init__(self, schema: pa.Schema, by: str) -> None:
        kinds = {field.name: plain(field.type, small=True) for field in schema if not pa.types.is_nested(field.type)}
        positions = [name for name in ("path", "page", "start") if {name, "path"} <= kinds.keys()]
        self._places = list(dict.fromkeys([by, *positions]))
        chunk = kinds.get("chunk", pa.null())
        is_number = pa.types.is_integer(chunk) or pa.types.is_floating(chunk) or pa.types.is_decimal(chunk)
        self._chunk = ["chunk"] if is_number and by != "chunk" else []
        # A job's own columns come after those that it has carried over, so the earliest job's id is first.
        self._ids = [name for name, kind in kinds.items() if name.endswith("row_id") and kind == pa.string()]
        #: The columns that the order needs.
        self.columns = [*self._places, *self._chunk, *self._ids]

    def keys(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        """Return what a batch's pieces are sorted by. The value that they share is ``key 0``."""
        keys = {f"key {number}": decoded(batch[name]) for number, name in enumerate(self._places)}
        if pa.types.is_floating((by := keys["key 0"]).type):  # pandas writes a missing number as NaN.
            keys["key 0"] = pc.if_else(pc.is_nan(by), None, by)
        keys |= {name: decoded(batch[name]) for name in self._chunk}
        earlier = pa.nulls(len(batch), pa.string())
        for number, ids in enumerate(decoded(batch[name]) for name in self._ids):
            origin = pc.extract_regex(ids, _FROM_A_PART)
            part, shard = origin.flatten()
            row = pc.extract_regex(pc.if_else(origin.is_valid(), earlier, None), _ROW).flatten()[0].cast(pa.int64())
            keys, earlier = keys | {f"part {number}": part, f"row {number}": row, f"shard {number}": shard}, ids
        return keys

    def sort(self, index: pa.Table, kept: list[str]) -> pa.Table:
        """Sort by all the columns, and return the ``kept`` ones. ``lost`` marks the groups whose order is unknown."""
        places = [f"key {number}" for number in range(len(self._places))]
        lost = pa.repeat(False, len(index))
        if self._ids and pc.any(pc.not_equal(index["shard 0"], "")).as_py():
            # No earlier id says where such a piece stood.
            lost = _in_groups_with_several(index, [*places, "part 0"], "shard 0", "count_distinct")
        if self._chunk:
            # Each row's chunks are numbered from 0, so where several rows have one place, the numbers don't order them.
            repeats = _in_groups_with_several(index, [*places, "chunk"], "key 0", "count")
            index = index.set_column(len(places), "chunk", pc.if_else(repeats, None, index["chunk"]))
        order = pc.sort_indices(index, [(name, "ascending") for name in index.column_names])
        return index.select(kept).append_column("lost", lost).take(order)


def _in_groups_with_several(index: pa.Table, alike: list[str], column: str, count: str) -> pa.ChunkedArray:
    """Mark all the pieces of each group in which some that are ``alike`` have a ``count`` above one."""
    counted = index.group_by(alike, use_threads=False).aggregate([(column, count)])
    values = counted["key 0"].filter(pc.greater(counted[f"{column}_{count}"], 1))
    return pc.is_in(index["key 0"], values.combine_chunks())
