"""What would fail only once an engine runs on real hardware is set rightly, or refused, before it starts."""

import json
from types import SimpleNamespace

import pytest

from airflow_llm_provider.engines import VLLM, LlamaCpp, SGLang
from airflow_llm_provider.errors import InvalidJob, RowFailed, WouldMixResults
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import Endpoint, Request
from tests.support.clients import site

TOOLS = {"tools": [{"type": "function", "function": {"name": "look_up"}}]}


def command(engine, sampling=(), **placement):
    deployment = Deployment(parse_engine(engine), {}, "weights", samplings=[{"max_tokens": 8, **dict(sampling)}])
    return f" {' '.join(deployment.launch(site(**placement)).args)} "


def folder_with(folder, file, **settings):
    folder.mkdir(exist_ok=True)
    (folder / file).write_text(json.dumps(settings))
    return str(folder)


@pytest.mark.parametrize(
    ("engine", "args"),
    [
        (VLLM, "-pp 2"),
        (VLLM, "--data-parallel-size=4"),
        (VLLM, "--pipeline_parallel_size 2"),
        (SGLang, "--dp-size 2"),
        (SGLang, "--pp-size 2 --enable-dp-attention"),
    ],
)
def test_flags_that_need_further_devices_are_refused(engine, args):
    with pytest.raises(InvalidJob, match=r"more devices.*Use replicas"):
        parse_engine(engine(model="m", args=args.split()))


@pytest.mark.parametrize(
    ("engine", "args"),
    [(VLLM, "-pp 1"), (VLLM, "-pp 2 --distributed-executor-backend ray"), (SGLang, "--dp 2 --enable-dp-attention")],
)
def test_flags_that_need_no_further_devices_here_are_passed_on(engine, args):
    assert args in command(engine(model="m", args=args.split()))


def test_a_number_of_devices_that_does_not_divide_the_heads_is_refused(tmp_path):
    model = folder_with(tmp_path, "config.json", num_attention_heads=28, num_key_value_heads=4)
    with pytest.raises(InvalidJob, match=r"28 attention heads.*one of 1, 2, 4,"):
        command(VLLM(model=model, tensor_parallel=8))
    assert command(VLLM(model=model, tensor_parallel=4))
    assert command(VLLM(model="/only/on/another/machine", tensor_parallel=3))


def test_tools_without_a_parser_are_refused_and_nothing_starts(bench):
    bench.write(1)
    with pytest.raises(InvalidJob, match="tool_call_parser"):
        bench.run(sampling=TOOLS)
    assert not bench.fake.starts
    bench.run(sampling=TOOLS, engine=bench.fake.engine({"tool_call_parser": "hermes"}))
    assert "--enable-auto-tool-choice --tool-call-parser hermes" in " ".join(bench.fake.start()["argv"])
    assert command(VLLM(model="openai/gpt-oss-20b"), TOOLS)
    assert command(VLLM(model="m"), TOOLS | {"tool_choice": "none"})


def test_the_adapters_decide_the_rank_and_how_many_share_a_step(tmp_path):
    low = folder_with(tmp_path / "low", "adapter_config.json", r=8)
    high = folder_with(tmp_path / "high", "adapter_config.json", r=16, rank_pattern={"q_proj": 48})
    adapters = {"low": low, "high": high, "far": "/only/on/another/machine"}
    assert " --max-lora-rank 64 --max-loras 3 " in command(VLLM(model="m", adapters=adapters))
    assert "--max-lora" not in command(VLLM(model="m", adapters={"low": low}))
    own = ["--max-lora-rank", "128", "--max-loras", "1"]
    assert command(VLLM(model="m", adapters=adapters, args=own)).count("--max-lora") == 2
    with pytest.raises(InvalidJob, match="can't load the adapter s3://lake/lora"):
        command(VLLM(model="m", adapters={"stored": "s3://lake/lora"}))


@pytest.mark.parametrize("sampling", [{"repetition_penalty": 1.1}, {"min_p": 0.1}, {"seed": 1, "temperature": 1}])
def test_sampling_that_a_tpu_lacks_is_refused_for_a_job_and_for_a_row(sampling):
    async def ask():
        client = VLLM(model="m").client(Endpoint(url="http://127.0.0.1:0", accelerator="tpu"))
        try:
            await client.answer([Request("completion", "Hi", sampling)])
        finally:
            await client.close()

    assert command(VLLM(model="m"), sampling, accelerator="gpu")
    assert command(VLLM(model="m"), {"seed": 1, "temperature": 0, "presence_penalty": 0}, accelerator="tpu")
    with pytest.raises(InvalidJob, match="On a TPU"):
        command(VLLM(model="m"), sampling, accelerator="tpu")
    with pytest.raises(RowFailed, match="On a TPU"):
        run_until_stopped(ask(), Stop())


def test_a_models_own_penalty_is_named_and_can_be_turned_off(tmp_path, caplog):
    model = folder_with(tmp_path, "generation_config.json", repetition_penalty=1.05)
    assert " --generation-config vllm " in command(VLLM(model=model, generation_config="vllm"))
    command(VLLM(model=model), {"repetition_penalty": 1})
    assert not caplog.text
    assert "--generation-config" not in command(VLLM(model=model))
    assert "sets repetition_penalty to 1.05" in caplog.text


def test_sglang_is_given_and_asked_for_a_name_without_a_colon(bench):
    model = folder_with(bench.folder / "run:7", "config.json")
    prompts = bench.write(1)
    bench.run(engine=bench.fake.engine({"kind": "sglang", "model": model}))
    bench.assert_answered(prompts)
    assert bench.fake.requests[0]["body"]["model"] == model.replace(":", "_")


def test_sglang_needs_a_parser_for_tools():
    with pytest.raises(InvalidJob, match="--tool-call-parser"):
        command(SGLang(model="m"), TOOLS)
    assert command(SGLang(model="m", args=["--tool-call-parser", "qwen25"]), TOOLS)


def test_llamacpp_is_not_started_on_a_newer_commit_than_the_results_have(monkeypatch):
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: SimpleNamespace(sha="newer"))
    with pytest.raises(WouldMixResults, match="newest commit, newer"):
        command(LlamaCpp(model="org/model"))
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: SimpleNamespace(sha="weights"))
    assert "--hf-repo org/model" in command(LlamaCpp(model="org/model"))


def test_llamacpp_in_a_cuda_image_must_use_its_gpus():
    engine, image = LlamaCpp(model="/m.gguf"), LlamaCpp.images["gpu"]
    assert " --device CUDA0,CUDA1 " in command(engine, image=image, tensor_parallel=2, devices=(0, 1))
    assert "--device" not in command(engine, image=LlamaCpp.images["cpu"], accelerator="cpu")
