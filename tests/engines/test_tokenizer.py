import json

import pytest

from airflow_llm_provider.engines import MII
from airflow_llm_provider.errors import EngineError, EngineRefused, RowFailed
from airflow_llm_provider.models.tokenizer import load_tokenizer
from airflow_llm_provider.runtimes import Process
from airflow_llm_provider.types import Endpoint
from tests.support.clients import BOS, END, save_tokenizer

HELLO = [{"role": "user", "content": "Hi {{ 7 * 7 }}"}]


def load(folder, **options):
    name = save_tokenizer(folder, **options)
    return load_tokenizer(Endpoint(url="", tokenizer=name))


def test_a_conversation_is_rendered_with_the_models_tokens_and_the_jobs_variables(tmp_path):
    assert load(tmp_path).render(HELLO, {"tail": "!"}) == "<s>user: Hi {{ 7 * 7 }}\n!assistant:"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}{{ eos_token }}", '{"b": "<é>", "a": 1}</s>'),
        ("{% for n in [1, 2] %}\n  {% if n == 2 %}{% break %}{% endif %}\n{{ n }}{% endfor %}", "1"),
        ("a {%- generation -%} b {%- endgeneration %}{{ strftime_now('%%') }}", "ab%"),
        ([{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}], "yes"),
    ],
)
def test_templates_have_what_transformers_gives_them(tmp_path, template, expected):
    assert load(tmp_path, chat_template=template).render(HELLO, {}) == expected


def test_a_template_file_comes_before_the_one_in_the_configuration(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("from the file")
    assert load(tmp_path).render(HELLO, {}) == "from the file"


@pytest.mark.parametrize(
    ("template", "words"),
    [("{{ raise_exception('Roles must alternate') }}", "must alternate"), ("{{ messages.append(1) }}", "unsafe")],
)
def test_what_a_template_refuses_or_may_not_do_fails_only_the_row(tmp_path, template, words):
    with pytest.raises(RowFailed, match=words) as failed:
        load(tmp_path, chat_template=template).render(HELLO, {})
    assert failed.value.error.kind == "rejected"


def test_a_saved_truncation_never_cuts_a_prompt(tmp_path):
    truncation = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    assert load(tmp_path, definition={"truncation": truncation}).encode("ABCD") == [BOS, 65, 66, 67, 68]


def test_a_continuation_keeps_its_first_space(tmp_path):
    strips = {
        "type": "Sequence",
        "decoders": [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}],
    }
    tokenizer = load(tmp_path, definition={"decoder": strips})
    assert tokenizer.decode([32, 66, END]) == "B"
    assert tokenizer.decode([32, 66, END], after=[65]) == " B"


def test_a_missing_template_is_refused_before_the_start_only_where_it_is_needed(tmp_path, bench):
    model = save_tokenizer(tmp_path, chat_template=None)
    bench.write(1)
    with pytest.raises(EngineError, match="exited with status 1"):
        bench.run(engine=MII(model=model, runtime=Process(command=["false"], trusted_network=True)), mode="completion")
    with pytest.raises(EngineRefused, match=r"has no chat template.*mode='completion'"):
        bench.run(engine=MII(model=model, runtime=Process(command=["false"], trusted_network=True)))


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "version 1 of a large-file pointer", "damaged"),
        ("tokenizer_config.json", json.dumps({"chat_template": "{% if %}"}), "is broken"),
    ],
)
def test_unusable_files_are_named(tmp_path, file, content, words):
    model = save_tokenizer(tmp_path)
    (tmp_path / file).write_text(content) if content else (tmp_path / file).unlink()
    with pytest.raises(EngineRefused, match=words):
        load_tokenizer(Endpoint(url="", tokenizer=str(model))).template()


def test_a_folder_that_is_not_there_is_named(tmp_path):
    with pytest.raises(EngineRefused, match="neither a folder nor"):
        load_tokenizer(Endpoint(url="", tokenizer=str(tmp_path / "missing")))
