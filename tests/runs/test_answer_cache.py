"""An answer is paid for once, and never given to a request that isn't the same."""

import asyncio
import contextlib
import os
import random
import signal
import time
from datetime import date, timedelta

import psutil
import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.packs import Packs
from airflow_llm_provider.errors import InvalidJob, TooManyErrors
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.planning import open_jobs, plan_jobs
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.planning.foresight import foresee
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Answer, Request
from tests.support.jobs import MODEL, wait_for

PNG = b"\x89PNG "


@pytest.fixture
def nights(bench):
    """Runs the job into a new destination each time, on a model in a folder, and returns the prompts that it sent."""
    model = bench.folder / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    (model / "weights.safetensors").write_bytes(bytes(4 << 20))
    bench.cache, bench.model = bench.folder / "cache", model

    def job(options=(), **arguments):
        engine = bench.fake.engine({"model": str(model), **dict(options)})
        return {"engine": engine, "answer_cache": str(bench.cache), **arguments}

    def night(options=(), **arguments):
        bench.fake.forget()
        bench.destination = bench.folder / f"night-{len(list(bench.folder.glob('night-*')))}"
        bench.summary = bench.run(**job(options, **arguments))
        return sorted(bench.fake.prompts)

    night.job = job
    return night


def test_a_snapshot_asks_only_for_what_is_new_whatever_its_file_order_or_other_columns(bench, nights):
    prompts = [f"row {number}" for number in range(700)]
    bench.write({"prompt": prompts, "seen": [1] * 700})
    assert len(nights()) == 700
    (bench.source / "a.parquet").unlink()
    prompts = [*prompts[10:], "new", "row 3 changed"]
    random.Random(0).shuffle(prompts)
    bench.write({"prompt": prompts, "seen": [2] * len(prompts)}, "b.parquet")
    check = bench.cli("check", bench.job_file(**nights.job(destination=str(bench.folder / "other"))))
    assert "690 of the rows that are left have an answer already" in check.stdout
    assert nights() == ["new", "row 3 changed"]
    assert (bench.summary["reused"], bench.summary["new_rows"]) == (690, 2)
    bench.assert_answered(prompts)
    assert (nights(), bench.fake.starts) == ([], 2)
    assert not any(b"row 3" in file.read_bytes() for file in bench.cache.iterdir())


def test_each_part_of_the_model_s_identity_is_part_of_the_key(bench, nights):
    def poke(file, offset=0):
        """Change one byte, and leave the size and the time of modification as they were."""
        before = file.stat()
        with file.open("r+b") as content:
            content.seek(offset)
            content.write(b"\1")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def is_cached(options):
        jobs = parse_jobs(bench.job(**nights.job(options, destination=str(bench.folder / "unused"))))
        model, (planned,) = asyncio.run(plan_jobs(open_jobs(jobs, {}, writes=False)))
        cache = Caches(model, writable=False).open(planned.job)
        return sum(found.reused for _, found in foresee(planned, planned.pending, cache))

    for name in ("adapter/adapter_model.bin", "tokenizer/tokenizer.json", "model/1_Pooling/config.json", "chat.jinja"):
        (bench.folder / name).parent.mkdir(exist_ok=True)
        (bench.folder / name).write_text("{}")
    options = {
        "adapters": {"an-adapter": str(bench.folder / "adapter")},
        "tokenizer": str(bench.folder / "tokenizer"),
        "args": [f"--chat-template={bench.folder / 'chat.jinja'}"],
    }
    bench.write(1)
    nights(options)
    assert is_cached({**options, "startup_timeout": 99})
    assert not is_cached({**options, "dtype": "float16"})
    for name, offset in [
        ("model/weights.safetensors", 100_000),
        ("model/1_Pooling/config.json", 0),
        ("adapter/adapter_model.bin", 0),
        ("tokenizer/tokenizer.json", 0),
        ("chat.jinja", 0),
    ]:
        content = (bench.folder / name).read_bytes()
        poke(bench.folder / name, offset)
        assert not is_cached(options), name
        (bench.folder / name).write_bytes(content)
    assert is_cached(options)


