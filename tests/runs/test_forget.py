"""Erasure. Each test opens and unpacks every stored file, and finds nothing of the rows."""

import base64
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.erasure import Where, forget
from airflow_llm_provider.errors import InvalidInput, InvalidJob, Paused, ProviderError
from airflow_llm_provider.evals import Eval, evaluate
from airflow_llm_provider.hooks.connections import logins
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.operators import ForgetOperator
from airflow_llm_provider.run import finish_shares, plan_shares, work_share
from airflow_llm_provider.sources import SQL, Delta, Documents
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import Stop, run_until_stopped
from tests.stored.support import unpack
from tests.support.fake_engine import answer_to
from tests.support.jobs import wait_for
from tests.support.stores import moto_s3
from tests.support.tables import Sqlite, connected

ROWS = {
    "customer": ["ann", "zelda", "bob", "zelda", "cy"],
    "prompt": ["first", "zelda's secret", "second", "zelda's other", "third"],
}
OTHERS = {name: values[::2] for name, values in ROWS.items()}
TRACES = ["zelda", answer_to("zelda's secret"), answer_to("zelda's other")]


def unpacked(file):
    data = file.read_bytes()
    if not data.startswith(b"PAR1"):
        return data
    parquet = pq.ParquetFile(file)
    metadata = parquet.metadata.metadata
    schema = base64.b64decode(metadata[b"ARROW:schema"])
    return b"".join([data, schema, repr(parquet.read().to_pylist()).encode()])


def holding(folder, words=TRACES):
    """Name the files below a folder that hold one of the words."""
    contents = {file: unpacked(file) for file in folder.rglob("*") if file.is_file()}
    return sorted(
        str(file.relative_to(folder)) for file, data in contents.items() if any(w.encode() in data for w in words)
    )


def erase(folder, where=(("customer", "zelda"),), storage=None, **options):
    return forget(storage or Storage(), str(folder), Where.parse(dict(where)), **{"dry_run": False, **options})


def is_whole(folder):
    return (folder / "_SUCCESS").exists() and Destination(Storage(), str(folder)).is_whole()


@pytest.fixture
def lake(bench):
    """All that jobs write is below this folder, and their source is not."""
    bench.destination = bench.folder / "lake/out"
    return bench.folder / "lake"


@pytest.fixture
def job(bench, lake, remote_job, fake_server):
    def run(**given):
        fake_server.forget()
        return bench.run(**remote_job(**{"answer_cache": str(lake / "cache"), "max_error_rate": 0.9, **given}))

    yield run
    (fake_server.folder / "go").unlink(missing_ok=True)


async def two_calls(row, llm):
    await llm("the same for all")
    if "other" in row["prompt"]:
        raise ValueError(row["prompt"])
    first = await llm(row["prompt"])
    return (await llm(f"SAY about {row['prompt']}, {first.text}")).text


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"steps": two_calls},
        {"prompt": lambda row: f"SAY {row['prompt'].upper()} {row['prompt'][:9]}", "samples": 2},
        {
            "prompt": "NEEDS=9 SAY ${prompt}",
            "sampling": {"max_tokens": 2},
            "ask_again": {"sampling": {"max_tokens": 9}},
        },
        {"keep_columns": ["prompt"]},
    ],
    ids=["plain", "steps", "function", "ask_again", "keep_columns"],
)
def test_nothing_of_the_rows_is_left_and_nothing_else_is_lost(bench, lake, job, fake_server, kind):
    bench.write(ROWS)
    job(**kind, preview=2)
    job(**kind)
    others = [row for row in bench.rows if "zelda" not in row["prompt"]]
    before = holding(lake)
    assert erase(lake, dry_run=True).rows[str(bench.destination)] == 2 * kind.get("samples", 1)
    assert holding(lake) == before != []

    outcome = erase(lake)
    assert (holding(lake), outcome.not_erased) == ([], [])
    assert f"{bench.source}/a.parquet" in outcome.beyond_reach[0]
    assert (bench.rows, bench.manifest["rows"], is_whole(bench.destination)) == (others, len(others), True)
    assert erase(lake).rows == {}

    assert job(**kind)["erased"] == 2 * kind.get("samples", 1)  # The rows are still in the source.
    assert (fake_server.prompts, bench.rows, holding(lake)) == ([], others, [])
    bench.write(OTHERS)
    assert job(**kind)["erased"] == 0
    assert (fake_server.prompts, holding(lake)) == ([], [])
    assert [row["llm_response"] for row in bench.rows] == [row["llm_response"] for row in others]
    job(**kind, destination=str(lake / "next"))
    assert fake_server.prompts == []


