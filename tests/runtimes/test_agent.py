"""The agent that Kubernetes, SSH and Slurm share, reached through SSH on loopback. `tests/real/` has real clusters."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.hooks import EngineHook
from tests.support.fake_engine import answer_to
from tests.support.jobs import wait_for
from tests.support.ssh_server import ssh_server
from tests.support.task import as_logins

RUNTIME = {"kind": "ssh", "ssh_conn_id": "box", "runtime": {"kind": "process"}}


@pytest.fixture(scope="module")
def box():
    with ssh_server() as server:
        yield server


def agents(caplog):
    return [Path("/tmp", name) for name in re.findall(r"Asked for the agent (\S+)", caplog.text)]


def test_a_broken_connection_costs_nothing_and_a_preempted_engine_no_restart(box, new_task, caplog):
    caplog.set_level("INFO")
    task = new_task()
    prompts = task.write([f"WAIT {number}" for number in range(10)])
    with ThreadPoolExecutor() as pool:
        arguments = {"engine": task.engine(RUNTIME), "max_restarts": 0, "max_attempts": 1}
        running = pool.submit(task.run, as_logins({"box": box.login}), **arguments)
        try:
            wait_for(lambda: len(task.fake.requests) == 10 or running.done())
            os.kill(int((agents(caplog)[0] / "pid").read_text()), signal.SIGTERM)
            wait_for(lambda: len(task.fake.requests) == 20 or running.done())
            box.hang_up()
        finally:
            task.go()
    assert running.result()["restarts"] == 0
    task.assert_answered(prompts)
    assert (task.fake.starts, len(task.fake.requests)) == (2, 20)
    assert (task.engines, [folder.exists() for folder in agents(caplog)]) == ([], [False, False])


def test_a_crashed_engine_restarts_in_its_place_and_the_job_can_then_move_to_the_worker(box, new_task, caplog):
    caplog.set_level("INFO")
    task = new_task()
    prompts = task.write(6)
    engine = task.engine(RUNTIME, crash_after=3)
    assert task.run(as_logins({"box": box.login}), engine=engine)["restarts"] == 1
    task.assert_answered(prompts)
    assert len(agents(caplog)) == 1
    assert "[vllm] fake engine is loading, with the key ***" in caplog.text
    assert task.run(engine=task.engine({"kind": "process"}))["new_rows"] == 0


def test_a_head_that_fails_while_another_node_is_silent_costs_no_restart(box, new_task, caplog):
    caplog.set_level("INFO")
    task = new_task()
    prompts = task.write(["WAIT"])
    engine = task.engine(RUNTIME | {"ssh_conn_id": ["one", "two"], "trusted_network": True}, {"nodes": 2})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(task.run, as_logins({"one": box.login, "two": box.login}), engine=engine, max_restarts=0)
        wait_for(lambda: task.fake.requests or running.done())
        follower = int(Path(f"{agents(caplog)[0]}-1/pid").read_text())
        os.kill(follower, signal.SIGSTOP)
        try:
            next(one for one in task.engines if "--headless" not in one.cmdline()).kill()
            wait_for(lambda: "It will be replaced" in caplog.text or running.done(), 20)
        finally:
            os.kill(follower, signal.SIGCONT)
            task.go()
    assert running.result()["restarts"] == 0
    task.assert_answered(prompts)
    assert (task.fake.starts, task.engines) == (4, [])


def test_places_whose_engine_never_answers_are_not_replaced_for_ever(box, new_task, caplog):
    caplog.set_level("INFO")
    task = new_task()
    with ThreadPoolExecutor() as pool:
        refusal = pool.submit(task.refusal, task.engine(RUNTIME, load_seconds=600), {"box": box.login})
        for count in (1, 2, 3):
            wait_for(lambda count=count: task.fake.starts == count or refusal.done())
            os.kill(int((agents(caplog)[-1] / "pid").read_text()), signal.SIGTERM)
    assert "That makes 3 in a row whose engine never answered" in refusal.result()
    assert (task.fake.starts, task.engines) == (3, [])


def test_new_weights_at_the_same_path_on_the_host_are_noticed(box, new_task):
    task = new_task()
    task.write(2)
    (weights := task.folder / "model.gguf").write_text("monday")
    engine = task.engine(RUNTIME, {"model": str(weights), "revision": None})
    task.run(as_logins({"box": box.login}), engine=engine)
    weights.write_text("friday")
    with pytest.raises(ProviderError, match="overwrite"):
        task.run(as_logins({"box": box.login}), engine=engine)
    assert task.fake.starts == 1


def test_the_hook_serves_from_another_machine(box, new_task, monkeypatch):
    task = new_task()
    monkeypatch.setenv("AIRFLOW_CONN_BOX", json.dumps(box.login))
    with EngineHook(task.engine(RUNTIME, {"replicas": 2})).serve() as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert [answer.text for answer in server.generate(["a", "b"])] == [answer_to("a"), answer_to("b")]
    assert task.engines == []


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"host_key": None}, "has not proved that it is the right host"),
        ({"host_key": "ssh-ed25519 nonsense"}, "has a host_key that isn't like"),
        ({"no_host_key_check": "true"}, "sets both host_key and no_host_key_check"),
        ({"private_key": "a-secret-but-no-key"}, "has a private key that can't be read"),
        ({"key_file": "/a/file"}, "sets both private_key and key_file"),
    ],
)
def test_a_connection_that_cannot_work_is_named(box, new_task, monkeypatch, extra, message):
    task = new_task()
    monkeypatch.setenv("HOME", str(task.folder))
    error = task.refusal(task.engine(RUNTIME), {"box": box.login | {"extra": box.login["extra"] | extra}})
    assert message in error
    assert "a-secret" not in error
