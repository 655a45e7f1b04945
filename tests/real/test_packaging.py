"""The provider as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

from tests.support.airflow import REPOSITORY
from tests.support.real import VENVS

UV = VENVS / "uv/bin/uv"
TASK = """
import json, sys
from airflow_llm_provider.operators import BatchInferenceOperator, batch

assert batch.__file__.startswith(sys.prefix)
BatchInferenceOperator(task_id="answer", **json.load(open(sys.argv[1]))).execute({})
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_holds_every_file_of_the_package_and_its_licence(tmp_path):
    run(UV, "build", "-q", "--wheel", "--python", sys.executable, "-o", tmp_path, cwd=REPOSITORY)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    source = REPOSITORY / "src"
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file() and path.suffix != ".pyc"}
    assert {name for name in names if ".dist-info/" not in name} == files
    assert {"airflow_llm_provider/py.typed", "airflow_llm_provider/reporting/report/templates/run.html"} <= names
    assert [name for name in names if name.endswith("/licenses/LICENSE")]


def test_installed_from_a_git_url_it_is_a_provider_and_runs_the_main_job(bench):
    clone, venv = bench.folder / "clone", bench.folder / "venv"
    shutil.copytree(REPOSITORY / "src", clone / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, clone)
    for words in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *words, cwd=clone)
    run(UV, "venv", "--python", sys.executable, venv, cwd=bench.folder)
    run(UV, "pip", "install", "-p", venv, f"git+{clone.as_uri()}", cwd=bench.folder)

    assert "airflow-llm-provider" in run(venv / "bin/airflow", "providers", "list", "-o", "plain", cwd=bench.folder)
    prompts = bench.write(5)
    run(venv / "bin/python", "-c", TASK, bench.job_file(), cwd=bench.folder)
    bench.assert_answered(prompts)
    assert (bench.destination / "_report.html").exists()
    assert "5" in run(venv / "bin/airflow-llm", "status", bench.destination, cwd=bench.folder)
