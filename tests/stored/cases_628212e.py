"""The jobs and the eval whose results are in the archive. A change here would no longer describe what is stored."""

import dataclasses
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa

from airflow_llm_provider import engines
from airflow_llm_provider.runtimes import Process, Remote
from tests.stored.support import FULL_REPLY, MODEL

#: The commit that the Hub gave for the model `fake/pinned` when its destination was written.
COMMIT = "0123456789abcdef0123456789abcdef01234567"
PNG = b"\x89PNG\r\n\x1a\n a picture"
LONG = " ".join(f"word{number}" for number in range(200))
TOPICS = {"en": "English", "fr": "French"}


@dataclasses.dataclass
class Case:
    #: Each shard is text, a list of rows, or the columns of a Parquet file.
    shards: dict
    arguments: dict = dataclasses.field(default_factory=dict)
    engine: object = dataclasses.field(default_factory=lambda: engines.VLLM(model=MODEL))
    #: The prompts that have no answer yet. The run was killed while it waited for those that hold the word WAIT.
    missing: tuple = ()

    def job(self, folder):
        return {"source": f"{folder}/in", "destination": f"{folder}/out", "max_error_rate": 0.9, **self.arguments}


def shards(first, second, column="prompt"):
    return {"a.parquet": {column: first}, "b.parquet": {column: second}}


# A rerun asks for the refused row again if the digest of the engine's settings has changed.
PLAIN = shards(["one", "two"], ["three", "REJECT"])


# A destination holds a digest of these two functions' source text, so even their spacing must stay as it is.
def language_of(row):
    return TOPICS[row["language"]]


def translate(row, into="German"):
    if row["language"] == "de":
        return None
    return [{"role": "user", "content": f"From {language_of(row)} into {into}: {row['text']}"}]


def batch_line(name, content, **sampling):
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}], **sampling}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def fake(*words):
    return Process(command=["fake-engine", *words])


MANY_TYPES = {
    "prompt": pa.array(["één", "二", "three"], pa.large_string()),
    "int": pa.array([1, None, -3], pa.int16()),
    "float": [0.5, None, -1e300],
    "bool": [True, False, None],
    "bytes": [b"\0\xff", b"", None],
    "date": [date(2026, 3, 1), None, date(1969, 12, 31)],
    "time": pa.array([datetime(2026, 3, 1, 2, tzinfo=UTC), None, None], pa.timestamp("ms", "UTC")),
    "decimal": [Decimal("12.50"), None, Decimal("-0.01")],
    "category": pa.array(["x", "y", "x"]).dictionary_encode(),
    "list": [[1, None], [], None],
    "struct": [{"name": "n", "tags": ["t"]}, None, {"name": None, "tags": []}],
    "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int64())),
    "nothing": pa.nulls(3),
}

