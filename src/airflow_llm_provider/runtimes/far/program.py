"""Packs the agent into one text, which Python 3.10 or later runs with nothing but its standard library."""

import base64
import functools
import importlib.util
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PACKAGE = "airflow_llm_provider"
#: A variable with a node's rank. That is added to its agent's port and folder, so that nodes may share a machine.
RANK = "AIRFLOW_LLM_RANK"
#: The modules that travel as they are. They may import only each other and the standard library.
MODULES = (
    "errors",
    "threads",
    "models/cache",
    "models/hashing",
    "models/signed",
    "runtimes/far/agent",
    "runtimes/far/link",
    "runtimes/far/peers",
    "runtimes/far/tls",
    "runtimes/local/containers",
    "runtimes/local/daemon",
    "runtimes/local/devices",
    "runtimes/local/guarded",
    "runtimes/local/guardian",
    "runtimes/local/hardware",
    "runtimes/local/installation",
    "runtimes/local/launcher",
    "runtimes/local/mounts",
    "runtimes/local/processes",
    "runtimes/local/state",
    "runtimes/local/traces",
)

# An older Python can read this much too, and so can say what is wrong.
_LOADER = """\
import base64, json, os, shutil, sys, typing, zlib
if sys.version_info < (3, 10):
    sys.stderr.write("%s is Python %s, and 3.10 or later is needed.\\n" % (sys.executable, sys.version.split()[0]))
    sys.exit({too_old})
typing.Self = getattr(typing, "Self", typing.Any)
settings = json.loads({settings!r})
rank = int(os.environ.pop("{rank}", 0))
if rank:
    settings.update(port=settings["port"] + rank, folder="%s-%d" % (settings["folder"], rank))
os.mkdir(settings["folder"], 0o700)
try:
    for name, source in json.loads(zlib.decompress(base64.b64decode({files!r}))).items():
        path = os.path.join(settings["folder"], name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(source)
    sys.path.insert(0, settings["folder"])
    from airflow_llm_provider.runtimes.far.agent import main
    sys.exit(main(settings))
finally:
    shutil.rmtree(settings["folder"], ignore_errors=True)
"""
#: The exit statuses that say that the place can't be used and another will do, and that its Python is too old.
TRY_AGAIN, TOO_OLD = os.EX_TEMPFAIL, os.EX_CONFIG


def agent_program(settings: Mapping[str, Any], *, finds_gpus: bool = False) -> str:
    """Return the program. It holds the agent's key, so keep it off any command line."""
    return _LOADER.format(too_old=TOO_OLD, rank=RANK, settings=json.dumps(settings), files=_packed(finds_gpus))


@functools.cache
def _packed(finds_gpus: bool) -> str:
    root = Path(__file__).parents[2]
    files = {f"{PACKAGE}/{name}.py": (root / f"{name}.py").read_text(encoding="utf-8") for name in MODULES}
    # The real one needs msgspec, and the modules above take only annotations from it.
    files[f"{PACKAGE}/types.py"] = "def __getattr__(name): return object"
    # NVML's binding is one file of plain Python, but too large to send where a cluster chooses the GPUs.
    nvml = importlib.util.find_spec("pynvml")
    files["pynvml.py"] = Path(nvml.origin).read_text(encoding="utf-8") if finds_gpus and nvml and nvml.origin else ""
    return base64.b64encode(zlib.compress(json.dumps(files).encode())).decode()
