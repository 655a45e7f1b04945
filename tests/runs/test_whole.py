"""Only whole results are passed on, and `_SUCCESS` is true whenever it is there."""

import json
import shutil
from types import SimpleNamespace

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk import DAG, Asset

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.packs import Packs
from airflow_llm_provider.errors import EngineError, InvalidInput, PlanReplaced, TooManyErrors
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.operators import BatchInferenceGroup, BatchInferenceOperator
from airflow_llm_provider.operators.group import WorkOperator
from airflow_llm_provider.planning import check_jobs
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Answer

PART = "part-00000000-000000.parquet"


def second(bench, source):
    return {"source": source, "destination": str(bench.folder / "next"), "column_prefix": "next_"}


@pytest.mark.parametrize("named_by", [lambda summary: summary, lambda summary: summary["destination"]])
def test_a_job_that_reads_a_preview_is_a_preview(bench, remote_job, named_by):
    bench.write(9)
    first = bench.run(**remote_job(preview=5))
    task = BatchInferenceOperator(
        task_id="next", outlets=[Asset("next")], **remote_job(**second(bench, named_by(first)))
    )
    summary = task.execute({})
    assert (summary["rows"], summary["destination"], task.outlets) == (5, str(bench.folder / "next/_preview"), [])
    assert [path.name for path in (bench.folder / "next").iterdir()] == ["_preview"]
    assert bench.run(**remote_job(**second(bench, bench.run(**remote_job()))))["rows"] == 9


def test_a_group_that_reads_a_preview_is_a_preview(bench, remote_job):
    bench.write(9)
    arguments = remote_job(**second(bench, bench.run(**remote_job(preview=5))))
    with DAG("night") as dag:
        BatchInferenceGroup(group_id="next", workers=2, outlets=[Asset("next")], **arguments)
    xcoms, last = {}, dag.get_task("next.finish")
    ti = SimpleNamespace(xcom_push=lambda key, value: xcoms.update({key: value}), xcom_pull=lambda key, **_: xcoms[key])
    shares = dag.get_task("next.plan").execute({"ti": ti})
    last.by_worker = [WorkOperator(task_id="work", share=one, **arguments).execute({"ti": ti}) for one in shares]
    assert (last.execute({"ti": ti})["rows"], last.outlets) == (5, [])
    assert [path.name for path in (bench.folder / "next").iterdir()] == ["_preview"]


@pytest.mark.parametrize("path", ["out", "out/*.parquet", f"out/{PART}", "o*"])
def test_a_destination_whose_job_has_failed_is_no_source(bench, remote_job, path):
    bench.write(["a"])
    bench.write(["SLOW=0.5 REJECT"], "b.parquet")
    with pytest.raises(TooManyErrors):
        bench.run(**remote_job(max_error_rate=0))
    with pytest.raises(InvalidInput, match="hasn't finished"):
        bench.run(**remote_job(**second(bench, f"{bench.folder}/{path}")))


def test_a_glob_finds_no_empty_night_in_a_destination_that_has_no_part_yet(bench, remote_job):
    bench.write(["REJECT", "SLOW=60 last"])
    with pytest.raises(TooManyErrors):
        bench.run(**remote_job(max_error_rate=0))
    with pytest.raises(InvalidInput, match="hasn't finished"):
        bench.run(**remote_job(**second(bench, f"{bench.destination}/*.parquet"), if_empty="succeed"))


def test_a_copy_of_a_whole_destination_is_a_source_and_one_that_lacks_a_part_is_not(bench, remote_job):
    for name in ("a.parquet", "b.parquet"):
        bench.write(1, name)
    bench.run(**remote_job())
    copy = shutil.copytree(bench.destination, bench.folder / "copy", copy_function=shutil.copy)
    assert check_jobs(parse_jobs(remote_job(**second(bench, copy))), {})[0].plan.rows == 2
    (copy / PART).unlink()
    with pytest.raises(InvalidInput, match="have changed since its job finished"):
        check_jobs(parse_jobs(remote_job(**second(bench, copy))), {})


class SlowUploads(Storage):
    """Something else happens between the moment at which an upload of a part begins, and that at which it lands."""

    def write(self, url, data):
        if url.endswith(PART):
            self.meanwhile()
        super().write(url, data)


def test_a_replaced_jobs_upload_that_lands_late_withdraws_success(bench, remote_job):
    prompts = bench.write(2)
    bench.run(**remote_job(prompt="Old ${prompt}"))
    late, storage = (bench.destination / PART).read_bytes(), SlowUploads()
    storage.meanwhile = lambda: bench.run(**remote_job(overwrite=True))
    replaced = Destination(storage, str(bench.destination))
    replaced.join(replaced.read_plan().id)
    with pytest.raises(PlanReplaced):
        replaced.write_result(PART, late)
    assert not bench.succeeded
    bench.run(**remote_job())
    bench.assert_answered(prompts)


def test_a_part_is_not_accepted_by_the_digest_of_another(bench, remote_job):
    prompts = bench.write(251)
    bench.run(**remote_job(max_concurrency=None))
    bench.write(prompts, compression="gzip")
    (planned,) = check_jobs(parse_jobs(remote_job()), {})
    first = Inventory(planned.destination).footers[PART].provenance
    assert [planned.plan.accepts(name, first) for name in planned.plan.parts] == [True, False]


def test_an_overwrite_that_cant_start_leaves_the_journal(bench, remote_job, monkeypatch):
    bench.write(["a", "SLOW=0.5 REJECT", "SLOW=60 last"])
    with pytest.raises(TooManyErrors):
        bench.run(**remote_job(max_error_rate=0))
    before = set(bench.destination.glob("_journal/*"))
    monkeypatch.setenv("AIRFLOW_LLM_JOURNAL_SECONDS", "0.05")
    with pytest.raises(EngineError):
        bench.run(engine=bench.fake.engine({"model": "typo"}, die_saying="no such model"), overwrite=True)
    assert set(bench.destination.glob("_journal/*")) == before != set()


def test_a_footer_or_a_journal_of_a_later_format_is_refused(bench, remote_job):
    bench.write(1)
    bench.run(**remote_job())
    (journal := bench.destination / f"_journal/{'0' * 32}.msgpack").parent.mkdir(exist_ok=True)
    journal.write_bytes(msgspec.msgpack.encode({"format_version": 99, "other": []}))
    with pytest.raises(InvalidInput, match="msgpack has format version 99"):
        bench.run(**remote_job(overwrite=True))
    journal.unlink()
    table = pq.read_table(bench.destination / PART)
    pq.write_table(
        table.replace_schema_metadata({"airflow_llm_provider": json.dumps({"format_version": 99})}),
        bench.destination / PART,
    )
    with pytest.raises(InvalidInput, match="parquet has format version 99"):
        bench.run(**remote_job(overwrite=True))


def test_a_merge_leaves_a_cache_file_of_a_later_format_alone(tmp_path):
    later = tmp_path / f"{'a' * 24}_9999-12-31_10_{'0' * 32}.answers"
    pq.write_table(pa.table({"other": [1]}).replace_schema_metadata({"format_version": "99"}), later)
    packs = Packs(Storage(), str(tmp_path), "a" * 24)
    for number in range(8):
        packs.add(bytes([number]) * 16, Answer(text="a"))
        packs.save()
    packs.merge()
    assert later.exists()
    assert len(list(tmp_path.iterdir())) == 2