def test_sampled_calls_are_not_made_again_when_erased_rows_before_them_leave_the_source(bench, lake, job, fake_server):
    given, rows = {"steps": two_calls, "sampling": {"temperature": 1}}, pa.table(ROWS)
    bench.write(rows)
    job(**given)
    for customer, left in (("zelda", [0, 2, 4]), ("bob", [0, 4])):
        erase(lake, {"customer": customer})
        bench.write(rows.take(left))
        assert (job(**given)["rows"], fake_server.prompts) == (len(left), [])
    assert holding(lake, ["zelda", "about second"]) == []


def test_the_answers_to_an_earlier_prompt_go_from_a_cache_outside_the_folder(bench, lake, job):
    bench.write(ROWS)
    cache = bench.folder / "cache"
    job(prompt="SAY ${prompt}", answer_cache=str(cache))
    job(
        prompt="SAY elsewhere ${prompt}",
        answer_cache=str(cache),
        destination=str(bench.folder / "elsewhere"),
        preview=1,
    )
    job(overwrite=True, answer_cache=None)
    (cache / f".{'0' * 32}.tmp").write_text("half of a pack, with zelda")
    erase(lake)
    assert holding(lake) == holding(cache) == []
    assert holding(cache, ["elsewhere first"])


def test_a_finished_destination_keeps_nothing_of_a_row_that_has_left_it(bench, lake, job, fake_server):
    bench.write(ROWS)
    job(steps=two_calls, answer_cache=None)
    bench.write(OTHERS, "b.parquet")
    job(steps=two_calls, answer_cache=None)
    assert {name.split("/")[1] for name in holding(lake)} >= {"_calls", "_runs"}
    (bench.source / "a.parquet").unlink()
    job(steps=two_calls, answer_cache=None, overwrite="inputs")
    assert holding(lake) == []
    bench.write(OTHERS, "c.parquet")
    job(steps=two_calls, answer_cache=None)
    assert fake_server.prompts == []


def test_calls_go_with_their_rows_also_if_no_result_was_ever_saved(bench, lake, job):
    bench.write(ROWS)
    job(steps=two_calls, answer_cache=None)
    for file in bench.destination.rglob("*"):  # This is what a kill leaves before the journal's first file.
        if file.is_file() and file.name != "_plan.json" and file.parent.name != "_calls":
            file.unlink()
    bench.write({name: [*values, "new"] for name, values in OTHERS.items()})
    with pytest.raises(Paused):
        job(steps=two_calls, answer_cache=None, pause_at="2020-01-01T00:00:00Z")
    assert holding(lake)
    assert "nothing says yet whose they are" in "".join(erase(lake).not_erased)
    assert job(steps=two_calls, answer_cache=None)["rows"] == 4
    assert holding(lake) == erase(lake).not_erased == []


def test_a_chain_and_its_evals_go_on_without_the_rows(bench, lake, job, fake_server):
    bench.write(ROWS | {"id": ["a", "zelda-1", "b", "zelda-2", "c"]})
    second = {"source": str(lake / "out"), "destination": str(lake / "second"), "prompt": "SAY ${prompt}"}
    jobs = [{}, second | {"keep_columns": ["id"], "column_prefix": "second_"}]
    job(jobs=jobs)
    options = {"scorer": "exact", "expected": "prompt", "id_column": "id", "history": str(lake / "evals")}
    pq.write_table(pq.read_table(lake / "out").take([0, 2, 4]), later := bench.folder / "later.parquet")
    for day, results in (("2026-03-01", lake / "out"), ("2026-03-02", later)):
        own = {"results": str(results), "destination": str(lake / "evals" / day), "as_of": day, "on_regression": "warn"}
        evaluate(Eval.parse({**options, **own, "group_by": "customer"}), {})
    assert "evals/2026-03-02/_summary.json" in holding(lake)
    outcome = ForgetOperator(task_id="forget", folder=str(lake), where={"Customer": ["zelda", "nobody"]}).execute({})
    assert (holding(lake), list(outcome["rows"].values())) == ([], [2, 2, 2])
    assert [summary["rows"] for summary in job(jobs=jobs)] == [3, 3]
    assert (fake_server.prompts, holding(lake)) == ([], [])
    own = {"results": str(lake / "out"), "destination": str(lake / "evals/last")}
    assert evaluate(Eval.parse(options | own), {})["pairing"]["paired"] == 3


