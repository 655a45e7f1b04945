"""Make the release write `628212e.tar.xz`. The archive is never made again: a later release gets one of its own.

It was run from the repository's root, with the release's source ahead of the installed package:

    mkdir /tmp/release && git archive 628212e src | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/src .venv/bin/python -m tests.stored.make_628212e

| In the archive | Holds |
|---|---|
| `disk/CASE/in`, `disk/CASE/out` | A case's source and destination, written on a disk below /tmp/example |
| `s3/CASE/in`, `s3/CASE/out` | The same, written on moto's S3 server at s3://lake/CASE |
| `resumed/CASE` | What the release itself made of a copy of an unfinished destination |
| `history/answers/DAY`, `history/evals/DAY` | Three nights of a job and its eval |
| `model`, `photo.png` | Files that some of the jobs name |
"""

import os

os.environ |= {
    "AIRFLOW_HOME": "/tmp/example/_airflow",
    "AIRFLOW_LLM_CACHE_DIR": "/tmp/example/_cache",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_CACHE": "/tmp/example/_hub",
    "HF_HUB_OFFLINE": "1",
}

import json
import multiprocessing
import shutil
import time
from pathlib import Path

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.evals import Eval, evaluate
from airflow_llm_provider.hooks import EngineHook, StorageHook
from tests.stored.cases_628212e import CASES, COMMIT, EVAL, NIGHTS, ON_DISK, ON_S3, PNG, UNFINISHED
from tests.stored.support import MODEL, Fake, Lake, pack, wait_for, write, write_lines

ROOT = Path("/tmp/example")


def run(name, folder, **changes):
    EngineHook(CASES[name].engine).run(**CASES[name].job(folder) | changes)


def run_until_killed(name, folder):
    task = multiprocessing.get_context("spawn").Process(target=run, args=(name, folder))
    task.start()
    wait_for(lambda: any(file.url.endswith(".msgpack") for file in StorageHook().list(f"{folder}/out")))
    time.sleep(6)  # The journal is saved every 5 s, and its first segment may lack some of the answers.
    task.kill()
    task.join()


def make_case(name, folder, fake):
    shards = CASES[name].shards
    for shard, content in shards.items():
        write(f"{folder}/in/{shard}", content)
        if (name, shard) == ("killed", "a.parquet"):
            run(name, folder)
    if name.startswith("killed"):
        run_until_killed(name, folder)
    elif name == "transient_errors":
        (fake.folder / "outage").touch()
        run(name, folder, max_attempts=1, row_timeout=1)
        (fake.folder / "outage").unlink()
    elif name == "rewritten_shard":
        run(name, folder)
        write(f"{folder}/in/b.parquet", shards["b.parquet"], compression="gzip")
        run(name, folder)
    elif name == "removed_shard":
        write(f"{folder}/in/c.parquet", {"prompt": ["gone"]})
        run(name, folder)
        Path(f"{folder}/in/c.parquet").unlink()
        run(name, folder, overwrite="inputs")
    else:
        run(name, folder)


def make_history():
    for day, (right, on_regression) in NIGHTS.items():
        rows = [
            {"id": n, "topic": "ab"[n % 2], "question": f"What is {n}?", "answer": n, "said": n + (n >= right)}
            for n in range(40)
        ]
        answers = EngineHook(VLLM(model=MODEL)).run(
            source=write_lines(ROOT / "_questions.jsonl", rows),
            destination=f"history/answers/{day}",
            prompt="SAY The answer is ${said}.",
            samples=2,
        )
        night = {"results": answers, "destination": f"history/evals/{day}", "as_of": day}
        evaluate(Eval(**EVAL, **night, on_regression=on_regression))


def main():
    (ROOT / "disk").mkdir(parents=True)  # Fails if an earlier try has left its files.
    os.chdir(ROOT)
    fake = Fake(ROOT / "_fake")
    with Lake.running(fake.folder) as lake, fake.remote() as url:
        os.environ |= lake.variables | {"PATH": f"{fake.folder}:{os.environ['PATH']}"}
        os.environ["AIRFLOW_CONN_SERVER"] = json.dumps({"conn_type": "llm", "host": url})
        write("photo.png", PNG)
        write("model/config.json", "{}")
        write("model/model.safetensors", bytes(range(251)) * 5000)
        write("model/optimizer.pt", "This is training's own file.")
        write("_hub/models--fake--pinned/refs/main", COMMIT)
        write(f"_hub/models--fake--pinned/snapshots/{COMMIT}/config.json", "{}")
        lake.upload(ROOT / "model", "model")
        for name in ON_DISK:
            make_case(name, f"disk/{name}", fake)
        for name in ON_S3:
            make_case(name, f"s3://lake/{name}", fake)
            lake.download(name, ROOT / "s3" / name)
        fake.let_go()
        for name in UNFINISHED:
            shutil.copytree(f"disk/{name}/out", f"resumed/{name}")
            run(name, f"disk/{name}", destination=f"resumed/{name}")
        make_history()
    pack("628212e", ["disk", "s3", "resumed", "history", "model", "photo.png"])
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
