"""The real harness on the fake engine. tests/real/test_suite.py has its own tasks on real vLLM."""

import json
import random

import pyarrow.parquet as pq
import pytest
import yaml

from airflow_llm_provider.errors import InvalidJob
from tests.support.clients import save_tokenizer
from tests.support.jobs import MODEL
from tests.support.suites import Nights, write_lines

WORDS = ["a", "cat", "dog", "sat", "on", "the", "mat", "x", "y", "1", "22"]
CHOICE = {"output_type": "multiple_choice", "doc_to_text": "Q: {{text}}\nA:", "doc_to_choice": "options"}
MEAN = {"aggregation": "mean", "higher_is_better": True}
FILTERS = [
    {"name": name, "filter": [{"function": "regex", "regex_pattern": pattern}, {"function": "take_first"}]}
    for name, pattern in {"first": r"answer (\d)", "any": r"(\d)"}.items()
]
THINKING = {"apply_chat_template": True, "chat_template_args": {"enable_thinking": True}}
TASKS = {
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "Q: {{text}}\nA:",
        "doc_to_target": "{{label + 1}}",
        "generation_kwargs": {"until": ["c"], "max_gen_toks": 8},
        "num_fewshot": 2,
        "filter_list": FILTERS,
        "metric_list": [{"metric": "exact_match", **MEAN}],
    },
    "picking": CHOICE | {"metric_list": [{"metric": x} for x in ("acc", "acc_norm", "acc_mutual_info", "f1")]},
    "few": CHOICE | {"test_split": "train"},
    "last_word": {"output_type": "loglikelihood", "doc_to_text": "text", "doc_to_target": " {{options[0]}}"},
    "reading": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text * 6}}"},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("tasks"), random.Random(1)

    def document():
        options = [" ".join(draw.choices(WORDS, k=draw.randint(1, 2))) + ending for ending in ("", "!")]
        return {"text": " ".join(draw.choices(WORDS, k=6)), "options": options, "label": draw.randrange(2)}

    sizes = {"train": 7, "test": 20}
    files = {name: write_lines(folder / f"{name}.jsonl", [document() for _ in range(n)]) for name, n in sizes.items()}
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}, "doc_to_target": "label"}
    data |= {"test_split": "test", "fewshot_split": "train"}
    configs = [{"task": name, **data, **own} for name, own in TASKS.items()]
    configs += [
        {"group": name, "task": ["picking", "few"], "aggregate_metric_list": [{"metric": "acc", "weight_by_size": x}]}
        for name, x in {"by_size": True, "by_subject": False}.items()
    ]
    configs += [
        {"group": "bundle", "task": ["last_word", "reading"]},
        {"task": "coding", "include": "writing.yaml", "unsafe_code": True},
        {"task": "lost", "include": "few.yaml", "dataset_kwargs": {"data_files": str(folder / "gone.jsonl")}},
    ]
    for config in configs:
        (folder / f"{config.get('group') or config['task']}.yaml").write_text(yaml.safe_dump(config))
    (folder / "dice.py").write_text("import random\ndef ask(doc): return f'{random.random()} {doc[\"text\"]}'")
    (folder / "random.yaml").write_text("task: random\ninclude: writing.yaml\ndoc_to_text: !function dice.ask")
    return str(folder)


def harness_own_run(name, tasks, tokenizer, **options):
    """Run the harness from start to end, on a model that answers as the fake engine does."""
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.tasks import TaskManager

    from tests.support.harness_model import FakeModel

    manager = TaskManager(include_path=tasks, include_defaults=False)
    seeds = {"torch_random_seed": None, "bootstrap_iters": 0}
    return simple_evaluate(FakeModel(tokenizer), tasks=[name], task_manager=manager, **seeds, **options)["results"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("writing", {}),
        ("picking", {"num_fewshot": 1, "limit": 0.5}),
        ("by_subject", {}),
        ("by_size", {"apply_chat_template": True, "limit": 9, "system_instruction": "Pick."}),
        ("bundle", {}),
    ],
)
def test_scores_are_those_of_the_harness_s_own_run(nights, tasks, name, options):
    summary = nights.run(1, [{"task": name, **options}], include_path=tasks, max_length=64)
    theirs = harness_own_run(name, tasks, nights.engine["tokenizer"], **options)
    assert list(summary["benchmarks"]) == (["last_word", "reading"] if name == "bundle" else [name])
    for benchmark, ours in summary["benchmarks"].items():
        wanted = {key.removesuffix(",none"): value for key, value in theirs[benchmark].items() if "," in key}
        wanted = {key: value for key, value in wanted.items() if "stderr" not in key}
        assert {key: ours["scores"][key]["score"] for key in wanted} == pytest.approx(wanted)
        assert any(wanted.values())
        assert [key for key, score in ours["scores"].items() if score["verdict"]] == [x for x in wanted if x != "f1"]


