"""Finding and leasing accelerators. GPUs come from a stand-in for NVML's library, and TPUs from files."""

import asyncio
import contextlib
import json
import logging
import os
import subprocess
import sys

import psutil
import pytest

from airflow_llm_provider.engines import MII, VLLM
from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.base import Deployment
from airflow_llm_provider.runtimes.host import demand_of
from airflow_llm_provider.runtimes.local.devices import Lease, lease_devices, widest
from airflow_llm_provider.runtimes.local.hardware import Device, Gpus, Hardware, Tpus
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.local.processes import Processes
from airflow_llm_provider.runtimes.local.state import private_folder
from tests.support.accelerators import build_nvml, lay_out_tpus
from tests.support.jobs import Bench, wait_for

LOOK = """
import json, os, sys
from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes.local.hardware import Gpus

for os.environ["FAKE_GPUS"], env, size in json.load(sys.stdin):
    try:
        gpus = Gpus(env)
        print(" ".join(str(gpus.variables(x)["CUDA_VISIBLE_DEVICES"]) for x in gpus.groups(gpus.devices, size)))
    except EngineError as error:
        print("error:", error)
"""
ASK_TWICE = """
import asyncio, contextlib
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.local.launcher import Launcher

async def main():
    async with contextlib.AsyncExitStack() as held:
        launcher = Launcher(Installation(), "here", held, print)
        demand = dict(kind="vllm", accelerators=["gpu"], tensor_parallel=4, widths=[4], replicas=1, patience=1)
        await launcher.survey(demand, ["sh"], "", False)
        for leases in await asyncio.wait_for(asyncio.gather(launcher.lease(), launcher.lease()), 20):
            print(*leases[0]["devices"])

asyncio.run(main())
"""
# The machine's GPUs, CUDA_VISIBLE_DEVICES, CUDA_DEVICE_ORDER, the size of a group, and what each group's engine gets.
SIGHTS = [
    ("aaaa", None, None, 1, "0 1 2 3"),
    ("aaaaa", None, None, 2, "0,1 2,3"),
    ("aaaa", "3, 1", None, 1, "3 1"),
    ("aaaa", "1,1", None, 1, "1"),
    ("aaaa", "GPU-2-ab,GPU-0", None, 2, "2,0"),
    ("aaaa", "", None, 1, ""),
    ("aaaa", "-1", None, 1, ""),
    ("aaaa", "2,9,1", None, 1, "2"),
    ("aaaa", "GPU-", None, 1, ""),
    ("ab", "1", None, 1, "error: CUDA_VISIBLE_DEVICES=1 could mean two things"),
    ("ab", "1", "PCI_BUS_ID", 1, "1"),
    ("ab", "GPU-1-ab", None, 1, "1"),
    ("ab", "0,1", None, 1, "0 1"),
    ("axa", None, None, 1, "GPU-0-ab GPU-2-ab"),
    ("ma", None, None, 1, "MIG-00-ab MIG-02-ab GPU-1-ab"),
    ("ma", "MIG-02-ab", None, 1, "MIG-02-ab"),
    ("s", None, None, 1, "None"),
    ("s", "MIG-00-ab", None, 1, "None"),
    ("ss", "MIG-10-ab", None, 1, "MIG-10-ab"),
    ("maa", None, None, 2, "GPU-1-ab,GPU-2-ab"),
    ("!", None, None, 1, "error: NVIDIA's driver fails on"),
]


