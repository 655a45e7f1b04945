"""The manual's table and pages are held to the code."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from airflow_llm_provider.engines import ENGINES, Engine
from tests.support.contract import FAKE, REAL

DOCS = Path(__file__).parents[2] / "docs" / "engines"
OVERVIEW = (DOCS / "README.md").read_text()
ROWS = {kind: cells.split("|") for kind, cells in re.findall(r"^\| \[`\w+`\]\((\w+)\.md\) \|(.*)\|$", OVERVIEW, re.M)}


def test_every_engine_has_a_row_in_the_table_and_in_the_contract_test():
    assert ROWS.keys() == ENGINES.keys() == FAKE.keys() | REAL.keys()
    assert [option.name for option in fields(Engine) if f"`{option.name}`" not in OVERVIEW] == []


@pytest.mark.parametrize("kind", ENGINES)
def test_the_table_says_what_the_code_does(kind):
    engine, (*cells, evidence) = ENGINES[kind], ROWS[kind]
    runs_on, modes, features, sampling, exposed = (set(re.findall(r"\w+", cell)) for cell in cells)
    assert runs_on == (engine.accelerators or {"remote"})
    assert (modes, features) == (engine.modes, engine.features)
    assert sampling | {"max_tokens", "temperature", "top_p", "stop"} == engine.sampling
    assert exposed == ({"yes"} if engine.exposed else set())
    assert evidence.startswith(" Real " if kind in REAL else " A fake")


@pytest.mark.parametrize("kind", ENGINES)
def test_a_page_has_every_option_an_example_dag_and_any_warning(kind):
    engine, page = ENGINES[kind], (DOCS / f"{kind}.md").read_text()
    own = {option.name for option in fields(engine)} - {option.name for option in fields(Engine)}
    assert [name for name in own if f"`{name}`" not in page] == []
    assert ("on every interface, without a key" in page) == engine.exposed
    examples = re.findall(r"\]\((\S+\.py)\)", page)
    assert examples
    assert all(f"engine={engine.__name__}(" in (DOCS / example).read_text() for example in examples)
