"""Tables that deltalake and pyiceberg wrote give the rows that those libraries read."""

import datetime as dt
import json
import shutil
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.transforms import DayTransform, HourTransform, MonthTransform, YearTransform
from pyiceberg.types import LongType, StringType

from airflow_llm_provider.errors import InvalidInput, InvalidJob, NoRows, StorageError
from airflow_llm_provider.hooks import StorageHook
from airflow_llm_provider.sources import Delta, Iceberg
from airflow_llm_provider.sources.opening import Surroundings, open_source
from airflow_llm_provider.storage import Storage
from tests.support import lakes

DAYS = [dt.date(2026, 3, day) for day in (1, 1, 2, 3)]
TABLE = pa.table(
    {
        "id": pa.array([1, 2, 3, 4], pa.int32()),
        "text": ["a", "é", None, "d"],
        "shop": ["a b/%41=", "a b/%41=", "x", None],
        "day": DAYS,
        "time": [dt.datetime(day.year, day.month, day.day, 5, tzinfo=dt.UTC) for day in DAYS],
        "price": pa.array([Decimal("1.50")] * 4, pa.decimal128(5, 2)),
        "turns": [[{"role": "user", "n": 1}, None], None, [], [{"role": "b", "n": None}]],
        "tags": pa.array(
            [[("k", {"v": 1})], None, [], [("j", None)]], pa.map_(pa.string(), pa.struct({"v": pa.int64()}))
        ),
    }
)
NUMBERS = pa.table({"id": range(3000)})
DELETED = [0, 5, *range(700, 1500), 2999]


def by_id(table):
    return sorted(pa.table(table).to_pylist(), key=lambda row: row["id"])


def rows(source):
    return by_id(pa.Table.from_batches(StorageHook().read_batches(source)))


def ids(source):
    return [row["id"] for row in rows(source)]


def assert_any_range_is_read(table):
    source, live = (
        open_source(table, Surroundings(storage=Storage())),
        [number for number in range(3000) if number not in DELETED],
    )
    (shard,) = source.shards()
    layout = source.describe(shard)
    assert layout.rows == len(live)
    for start, stop in [(0, None), (0, 1), (4, 5), (697, 699), (698, 2000), (len(live) - 1, len(live)), (5000, None)]:
        batches = source.read(shard, layout.schema, start=start, stop=stop)
        assert [number for batch in batches for number in batch["id"].to_pylist()] == live[start:stop]
    return live