@pytest.fixture(autouse=True)
def _own_worker(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("AIRFLOW_LLM_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    caplog.set_level(logging.INFO)


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="module")
def seen(nvml):
    names = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    cases = [
        (gpus, {name: value for name, value in zip(names, values, strict=True) if value is not None}, size)
        for gpus, *values, size, _ in SIGHTS
    ]
    env = {**os.environ, "LD_LIBRARY_PATH": nvml}
    lines = subprocess.check_output([sys.executable, "-c", LOOK], input=json.dumps(cases), env=env, text=True)
    return dict(zip(SIGHTS, lines.splitlines(), strict=True))


@pytest.fixture
def four_gpus(nvml, monkeypatch):
    """For tasks that run as processes of their own."""
    monkeypatch.setenv("LD_LIBRARY_PATH", nvml)
    monkeypatch.setenv("FAKE_GPUS", "aaaa")


@pytest.fixture
def tpus(tmp_path):
    return Tpus({}, lay_out_tpus(tmp_path, [f"vfio/{number}" for number in range(8)]))


def given(start):
    return start["env"]["CUDA_VISIBLE_DEVICES"], start["argv"][start["argv"].index("--tensor-parallel-size") + 1]


def demand(engine):
    return demand_of(Deployment(engine, {}), engine.replicas)


@contextlib.asynccontextmanager
async def chips(hardware, **options):
    async with lease_devices(demand(VLLM(model="m", **options)), hardware) as leases:
        yield [lease.numbers for lease in leases]


async def once(hardware, **options):
    async with chips(hardware, **options) as numbers:
        return numbers


@pytest.mark.parametrize("sight", SIGHTS, ids=lambda sight: "-".join(map(str, sight[:4])))
def test_gpus_are_found_as_cuda_would_see_them(seen, sight):
    assert seen[sight].startswith(sight[-1]) if sight[-1].startswith("error") else seen[sight] == sight[-1]


def test_tasks_take_separate_gpus_and_a_third_waits_until_one_is_killed(four_gpus, bench, monkeypatch):
    second, third = Bench(bench.folder / "second"), Bench(bench.folder / "third")
    bench.write(["WAIT"]), second.write(["WAIT"]), third.write(["row"])
    monkeypatch.setenv("AIRFLOW_CTX_DAG_ID", "nightly")
    monkeypatch.setenv("AIRFLOW_CTX_TASK_ID", "summarise")
    pair = {"tensor_parallel": 2}
    with (
        bench.running(engine=bench.fake.engine(pair, stubborn=True)) as first,
        second.running(engine=second.fake.engine(pair)),
    ):
        wait_for(lambda: bench.fake.requests and second.fake.requests)
        ours = given(bench.fake.start())
        assert sorted([ours, given(second.fake.start())]) == [("0,1", "2"), ("2,3", "2")]

        with third.running(engine=third.fake.engine({"tensor_parallel": "auto"})) as waiting:
            holder = f"GPU {ours[0].replace(',', ', ')}: Dag nightly, task summarise, pid {first.pid}"
            wait_for(lambda: holder in third.log)
            assert not third.fake.starts
            # With its guardian gone too, nothing holds the lock, and the engine lives on.
            (guardian,) = psutil.Process(first.pid).children()
            guardian.suspend(), first.kill(), guardian.kill()
            wait_for(lambda: third.fake.starts)
            assert not bench.fake.survivors
            assert waiting.wait() == 0
    assert given(third.fake.start()) == ours
    second.fake.assert_gone()


def test_replicas_fill_the_gpus_that_the_runtime_allows(four_gpus, bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    prompts = bench.write(["WAIT"])
    engine = bench.fake.engine({"replicas": "auto"})
    engine["runtime"]["env"]["CUDA_VISIBLE_DEVICES"] = "GPU-3,GPU-1"
    with bench.running(engine=engine) as task:
        wait_for(lambda: bench.log.count("is ready") == 2)
        (bench.fake.folder / "go").touch()
        assert task.wait() == 0
    bench.assert_answered(prompts)
    starts = [bench.fake.start(number) for number in range(bench.fake.starts)]
    assert sorted(map(given, starts)) == [("1", "1"), ("3", "1")]
    assert {start["env"]["CUDA_DEVICE_ORDER"] for start in starts} == {"PCI_BUS_ID"}


def test_a_task_that_asks_again_does_not_wait_for_its_own_lease(four_gpus):
    assert subprocess.check_output([sys.executable, "-c", ASK_TWICE], text=True) == "0 1 2 3\n" * 2


def test_too_few_gpus_are_refused_before_the_start(four_gpus, bench):
    bench.write(1)
    result = bench.cli("run", bench.job_file(engine=bench.fake.engine({"tensor_parallel": 2, "replicas": 3})))
    assert result.returncode == 2
    assert "needs 6 GPUs, and can't be fitted on the 4" in result.stderr
    assert not bench.fake.starts


def test_without_accelerators_each_replica_runs_on_the_cpu(caplog):
    async def lease(engine):
        async with lease_devices(demand(engine), Hardware()) as leases:
            return leases

    assert asyncio.run(lease(VLLM(model="m", replicas=3))) == [Lease("cpu", 1)] * 3
    assert asyncio.run(lease(MII(model="m", replicas="auto"))) == [Lease("cpu", 1)]
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == ["This task has no GPU, so mii starts on the CPU, which it isn't made for."]


@pytest.mark.parametrize(
    ("nodes", "pci_id", "env", "numbers"),
    [
        (["accel0", "accel1"], "0x005e", {}, [0, 1]),
        (["vfio/4", "vfio/5", "vfio/vfio"], "0x0063", {}, [0, 1]),
        (["vfio/0", "vfio/1"], "0x0063", {"TPU_VISIBLE_CHIPS": "1"}, [1]),
        (["vfio/0", "vfio/1"], "0x0063", {"TPU_VISIBLE_CHIPS": ""}, []),
        (["vfio/0"], "0x0042", {}, []),
    ],
)
def test_tpu_chips_are_found_and_other_devices_are_not(tmp_path, nodes, pci_id, env, numbers):
    assert [chip.number for chip in Tpus(env, lay_out_tpus(tmp_path, nodes, pci_id)).devices] == numbers


def test_a_replica_gets_neighbouring_chips_in_a_shape_that_exists(tpus):
    async def scene():
        assert await once(tpus, tensor_parallel="auto") == [tuple(range(8))]
        assert await once(tpus, tensor_parallel="auto", replicas=3) == [(0, 1), (2, 3), (4, 5)]
        async with chips(tpus) as first:
            assert first == [(0,)]
            assert await once(tpus, tensor_parallel="auto") == [(4, 5, 6, 7)]
            assert await once(tpus, tensor_parallel=2, replicas="auto") == [(2, 3), (4, 5), (6, 7)]

    asyncio.run(scene())
    with pytest.raises(InvalidJob, match="1, 2 or 4 neighbouring chips"):
        widest(demand(VLLM(model="m", tensor_parallel=3)), tpus, "this worker")


@pytest.mark.parametrize(
    ("config", "free", "taken"),
    [
        ({"num_attention_heads": 28, "num_key_value_heads": 4}, 8, 4),
        ({"num_attention_heads": 28, "num_key_value_heads": 4}, 7, 4),
        ({"text_config": {"num_attention_heads": 32}}, 3, 2),
        ({"num_attention_heads": 9, "num_key_value_heads": 3}, 4, 3),
        (None, 7, 4),
    ],
)
def test_auto_takes_as_many_devices_as_the_models_heads_can_be_split_over(tmp_path, caplog, config, free, taken):
    class Plenty(Hardware):
        accelerator, groups = "gpu", Gpus.groups
        devices = tuple(Device(number, f"GPU-{number}") for number in range(free))

    async def lease(deployment):
        async with lease_devices(demand_of(deployment, 1), Plenty()) as (lease,):
            return lease.tensor_parallel

    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert asyncio.run(lease(Deployment(VLLM(model=str(tmp_path), tensor_parallel="auto"), {}))) == taken
    assert f"{free - taken} free GPU(s) stay unused" in caplog.text


def test_a_task_holds_nothing_while_it_waits(tpus, caplog):
    async def scene():
        async with chips(tpus):
            wanting_all = asyncio.create_task(once(tpus, tensor_parallel=8))
            await asyncio.to_thread(wait_for, lambda: f"TPU 0: pid {os.getpid()}" in caplog.text)
            assert await once(tpus, replicas=7) == [(number,) for number in range(1, 8)]
            assert not wanting_all.done()
        assert await wanting_all == [tuple(range(8))]

    asyncio.run(scene())


def test_a_device_stays_taken_until_an_abandoned_engine_can_be_removed(tpus, tmp_path):
    record, removable = private_folder() / "left.record", tmp_path / "removable"

    async def scene():
        async with lease_devices(demand(VLLM(model="m")), tpus) as (lease,):
            lease.sign(record)
            record.write_text(json.dumps([["test", "-e", str(removable)]]) + "\n")
        assert await once(tpus) == [(1,)]
        with pytest.raises(EngineError, match=f"can't be removed.*delete {record}"):
            await once(tpus, tensor_parallel=8, startup_timeout=0.1)
        removable.touch()
        assert await once(tpus) == [(0,)]

    asyncio.run(scene())


def test_an_engine_on_tpus_is_kept_to_its_chips_and_keeps_what_it_compiles(tpus, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("VLLM_XLA_CACHE_PATH", "/chosen")
    (processes := Processes(Installation(), "this worker")).prepare(None, [], "tpu")
    lease = Lease("tpu", 2, variables=tpus.variables(tuple(tpus.devices[2:4])))
    env = processes.command(["true"], [], lease.variables, lease, "", []).env
    assert (env["TPU_VISIBLE_CHIPS"], env["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("2,3", "1,2,1")
    assert (env["JAX_COMPILATION_CACHE_DIR"], env["VLLM_XLA_CACHE_PATH"]) == (f"{tmp_path}/compiled/jax", "/chosen")
    assert tpus.variables(tuple(tpus.devices)) == {}