FINISHED = {
    "finished": Case(shards([f"row {number}" for number in range(260)], ["row 0", "CUT short", "last"])),
    "permanent_errors": Case(
        shards(["one", "REJECT", None], ["TOO_LONG", "POISON", "two"]),
        engine=engines.VLLM(model=MODEL, max_model_len=4096),
    ),
    "prompt_function": Case(
        {
            "a.parquet": {"language": ["en", "de"], "text": ["Hello", "Hallo"]},
            "b.parquet": {"language": ["fr", "xx"], "text": ["Salut", "?"]},
        },
        {"prompt": translate},
    ),
    "many_types": Case({"day=1/a.parquet": MANY_TYPES, "day=2/b.parquet": MANY_TYPES}),
    "csv": Case(
        {"a.csv": 'id,text,note\n01,"Good, really",\n02,Bad,NA\n', "b.csv": "id;text;note\n03;Très bien;x\n"},
        {"prompt": "${id}: ${text} (${note:-none})"},
    ),
    "json_lines": Case(
        {
            "a.jsonl": [{"id": 1, "text": "Good", "stars": 4.5, "new": True, "tags": ["a", "é"]}],
            "b.jsonl": [{"id": 2, "text": "Bad", "stars": 1.5, "new": False, "tags": []}],
        },
        {"prompt": "${id} ${text} ${stars} ${new} ${tags}"},
    ),
    "messages": Case(
        {
            "a.jsonl": [{"messages": chat("Hi", "Hello", "How are you?")}],
            "b.jsonl": [{"messages": [{"role": "system", "content": "Be kind."}, *chat("Bye")]}],
        },
        {"system": "Be brief."},
    ),
    "batch_file": Case(
        {
            "a.jsonl": [batch_line("first", "one", max_tokens=8), batch_line("second", "two", stop="\n", user="u")],
            "b.jsonl": [batch_line("third", "three", temperature=0.5, seed=3, best_of=2)],
        }
    ),
    "system_and_prompt_vars": Case(
        shards([{"name": "kettle"}], [{"name": "lamp"}], "product"),
        {
            "system": "You write for ${audience}.",
            "prompt": "On ${today}, in ${words} words, for $5: ${product.name} $${plain}",
            "prompt_vars": {"audience": "buyers", "today": "2026-03-01", "words": 10},
            "column_prefix": "draft_",
        },
    ),
    "samples": Case(PLAIN, {"samples": 3, "sampling": {"temperature": 0.9, "seed": 7}}),
    "every_sampling_option": Case(
        PLAIN,
        {
            "sampling": {
                "temperature": 1,
                "max_tokens": 16,
                "top_p": 0.9,
                "top_k": 40,
                "min_p": 0.1,
                "seed": 1,
                "frequency_penalty": 0.1,
                "presence_penalty": 0.2,
                "repetition_penalty": 1.1,
                "stop": "\n",
                "logit_bias": {"13": -100},
                "top_logprobs": 2,
                "response_format": {"type": "json_object"},
                "tools": [{"type": "function", "function": {"name": "look_up"}}],
                "tool_choice": "auto",
                "reasoning_effort": "low",
                "chat_template_kwargs": {"enable_thinking": False},
                "adapter": "an-adapter",
                "extra_body": {"ignore_eos": True},
            }
        },
        engines.VLLM(
            model=MODEL,
            revision="v1",
            tokenizer="fake/tokenizer",
            startup_timeout=600,
            args=["--enable-auto-tool-choice", "--tool-call-parser", "hermes"],
            max_model_len=4096,
            gpu_memory_utilization=0.5,
            dtype="bfloat16",
            quantization="fp8",
            max_num_seqs=8,
            adapters={"an-adapter": "fake/adapter"},
        ),
    ),
    "sampling_column": Case(
        {
            "a.parquet": {"prompt": ["one", "two"], "own": [{"max_tokens": 8, "seed": None}, None]},
            "b.parquet": {"prompt": ["three"], "own": [{"max_tokens": 4, "seed": 5}]},
        },
        {"sampling_column": "own", "sampling": {"top_p": 0.5}},
    ),
    "response_schema": Case(
        shards(['SAY {"mood": "good", "stars": 5}'], ['SAY {"mood": "bad", "stars": 1}', "SAY no JSON"]),
        {
            "response_schema": {
                "type": "object",
                "properties": {"mood": {"enum": ["good", "bad"]}, "stars": {"type": "integer"}},
                "required": ["mood", "stars"],
            }
        },
    ),
    "completion": Case(PLAIN, {"mode": "completion", "prompt": "Q: ${prompt}\nA:"}),
    "truncate_column": Case(
        shards(["short"], [LONG], "text"), {"prompt": "Sum up ${text} now.", "truncate_column": "text"}
    ),
    "keep_columns": Case(
        {name: {"ID": [name], "Text": [f"in {name}"], "unused": [1]} for name in ("a.parquet", "b.parquet")},
        {"prompt": "Say ${text}", "keep_columns": ["ID"]},
    ),
    "image_bytes": Case(shards([PNG], [PNG + b"!"], "photo"), {"prompt": "Describe.", "image_columns": ["photo"]}),
    "image_addresses": Case(
        shards(["photo.png"], ["https://example.com/photo.png"], "photo"),
        {"prompt": "Describe.", "image_columns": ["photo"]},
    ),
    # The release ran this job twice, and b.parquet was compressed differently the second time.
    "rewritten_shard": Case(PLAIN),
    # The release ran this job twice, and a third shard, c.parquet, was gone the second time.
    "removed_shard": Case(PLAIN),
    "model_on_the_hub": Case(PLAIN, engine=engines.VLLM(model="fake/pinned")),
    "model_in_a_folder": Case(PLAIN, engine=engines.VLLM(model="./model")),
    "model_in_a_bucket": Case(PLAIN, engine=engines.VLLM(model="s3://lake/model")),
    "openai": Case(
        PLAIN, engine=engines.OpenAICompatible(model=MODEL, revision="march", runtime=Remote(conn_id="server"))
    ),
    "fastdeploy_2": Case(
        PLAIN,
        engine=engines.FastDeploy(
            model=MODEL, version=2, max_seq_len=4096, batch_size=8, quantization="wint8", runtime=fake()
        ),
    ),
    "sglang": Case(
        PLAIN,
        engine=engines.SGLang(
            model=MODEL,
            context_length=4096,
            mem_fraction_static=0.5,
            dtype="bfloat16",
            quantization="fp8",
            max_running_requests=8,
            runtime=fake(),
        ),
    ),
    "llamacpp": Case(
        PLAIN,
        engine=engines.LlamaCpp(
            model=MODEL, file="q4.gguf", context_length=2048, slots=2, runtime=fake("--served-model-name", MODEL)
        ),
    ),
}

