import importlib.metadata
import logging
import os
import sys

import pytest

pytest.register_assert_rewrite("tests.stored.support")

from tests.stored.support import Fake, Lake  # noqa: E402


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIRFLOW_LLM_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = Fake(tmp_path / "fake")
    monkeypatch.setenv("PATH", str(fake.folder), prepend=os.pathsep)
    return fake


@pytest.fixture
def output_of(monkeypatch, capsys):
    """Run an `airflow-llm` command that must succeed, in this process, and return what it printed."""
    main = importlib.metadata.entry_points(group="console_scripts")["airflow-llm"].load()

    def output_of(*words):
        monkeypatch.setattr(sys, "argv", ["airflow-llm", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            sys.exit(main())
        printed = capsys.readouterr()
        assert not end.value.code, printed.err
        return printed.out

    # A command sets up logging for its whole process.
    logger = logging.getLogger("airflow_llm_provider")
    handlers, propagate, level = list(logger.handlers), logger.propagate, logger.level
    yield output_of
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


@pytest.fixture(scope="session")
def running_engine(tmp_path_factory):
    """One fake engine, and its URL, for the tests that needn't start their own."""
    engine = Fake(tmp_path_factory.mktemp("engine") / "fake")
    with engine.remote() as url:
        yield engine, url


@pytest.fixture(scope="session")
def running_lake(tmp_path_factory):
    with Lake.running(tmp_path_factory.mktemp("lake")) as lake:
        yield lake


@pytest.fixture
def lake(running_lake, monkeypatch):
    for name, value in running_lake.variables.items():
        monkeypatch.setenv(name, value)
    return running_lake
