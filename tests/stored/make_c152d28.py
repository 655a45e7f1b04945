"""Make the release write `c152d28.tar.xz`. The archive is never made again: a later release gets one of its own.

It was run from the repository's root, with the release's source ahead of the installed package:

    mkdir /tmp/release && git archive c152d28 src | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/src .venv/bin/python -m tests.stored.make_c152d28

| In the archive | Holds |
|---|---|
| `disk/CASE` | The folder in which a case ran, below /tmp/example, with its `in`, its `out` and any `cache` |
| `s3/CASE` | The same, written on moto's S3 server at s3://lake/CASE |
| `resumed/CASE` | What the release itself made of a copy of an unfinished case |
| `nights/history` | Three nights of a job and its eval, and one of a suite |
| `common` | The model and the tokenizer, which were in each of those folders while it ran |
"""

import os

os.environ |= {
    "AIRFLOW_HOME": "/tmp/example/_airflow",
    "AIRFLOW_LLM_CACHE_DIR": "/tmp/example/_cache",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_DATASETS_CACHE": "/tmp/example/_datasets",
    "HF_HUB_CACHE": "/tmp/example/_hub",
    "HF_HUB_OFFLINE": "1",
}

import contextlib
import json
import multiprocessing
import shutil
import time
from pathlib import Path

import pyarrow as pa

from airflow_llm_provider.errors import Paused
from airflow_llm_provider.evals import Eval, evaluate
from airflow_llm_provider.hooks import EngineHook
from tests.stored import cases_c152d28 as cases
from tests.stored.support import Fake, Lake, pack, wait_for, write, write_lines
from tests.support.clients import save_tokenizer

ROOT = Path("/tmp/example")


@contextlib.contextmanager
def inside(folder):
    shutil.copytree(ROOT / "common", folder, dirs_exist_ok=True)
    with contextlib.chdir(folder):
        yield
        shutil.rmtree("model")
        shutil.rmtree("tokenizer")


def run(name):
    with contextlib.suppress(Paused):
        cases.CASES[name].run(**cases.CASES[name].at_first)


def run_until_killed(name):
    task = multiprocessing.get_context("spawn").Process(target=run, args=(name,))
    task.start()
    wait_for(lambda: list(Path("out").glob("_journal/*.msgpack")))
    time.sleep(6)  # The journal is saved every 5 s, and its first segment may lack some of the answers.
    task.kill()
    task.join()


def make_case(name):
    for path, content in cases.CASES[name].files.items():
        if name.endswith("delta"):
            from deltalake import write_deltalake

            write_deltalake("in", pa.table(content), mode="append")
        else:
            write(path, content)
    (run_until_killed if name.startswith("killed") else run)(name)


def make_history():
    for day, (right, on_regression) in cases.NIGHTS.items():
        source = write_lines(Path("quiz.jsonl"), cases.questions(right))
        answers = EngineHook(cases.REMOTE).run(
            source=source, destination=f"history/answers/{day}", prompt=cases.ask, samples=2
        )
        night = {"results": answers, "destination": f"history/evals/{day}", "as_of": day}
        evaluate(Eval(**cases.EVAL, **night, on_regression=on_regression))
    write_lines(Path("quiz.jsonl"), cases.questions(36))
    for path, content in cases.HARNESS_FILES.items():
        write(path, content)
    own = [{"name": name, **benchmark} for name, benchmark in cases.BENCHMARKS.items()]
    assert cases.run_suite("2026-03-01", [*own, cases.HARNESS_TASK])["verdict"] == "passed"


def main():
    (ROOT / "common").mkdir(parents=True)  # Fails if an earlier try has left its files.
    os.chdir(ROOT)
    fake = Fake(ROOT / "_fake")
    with Lake.running(fake.folder) as lake, fake.remote() as url:
        os.environ |= lake.variables | {"PATH": f"{fake.folder}:{os.environ['PATH']}"}
        os.environ["AIRFLOW_CONN_PROXY"] = json.dumps({"conn_type": "http", "host": url})
        write("common/model/config.json", "{}")
        write("common/model/model.safetensors", bytes(range(251)) * 5000)
        (ROOT / "common/tokenizer").mkdir()
        save_tokenizer(ROOT / "common/tokenizer")
        write("_hub/models--fake--pinned/refs/main", cases.COMMIT)
        write(f"_hub/models--fake--pinned/snapshots/{cases.COMMIT}/config.json", "{}")
        with inside(ROOT / "nights"):
            make_history()
        for name in cases.CASES:
            with inside(ROOT / "disk" / name):
                make_case(name)
        for name in cases.ON_S3:
            lake.upload(ROOT / "disk" / name / "in", f"{name}/in")
            cases.CASES[name].run(f"s3://lake/{name}/")
            lake.download(name, ROOT / "s3" / name)
        fake.let_go()
        for name in cases.UNFINISHED:
            with inside(shutil.copytree(ROOT / "disk" / name, ROOT / "resumed" / name)):
                cases.CASES[name].run()
    pack("c152d28", ["disk", "s3", "resumed", "nights", "common"])
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
