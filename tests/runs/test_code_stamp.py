"""A change to what a steps function uses is noticed and named, and the place of its file is no change."""

import importlib.util
import sys
import sysconfig

import pytest

from airflow_llm_provider.planning.code_stamp import CodeStamp

HEAD = "import dataclasses, datetime, decimal, functools, logging, string, jinja2, pydantic\n"
BODY = "\nasync def steps(row, llm):\n    logging.getLogger(__name__)\n    return [USED for _ in row]\n"


def stamp(folder, name, source):
    (path := folder / f"{name}.py").write_text(source)
    specification = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return CodeStamp(function=module.steps).value


@pytest.mark.parametrize(
    "source",
    [
        "USED = [{'a'}, {'b'}, {'c', 'd<1>'}]",
        "USED = {'spam': ['a', 'b'][:<1>], 'ham': ['a', 'b'][<1>:]}",
        "USED = string.Template('$text <1>')",
        "USED = jinja2.Template('{{ text }} <1>')",
        "USED = datetime.date(2026, 1, <1>), decimal.Decimal(1)",
        "@dataclasses.dataclass(slots=True)\nclass Settings:\n    tries: int\nUSED = Settings(<1>)",
        "P = '<1>'\nclass USED:\n    prompt = P",
        "N = <1>\n@functools.cache\ndef USED(): return N",
        "N = <1>\nclass Inner(pydantic.BaseModel):\n    a: int\n    @pydantic.field_validator('a')\n    @classmethod\n"
        "    def small(cls, a): return min(a, N)\nclass USED(pydantic.BaseModel):\n    inner: list[Inner]",
    ],
)
def test_a_change_is_noticed_and_a_move_is_not(tmp_path, source):
    name = f"dag_{abs(hash(source))}"
    first, moved, changed = (
        stamp(tmp_path, f"{name}_{number}", HEAD + source.replace("<1>", value) + BODY)
        for number, value in enumerate("112")
    )
    assert first == moved
    assert first != changed
    assert first["function"] == changed["function"]


def test_a_module_that_the_function_imports_inside_itself_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_prompts.py").write_text("P = 'one'")
    source = "async def steps(row, llm):\n    from own_prompts import P\n    return P\n"
    before = stamp(tmp_path, "imports_inside", source)
    sys.modules["own_prompts"].P = "two"
    assert before["P"] != stamp(tmp_path, "imports_inside", source)["P"]


def test_a_function_that_is_installed_as_a_package_counts(tmp_path):
    stamps = []
    for text in ("one", "another"):
        stamp(tmp_path, "installed_steps", f"USED = {text!r}{BODY}")
        sys.modules["installed_steps"].__file__ = f"{sysconfig.get_path('purelib')}/installed_steps.py"
        stamps.append(CodeStamp(function=sys.modules["installed_steps"].steps).value)
    assert stamps[0] != stamps[1]