class TestDelta:
    @pytest.mark.parametrize("mapping", ["none", "name", "id"])
    def test_a_folder_gives_the_tables_rows(self, tmp_path, mapping):
        configuration = {"delta.columnMapping.mode": mapping}
        write_deltalake(tmp_path / "a #1", TABLE, partition_by=["shop", "day"], configuration=configuration)
        assert rows(tmp_path / "a #1") == by_id(TABLE)

    def test_versions_checkpoints_and_added_columns(self, tmp_path):
        write_deltalake(tmp_path, TABLE)
        DeltaTable(tmp_path).delete("id = 2")
        DeltaTable(tmp_path).create_checkpoint()
        write_deltalake(tmp_path, TABLE[1:2].append_column("new", [["x"]]), mode="append", schema_mode="merge")
        assert (ids(Delta(tmp_path, version="0")), ids(Delta(tmp_path, version=1))) == ([1, 2, 3, 4], [1, 3, 4])
        (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
        assert [row["new"] for row in rows(tmp_path)] == [None, "x", None, None]
        with pytest.raises(InvalidInput, match=r"no version 0 of .* versions 1 to 2"):
            rows(Delta(tmp_path, version=0))

    def test_partitions(self, tmp_path):
        write_deltalake(tmp_path, TABLE, partition_by=["day", "shop"])
        assert ids(Delta(tmp_path, partitions={"day": "2026-03-01"})) == [1, 2]
        assert ids(Delta(tmp_path, partitions={"day": DAYS, "shop": ["x", None]})) == [3, 4]
        for partitions, said in [({"dya": "x"}, "Did you mean 'day'"), ({"day": "today"}, "is no date")]:
            with pytest.raises(InvalidJob, match=said):
                rows(Delta(tmp_path, partitions=partitions))
        with pytest.raises(InvalidInput, match=r"Delta\(\.\.\., partitions="):
            rows(tmp_path / "day=2026-03-01")

    @pytest.mark.parametrize("inline", [False, True])
    def test_rows_in_a_deletion_vector_are_left_out(self, tmp_path, inline):
        write_deltalake(tmp_path, NUMBERS, configuration={"delta.enableDeletionVectors": "true"})
        lakes.delete_by_vector(tmp_path, DELETED, inline=inline)
        assert assert_any_range_is_read(Delta(str(tmp_path))) == [r["id"] for r in by_id(DeltaTable(tmp_path).scan())]
        for file in tmp_path.glob("ab/*.bin"):
            file.write_bytes(file.read_bytes()[:-6] + bytes(6))
            with pytest.raises(InvalidInput, match=r"deletion vector .* is damaged"):
                rows(tmp_path)

    @pytest.mark.parametrize("feature", ["catalogManaged", "somethingNew"])
    def test_an_unknown_feature_is_refused(self, tmp_path, feature):
        write_deltalake(tmp_path, NUMBERS)
        features = {"readerFeatures": [feature], "writerFeatures": [feature]}
        lakes.delta_commit(tmp_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
        with pytest.raises(InvalidInput, match=r"[Ee]xport"):
            rows(tmp_path)

    def test_what_is_missing_is_named(self, tmp_path):
        with pytest.raises(NoRows):
            rows(Delta(tmp_path))
        write_deltalake(tmp_path / "table", NUMBERS)
        with pytest.raises(InvalidInput, match="no Delta Lake table"):
            rows(Delta(tmp_path))
        next(tmp_path.glob("table/*.parquet")).unlink()
        with pytest.raises(InvalidInput, match=r"belongs to version 0 .* is gone"):
            rows(tmp_path / "table")

    def test_a_table_without_live_files_is_empty(self, tmp_path):
        write_deltalake(tmp_path, NUMBERS)
        DeltaTable(tmp_path).delete()
        assert list(StorageHook().read_batches(tmp_path)) == []

    def test_a_log_that_was_cleaned_up_to_its_checkpoint_is_read(self, tmp_path):
        write_deltalake(tmp_path, NUMBERS[:2])
        DeltaTable(tmp_path).create_checkpoint()
        next(tmp_path.glob("_delta_log/*.json")).unlink()
        assert ids(Delta(tmp_path)) == [0, 1]

    def test_a_large_data_file_is_streamed(self, tmp_path):
        write_deltalake(tmp_path, pa.table({"id": range(100), "text": ["x" * 10**6] * 100}))
        before = pa.total_allocated_bytes()
        assert max(pa.total_allocated_bytes() - before for _ in StorageHook().read_batches(tmp_path)) < 48 << 20


class TestIceberg:
    @pytest.fixture
    def catalog(self, tmp_path, monkeypatch):
        connection = {"conn_type": "iceberg", "host": f"sqlite:///{tmp_path}/catalog.db", "extra": {"name": "lake"}}
        monkeypatch.setenv("AIRFLOW_CONN_CATALOG", json.dumps(connection))
        return lakes.sql_catalog(tmp_path)

    def named(self, **options):
        return Iceberg("shop.reviews", catalog_conn_id="catalog", **options)

    def test_a_name_a_folder_and_a_metadata_file_give_the_tables_rows(self, catalog, tmp_path):
        table = catalog.create_table("shop.reviews", TABLE.schema)
        with table.update_spec() as spec:
            spec.add_identity("shop").add_identity("day")
        with pytest.raises(NoRows):
            rows(self.named())
        table.append(TABLE)
        for source in (self.named(), tmp_path / "shop/reviews", Iceberg(table.metadata_location)):
            assert rows(source) == by_id(table.scan().to_arrow())
        assert ids(self.named(partitions={"day": ["2026-03-01", "2026-03-03"], "shop": "a b/%41="})) == [1, 2]

    def test_columns_are_followed_by_id_and_a_snapshot_keeps_its_own(self, catalog):
        table = catalog.create_table("shop.reviews", TABLE.schema)
        table.append(TABLE)
        first, before = table.current_snapshot().snapshot_id, by_id(table.scan().to_arrow())
        table.manage_snapshots().create_tag(first, "first").commit()
        table.delete("id = 2")
        with table.update_schema() as schema:
            schema.rename_column("text", "body").delete_column("shop").update_column("id", LongType())
            schema.rename_column("turns.element.role", "speaker").add_column(("tags", "w"), StringType())
        with table.update_schema() as schema:
            schema.add_column("text", StringType()).add_column("shop", StringType())
        assert rows(self.named())[0] == by_id(TABLE)[0] | {
            "body": "a",
            "text": None,
            "shop": None,
            "turns": [{"speaker": "user", "n": 1}, None],
            "tags": [("k", {"v": 1, "w": None})],
        }
        assert ids(self.named()) == [1, 3, 4]
        assert rows(self.named(snapshot=str(first))) == rows(self.named(snapshot="first")) == before
        with pytest.raises(InvalidJob, match="no snapshot, tag or branch 7"):
            rows(self.named(snapshot=7))

    def test_an_added_file_is_read_by_its_names(self, catalog, tmp_path):
        table = catalog.create_table("shop.reviews", TABLE.schema)
        pq.write_table(TABLE, tmp_path / "added.parquet")
        table.add_files([str(tmp_path / "added.parquet")])
        table.update_schema().rename_column("text", "body").commit()
        assert rows(self.named()) == by_id(TABLE.rename_columns({"text": "body"}))

    def test_partitions_are_refused_where_older_files_lack_them(self, catalog):
        table = catalog.create_table("shop.reviews", TABLE.schema)
        table.append(TABLE)
        table.update_spec().add_field("time", DayTransform(), "time_day").commit()
        table.append(TABLE)
        with pytest.raises(InvalidInput, match="wasn't partitioned by 'time_day'"):
            rows(self.named(partitions={"time_day": "2026-03-01"}))
        table.overwrite(TABLE)
        assert ids(self.named(partitions={"time_day": "2026-03-01"})) == [1, 2]

    @pytest.mark.parametrize("kind", ["position", "puffin"])
    def test_deleted_rows_are_left_out(self, catalog, kind):
        table = catalog.create_table("shop.reviews", NUMBERS.schema)
        table.append(NUMBERS)
        lakes.delete_by_file(table, DELETED[:9], kind)
        lakes.delete_by_file(table, DELETED[3:], kind)
        assert assert_any_range_is_read(Iceberg(table.location()[7:])) == table.scan().to_arrow()["id"].to_pylist()

    @pytest.mark.parametrize("kind", ["position", "puffin", "bare"])
    def test_a_file_of_deletes_for_many_data_files_is_read_once(self, catalog, tmp_path, kind):
        table = catalog.create_table("shop.reviews", NUMBERS.schema)
        for start in (0, 3, 6):
            table.append(NUMBERS[start : start + 3])
        lakes.delete_by_file(table, [1], kind)
        source = open_source(Iceberg(table.location()[7:]), Surroundings(storage=Storage()))
        shards = source.shards()
        assert source.describe(shards[0]).rows == 2
        next(tmp_path.rglob("*.deletes")).unlink()
        batches = [batch for shard in shards for batch in source.read(shard, NUMBERS.schema)]
        assert sorted(pa.Table.from_batches(batches)["id"].to_pylist()) == [0, 2, 3, 5, 6, 8]

    @pytest.mark.parametrize(
        ("transform", "folder", "found"),
        [
            (YearTransform(), "2024", [0, 1, 2]),
            (MonthTransform(), "2024-06", [0, 1]),
            (DayTransform(), "2024-06-07", [0, 1]),
            (HourTransform(), "2024-06-07-13", [0]),
        ],
        ids=str,
    )
    def test_partitions_are_spelt_as_their_folders(self, catalog, tmp_path, transform, folder, found):
        times = [dt.datetime(*time) for time in [(2024, 6, 7, 13), (2024, 6, 7, 14), (2024, 7, 7), (2025, 6, 7)]]
        data = pa.table({"id": range(5), "time": [*times, None]})
        table = catalog.create_table("shop.reviews", data.schema)
        table.update_spec().add_field("time", transform, "period").commit()
        table.append(data)
        assert (tmp_path / f"shop/reviews/data/period={folder}").is_dir()
        assert ids(self.named(partitions={"period": folder})) == found
        assert ids(self.named(partitions={"period": "null"})) == ids(self.named(partitions={"period": None})) == [4]
        with pytest.raises(InvalidJob, match="partitions gives 'period'"):
            rows(self.named(partitions={"period": "54"}))

    def test_equality_deletes_are_refused(self, catalog):
        table = catalog.create_table("shop.reviews", NUMBERS.schema)
        table.append(NUMBERS)
        lakes.delete_by_file(table, [1], "equality")
        with pytest.raises(InvalidInput, match="equality deletes"):
            rows(self.named())

    def test_a_folder_that_could_give_another_tables_rows_is_refused(self, catalog, tmp_path):
        catalog.create_table("shop.reviews", NUMBERS.schema).append(NUMBERS)
        with pytest.raises(InvalidInput, match="is a copy of"):
            rows(shutil.copytree(tmp_path / "shop/reviews", tmp_path / "copy"))
        catalog.drop_table("shop.reviews")
        with pytest.raises(InvalidJob, match=r"has no table 'shop\.reviews'"):
            rows(self.named())
        catalog.create_table("shop.reviews", TABLE.schema)
        with pytest.raises(InvalidInput, match="which Iceberg table is the current one"):
            rows(tmp_path / "shop/reviews")

    def test_a_rest_catalog_is_asked_with_the_connections_token(self, catalog, monkeypatch):
        table = catalog.create_table("shop.reviews", NUMBERS.schema)
        table.append(NUMBERS[:2])
        metadata = json.loads(table.metadata.model_dump_json())
        loaded = {"metadata-location": table.metadata_location, "metadata": metadata}
        replies = {"/v1/config": {"defaults": {}, "overrides": {}}, "/v1/namespaces/shop/tables/reviews": loaded}

        class Catalog(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200 if self.headers["Authorization"] == "Bearer hunter2" else 401)
                self.end_headers()
                self.wfile.write(json.dumps(replies[self.path.partition("?")[0]]).encode())

        with HTTPServer(("127.0.0.1", 0), Catalog) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            connection = {
                "conn_type": "iceberg",
                "host": f"http://127.0.0.1:{server.server_port}",
                "password": "hunter2",
            }
            monkeypatch.setenv("AIRFLOW_CONN_CATALOG", json.dumps(connection))
            try:
                assert ids(self.named()) == [0, 1]
            finally:
                server.shutdown()

    def test_a_catalog_that_fails_is_named_without_its_secret(self, monkeypatch):
        connection = {"conn_type": "iceberg", "host": "nonsense://me:hunter2@localhost/db"}
        monkeypatch.setenv("AIRFLOW_CONN_CATALOG", json.dumps(connection))
        with pytest.raises(StorageError, match="Connection 'catalog'") as caught:
            rows(self.named())
        assert "hunter2" not in str(caught.value)
