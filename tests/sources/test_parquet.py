import datetime as dt
import random
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.planning.parts import divide
from airflow_llm_provider.planning.sizes import rows_wanted
from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.tables import digest, read_batches

MB = 1 << 20


def largest_row(source, shard):
    return max(span.size // span.rows for span in source.describe(shard).spans)


@pytest.fixture
def shard(tmp_path, source):
    def shard(table, **options):
        pq.write_table(table, tmp_path / "x.parquet", **options)
        return source.shards()[0]

    return shard


def repeated(values, indices):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), values)


def test_every_type_keeps_its_values(shard, read):
    columns = [
        (pa.uint64(), 2**64 - 1),
        (pa.int8(), -1),
        (pa.float32(), 0.5),
        (pa.bool_(), True),
        (pa.null(), None),
        (pa.decimal128(38, 10), Decimal("1.0000000001")),
        (pa.timestamp("ns", "Asia/Tokyo"), 1),
        (pa.date32(), dt.date(1, 1, 1)),
        (pa.time64("us"), dt.time(1, 2)),
        (pa.duration("ms"), 5),
        (pa.binary(), b"\xff"),
        (pa.binary(2), b"ab"),
        (pa.large_string(), "é"),
        (pa.uuid(), b"0123456789abcdef"),
        (pa.json_(), '{"a": 1}'),
        (pa.map_(pa.string(), pa.list_(pa.int32())), [("a", [1, None])]),
        (pa.large_list(pa.struct([("role", pa.string()), ("a.b", pa.int8())])), [{"role": "user"}, None]),
    ]
    table = pa.table({f"c.{index}": pa.array([value, None] * 300, kind) for index, (kind, value) in enumerate(columns)})
    table = table.append_column("vector", pa.array([[1, 2]] * 600, pa.list_(pa.float32(), 2)))
    shard(table, row_group_size=250)
    assert read() == table
    assert digest(read()) == digest(table)


def test_sparks_files_keep_far_dates(tmp_path, read):
    times = [dt.datetime(9999, 12, 31, 23, 59, 59, 999999), dt.datetime(1, 1, 1)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"at": times}), tmp_path / "000000_0", **options)
    (tmp_path / "000001_0").touch()
    assert read("_SUCCESS").to_pydict() == {"at": times}


def test_what_polars_and_duckdb_write_is_read_as_they_read_it(tmp_path, read):
    frame = pl.DataFrame({"s": ["a", None], "c": ["x", "y"], "l": [["p"], None], "t": [{"k": "v"}, None], "d": [1, 2]})
    frame.cast({"c": pl.Categorical}).write_parquet(tmp_path, partition_by="d")
    assert read().to_pylist() == frame.to_dicts()
    query = """select 'z' s, 3::bigint d, uuid '00000000-0000-0000-0000-000000000001' u, '{"a":1}'::json j,
        map {'k': 1.5} m, 'a'::enum('a', 'b') e, interval 1 day i, ['long ' || repeat('x', 99)] l"""
    duckdb.sql(f"copy ({query}) to '{tmp_path}/z.parquet' (parquet_version v2)")
    (theirs,) = pq.read_table(tmp_path / "z.parquet").to_pylist()
    assert read().to_pylist()[-1] == {"c": None, "t": None, **theirs}


@pytest.mark.parametrize("index", [pd.RangeIndex(10, 16, 2, name="id"), pd.Index([12, 10, 14], name="id")])
def test_a_pandas_index_becomes_a_column_and_its_metadata_goes(tmp_path, read, index):
    frame = pd.DataFrame({"kind": pd.Categorical(["b", "a", "b"]), "n": pd.array([1, None, 3], "Int64")}, index=index)
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=2)
    table = read()
    assert table.to_pydict() == {"kind": ["b", "a", "b"], "n": [1, None, 3], "id": list(index)}
    assert not table.schema.metadata


@pytest.mark.parametrize(
    ("start", "stop"), [(0, None), (0, 1), (699, 701), (700, 1400), (1999, 5000), (5, 5), (2000, None)]
)
def test_any_range_of_rows_is_read(source, shard, start, stop):
    table = pa.table({"n": range(2000), "other": range(2000)})
    schema = pa.schema([("absent", pa.list_(pa.string())), ("n", pa.float64())])
    batches = source.read(shard(table, row_group_size=700), schema, start=start, stop=stop)
    expected = [{"absent": None, "n": n} for n in range(2000)[start:stop]]
    assert pa.Table.from_batches(batches, schema).to_pylist() == expected


