"""Each engine's command line, and what it refuses before it starts."""

import json
import os
import subprocess
import sys

import pytest

from airflow_llm_provider.engines import ENGINES, MII, TGI, AzureML, FastDeploy, JetStream, LlamaCpp, SGLang
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.runtimes import Docker, Process, Remote
from tests.support.clients import site

REMOTE = Remote(url="http://127.0.0.1:1")
MAXTEXT = {"model": "m", "model_name": "gemma2-2b", "checkpoint": "gs://bucket/items"}
DEFAULTS = {"temperature": 0, "max_tokens": 1024}


def line(launch):
    return f" {' '.join([*launch.program, *launch.args])} "


@pytest.mark.parametrize("engine", [engine for engine in ENGINES.values() if engine.accelerators])
def test_no_key_is_on_a_command_line_and_args_come_last(engine):
    launch = engine(model="m", args=["extra=1"]).resolve().launch(site())
    assert "the-key" not in line(launch)
    assert ("the-key" in launch.env.values()) == engine.takes_api_key
    assert launch.args[-1] == "extra=1"


def test_tgi_gets_private_sockets_and_ports_and_none_of_the_workers_settings():
    engine = TGI(model="m", quantization="awq", max_input_tokens=10, max_total_tokens=20)
    launch = engine.resolve().launch(site(tensor_parallel=2, revision="abc"))
    assert line(launch) == (
        " text-generation-launcher --model-id org/model --revision abc --hostname 127.0.0.1 --port 7000"
        " --master-port 7001 --shard-uds-path /scratch/shard --num-shard 2 --quantize awq"
        " --max-input-tokens 10 --max-total-tokens 20 "
    )
    assert launch.env.items() >= {"USAGE_STATS": "off", "PROMETHEUS_PORT": "7002", "API_KEY": None}.items()


def test_miis_launcher_needs_only_mii_and_ends_when_one_of_its_processes_does(tmp_path):
    (tmp_path / "mii.py").write_text(
        "import json, os\n"
        "def serve(**options):\n"
        "    print(json.dumps([options, os.environ.get('CUDA_VISIBLE_DEVICES')]), flush=True)\n"
        "    os.fork() or os._exit(7)\n"
    )
    engine = MII(model="m", quantization="fp6", max_ragged_batch_size=256, args=['inference_engine_config.a="b=c"'])
    launch = engine.resolve().launch(site(devices=(2, 3), tensor_parallel=2))
    env = {**os.environ, **launch.env, "CUDA_VISIBLE_DEVICES": "2,3"}
    ran = subprocess.run([sys.executable, "-S", *launch.args], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.endswith("ended with status 7.\n")) == (1, True)
    state = {"max_ragged_batch_size": 256, "max_ragged_sequence_count": 256}
    options = {
        "model_name_or_path": "org/model",
        "deployment_name": "airflow-llm",
        "port_number": 7000,
        "torch_dist_port": 7017,
        "zmq_port_number": 7018,
        "tensor_parallel": 2,
        "device_map": {"localhost": [[2, 3]]},
        "quantization_mode": "wf6af16",
        "inference_engine_config": {"state_manager": state, "a": "b=c"},
    }
    assert json.loads(ran.stdout) == [options, None]


@pytest.mark.parametrize(
    ("sampling", "strategy"),
    [
        ({}, "greedy"),
        ({"temperature": 0.7}, "weighted"),
        ({"temperature": 0.7, "top_p": 0.9}, "nucleus"),
        ({"temperature": 0.7, "top_k": 5}, "topk"),
        ({"temperature": 0.7, "top_k": 5, "top_p": 0.9}, "composite"),
    ],
)
def test_jetstream_sets_sampling_at_launch_and_results_follow_it(sampling, strategy):
    engine = JetStream(**MAXTEXT, **sampling)
    engine.check()
    engine.check_sampling("chat", DEFAULTS | sampling)
    assert f"decode_sampling_strategy={strategy}" in engine.resolve().launch(site()).args
    assert engine.identity().items() >= sampling.items()


def test_maxtext_has_its_own_port_room_for_the_default_answer_and_each_key_once():
    engine = JetStream(**MAXTEXT, config="base.yml", max_prefill_length=512, args=["tokenizer_type=tiktoken"])
    args = engine.resolve().launch(site(tensor_parallel=4)).args
    assert (engine.fixed_port(), args[0]) == (9000, "base.yml")
    assert {"max_prefill_predict_length=512", "max_target_length=1536", "ici_tensor_parallelism=4"} <= set(args)
    assert [argument for argument in args if argument.startswith("tokenizer_type")] == ["tokenizer_type=tiktoken"]


def test_fastdeploys_settings_become_variables_and_no_two_starts_share_memory():
    engine = FastDeploy(model="m", batch_size=64, max_seq_len=1024, cache_int8=True)
    first, second = (engine.resolve().launch(site(model="/models/m", tensor_parallel=2)).env for _ in range(2))
    expected = {"MODEL_DIR": "/models/m", "MP_NUM": "2", "BATCH_SIZE": "64", "USE_CACHE_KV_INT8": "1"}
    assert first.items() >= (expected | {"MAX_DEC_LEN": "1024", "GRPC_PORT": "7000", "METRICS_PORT": "7001"}).items()
    assert first["SHM_UUID"] != second["SHM_UUID"]