def test_each_part_of_a_request_is_part_of_the_key_and_what_is_not_repeatable_is_never_cached(bench, nights):
    image = bench.folder / "image.png"
    image.write_bytes(PNG + b"one")
    bench.write({"prompt": ["SAY {}"], "image": [str(image)], "choices": [["a", "b"]]})
    repeatable = [
        {},
        {"system": "Be brief."},
        {"prompt": "${prompt} "},
        {"mode": "completion"},
        {"mode": "embedding"},
        {"sampling": {"max_tokens": 5}},
        {"sampling": {"temperature": 1, "seed": 1}},
        {"sampling": {"temperature": 1, "seed": 2}},
        {"response_schema": {"properties": {"a": {}, "b": {}}}},
        {"response_schema": {"properties": {"b": {}, "a": {}}}},
        {"image_columns": ["image"]},
    ]
    never = [
        {"sampling": {"temperature": 1}},
        {"response_schema": {"type": "array"}},
    ]

    def sent(jobs, server, revision="1"):
        bench.fake.forget()
        engine = {"kind": "vllm", "model": MODEL, "revision": revision, "runtime": {"kind": "remote", "url": server}}
        for job in jobs:
            with contextlib.suppress(TooManyErrors):
                bench.run(**nights.job(**job, engine=engine, destination=str(bench.folder / f"out-{time.time_ns()}")))
        return len(bench.fake.requests)

    with bench.fake.remote() as server, bench.fake.remote() as other:
        assert sent(repeatable + never, server) == len(repeatable + never)
        assert (sent(repeatable, server), sent(never, server)) == (0, len(never))
        assert (sent([{}], server, "2"), sent([{}], other)) == (1, 1)
        image.write_bytes(PNG + b"two")
        assert sent(repeatable, server) == 1
        with pytest.raises(InvalidJob, match="Give the engine a revision"):
            sent([{}], server, None)


def test_a_model_on_the_hub_needs_a_commit(bench, nights):
    bench.write(1)
    with pytest.raises(InvalidJob, match="no commit"):
        nights({"model": MODEL, "revision": "main"})
    assert len(nights({"model": MODEL, "revision": "a" * 40})) == 1


def test_a_request_s_digest_stays_what_stored_answers_were_saved_under():
    request = Request("chat", [{"role": "user", "content": "Hi"}], {"temperature": 0.0, "max_tokens": 8})
    assert request.digest(b"model").hex()[:32] == "36e658d4f177133c1015771f8ad2e2bd"