@pytest.mark.parametrize("schema", [pa.schema([]), pa.schema([("absent", pa.int8())])])
def test_rows_are_counted_when_no_stored_column_is_wanted(source, shard, schema):
    assert sum(map(len, source.read(shard(pa.table({"n": range(999)})), schema))) == 999


@pytest.mark.parametrize("as_dictionary", [False, True])
def test_2200_prompts_of_a_megabyte_are_streamed(source, shard, as_dictionary):
    big = shard(pa.table({"prompt": repeated(["x" * MB], [0] * 2200)}), store_schema=as_dictionary)
    assert MB <= largest_row(source, big) < 2 * MB
    before, rows = pa.total_allocated_bytes(), 0
    for batch in read_batches(source):
        rows += batch.num_rows
        assert batch.get_total_buffer_size() <= 9 * MB
        assert pa.total_allocated_bytes() - before < 64 * MB
    assert rows == 2200


def test_a_huge_row_group_is_not_loaded_whole(source, shard):
    noise = random.Random(0).randbytes(40 * MB)
    cells = [noise[start : start + 4096] for start in range(0, len(noise), 4096)]
    big = shard(pa.table({"blob": cells}), compression="none", write_batch_size=64)
    assert 4096 <= largest_row(source, big) < 5000
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() - before for _ in read_batches(source)) < 36 * MB


@pytest.mark.parametrize("row_group_size", [10_000, 1_000_000])
@pytest.mark.parametrize("nested", [False, True])
def test_long_rows_late_in_a_file_are_found(source, shard, row_group_size, nested):
    column = repeated(["short", "x" * (MB // 4)], [0] * 55_000 + [1] * 40)
    if nested:
        column = pa.ListArray.from_arrays(range(len(column) + 1), pa.StructArray.from_arrays([column], ["content"]))
    late = shard(pa.table({"prompt": column}), row_group_size=row_group_size, store_schema=False)
    assert largest_row(source, late) >= MB // 5


@pytest.mark.parametrize(("long", "rows"), [("x" * 10 * MB, 1), ("x" * 2 * MB, 5), ("x" * 1000, 10_000)], ids=range(3))
def test_a_group_of_long_rows_says_nothing_of_the_other_groups(source, shard, long, rows):
    texts = [f"row {number}" for number in range(100_000)] + [long] * rows
    spans = source.describe(shard(pa.table({"text": texts}), row_group_size=10_000)).spans
    assert 10e6 < sum(span.size for span in spans) < 14e6
    assert sum(span.rows for span in spans if span.size < 40 * span.rows) == 100_000
    part_rows, cuts = divide(spans, None, rows_wanted(len(texts)), answer_bytes=1000, samples=1)
    assert len(texts) // part_rows + len(cuts) == 128


def test_delta_encoded_text_is_weighed_decoded(source, shard):
    table = pa.table({"prompt": ["x" * 50_000 + str(number) for number in range(200)]})
    delta = shard(table, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    assert largest_row(source, delta) >= 50_000


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: b"", lambda data: data[:4] + bytes(99) + data[103:]]
)
def test_a_damaged_file_is_named(shard, read, tmp_path, damage):
    shard(pa.table({"n": range(1000)}))
    with pytest.raises(InvalidInput, match=r"x\.parquet"):
        read("x.parquet", damage((tmp_path / "x.parquet").read_bytes()))


def test_text_that_is_not_utf8_is_refused(shard, read):
    shard(pa.table({"prompt": pa.array([b"caf\xe9"]).view(pa.string())}))
    with pytest.raises(InvalidInput, match=r"'prompt' of .*x\.parquet.*UTF8"):
        read()


def test_a_row_past_the_limit_is_refused_before_any_is_run(source, shard):
    huge = shard(pa.table({"prompt": ["a", "x" * (limits.ROW_BYTES + 1), "b"]}), compression="zstd")
    with pytest.raises(InvalidInput, match="limit of 64 MiB"):
        source.describe(huge)
    with pytest.raises(InvalidInput, match="Row 2 of"):
        list(source.read(huge, pa.schema([("prompt", pa.string())])))


def test_nesting_past_the_limit_is_refused(shard, read):
    value = 1
    for _ in range(limits.NESTING + 1):
        value = {"a": value}
    shard(pa.table({"deep": [value]}))
    with pytest.raises(InvalidInput, match="nested more than"):
        read()
