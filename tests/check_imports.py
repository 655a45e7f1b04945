"""`make lint` runs this for the rules about imports that import-linter can't see."""

import importlib
import subprocess
import sys
import tempfile

from airflow.sdk import DAG, BaseOperator  # noqa: F401

SLOW = {
    "deltalake",
    "pyiceberg",
    "aiohttp",
    "asyncssh",
    "boto3",
    "grpc",
    "huggingface_hub",
    "kubernetes",
    "numpy",
    "pyarrow",
    "scipy",
    "tokenizers",
    "uvloop",
}

# The scheduler parses Dag files all day, so what they import must be quick to load.
before = set(sys.modules)
for name in ("engines", "hooks", "operators", "runtimes", "sources"):
    importlib.import_module(f"airflow_llm_provider.{name}")
if loaded := (set(sys.modules) - before) & {*SLOW, "airflow_llm_provider.job"}:
    sys.exit(
        f"Importing the provider loads {', '.join(sorted(loaded))}. Import that inside the function that needs it."
    )

# The guardian runs without site-packages, so it may need only the standard library.
guardian = importlib.import_module("airflow_llm_provider.runtimes.local.guardian").__file__
subprocess.run([sys.executable, "-I", "-S", "-c", f"import runpy; runpy.run_path({guardian!r})"], check=True)

# So may the modules that travel to the far side. An agent that nobody calls loads them all, and then ends itself.
program = importlib.import_module("airflow_llm_provider.runtimes.far.program")
new_certificate = importlib.import_module("airflow_llm_provider.runtimes.far.certificates").new_certificate
with tempfile.TemporaryDirectory() as folder:
    settings = {"folder": f"{folder}/agent", "port": 0, "orphan_timeout": 0}
    settings |= dict(zip(("own", "theirs"), new_certificate(), strict=True))
    settings |= {"detach": False, "everywhere": False}
    subprocess.run([sys.executable, "-I", "-S", "-"], input=program.agent_program(settings), text=True, check=True)