def test_a_run_that_failed_or_was_killed_has_added_what_it_paid_for(bench, nights, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_JOURNAL_SECONDS", "0.2")
    bench.write(["a", "b", "SLOW=0.5 REJECT"])
    with pytest.raises(TooManyErrors):
        nights(max_error_rate=0)
    bench.write(["a", "b", "c", "d", "WAIT"])
    before = set(bench.cache.iterdir())
    with bench.running(**nights.job(destination=str(bench.folder / "killed"))) as task:
        wait_for(lambda: set(bench.cache.glob("*.answers")) - before)
        time.sleep(1)
        task.send_signal(signal.SIGKILL)
    bench.fake.assert_gone()
    (bench.fake.folder / "go").touch()
    assert nights() == ["WAIT"]


def test_the_jobs_of_one_task_pay_once_for_what_they_share(bench, nights):
    for day in range(4):
        bench.write([f"row {number}" for number in range(day * 10, day * 10 + 300)], f"{day}.parquet")
    jobs = [{"source": f"{bench.source}/{day}.parquet", "destination": f"{bench.folder}/day-{day}"} for day in range(4)]
    assert len(nights(jobs=jobs)) == 330


def key(number):
    return random.Random(number).randbytes(16)


def night_of(folder, day, numbers, days=30, model="a" * 24):
    """Use the cache as a run does, and return how many answers it lacked."""
    cache = AnswerCache(Storage(), str(folder), model, days, today=date(2027, 1, 1) + timedelta(day))
    cache.refresh()
    found = cache.find(map(key, numbers))
    for number in numbers:
        if answer := found.get(key(number)):
            assert answer.text == str(number)
        else:
            cache.add(key(number), Answer(text=str(number)))
    cache.tidy()
    return len(numbers) - len(found)


def test_a_year_of_nights_leaves_few_files_and_loses_nothing_that_is_in_use(tmp_path):
    (tmp_path / "notes.txt").write_text("Not ours.")
    night_of(tmp_path, 0, range(5), model="b" * 24)
    assert [night_of(tmp_path, day, range(day * 5, day * 5 + 100)) for day in range(0, 365, 2)] == [100] + [10] * 182
    packs = list(tmp_path.glob("*.answers"))
    assert len(packs) <= 21
    assert sum(pq.read_metadata(pack).num_rows for pack in packs) < 100 + 45 * 5 + 150
    assert not list(tmp_path.glob("b*"))
    assert (tmp_path / "notes.txt").exists()
    assert night_of(tmp_path, 365, range(335 * 5, 336 * 5)) == 0
    assert night_of(tmp_path, 365, range(300 * 5, 301 * 5)) == 5


def test_a_run_with_few_days_removes_nothing_that_another_wants_kept(tmp_path):
    night_of(tmp_path, 0, range(5), days=100)
    night_of(tmp_path, 50, range(5, 10), days=1)
    assert night_of(tmp_path, 99, range(5)) == 0


def test_a_reader_finds_answers_that_another_run_has_merged_meanwhile(tmp_path):
    for number in range(7):
        night_of(tmp_path, 0, [number])
    reader = AnswerCache(Storage(), str(tmp_path), "a" * 24, 30, today=date(2027, 1, 1))
    reader.refresh()
    night_of(tmp_path, 0, [7])
    assert len(list(tmp_path.iterdir())) == 1
    assert len(reader.find(map(key, range(7)))) == 7


def test_a_damaged_pack_or_one_of_another_model_is_a_miss_and_never_a_wrong_answer(tmp_path):
    night_of(tmp_path / "whole", 0, range(200))
    (pack,) = (tmp_path / "whole").iterdir()
    whole, chance = pack.read_bytes(), random.Random(1)
    for trial in range(40):
        at = chance.randrange(len(whole))
        (folder := tmp_path / str(trial)).mkdir()
        (folder / pack.name).write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] * (trial % 10 > 0))
        assert night_of(folder, 0, range(200)) in (0, 200)
    pack.rename(pack.with_name("c" * 24 + pack.name[24:]))
    assert night_of(pack.parent, 0, range(200), model="c" * 24) == 200


def test_answers_that_fill_several_packs_and_row_groups_are_all_found(tmp_path):
    answers = {key(number): Answer(text=f"{number:030000}") for number in range(3000)}  # 90 MB is more than a pack.
    writer, reader = (Packs(Storage(), str(tmp_path), "a" * 24) for _ in range(2))
    for pair in answers.items():
        writer.add(*pair)
    writer.save()
    writer.merge()
    footers = [pq.read_metadata(pack) for pack in tmp_path.iterdir()]
    assert len(footers) > 1
    assert max(footer.num_row_groups for footer in footers) > 8
    assert sum(footer.num_rows for footer in footers) == 3000
    reader.refresh()
    assert reader.find(answers) == answers


def test_a_cache_whose_store_takes_nothing_is_let_go(tmp_path, caplog):
    cache, answer = AnswerCache(Storage(), str(tmp_path), "a" * 24, 30), Answer(text="x" * 200_000)
    for number in range(1000):
        cache.add(number.to_bytes(16), answer)
    assert cache.unsaved_bytes < 130 << 20
    assert "adds no more answers" in caplog.text


def test_without_a_disk_single_calls_read_a_few_passes_of_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_SCRATCH_GIB", "0")
    chance, (writer, reader) = random.Random(0), (Packs(Storage(), str(tmp_path), "a" * 24) for _ in range(2))
    keys = [chance.randbytes(16) for _ in range(1260)]
    for key in keys:
        writer.add(key, Answer(embedding=chance.randbytes(100_000)))
    writer.save()
    before = psutil.Process().io_counters().read_chars
    reader.refresh()
    assert all(reader.find([key]) for key in chance.sample(keys, 200))
    assert psutil.Process().io_counters().read_chars - before < 4 * 126e6
