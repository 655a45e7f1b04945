"""The jobs, eval and suite whose results are in the archive. A change here would no longer describe what is stored."""

import asyncio
import dataclasses
from datetime import date
from typing import Literal

from pydantic import BaseModel

from airflow_llm_provider import engines
from airflow_llm_provider.errors import EvalGateFailed
from airflow_llm_provider.evals.suite import Suite, judge, prepare
from airflow_llm_provider.hooks import EngineHook
from airflow_llm_provider.hooks.connections import logins as find_logins
from airflow_llm_provider.run import run
from airflow_llm_provider.runtimes import Process, Remote
from airflow_llm_provider.sources import Delta
from airflow_llm_provider.threads import Stop, run_until_stopped
from tests.stored.support import FULL_REPLY, MODEL

#: The commit that the Hub gave for the model `fake/pinned` when its destination was written.
COMMIT = "0123456789abcdef0123456789abcdef01234567"
LONG = " ".join(f"word{number}" for number in range(200))
LANGUAGES = {"en": "English", "fr": "French"}

IN_A_FOLDER = engines.VLLM(model="./model")
#: A cache's key holds the server's address, so that must never change. The fake engine is reached as its proxy.
REMOTE = engines.VLLM(
    model=MODEL, revision="march", tokenizer="./tokenizer", runtime=Remote(url="http://engine.invalid", proxy="proxy")
)
#: A cache's file has its last day in its name, which this puts a hundred years ahead.
CACHED = {"answer_cache": "cache", "answer_cache_days": 36_500}


@dataclasses.dataclass
class Case:
    #: Each file's content is bytes, a list of rows, or the columns of a Parquet file.
    files: dict
    arguments: dict = dataclasses.field(default_factory=dict)
    engine: object = dataclasses.field(default_factory=lambda: engines.VLLM(model=MODEL, revision=COMMIT))
    #: The prompts that have no answer yet. A killed run was waiting for those that hold the word WAIT.
    missing: tuple = ()
    #: The arguments with which the release ran the job, and which a later run leaves out.
    at_first: dict = dataclasses.field(default_factory=dict)

    def run(self, folder="", **changes):
        """Run the job whose files are in the current folder, or below a URL that ends in a slash."""
        places = {} if "jobs" in self.arguments else {"source": f"{folder}in", "destination": f"{folder}out"}
        return EngineHook(self.engine).run(**places | {"max_error_rate": 0.9} | self.arguments | changes)


def shards(first, second, column="prompt"):
    return {"in/a.parquet": {column: first}, "in/b.parquet": {column: second}}


class Mood(BaseModel):
    mood: Literal["good", "bad"]
    stars: int
    seen: date | None = None


class Title(BaseModel):
    title: str
    drafts: list[str]


# A destination holds a digest of these functions' source text, so even their spacing must stay as it is.
def translate(row):
    if row["language"] == "de":
        return None
    return f"From {LANGUAGES[row['language']]} into German: {row['text']}"


async def best_title(row, llm):
    sampled = {"temperature": 0.9}
    drafts = await asyncio.gather(
        llm(f"Draft {row['text'][:3]}", sampling=sampled), llm(f"Draft {row['text'][:3]}", sampling=sampled)
    )
    best = await llm(f"Pick for {row['text']}")
    return Title(title=best.text, drafts=[draft.text for draft in drafts])


def length(response, row):
    length.calls.append(row["id"])
    return len(response)


length.calls = []

# A rerun asks for the refused row again if the digest of the engine's settings has changed.
PLAIN = shards(["one", "two"], ["three", "REJECT"])
ANSWERED = shards(["one", "two"], ["three", "one"])
STEPS = {"steps": best_title, "output_schema": Title}
ASK_AGAIN = {"sampling": {"max_tokens": 8}, "ask_again": {"when": ["length"], "sampling": {"max_tokens": 64}}}
PHOTOS = {"red.png": b"\x89PNG\r\n\x1a\n red", "blue.png": b"\x89PNG\r\n\x1a\n blue"}
IMAGES = {"prompt": "Describe.", "image_columns": ["photo"]}
CHAIN = {
    "draft": {"source": "in", "destination": "drafts"},
    "check": {"source": "drafts", "destination": "out", "prompt": "${next} ${llm_response}", "column_prefix": "check_"},
}

FINISHED = {
    "template": Case(
        shards([f"row {number}" for number in range(260)], ["row 0", "CUT short", "REJECT", None, LONG], "text"),
        {
            "system": "You write for ${audience}.",
            "prompt": "Sum up ${text} now.",
            "prompt_vars": {"audience": "buyers"},
            "truncate_column": "text",
        },
    ),
    "prompt_function": Case(
        {
            "in/a.parquet": {"language": ["en", "de"], "text": ["Hello", "Hallo"]},
            "in/b.parquet": {"language": ["fr", "xx"], "text": ["Salut", "?"]},
        },
        {"prompt": translate},
    ),
    "csv_and_a_function": Case(
        {"in/a.csv": b"language,text,id\nen,Hello,01\n", "in/b.csv": b"language,text,id\nfr,Salut,02\n"},
        {"prompt": translate},
    ),
    "steps": Case(shards(["one", "two"], ["one", "six REJECT"], "text"), STEPS),
    "ask_again": Case(shards(["one", "NEEDS=32"], ["NEEDS=100", "two"]), ASK_AGAIN),
    "pydantic_schema": Case(
        shards(['SAY {"mood": "good", "stars": 5, "seen": "2026-03-01"}'], ['SAY {"mood": "bad", "stars": 1}', "no"]),
        {"response_schema": Mood},
    ),
    "images_by_path": Case(PHOTOS | shards(["red.png"], ["blue.png", "red.png"], "photo"), IMAGES),
    "samples": Case(PLAIN, {"samples": 3, "sampling": {"temperature": 0.9}}),
    "seeded_samples": Case(PLAIN, {"samples": 2, "sampling": {"temperature": 0.9, "seed": 7}}),
    "embeddings": Case(ANSWERED, {"mode": "embedding"}),
    # Each shard is one commit of the table.
    "delta": Case(PLAIN, {"source": Delta("in")}),
    "chain": Case({"in/a.parquet": {"prompt": ["one", "two"], "next": ["Check", "Judge"]}}, {"jobs": CHAIN}),
    "model_in_a_folder": Case(PLAIN, engine=IN_A_FOLDER),
    "model_on_the_hub": Case(PLAIN, engine=engines.VLLM(model="fake/pinned")),
    "remote_model": Case(PLAIN, engine=REMOTE),
}

