"""A change to anything that the user's code can reach changes its stamp or its reads, or else it has none."""

import asyncio
import importlib.util
import os
import subprocess
import sys
import uuid

import pyarrow as pa
import pytest

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.job import InferenceOptions
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.user_code import UNPROVEN, code_stamp, reads_unchanged

HEAD = """
import asyncio, dataclasses, datetime, decimal, enum, functools, logging, os, pathlib, re, socket, sqlite3, string
import subprocess, typing, pydantic, pyarrow
N = int(os.environ.get("NUMBER", 0))
"""
BODY = "\nasync def steps(row, llm):\n    logging.getLogger(__name__)\n    return [USED for _ in row]\n"
REACHED = [
    "USED = [{'a'}, {'b', 'c'}, {'d', N}]",
    "USED = {'spam': ['a', 'b'][:N], 'ham': ['a', 'b'][N:]}",
    "USED = string.Template(f'$text {N}'), re.compile('a'), asyncio.Semaphore(3)",
    "USED = datetime.date(2026, 1, N), decimal.Decimal(1)",
    "USED = pathlib.Path(f'{N}/prompt.txt')",
    "@dataclasses.dataclass(slots=True)\nclass Settings:\n    tries: int\nUSED = Settings(N)",
    "class USED(enum.Enum):\n    tries = N",
    "@functools.cache\ndef USED(): return N",
    "def USED(): pass\nUSED.tries = N",
    "USED = functools.partial(max, N)",
    "def USED(): return os.getenv('NUM' + 'BER')",
    "def USED(): return getattr(os, 'getenv')('NUMBER')",
    "class Inner(pydantic.BaseModel):\n    a: int | None\n    b: typing.Literal['x'] = pydantic.Field('x', alias='c')\n"
    "    @pydantic.field_validator('a')\n    @classmethod\n    def small(cls, a): return min(a, N)\n"
    "class USED(pydantic.BaseModel):\n    inner: list[Inner]\n    more: list['USED']",
    "class USED(pydantic.BaseModel):\n    a: typing.Annotated[int, pydantic.AfterValidator(lambda a: a + N)]",
]


def options(**arguments):
    return InferenceOptions.parse({"engine": VLLM(model="m"), **arguments})


def load(folder, source):
    (path := folder / f"dag_{uuid.uuid4().hex}.py").write_text(HEAD + source)
    specification = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.mark.parametrize("source", REACHED)
def test_a_changed_value_is_noticed_and_a_move_is_not(tmp_path, monkeypatch, source):
    stamps = []
    for number in "112":
        monkeypatch.setenv("NUMBER", number)
        stamps.append(code_stamp(options(steps=load(tmp_path, source + BODY).steps)))
    assert UNPROVEN not in "".join(stamps)
    assert stamps[0] == stamps[1] != stamps[2]


def test_a_stamp_is_the_same_in_another_process(tmp_path):
    sources = [f"{source}\nALL.append(USED)" for source in REACHED if "getenv" not in source]
    (tmp_path / "dag.py").write_text("\n".join([HEAD, "N, ALL = 1, []", *sources, "USED = ALL", BODY]))
    program = (
        "from airflow_llm_provider.job import InferenceOptions as O\n"
        "from airflow_llm_provider.modes.user_code import code_stamp\n"
        "print(code_stamp(O.parse({'engine': {'kind': 'vllm', 'model': 'm'}, 'steps': 'dag:steps'})))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": x})
        for x in "12"
    )
    assert first == second
    assert UNPROVEN not in first.decode()


@pytest.mark.parametrize(
    "source",
    [
        "USED = sqlite3.connect(':memory:')",
        "def USED(): return pyarrow.memory_map('x')",
        "def USED():\n    from pyarrow import parquet",
        "def USED(): return datetime.date.today()",
        "def USED(): return globals()['N']",
        "def USED(): return pathlib.Path('x').exists()",
        "@functools.cache\ndef USED(): return N\nUSED()",
    ],
)
def test_code_that_reaches_what_can_t_be_seen_has_no_stamp(tmp_path, source):
    assert code_stamp(options(steps=load(tmp_path, source + BODY).steps)).startswith(UNPROVEN)


def test_only_a_steps_function_and_a_pydantic_model_need_a_stamp(tmp_path):
    assert code_stamp(options(prompt=lambda row: "", response_schema={"type": "object"})) == ""
    model = load(tmp_path, REACHED[-1]).USED
    assert code_stamp(options(response_schema=model)).isalnum()


def test_a_module_that_is_imported_late_and_a_library_s_version_count(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_prompts.py").write_text("P = 'one'")
    job = options(steps=load(tmp_path, "async def steps(row, llm):\n    from own_prompts import P\n").steps)
    stamps = [code_stamp(job), code_stamp(job)]
    sys.modules["own_prompts"].P = "two"
    stamps.append(code_stamp(job))
    (tmp_path / "library-2.0.dist-info").mkdir()
    assert stamps[0] == stamps[1] != stamps[2] != code_stamp(job)


def reads_of(folder, line):
    job = options(steps=load(folder, f"async def steps(row, llm):\n    {line}\n    return 'done'").steps)
    mode = job.make_mode(pa.schema({"text": pa.string()}))
    assert asyncio.run(mode.answer(mode.prepare({"text": ""})[0], Asker(None))).text == "done"
    return mode.reads()


@pytest.mark.parametrize(
    "line",
    [
        "pathlib.Path('prompts/a.py').read_text()",
        "await asyncio.to_thread(pathlib.Path('prompts/a.py').read_text)",
        "await asyncio.get_running_loop().run_in_executor(None, pathlib.Path('prompts/a.py').read_text)",
        "import a; del os.sys.modules['a']",
        "list(pathlib.Path('prompts').glob('*'))",
    ],
)
def test_what_a_function_reads_is_checked_later(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/a.py").write_text("1")
    monkeypatch.syspath_prepend(tmp_path / "prompts")
    assert reads_unchanged(reads := reads_of(tmp_path, line))
    (tmp_path / ("prompts/b.py" if "glob" in line else "prompts/a.py")).write_text("2")
    assert not reads_unchanged(reads)


@pytest.mark.parametrize("call", ["subprocess.run, 'true'", "sqlite3.connect, ':memory:'", "socket.socket"])
def test_a_process_a_database_or_a_socket_has_no_stamp_but_in_once(tmp_path, call):
    use = f"use = lambda: getattr(functools.partial({call})(), 'close', str)()\n    "
    assert reads_of(tmp_path, use + "use()") is None
    assert reads_of(tmp_path, use + "await llm.once(use)") == {}