def test_a_paused_job_on_a_query_loses_the_rows_from_its_copy_and_its_journal(
    bench, lake, job, fake_server, monkeypatch
):
    connected(Sqlite(bench.folder), monkeypatch).make(
        {"customer": ["zelda", *"abcdefgh", "zelda"], "label": list("0123456789")}
    )
    given = {
        "source": SQL(conn_id="target", table="labels"),
        "prompt": "${label} SAY ${customer}",
        "max_concurrency": 1,
    }
    given["logins"] = logins(given["source"].conn_ids())
    with pytest.raises(Paused):
        job(**given, token_budget=20)
    asked = fake_server.prompts
    assert {name.split("/")[1] for name in holding(lake)} >= {"_source", "_journal"}
    assert erase(lake).not_erased == holding(lake) == []
    assert job(**given)["rows"] == 8
    assert holding(lake) == []
    assert sorted(asked + fake_server.prompts) == sorted(
        {*asked, *(f"{n} SAY {name}" for n, name in enumerate("abcdefgh", 1))}
    )


def test_rows_of_csv_files_tables_and_documents_go_from_any_kind_of_result(bench, lake, job, fake_server):
    bench.source.mkdir()
    (bench.source / "a.csv").write_text("customer;prompt\nzelda;zelda's secret\nann;first\nbob;second\n")
    write_deltalake(bench.folder / "table", pa.table(ROWS))
    (texts := bench.folder / "texts").mkdir()
    for name in ("ann", "zelda"):
        (texts / f"{name}.txt").write_text(f"{name}'s secret")
    schema = {"type": "object", "properties": {"who": {"type": "array", "items": {"type": "string"}}}}
    jobs = {
        "csv": {"mode": "embedding", "keep_columns": ["prompt"]},
        "delta": {"source": Delta(str(bench.folder / "table")), "keep_columns": []},
        "typed": {"prompt": 'SAY {"who": ["${customer}"]}', "response_schema": schema},
        "texts": {"source": Documents(str(texts)), "prompt": "${text}"},
    }
    jobs = {name: given | {"destination": str(lake / name)} for name, given in jobs.items()}
    job(jobs=jobs)
    assert list(erase(lake).rows.values()) == [1, 2, 1]
    assert list(erase(lake, {"path": "zelda.txt"}).rows.values()) == [1]
    assert holding(lake) == []
    (texts / "zelda.txt").unlink()
    assert ([summary["rows"] for summary in job(jobs=jobs)], fake_server.prompts) == ([2, 3, 2, 1], [])
    erase(lake / "typed", {"customer": ["ann", "bob"]})
    assert (len(pq.read_table(lake / "typed")), is_whole(lake / "typed"), job(**jobs["typed"])["rows"]) == (0, True, 0)


def test_results_that_cannot_be_searched_fail_it_and_are_erased_once_they_can(bench, lake, job):
    bench.write(ROWS)
    with pytest.raises(Paused):
        job(token_budget=8, max_concurrency=1)
    shutil.move(bench.source, bench.folder / "away")
    with pytest.raises(ProviderError, match="can't be searched"):
        erase(lake).check()
    shutil.move(bench.folder / "away", bench.source)
    assert job()["rows"] == 3
    assert holding(lake) == []


