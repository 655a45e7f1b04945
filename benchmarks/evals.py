"""python -m benchmarks.evals [NAME ...] [--gsm8k FILE] [--rows N]: evals and suites, on an otherwise idle machine.

suite        20 small tasks on the simulated engine, beside lm-evaluation-harness. It needs .venvs/harness.
suite_alike  The same, but all tasks have the same stop strings, so that the harness asks them all at once.
suite_real   The same as suite, on one real vLLM. It also needs .venvs/vllm and --gsm8k.
second_night A suite with three rows for each slot and long-tailed answers, beside the best possible schedule.
million      The time and memory of an eval of 1,000,000 rows with a baseline.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import OURS, measure, simulated, stats
from benchmarks.simulated import long_tailed
from tests.support.real import CHAT_MODEL, real_vllm
from tests.support.suites import harness_command, write_lines

CLI = Path(sys.executable).with_name("airflow-llm")
HARNESS = "lm-evaluation-harness"
SLOTS = 256


def write_tasks(folder, questions, documents, max_tokens, alike=False):
    """Twelve tasks generate, and eight are multiple choice.

    The harness waits for all answers with one set of stop strings before it asks those with the next. Published tasks
    mostly have their own, while the subjects of one group share theirs.
    """
    for number in range(20):
        texts = questions[number * documents : (number + 1) * documents]
        rows = [{"text": text, "label": n % 2} for n, text in enumerate(texts)]
        task = {
            "task": f"task{number}",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": write_lines(folder / f"{number}.jsonl", rows)}},
            "test_split": "test",
            "doc_to_text": "Question: {{text}}\nAnswer:",
            "doc_to_target": "label",
        }
        if number < 12:
            until = ["Question:", "End" if alike else f"End {number}"]
            generation = {"until": until, "max_gen_toks": max_tokens, "do_sample": False}
            task |= {"output_type": "generate_until", "generation_kwargs": generation}
        else:
            task |= {"output_type": "multiple_choice", "doc_to_choice": ["yes", "no"]}
        write_lines(folder / f"{number}.yaml", [task])
    return [f"task{number}" for number in range(20)]


def race(folder, url, names, concurrencies, key=""):
    """Whole commands are timed. The harness is spared its index of built-in tasks, and its bootstrap."""
    env = {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0", "OPENAI_API_KEY": key}
    env["AIRFLOW_CONN_SERVER"] = json.dumps({"conn_type": "llm", "host": url, "password": key})
    env |= {"AIRFLOW_HOME": str(folder / "airflow"), "PYTHONDONTWRITEBYTECODE": ""}
    runtime = {"kind": "remote", "conn_id": "server"} if key else {"kind": "remote", "url": url}

    def ours(name, **options):
        suite = {"engine": {"kind": "vllm", "model": CHAT_MODEL, "runtime": runtime}, "benchmarks": names}
        suite |= {"include_path": str(folder), "destination": str(folder / name), "max_length": 1024, **options}
        return measure([CLI, "suite", write_lines(folder / "suite.json", [suite])], env)

    def theirs(concurrency, **options):
        runs = [{"tasks": names, **options}]
        return measure(harness_command(folder, url, folder, runs, num_concurrent=concurrency), env)

    # These fill the caches of data sets and of bytecode.
    ours("warm-up", limit=1, gen_kwargs={"max_gen_toks": 1})
    theirs(concurrencies[0], limit=1, gen_kwargs={"max_gen_toks": 1}, tasks=[names[0], names[-1]])
    found = {OURS: ours("timed"), **{f"{HARNESS}, {each} at once": theirs(each) for each in concurrencies}}
    for driver, figures in found.items():
        yield f"seconds, {driver}", figures["wall"]
        yield f"seconds of CPU, {driver}", figures["cpu"]


def suite(folder, arguments, alike=False):
    questions = [f"What is {number} times {number + 7}, and why?" for number in range(1000)]
    names = write_tasks(folder, questions, documents=50, max_tokens=256, alike=alike)
    # The harness gains nothing once its requests fill the slots.
    with simulated(slots=SLOTS, token_seconds=0.01) as url:
        yield from race(folder, url, names, [SLOTS * 5 // 4])


def suite_alike(folder, arguments):
    yield from suite(folder, arguments, alike=True)


def suite_real(folder, arguments):
    from airflow_llm_provider.hooks import EngineHook

    questions = [json.loads(line)["question"] for line in arguments.gsm8k.read_text().splitlines()]
    names = write_tasks(folder, questions, documents=3, max_tokens=12)
    # With a prefix cache, whichever ran second would find its prompts there.
    with EngineHook(real_vllm(args=["--no-enable-prefix-caching"])).serve() as server:
        yield from race(folder, server.url, names, [64], server.api_key)


def second_night(folder, arguments):
    """No schedule ends before the longest answer does, or before the slots have written every token."""
    token_seconds, prompts = 0.02, long_tailed(3 * arguments.slots)
    lengths = [int(prompt.rpartition("[")[2][:-1]) for prompt in prompts]
    best = token_seconds * max(*lengths, sum(lengths) / arguments.slots)
    benchmarks = [
        {"name": f"part{n}", "source": write_lines(folder / f"{n}.jsonl", [{"prompt": x} for x in prompts[n::4]])}
        for n in range(4)
    ]
    for night in ("first", "second"):
        with simulated(slots=arguments.slots, token_seconds=token_seconds) as url:
            engine = {"kind": "vllm", "model": "simulated", "revision": "1", "runtime": {"kind": "remote", "url": url}}
            suite = {"engine": engine, "benchmarks": benchmarks, "scorer": {"kind": "regex", "pattern": "word"}}
            suite |= {"destination": f"{folder}/evals/{night}", "history": f"{folder}/evals"}
            measure([CLI, "suite", write_lines(folder / "suite.json", [suite])])
            found = stats(url)
        assert found["rows"] == len(prompts)
        late = 100 * ((found["last"] - found["first"]) / best - 1)
        yield f"% later than the best schedule, {night} night", late
    assert late <= 5, "The second night should end within 5% of the best schedule."


def million(folder, arguments):
    draw, rows = random.Random(0), range(arguments.rows)
    question = "Question {}: a shop sells {} apples in the morning and twice as many later. How many in all?"
    answer = "It sells {} in the morning, and {} later, so we add the two together. The answer is {}."
    for night, share_right in {"first": 0.8, "second": 0.799}.items():
        said = (answer.format(n % 997, 2 * (n % 997), 3 * (n % 997) + (draw.random() > share_right)) for n in rows)
        columns = {
            "question": (question.format(n, n % 997) for n in rows),
            "answer": (str(3 * (n % 997)) for n in rows),
            "topic": (f"topic {n % 20}" for n in rows),
            "llm_row_id": (f"questions.parquet:{n}" for n in rows),
            "llm_response": said,
            "llm_finish_reason": ("stop" for _ in rows),
        }
        table = pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})
        pq.write_table(table, folder / f"{night}.parquet", row_group_size=50_000)
        spec = {"results": f"{folder}/{night}.parquet", "destination": f"{folder}/evals/{night}"}
        spec |= {"history": f"{folder}/evals", "scorer": "final_number", "expected": "answer", "group_by": "topic"}
        found = measure([CLI, "eval", write_lines(folder / f"{night}.json", [spec | {"on_regression": "warn"}])])
    yield "MiB of results", table.nbytes / 2**20
    yield from {"seconds": found["wall"], "seconds of CPU": found["cpu"], "MiB at the peak": found["mib"]}.items()


if __name__ == "__main__":
    known = {work.__name__: work for work in (suite, suite_alike, suite_real, second_night, million)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=list(known))
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--slots", type=int, default=SLOTS, help="for second_night")
    arguments = parser.parse_args()
    if "suite_real" in arguments.names and not arguments.gsm8k:
        parser.error("suite_real needs --gsm8k")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            for measured, value in known[name](Path(folder), arguments):
                print(f"{name:<14}{measured:<56}{value:9.1f}", flush=True)