@pytest.mark.parametrize(
    ("engine", "model", "words"),
    [
        (FastDeploy(model="m", version=2, quantization="wint8"), "m", "--metrics-port 7001 --engine-worker-queue-port"),
        (SGLang(model="m", context_length=99), "org/m", "sglang serve --model-path org/m --served-model-name m"),
        (LlamaCpp(model="m"), "/m.gguf", "llama-server --model /m.gguf"),
        (LlamaCpp(model="m", file="q4.gguf"), "/m", "--model /m/q4.gguf"),
        (LlamaCpp(model="m", file="q4.gguf"), "org/m", "--hf-repo org/m --hf-file q4.gguf"),
        (LlamaCpp(model="m", context_length=100, slots=3), "/m.gguf", "--ctx-size 300 --parallel 3"),
    ],
)
def test_options_become_flags(engine, model, words):
    assert f" {words} " in line(engine.resolve().launch(site(model=model)))


def test_llamacpp_is_found_where_its_makers_image_has_it():
    assert LlamaCpp(model="m").launch(site(image=LlamaCpp.images["cpu"])).program == ["/app/llama-server"]


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        (TGI(model="m", dtype="float16", quantization="awq"), "not both"),
        (TGI(model="m", tokenizer="other"), "own tokenizer"),
        (TGI(model="m", max_input_tokens=8, max_total_tokens=8), "below max_total_tokens"),
        (TGI(model="m", args=["--num-shard", "2"]), "tensor_parallel"),
        (MII(model="m", args=["--verbose"]), "name=JSON"),
        (MII(model="m", args=["replica_num=2"]), "replicas"),
        (JetStream(model="m"), "random weights"),
        (JetStream(model="m", runtime=REMOTE), "Give max_prefill_length"),
        (JetStream(model="m", server="own", max_prefill_length=8), "server's command"),
        (JetStream(**MAXTEXT, server="own", max_prefill_length=8, runtime=Process(command=["x"])), "Only MaxText"),
        (JetStream(**MAXTEXT, max_target_length=1024), "above max_prefill_length"),
        (JetStream(**MAXTEXT, top_p=0.9), "at temperature 0"),
        (JetStream(**MAXTEXT, port=9001), "always listens on 9000"),
        (JetStream(**MAXTEXT, args=["hf_access_token=x"]), "secret"),
        (JetStream(**MAXTEXT, args=["max_prefill_predict_length=64"]), "max_prefill_length"),
        (FastDeploy(model="m", quantization="wint8"), r"version=2\) takes quantization"),
        (FastDeploy(model="m", version=2, block_bs=2), r"version=1\) takes block_bs"),
        (FastDeploy(model="m", version=2, runtime=Docker()), "Name one"),
        (FastDeploy(model="m", batch_size=257), "at most 256"),
        (SGLang(model="m", args=["--allow-auto-truncate"]), "cut prompts"),
        (LlamaCpp(model="m", args=["--context-shift"]), "drop part of a prompt"),
        (LlamaCpp(model="m", revision="v1"), "ignore revision"),
        (LlamaCpp(model="s3://bucket/models/"), "Name the GGUF file"),
        (AzureML(model="m"), "can't be started"),
        (AzureML(model="m", runtime=REMOTE, body={"q": "${promt}"}), "Did you mean 'prompt'"),
        (AzureML(model="m", runtime=REMOTE, body={"q": "Say ${prompt}"}), "as a whole value"),
        (AzureML(model="m", runtime=REMOTE, body={"q": "${prompt}"}, task="text-generation"), "not both"),
    ],
)
def test_options_that_cannot_work_are_refused(engine, words):
    with pytest.raises(InvalidJob, match=words):
        parse_engine(engine)


@pytest.mark.parametrize(
    ("engine", "mode", "sampling", "words"),
    [
        (TGI(model="m"), "chat", {"top_k": 5}, "top_k in chat mode"),
        (TGI(model="m"), "chat", {"presence_penalty": 1}, "presence_penalty"),
        (TGI(model="m"), "chat", {"response_format": {"type": "json_object"}}, "'properties'"),
        (MII(model="m"), "chat", {"seed": 1}, "seed"),
        (JetStream(model="m"), "chat", {"temperature": 0.7}, "sets temperature when it starts"),
        (JetStream(model="m", temperature=0.7), "chat", {}, "sets temperature when it starts"),
        (JetStream(model="m", max_target_length=1100), "chat", {}, "answers of 76 tokens"),
        (FastDeploy(model="m", max_dec_len=512), "chat", {}, "refuse every row"),
        (AzureML(model="m"), "chat", {"seed": 1}, "seed"),
        (AzureML(model="m"), "chat", {"chat_template_kwargs": {}}, "chat_template_kwargs"),
        (AzureML(model="m", task="chat-completion"), "completion", {}, "mode='chat'"),
        (AzureML(model="m", body={"q": "${prompt}", "n": "${max_tokens}"}), "chat", {"temperature": 1}, "option temp"),
    ],
)
def test_sampling_that_would_not_be_honoured_is_refused(engine, mode, sampling, words):
    with pytest.raises(InvalidJob, match=words):
        engine.resolve().check_sampling(mode, DEFAULTS | sampling)


@pytest.mark.parametrize("engine", ENGINES.values())
@pytest.mark.parametrize("mode", ["chat", "completion"])
def test_every_engine_takes_the_default_job_with_stop_strings(engine, mode):
    engine(model="m").check_sampling("chat" if engine.kind == "anthropic" else mode, DEFAULTS | {"stop": ["\n"]})