def test_a_running_job_is_left_alone_and_erases_the_rows_as_it_finishes(bench, lake, job, fake_server, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_JOURNAL_SECONDS", "1")
    bench.write({"customer": [*ROWS["customer"], "dee"], "prompt": [*ROWS["prompt"], "WAIT"]})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(job)
        try:
            wait_for(lambda: holding(lake / "cache"))
            assert "A job is running" in erase(lake).not_erased[0]
        finally:
            (fake_server.folder / "go").touch()
        assert (running.result()["rows"], len(fake_server.prompts)) == (4, 6)
    assert (holding(lake), is_whole(bench.destination), list(lake.rglob("_erased/*"))[1:]) == ([], True, [])


class Dying(Storage):
    """Makes so many changes, and then no more, as a process that is killed."""

    def __init__(self, changes):
        super().__init__()
        self.left = iter(range(changes))

    def write(self, url, data):
        self.change()
        super().write(url, data)

    def delete(self, url):
        self.change()
        super().delete(url)

    def change(self):
        if next(self.left, None) is None:
            raise ProviderError("Killed.")


def test_it_can_be_killed_after_any_change_and_run_again(bench, lake, job):
    bench.write(ROWS)
    job(steps=two_calls)
    shutil.copytree(lake, kept := bench.folder / "kept")
    others = bench.rows[::2]
    for changes in itertools.count():
        shutil.rmtree(lake)
        shutil.copytree(kept, lake)
        try:
            erase(lake, storage=Dying(changes))
            break
        except ProviderError:
            assert is_whole(bench.destination)
        erase(lake)
        assert (holding(lake), bench.rows, bench.manifest["rows"]) == ([], others, 3)
        assert {name.split("/")[0] for name in holding(lake, ["about third"]) if ".answers" in name} == {"cache", "out"}
    assert changes > 8


def test_rows_go_from_what_a_group_has_written_to_an_object_store(bench, remote_job, fake_server):
    bench.write(ROWS)
    bench.write({name: values[::-1] for name, values in ROWS.items()}, "b.parquet")
    with moto_s3() as store:
        known, storage, lake = {"s3": store.login}, Storage(store.login), f"{store.url}/lake"
        given = remote_job(destination=f"{lake}/out", answer_cache=f"{lake}/cache", destination_conn_id="s3")

        async def group(jobs):
            plan_ids, busy = await plan_shares(jobs, known, 2)
            done = [await work_share(jobs, known, plan_ids, index, 2) for index in busy]
            return len(busy), (await finish_shares(jobs, known, plan_ids, done))[0]["rows"]

        def downloaded(name):
            for entry in storage.scan(lake):
                Storage().write(f"{bench.folder}/{name}{entry.url.removeprefix(lake)}", storage.read(entry.url))
            return bench.folder / name

        assert run_until_stopped(group(parse_jobs(given)), Stop()) == (2, 10)
        assert holding(downloaded("before"))
        outcome = erase(lake, storage=storage)
        assert (outcome.rows, outcome.not_erased, holding(downloaded("after"))) == ({f"{lake}/out": 4}, [], [])
        fake_server.forget()
        assert run_until_stopped(group(parse_jobs(given)), Stop()) == (0, 6)
        assert (fake_server.prompts, holding(downloaded("again"))) == ([], [])


def test_rows_go_from_what_earlier_releases_stored(tmp_path):
    second, first = unpack("c152d28", tmp_path / "second"), unpack("628212e", tmp_path / "first")
    cases = [
        ("disk/steps", {"text": "two"}, ["two", answer_to("Pick for two")]),
        ("disk/ask_again", {"prompt": "NEEDS=32"}, ["NEEDS=32", answer_to("NEEDS=32")]),
        ("disk/cache_of_a_remote", {"prompt": "three"}, ["three", answer_to("three")]),
        ("disk/template", {"text": "REJECT"}, ["REJECT", "bad value"]),
        ("nights/history", {"question": "What is 37?"}, ["What is 37?", answer_to("Think about What is 37?")]),
    ]
    folders = [(second / name, *rest) for name, *rest in cases]
    folders.append((next(first.glob("**/history")), {"question": "What is 37?"}, ["What is 37?"]))
    for folder, where, words in folders:
        shutil.rmtree(folder / "in", ignore_errors=True)
        assert holding(folder, words)
        erase(folder, where)
        assert (folder.name, holding(folder, words)) == (folder.name, [])
        assert all(is_whole(plan.parent) for plan in folder.rglob("_plan.json"))
    assert holding(second / "disk/cache_of_a_remote/cache", [answer_to("two")])


def test_the_command_only_lists_until_it_is_told_to_erase(bench, lake, job):
    bench.write(ROWS | {"day": [1, 1, 1, 2, 2]})
    job()
    words = ["forget", lake, "--where", "customer=zelda", "customer=cy", "--where", "day=2"]
    assert bench.cli(*words).stdout.startswith(f"This would erase:\n  2 row(s) in {bench.destination}\n  2 cached")
    assert len(bench.rows) == 5
    assert bench.cli(*words, "--yes").returncode == 0
    assert [row["customer"] for row in bench.rows] == ["ann", "zelda", "bob"]
    assert json.loads((bench.destination / "_manifest.json").read_text())["erased"] == 2
    with pytest.raises(InvalidInput, match=r"has the column\(s\) client"):
        erase(lake, {"client": "zelda"})


def test_values_match_as_a_person_would_write_them():
    table = pa.table({"n": [4.0, 5.0], "ok": [True, None], "who": [{"id": 7}, None], "cc": [["a"], ["b", "a"]]})
    found = [Where.parse(where).rows_in(table) for where in ({"n": "4"}, {"ok": "true"}, {"who.id": "7"}, {"cc": "a"})]
    assert found == [[0], [0], [0], [0, 1]]
    for empty in ({}, {"n": ""}, {"n": None}, {"n": []}, "n=4"):
        with pytest.raises(InvalidJob, match="where"):
            Where.parse(empty)
