"""Real engines on a CPU, as `make test-real` installs them."""

from pathlib import Path

from airflow_llm_provider.engines import VLLM, Transformers
from airflow_llm_provider.runtimes import Process

VENVS = Path(__file__).parents[2] / ".venvs"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_ENV = {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "0"}


def real_vllm(model=CHAT_MODEL, args=(), **options):
    options = {"dtype": "float32", "max_model_len": 1024, "startup_timeout": 500, **options}
    runtime = Process(venv=VENVS / "vllm", env=VLLM_ENV)
    return VLLM(model=model, runtime=runtime, args=["--enforce-eager", *args], **options)


def real_transformers(**options):
    runtime = Process(venv=VENVS / "transformers", env={"HF_HUB_OFFLINE": "0"})
    return Transformers(model=CHAT_MODEL, runtime=runtime, startup_timeout=500, **options)
