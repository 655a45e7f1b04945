"""A model's files are hashed where the engine will see them, and the program that serves it is known."""

import hashlib
import os

import pytest

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.models.hashing import hash_files
from airflow_llm_provider.runtimes import SSH, Deployment, Docker, Kubernetes, Process, Remote, Slurm


def sha(content):
    return hashlib.sha256(content).hexdigest()


def hashed(runtime, path):
    return runtime.hash_files(Deployment(VLLM(model="m", runtime=runtime), {}), [str(path)])[str(path)]


def test_every_file_that_serving_needs_is_hashed(tmp_path):
    for name in ("config.json", "head/weights.bin", "optimizer.pt", "checkpoint-5/weights.bin"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert hash_files(tmp_path) == {name: sha(name.encode()) for name in ("config.json", "head/weights.bin")}
    assert hash_files(tmp_path / "config.json") == {"": sha(b"config.json")}
    assert hash_files(tmp_path / "missing") is None


def test_a_large_file_is_remembered_until_it_is_touched(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_CACHE_DIR", str(tmp_path / "cache"))
    (weights := tmp_path / "weights.bin").write_bytes(bytes(16 << 20))
    hash_files(weights)
    (note,) = (tmp_path / "cache/hashes").iterdir()
    note.write_text("a" * 64)
    assert hash_files(weights) == {"": "a" * 64}
    before = weights.stat()
    with weights.open("r+b") as file:
        file.write(b"x")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hash_files(weights) == {"": sha(weights.read_bytes())}


def test_a_path_is_hashed_as_the_engine_sees_it(tmp_path):
    (path := tmp_path / "model").mkdir()
    (path / "w").write_text("worker")
    assert hashed(Process(), path) == hashed(Docker(), path) == {"w": sha(b"worker")}
    assert hashed(Remote(url="http://127.0.0.1:1"), path) is None


@pytest.mark.parametrize("kind", [Process, Docker, Kubernetes, Slurm])
def test_the_program_is_what_can_choose_a_model(kind):
    harmless = dict.fromkeys(["HF_TOKEN", "CUDA_VISIBLE_DEVICES", "https_proxy", "HF_HOME", "OMP_NUM_THREADS"], "1")
    assert kind().program() == kind(env=harmless).program() == {}
    telling = {"QUANTIZE": "awq", "MAX_INPUT_TOKENS": "5", "KV_CACHE_DTYPE": "fp8"}
    assert kind(command=["serve"], env=harmless | telling).program() == {"command": ["serve"], "env": telling}


def test_the_program_is_found_in_a_pod_template_and_behind_ssh():
    container = {"name": "engine", "image": "mine", "env": [{"name": "QUANTIZE", "value": "awq"}]}
    pod = Kubernetes(pod_template={"spec": {"containers": [container]}})
    host = SSH(ssh_conn_id="box", runtime=Docker(image="mine", env={"QUANTIZE": "awq"}))
    assert pod.program() == host.program() == {"image": "mine", "env": {"QUANTIZE": "awq"}}