UNFINISHED = {
    # The release had finished a.parquet in an earlier run, so there is a part and a manifest beside the journal.
    "killed": Case(
        shards(["one", "REJECT"], ["two", FULL_REPLY, "CUT short", "REJECT too", LONG, "WAIT for me"], "text"),
        {"prompt": "${text}", "truncate_column": "text", "sampling": {"top_logprobs": 1}},
        missing=("WAIT for me",),
    ),
    # A request holds 64 rows, so the last row is alone in the second.
    "killed_embedding": Case(
        shards(["a first"], [*(f"b {number}" for number in range(63)), "z WAIT"]),
        {"mode": "embedding", "sampling": {"dimensions": 4}},
        missing=("z WAIT",),
    ),
    "killed_loglikelihood": Case(
        {
            "a.parquet": {"prompt": ["The sky is"], "choices": [["blue", "purple"]]},
            "b.parquet": {"prompt": ["Grass is ", "WAIT for"], "choices": [["yellow", "green"], ["me", "them"]]},
        },
        {"mode": "loglikelihood", "choices_column": "choices"},
        missing=("WAIT for me", "WAIT for them"),
    ),
    # The run finished, but one row was `unavailable` and another ran into its `timeout`.
    "transient_errors": Case(
        shards(["one", "REJECT"], ["FLAKY", "two", "WAIT too long", "REJECT too"]),
        missing=("FLAKY", "WAIT too long"),
    ),
}


def skip(row):
    return None


# The fake engine can't stand in for these. Their jobs skip every row, which stores the digests with no server.
UNSERVED = {
    name: Case(PLAIN, {"prompt": skip, "sampling": sampling}, engine)
    for name, engine, sampling in [
        ("transformers", engines.Transformers(model=MODEL, dtype="float16", quantization="bnb-4bit"), {}),
        ("tgi", engines.TGI(model=MODEL, tensor_parallel=2, quantization="awq", max_total_tokens=4096), {}),
        ("mii", engines.MII(model=MODEL, quantization="fp6", max_length=4096), {}),
        ("fastdeploy_1", engines.FastDeploy(model=MODEL, dtype="float16", cache_int8=True, block_bs=16), {}),
        (
            "jetstream",
            engines.JetStream(
                model=MODEL,
                config="base.yml",
                model_name="llama3.1-8b",
                checkpoint="gs://models/0/items",
                max_prefill_length=2048,
                temperature=0.5,
                top_p=0.9,
                top_k=40,
            ),
            {"temperature": 0.5},
        ),
        (
            "azureml",
            engines.AzureML(
                model="ours",
                deployment="blue",
                body={"turns": "${messages}", "options": "${parameters}"},
                response_path="result.0",
                runtime=Remote(conn_id="server"),
            ),
            {},
        ),
    ]
}

CASES = FINISHED | UNFINISHED | UNSERVED
ON_DISK = [name for name in CASES if name != "model_in_a_bucket"]
#: A run on S3 is slower, so these are only the cases that add something to the stamps of job, prompt and shard.
ON_S3 = ["killed", "prompt_function", "system_and_prompt_vars", "keep_columns", "rewritten_shard", "model_in_a_bucket"]


# A history holds a digest of this function's source text too.
def length(response, row):
    length.calls.append(row["id"])
    return len(response)


length.calls = []

#: For each night of the history: how many of the 40 questions were answered rightly, and its `on_regression`.
NIGHTS = {"2026-03-01": (36, "fail"), "2026-03-02": (24, "accept"), "2026-03-03": (10, "warn")}
EVAL = {
    "history": "history/evals",
    "scorer": [
        "final_number",
        {"kind": "regex", "name": "says_so", "pattern": "is", "gate": False},
        {"kind": "column", "column": "llm_completion_tokens", "name": "tokens", "gate": False},
        {"function": length, "higher_is_better": False, "gate": False},
    ],
    "expected": "answer",
    "id_column": "id",
    "input_columns": ["question"],
    "group_by": "topic",
}
