"""The manual's examples run, its links lead somewhere, and its reference names what the code has."""

import ast
import importlib
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import airflow.sdk
import pytest
import yaml

from airflow_llm_provider import engines, operators, runtimes, sources
from airflow_llm_provider.evals import Eval
from airflow_llm_provider.evals.suite import Suite
from airflow_llm_provider.job import Job, parse_engine, parse_jobs
from airflow_llm_provider.operators.suite import PrepareSuiteOperator
from airflow_llm_provider.publish import Publication
from tests.support import fake_engine

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CHECKED = (
    operators.BatchInferenceOperator,
    operators.EvaluateOperator,
    operators.PublishOperator,
    PrepareSuiteOperator,
)


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def fake_vllm(bench, monkeypatch):
    """A `vllm` on PATH and a folder of reviews, for the examples that start an engine."""
    program = bench.folder / "vllm"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {fake_engine.__file__} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(bench.folder), prepend=":")
    monkeypatch.setenv("FAKE_ENGINE", bench.fake.env()["FAKE_ENGINE"])
    monkeypatch.chdir(bench.folder)
    # No Hub can be asked, so the worker's copy says which commit the examples' model is.
    copy = bench.folder / "hub/models--Qwen--Qwen2.5-7B-Instruct"
    for name in ("refs/main", f"snapshots/{'a' * 40}/README.md"):
        (copy / name).parent.mkdir(parents=True)
        (copy / name).write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(copy.parent))
    bench.write({"text": ["Good."]}, "../reviews/a.parquet")


def checked(task):
    """Parse a task's arguments as `execute` would, with stand-ins for what other tasks give."""
    context = {"ds": "2026-01-01", "params": {"preview": None}}
    if isinstance(task, operators.EvaluateOperator):
        given = {name: getattr(task, name, None) for name in Eval.model_fields} | {"results": "answers/", "as_of": None}
        return Eval.parse({name: value for name, value in given.items() if value is not None})
    for name in task.template_fields:
        if isinstance(getattr(task, name), airflow.sdk.XComArg):
            setattr(task, name, "answers/")
    if isinstance(source := getattr(task, "source", None), sources.Joined):
        source.source = "answers/"
    task.render_template_fields(context)
    if isinstance(task, operators.PublishOperator):
        return task.parse()
    if isinstance(task, PrepareSuiteOperator):
        return task.parse({})
    return parse_jobs({name: getattr(task, name) for name in task.job_arguments})


@pytest.mark.parametrize("code", examples("python"))
@pytest.mark.usefixtures("fake_vllm")
def test_a_python_example_runs_and_what_it_builds_is_valid(code):
    names = {
        name: getattr(module, name) for module in (engines, runtimes, operators, sources) for name in module.__all__
    }
    names |= {name: getattr(airflow.sdk, name) for name in ("DAG", "Asset", "task")}
    names["answer"] = SimpleNamespace(output="answers/")
    with airflow.sdk.DAG("example") as dag:
        tasks = []
        for statement in ast.parse(code).body:
            if isinstance(statement, ast.With) and ast.unparse(statement).startswith("with DAG("):
                given = statement.items[0].optional_vars
                statement.items[0].optional_vars = name = given or ast.Name("own_dag")
                exec(ast.unparse(statement), names)
                tasks += names[name.id].tasks
            elif isinstance(statement, ast.Expr):
                if isinstance(value := eval(ast.unparse(statement), names), engines.Engine):
                    parse_engine(value)
            else:
                exec(ast.unparse(statement), names)
    for task in (*dag.tasks, *tasks):
        if isinstance(task, CHECKED):
            assert checked(task)


@pytest.mark.parametrize("text", examples("yaml"))
def test_a_job_file_is_valid(text):
    arguments = yaml.safe_load(text)
    if "benchmarks" in arguments:
        assert Suite.parse(arguments)
    elif "to" in arguments:
        assert Publication.parse(arguments)
    elif "task" not in arguments:  # A task file is the harness's to read.
        assert Eval.parse(arguments) if "scorer" in arguments else parse_jobs(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text()) if not leads_somewhere(link)] == []


def test_the_reference_and_the_job_have_the_same_arguments():
    table = (ROOT / "docs/reference.md").read_text().partition("### Sampling")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == {*Job.model_fields, "jobs"}


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (
            "engines",
            "Anthropic AzureML Engine FastDeploy JetStream LlamaCpp MII OpenAICompatible SGLang TGI Transformers VLLM "
            "CHANGES_ANSWERS HttpClient",
        ),
        ("runtimes", "BatchAPI Deployment Docker Kubernetes Process Remote Replica Runtime Slurm SSH"),
        (
            "operators",
            "BatchInferenceGroup BatchInferenceOperator EvalSuite EvaluateOperator ForgetOperator PublishOperator",
        ),
        ("hooks", "EngineHook Server StorageHook"),
        ("evals", "Eval evaluate"),
        ("sources", "Chunks Delta Documents Iceberg Joined Recordings SQL"),
    ],
)
def test_the_public_names(module, names):
    assert set(importlib.import_module(f"airflow_llm_provider.{module}").__all__) == set(names.split())