CACHES = {
    "cache_of_a_folder": Case(ANSWERED, CACHED, IN_A_FOLDER),
    "cache_of_a_commit": Case(PHOTOS | shards(["red.png"], ["blue.png"], "photo"), IMAGES | CACHED),
    "cache_of_a_remote": Case(ANSWERED, CACHED | ASK_AGAIN, REMOTE),
    "cache_of_a_command": Case(
        ANSWERED, CACHED, engines.VLLM(model="./model", runtime=Process(command=["fake-engine"]))
    ),
}

UNFINISHED = {
    "killed": Case(
        shards(["one", "REJECT"], ["two", FULL_REPLY, "CUT short", LONG, "WAIT for me"], "text"),
        {"prompt": "${text}", "truncate_column": "text", "sampling": {"top_logprobs": 1}},
        missing=("WAIT for me",),
    ),
    "killed_prompt_function": Case(
        {"in/a.parquet": {"language": ["en", "de", "fr"], "text": ["Hello", "Hallo", "WAIT"]}},
        {"prompt": translate},
        REMOTE,
        missing=("From French into German: WAIT",),
    ),
    # The last row's two drafts were answered, and its third call was not.
    "killed_steps": Case(shards(["one"], ["two", "six WAIT"], "text"), STEPS, REMOTE, missing=("Pick for six WAIT",)),
    "killed_samples": Case(
        shards(["one"], ["two", "WAIT"]),
        {"samples": 2, "sampling": {"temperature": 0.9, "seed": 7}},
        REMOTE,
        missing=("WAIT", "WAIT"),
    ),
    # The first job had finished, and the second had not.
    "killed_chain": Case(
        {"in/a.parquet": {"prompt": ["SAY one", "SAY two"], "next": ["Check", "WAIT"]}},
        {"jobs": CHAIN},
        REMOTE,
        missing=("WAIT two",),
    ),
    "killed_delta": Case(shards(["one"], ["two", "WAIT"]), {"source": Delta("in")}, REMOTE, missing=("WAIT",)),
    "paused": Case(
        shards(["a SLOW=0.5", "b SLOW=0.5"], ["c SLOW=0.5", "d SLOW=0.5"]),
        engine=IN_A_FOLDER,
        missing=("c SLOW=0.5", "d SLOW=0.5"),
        at_first={"token_budget": 6, "max_concurrency": 1},
    ),
    "preview": Case(ANSWERED, engine=REMOTE, missing=("one", "three", "two"), at_first={"preview": 2}),
}

CASES = FINISHED | CACHES | UNFINISHED
#: On S3 a copy keeps its stamps, so these show what a rerun does while every stamp matches.
ON_S3 = ["template", "prompt_function", "steps"]

#: For each night of the history: how many of the 40 questions were answered rightly, and its `on_regression`.
NIGHTS = {"2026-03-01": (36, "fail"), "2026-03-02": (24, "accept"), "2026-03-03": (10, "warn")}
EVAL = {
    "history": "history/evals",
    "scorer": ["final_number", {"function": length, "higher_is_better": False, "gate": False}],
    "expected": "answer",
    "id_column": "id",
    "input_columns": ["question"],
    "group_by": "topic",
}


def questions(right):
    return [
        {"id": n, "topic": "ab"[n % 2], "question": f"What is {n}?", "answer": n, "said": n + (n >= right)}
        for n in range(40)
    ]


def ask(row):
    return f"SAY The answer is {row['said']}."


async def think(row, llm):
    await llm(f"Think about {row['question']}")
    return await llm(f"SAY {row['said']}")


_OWN = {"source": "quiz.jsonl", "scorer": "final_number", "expected": "answer", "input_columns": ["question"]}
BENCHMARKS = {
    "template": _OWN | {"prompt": "SAY ${said}", "system": "Be brief."},
    "function": _OWN | {"prompt": ask},
    "steps": _OWN | {"steps": think},
}
HARNESS_TASK = {"task": "quiz", "include_path": "tasks"}
HARNESS_FILES = {
    "tasks/words.py": "def ask(doc):\n    return f\"SAY {doc['said']}\"\n",
    "tasks/quiz.yaml": """
task: quiz
dataset_path: json
dataset_kwargs: {data_files: {test: quiz.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: !function words.ask
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["."], max_gen_toks: 8}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
""",
}


def run_suite(day, benchmarks):
    """Run a night of the suite whose history is in the current folder, and return its summary."""
    place = {"destination": f"history/suites/{day}", "history": "history/suites", "as_of": day}
    suite = Suite.parse({"engine": REMOTE, "benchmarks": benchmarks, **place})
    logins = find_logins(["proxy"])
    plan = prepare(suite, logins)
    run_until_stopped(run(suite.jobs(plan), logins), Stop())
    try:
        return judge(suite, plan, {}, logins)
    except EvalGateFailed as failure:
        return failure.summary