def test_rows_pair_across_a_new_chat_template_but_not_across_a_new_definition(nights, tasks, tmp_path):
    suite = {"benchmarks": ["by_size"], "include_path": tasks, "apply_chat_template": True}
    nights.run(1, **suite)
    nights.run(1, **suite)
    assert [each["new_rows"] for each in nights.answered] == [0]
    template = "{% for each in messages %}## {{ each.content }}{% endfor %}"
    nights.engine = nights.engine | {"tokenizer": save_tokenizer(tmp_path, chat_template=template)}
    group = nights.run(2, **suite)["benchmarks"]["by_size"]
    assert (group["verdict"], group["pairing"]["paired"]) == ("passed", 27)
    assert {name: each["rows"] for name, each in group["groups"]["subtask"].items()} == {"few": 7, "picking": 20}
    assert (group["scores"]["f1"]["verdict"], "not tested" in nights.report(2)) == (None, True)
    changed = nights.run(3, **suite, num_fewshot=1)
    assert (changed["verdict"], "definition has changed, in num_fewshot." in changed["message"]) == (
        "inconclusive",
        True,
    )


def test_a_task_that_draws_random_numbers_asks_the_same_whatever_stands_beside_it(nights, tasks):
    nights.run(1, [{"task": "random", "name": name, "limit": 2} for name in "ab"], include_path=tasks)
    first, second = (pq.read_table(nights.folder / f"evals/1/{name}/_requests")["text"] for name in "ab")
    assert first == second


def test_a_prompt_that_is_too_long_keeps_its_end_and_is_counted(nights, tasks):
    summary = nights.run(1, [{"task": "writing", "max_length": 24}], include_path=tasks)
    assert summary["benchmarks"]["writing"]["truncated"] == 20
    assert summary["notes"] == ["writing: 20 of its rows had their prompt shortened to fit the model."]
    requests = pq.read_table(nights.folder / "evals/1/writing/_requests/completion.parquet").to_pylist()
    assert {(len(each["prompt"]), json.loads(each["sampling"])["max_tokens"]) for each in requests} == {(16, 8)}


def test_an_engine_without_token_ids_gets_a_generation_task_as_text(nights, tasks):
    nights.engine = nights.engine | {"kind": "openai"}
    assert nights.run(1, ["writing"], include_path=tasks)["benchmarks"]["writing"]["rows"] == 20
    requests = pq.read_table(nights.folder / "evals/1/writing/_requests/completion.parquet").to_pylist()
    assert all(each["prompt"] == each["text"] and each["text"].count("Q: ") == 3 for each in requests)


@pytest.mark.parametrize(
    ("benchmark", "kind", "message"),
    [
        ("lost", "vllm", "can't load lost and its data set: FileNotFoundError"),
        ("coding", "vllm", "runs code that the model wrote"),
        ("few", "sglang", "scored by log-likelihood, which SGLang can't give"),
        ({"task": "writing", "gen_kwargs": {"num_beams": 4}}, "vllm", "Benchmark writing: .*no option 'num_beams'"),
        ({"task": "writing", **THINKING}, "vllm", "enable_thinking needs think_end_token"),
        ({"task": "few", **THINKING, "think_end_token": "</think>"}, "vllm", "no room to reason"),
        ({"task": "writing", "shots": 4}, "vllm", "no option 'shots'"),
    ],
)
def test_a_task_that_can_t_run_is_refused_before_the_model_loads(bench, tasks, benchmark, kind, message):
    nights = Nights(bench.folder, bench.fake.engine({"kind": kind, "tokenizer": save_tokenizer(bench.folder)}))
    with pytest.raises(InvalidJob, match=message):
        nights.run(1, [benchmark], include_path=tasks)
    assert bench.fake.starts == 0


@pytest.mark.parametrize("text", ["{{ question }: ", "!funtion utils.ask"])
def test_a_broken_task_file_is_not_passed_over_for_the_harness_s_own(nights, tmp_path, text):
    (tmp_path / "gsm8k.yaml").write_text(f"task: gsm8k\ndoc_to_text: {text}")
    with pytest.raises(InvalidJob, match=r"gsm8k\.yaml can't be read"):
        nights.run(1, ["gsm8k"], include_path=tmp_path)


def test_a_hosted_model_is_sent_four_stop_strings_and_its_text_is_cut_at_all_five(bench, tasks):
    nights = Nights(bench.folder, None)
    until = {"until": ["one", "two", "three", "four", "wer"]}
    with bench.fake.remote() as url:
        runtime = {"kind": "remote", "url": url}
        nights.engine = {
            "kind": "openai",
            "model": MODEL,
            "tokenizer": save_tokenizer(bench.folder),
            "runtime": runtime,
        }
        nights.run(1, [{"task": "writing", "limit": 3, "gen_kwargs": until}], include_path=tasks)
    assert [each["body"]["stop"] for each in bench.fake.lines("requests")] == [until["until"][:4]] * 3
    assert [row["llm_response"] for row in nights.rows(1, "writing")] == ["ans"] * 3
