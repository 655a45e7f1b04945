"""The rules of a publish are the same for each kind of table. tests/real/test_databases.py adds PostgreSQL."""

import datetime as dt
import json
import logging
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable
from pyiceberg.transforms import DayTransform

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from tests.support import lakes
from tests.support.tables import KINDS, DeltaLake, Duck, IcebergLake, Sqlite, connected, run_publish


@pytest.fixture(params=KINDS)
def target(request, tmp_path, monkeypatch):
    return connected(KINDS[request.param](tmp_path), monkeypatch)


def labels(ids, texts, **others):
    return {"id": ids, "label": pa.array(list(texts), pa.string()), **others}


class TestEveryTable:
    def test_only_what_changed_is_written_and_a_failed_row_keeps_its_value(self, target):
        assert target.publish(labels([1, 2, 3, 4, 5], "abcde")) == {"inserted": 5}
        night = labels([6, 3, 2, 1, 4, 7], ["f", None, "B", "a", None, None])
        counts = {"inserted": 1, "updated": 2, "unchanged": 1, "deleted": 1, "failed": 2}
        assert target.publish(night, failed=[1, 5], delete_missing=True) == counts
        assert target.values() == {1: "a", 2: "B", 3: "c", 4: None, 6: "f"}
        assert target.publish(night, failed=[1, 5], delete_missing=True) == {"unchanged": 4, "failed": 2}

    def test_an_older_run_undoes_nothing_of_a_newer_one(self, target):
        def night(day, ids, texts, **options):
            return target.publish(
                labels(ids, texts, day=[dt.date(2026, 3, day)] * len(ids)), version_column="day", **options
            )

        night(1, [1, 2], "ab")
        assert night(2, [1, 3], "Ac", delete_missing=True) == {"inserted": 1, "updated": 1, "deleted": 1}
        assert night(1, [1, 2], "ab", delete_missing=True) == {"unchanged": 2}
        assert night(2, [3], "C") == {"updated": 1}
        assert night(1, [1, 4], "ad") == {"inserted": 1, "unchanged": 1}
        assert target.values() == {1: "A", 3: "C", 4: "d"}

    def test_a_version_that_is_a_number_is_not_compared_as_text(self, target):
        target.make(labels([1], "a", night=["10"]))
        with pytest.raises(InvalidJob, match="where 9 is later than 10"):
            target.publish(labels([1], "b", night=[9]), version_column="night")

    def test_rows_are_deleted_only_where_the_results_have_the_value(self, target):
        options = {"key": ["path", "id"], "delete_missing": "path", "version_column": "day"}
        target.publish(labels(range(8), "abcdefgh", path=list("ppqqrrss"), day=[1, 1, 1, 1, 1, 1, 3, 3]), **options)
        # q couldn't be read, r isn't among the results, and the table has a later s.
        night = labels([0, None, 6, 9], ["a", None, "G", "j"], path=list("pqss"), day=[2] * 4)
        assert target.publish(night, failed=[1], **options) == {"updated": 1, "unchanged": 2, "deleted": 1, "failed": 1}
        assert target.values() == dict(zip([0, *range(2, 8)], "acdefgh", strict=True))

    def test_an_empty_or_broken_night_cannot_empty_the_table(self, target):
        target.publish(labels([1, 2, 3], "abc"))
        assert target.publish(labels(pa.array([], pa.int64()), "")) == {}
        assert target.publish(labels([1, 2, 3], [None] * 3), failed=range(3), delete_missing=True) == {"failed": 3}
        with pytest.raises(InvalidInput, match="would empty the table"):
            target.publish(labels(pa.array([], pa.int64()), ""), delete_missing=True)
        with pytest.raises(InvalidInput, match="would delete 2 of the 3 rows"):
            target.publish(labels([1], "A"), delete_missing=True)
        assert target.values() == {1: "a", 2: "b", 3: "c"}
        assert target.publish(labels([1], "a"), delete_missing=True, max_delete_share=1)["deleted"] == 2

    def test_bad_input_is_named_without_its_values_before_anything_is_written(self, target, caplog):
        caplog.set_level(logging.INFO)
        target.make(labels([1], "a", stars=[5]))
        for rows, options, message in [
            (labels([1, None], "xy"), {}, "llm_row_id is 'a:1', the key 'id' is null"),
            (labels(["7654321", "2", "7654321"], "xyz"), {}, "repeats .* 'a:0' and .* 'a:2'"),
            (labels([1], "x", star=[1]), {}, "no column 'star' in .* Did you mean 'stars'"),
            (labels([1], "x"), {"columns": {"label": "lable"}}, "'lable', which the results lack. Did you mean"),
            (labels([1, 2, 3], "xyz", stars=["1", "2", "7654321 stars"]), {}, "'stars' .* can't hold .* 'a:2'"),
            (labels([1, 2], "xy", stars=[1.0, 7654321.5]), {}, "'stars' .* can't hold .* 'a:1'"),
            (labels([1, 2], "xy", stars=[1, None]), {"version_column": "stars"}, "'a:1', the column 'stars' is null"),
        ]:
            with pytest.raises(InvalidJob, match=message) as caught:
                target.publish(rows, **options)
            assert "7654321" not in f"{caught.value} {caught.value.__cause__} {caplog.text}"
        assert target.rows() == [{"id": 1, "label": "a", "stars": 5}]

    def test_a_first_night_on_which_every_row_failed_makes_an_empty_table(self, target):
        target.name = "parts"  # DuckDB could take this for a variable of ours.
        assert target.publish(labels([1], [None]), failed=[0]) == {"failed": 1}
        assert target.publish(labels([1], "a")) == {"inserted": 1}

    def test_a_first_night_without_any_embedding_leaves_the_length_to_the_next(self, target):
        def night(vector):
            return {"id": [1], "llm_embedding": pa.array([vector], pa.list_(pa.float32()))}

        assert target.publish(night(None), failed=[0]) == {"failed": 1}
        assert target.publish(night([0.5, 1])) == {"inserted": 1}
        if target.connection and target.connection["conn_type"] in ("postgres", "duckdb"):
            with pytest.raises(InvalidInput, match=r"(vector\(2\)|FLOAT\[2\]), and can't hold"):
                target.publish(night([1, 2, 3]))

    def test_a_row_that_is_skipped_loses_last_nights_value(self, target):
        target.publish(labels([1], "a"))
        night = labels([1], [None], llm_finish_reason=["skipped"])
        assert target.publish(night, columns=["label"]) == {"updated": 1}
        assert target.values() == {1: None}

    def test_a_users_table_keeps_its_other_columns(self, target):
        target.make(labels([1, 2, 3], "abc", note=list("xxy")))
        rows = {"ID": [2, 4], "llm_parsed": [{"label": "B"}, {"label": "d"}]}
        assert target.publish(rows, columns={"Label": "llm_parsed.label"}) == {"inserted": 1, "updated": 1}
        assert target.values() == {1: "a", 2: "B", 3: "c", 4: "d"}
        assert target.values("note") == {1: "x", 2: "x", 3: "y", 4: None}

    def test_a_table_whose_key_repeats_is_refused(self, target):
        target.make(labels([1, 1], "ab"))
        with pytest.raises(InvalidJob, match="several rows with one value of the key"):
            target.publish(labels([1], "c"))

    def test_names_stay_text(self, target):
        target.name, odd = 'a"; drop table x; -- %s.b', ['i"d; --', "it's %s ?", "a.b `c`", "failed", "c0"]
        for text, counts in (("x", {"inserted": 1}), ('\\N,"\n\\.\n', {"updated": 1})):
            assert target.publish({name: ["k" if name == odd[0] else text] for name in odd}, key=odd[0]) == counts
        assert target.rows() == [dict.fromkeys(odd, text) | {odd[0]: "k"}]

    def test_every_result_column_is_written_by_default_and_a_row_that_moved_is_unchanged(self, target):
        row = {
            "price": Decimal("1.50"),
            "day": dt.date(2026, 3, 1),
            "naive": dt.datetime(2026, 3, 1, 5, 6, 7, 8),
            "uuid": uuid.UUID(int=7),
            "data": b"\0\\x",
            "flag": True,
            "empty": "",
            "nothing": None,
            "tags": ['a "b"\\', None, "NULL"],
            "llm_parsed": {"label": "é", "scores": [0.1]},
            "llm_embedding": [0.5, 0.25],
        }
        rows = {name: [value] * 2 for name, value in row.items()}
        rows["uuid"] = pa.array([row["uuid"].bytes] * 2, pa.binary(16)).cast(pa.uuid())
        rows["llm_embedding"] = pa.array(rows["llm_embedding"], pa.list_(pa.float32()))
        assert target.publish({"id": [1, 2], **rows}, columns=None) == {"inserted": 2}
        assert target.publish({"id": [2, 1], **rows}, columns=None) == {"unchanged": 2}
        found = target.rows()[0]
        assert set(found) == {"id", *row, "llm_row_id", "llm_error"}
        for name, value in row.items():
            if isinstance(found[name], str) and not isinstance(value, str):  # The table has no type for it.
                assert isinstance(target, Sqlite) or name in ("uuid", "llm_embedding")
                assert json.loads(found[name]) == value if isinstance(value, list | dict) else found[name] == str(value)
            else:
                assert (list(found[name]) if isinstance(value, list) else found[name]) == value

    def test_a_preview_is_checked_and_not_written(self, target):
        arguments = target.arguments(labels([1], "a"))
        preview = (target.folder / "night-1").rename(target.folder / "_preview")
        assert run_publish(arguments | {"results": preview})["preview"]
        assert target.rows() == []


