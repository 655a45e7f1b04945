"""Whatever is edited between a kill and the next try, that try is refused or ends as a fresh run would."""

import json
import os
import random
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.status import describe_status
from airflow_llm_provider.storage import Storage
from tests.support.jobs import wait_for

#: For another or a longer run, set EDIT_SEEDS to a range such as 100-200.
SEEDS = range(*map(int, os.environ.get("EDIT_SEEDS", "0-3").split("-")))
DAG = """
import json, pathlib, sys
from airflow_llm_provider.errors import WouldMixResults
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import run
from airflow_llm_provider.threads import Stop, run_until_stopped
import users_code

job = json.loads(pathlib.Path("job.json").read_text()) | json.loads(sys.argv[1])
job |= {name: getattr(users_code, name) for name in ("prompt", "steps") if job.get(name) == "function"}
try:
    run_until_stopped(run(parse_jobs(job), {}), Stop())
except WouldMixResults:
    sys.exit(2)
"""
CODE = """
import pathlib
HINTS = {0: "Even", 1: "Odd"}
def prompt(row):
    return f"Summarise {HINTS[row['n'] % 2]} {pathlib.Path('instruction').read_text()} {row['text']}"
async def steps(row, llm):
    draft = await llm(prompt(row))
    return (await llm(f"Check {draft.text}")).text
"""


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new))


class World:
    def __init__(self, bench, kind):
        self.bench, self.folder = bench, bench.folder
        self.texts = [f"row {number}" for number in range(7)] + ["WAIT"]
        for number in range(8):
            (self.folder / f"{number}.png").write_bytes(b"\x89PNG %d" % number)
        self.write_source()
        for name, text in {"users_code.py": CODE, "instruction": "briefly", "dag.py": DAG, "model.gguf": "a"}.items():
            (self.folder / name).write_text(text)
        asks = {
            "template": {"prompt": "Summarise ${text}"},
            "image": {"prompt": "Summarise ${text}", "image_columns": ["image"]},
            "function": {"prompt": "function"},
            "steps": {"steps": "function"},
        }[kind]
        bench.job_file(
            engine=bench.fake.engine({"model": str(self.folder / "model.gguf")}), sampling={"seed": 1}, **asks
        )
        self.matter = [self.edit_weights, self.edit_sampling, self.edit_source, self.edit_prompt]
        self.matter += {"template": [], "image": [self.edit_image]}.get(kind, [self.edit_value, self.edit_file])

    def write_source(self, **options):
        for name, rows in (("a.parquet", range(4)), ("b.parquet", range(4, 8))):
            images = [str(self.folder / f"{number}.png") for number in rows]
            self.bench.write({"n": rows, "text": [self.texts[n] for n in rows], "image": images}, name, **options)

    def start(self, **arguments):
        variables = {"AIRFLOW_LLM_JOURNAL_SECONDS": "0.1", "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.Popen(
            [sys.executable, "dag.py", json.dumps(arguments)], cwd=self.folder, env=os.environ | variables
        )

    def edit_weights(self, chance):
        (self.folder / "model.gguf").write_text("b")

    def edit_sampling(self, chance):
        replace_in(self.folder / "job.json", '"seed": 1', '"seed": 1, "temperature": 1')

    def edit_source(self, chance):
        self.texts[chance.randrange(7)] = "changed"
        self.write_source()

    def edit_prompt(self, chance):
        for name in ("job.json", "users_code.py"):
            replace_in(self.folder / name, "Summarise", "Translate")

    def edit_value(self, chance):
        replace_in(self.folder / "users_code.py", "Odd", "Uneven")

    def edit_file(self, chance):
        (self.folder / "instruction").write_text("at length")

    def edit_image(self, chance):
        (self.folder / f"{chance.randrange(7)}.png").write_bytes(b"\x89PNG other")

    def edit_nothing_that_matters(self):
        replace_in(self.folder / "users_code.py", "import pathlib", "# A comment.\nimport pathlib\nUNUSED = 1")
        self.write_source(compression="gzip")
        for name in ("0.png", "model.gguf", "instruction"):
            (self.folder / name).write_bytes((self.folder / name).read_bytes())


def answers(folder):
    return pq.read_table(folder, columns=["text", "llm_response"]).to_pylist()


@pytest.mark.parametrize("seed", SEEDS)
def test_after_a_kill_and_an_edit_a_try_is_refused_or_equals_a_fresh_run(bench, seed):
    chance, kind = random.Random(seed), ["steps", "function", "image", "template"][seed % 4]
    world, fake, destination = World(bench, kind), bench.fake, Destination(Storage(), str(bench.destination))
    with world.start() as first:
        wait_for(lambda: any(bench.destination.glob("*.parquet")) and describe_status(destination).done == 7)
        first.kill()
    fake.assert_gone()
    (fake.folder / "go").touch()
    killed = shutil.copytree(bench.destination, bench.folder / "killed")

    world.edit_nothing_that_matters()
    fake.forget()
    assert world.start().wait() == 0
    assert len(fake.prompts) == (2 if kind == "steps" else 1), "Only the row that was in flight is asked."

    shutil.rmtree(bench.destination)
    shutil.copytree(killed, bench.destination)
    (edit := chance.choice(world.matter))(chance)
    fake.forget()
    assert (world.start().wait(), fake.prompts) == (2, []), edit.__name__
    assert world.start(overwrite=True).wait() == 0
    assert edit != world.edit_weights or len(fake.prompts) >= 8, "The fake's answers don't show its weights."
    assert world.start(destination=str(bench.folder / "fresh")).wait() == 0
    assert answers(bench.destination) == answers(bench.folder / "fresh"), edit.__name__
