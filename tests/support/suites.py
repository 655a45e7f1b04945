"""Ways to run a suite, and benchmarks for it."""

import json
from importlib.util import find_spec
from pathlib import Path

import pyarrow.parquet as pq

from airflow_llm_provider.errors import EvalGateFailed, ProviderError, failures_of
from airflow_llm_provider.evals.suite import Suite, answer, judge, prepare
from airflow_llm_provider.threads import Stop, run_until_stopped
from tests.support.real import CHAT_MODEL, VENVS


def write_lines(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


class Nights:
    """Runs a suite's three steps in this process, one night after another."""

    def __init__(self, folder, engine, logins=()):
        self.folder, self.engine, self.logins = Path(folder), engine, dict(logins)

    def arguments(self, day, benchmarks, **arguments):
        return {
            "engine": self.engine,
            "benchmarks": benchmarks,
            "destination": str(self.folder / f"evals/{day}"),
            "history": str(self.folder / "evals"),
            "as_of": f"2026-03-{day:02}",
            **arguments,
        }

    def run(self, day, benchmarks, **arguments):
        """Return the summary, with whether the gate raised."""
        suite, failures = Suite.parse(self.arguments(day, benchmarks, **arguments)), {}
        plan = prepare(suite, self.logins)
        jobs = suite.jobs(plan)
        try:
            self.answered = run_until_stopped(answer(suite, plan, self.logins), Stop())
        except ProviderError as error:
            failures = failures_of(error, [job.folder for job in jobs])
        try:
            return judge(suite, plan, failures, self.logins) | {"raised": False}
        except EvalGateFailed as error:
            return error.summary | {"raised": True}

    def rows(self, day, name):
        return pq.read_table(self.folder / f"evals/{day}/{name}/scores.parquet").to_pylist()

    def report(self, day):
        return (self.folder / f"evals/{day}/_report.html").read_text()

    def quiz(self, name, wrong=(), rows=20, say="SAY", **options):
        """A benchmark whose ``wrong`` rows the fake engine gets wrong. It says whatever follows SAY."""
        lines = [{"question": f"q{n}", "gold": n, "said": f"{say} {-1 if n in wrong else n}"} for n in range(rows)]
        source = write_lines(self.folder / f"{name}.jsonl", lines)
        own = {"prompt": "${question} ${said}", "scorer": "final_number", "expected": "gold"}
        return {"name": name, "source": source, "input_columns": "question", **own, **options}


def own_tasks_on_local_data(folder, reference):
    """Point the harness's own GSM8K, PIQA and WikiText at local files. The last reads GSM8K's worked answers."""
    built_in = Path(find_spec("lm_eval").origin).with_name("tasks")
    maths, physics = (
        [json.loads(line) for line in Path(reference, "data", name).read_text().splitlines()]
        for name in ("gsm8k-test.jsonl", "piqa-valid.jsonl")
    )
    labels = Path(reference, "data/piqa-valid-labels.lst").read_text().split()
    physics = [row | {"label": int(label)} for row, label in zip(physics, labels, strict=True)]
    pages = [{"page": "\n".join(row["answer"] for row in maths[n : n + 1 + 2 * (n % 3)])} for n in range(200)]
    splits = {
        "gsm8k": {"train": maths[1000:], "test": maths[:1000]},
        "piqa": {"train": physics[1500:], "validation": physics[:1500]},
        "wikitext": dict.fromkeys(("train", "validation", "test"), pages),
    }
    for name, own in splits.items():
        files = {split: write_lines(folder / f"{name}-{split}.jsonl", rows) for split, rows in own.items()}
        local = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
        (folder / f"{name}.yaml").write_text(json.dumps({"include": str(built_in / name / f"{name}.yaml"), **local}))
    return folder


def harness_command(folder, url, include_path, runs, **model_args):
    """Return the command of the harness's own run against a server. It writes harness.json in the folder."""
    given = {
        "model_args": {"model": CHAT_MODEL, "base_url": f"{url}/v1/completions", **model_args},
        "include_path": str(include_path),
        "runs": runs,
        "output": str(folder / "harness.json"),
    }
    script = Path(__file__).with_name("harness_run.py")
    return [VENVS / "harness/bin/python", "-P", script, write_lines(folder / "harness-arguments.json", [given])]