def test_a_publish_that_is_killed_as_a_duckdb_file_appears_leaves_one_that_opens(tmp_path):
    for number in range(4):
        target = Duck(tmp_path / str(number))
        process = target.start(target.arguments(labels([1], "a")))
        while not (target.folder / "shop.duckdb").exists():
            assert process.exitcode in (None, 0)
        process.kill()
        process.join()
        assert target.values() in ({}, {1: "a"})


def test_changes_too_large_for_a_delta_merge_are_streamed(tmp_path):
    target, long = DeltaLake(tmp_path), "x" * (1 << 20)
    target.make(labels([0, 1, 2], "abc", note=list("xxy")))
    assert target.publish(labels(range(3, 53), [long] * 50)) == {"inserted": 50}
    night = labels(range(1, 54), ["b", *[f"{long}!"] * 52])
    assert target.publish(night, delete_missing=True) == {"inserted": 1, "updated": 51, "unchanged": 1, "deleted": 1}
    table = DeltaTable(target.to.url)
    assert [commit["operationParameters"]["mode"] for commit in table.history(2)] == ["Overwrite", "Append"]
    assert table.metadata().partition_columns == ["note"]
    found = {row["id"]: (len(row["label"]), row["note"]) for row in target.rows()}
    assert found == dict.fromkeys(range(3, 54), (len(long) + 1, None)) | {1: (1, "x"), 2: (len(long) + 1, "y")}


@pytest.mark.parametrize(("changed", "operation"), [([1], "MERGE"), ([1, 100], "WRITE")])
def test_a_delta_merge_scans_only_so_much_of_a_table(tmp_path, monkeypatch, changed, operation):
    (target := DeltaLake(tmp_path)).make(labels([0, 1, 100, 101], "aaaa", note=list("xxyy")))
    sizes = [file.stat().st_size for file in target.to.url.glob("*/*.parquet")]
    monkeypatch.setattr("airflow_llm_provider.publish.delta._SCANNED_BYTES", max(sizes))
    assert target.publish(labels(changed, "b" * len(changed))) == {"updated": len(changed)}
    assert [commit["operation"] for commit in DeltaTable(target.to.url).history(1)] == [operation]
    found = {row["id"]: (row["label"], row["note"]) for row in target.rows()}
    assert found == {key: ("b" if key in changed else "a", "x" if key < 100 else "y") for key in (0, 1, 100, 101)}


def test_a_delta_tables_constraint_is_kept_without_showing_the_row(tmp_path):
    (target := DeltaLake(tmp_path)).make(labels([1], "a", note=["x"]))
    DeltaTable(target.to.url).alter.add_constraint({"short": "label < 'c'"})
    with pytest.raises(InvalidInput, match="breaks a constraint") as caught:
        target.publish(labels([1], ["private"]))
    assert "private" not in str(caught.value)
    assert target.values() == {1: "a"}


def test_an_iceberg_table_gets_one_snapshot_and_keeps_its_other_files_and_its_deletes(tmp_path, monkeypatch):
    target = connected(IcebergLake(tmp_path), monkeypatch)
    rows = pa.table(labels([1, 2, 3], "abc", time=[dt.datetime(2026, 3, 1)] * 3))
    table = target.catalog.create_table("shop.labels", rows.schema)
    table.update_spec().add_field("time", DayTransform(), "day").commit()
    table.append(rows)
    lakes.delete_by_file(table, [0])
    table.append(pa.table(labels([4], "d", time=[dt.datetime(2026, 3, 2)])))
    other, snapshots = next(tmp_path.rglob("day=2026-03-02/*")), len(table.snapshots())
    for counts in ({"updated": 1}, {"unchanged": 1}):
        assert target.publish(labels([2], "B", time=[dt.datetime(2026, 3, 3)])) == counts
    assert target.values() == {2: "B", 3: "c", 4: "d"}
    assert len(table.refresh().snapshots()) == snapshots + 1
    assert f"file://{other}" in {task.file.file_path for task in table.scan().plan_files()}
