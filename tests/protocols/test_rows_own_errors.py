"""A row's own error stays that row's, and a server that can't serve any row is refused soon."""

import msgspec
import pytest

from airflow_llm_provider.dispatch.pacing import Pacer
from airflow_llm_provider.engines import VLLM, FastDeploy, SGLang
from airflow_llm_provider.errors import EngineRefused, InvalidJob, RowFailed
from airflow_llm_provider.types import Answer, Request, RowError
from tests.support.services import serving


def test_a_kind_that_a_function_made_up_is_that_rows_error_and_the_rerun_opens_the_results(bench):
    async def steps(row, llm):
        if row["prompt"] == "bad":
            raise RowFailed("off_topic", "Not for us \ud83d")
        return await llm(row["prompt"])

    bench.write(["bad", "good"])
    for _ in range(2):
        bench.run(steps=steps, prompt=None, max_error_rate=0.5)
        assert bench.errors == {0: "step_failed"}
    assert "off_topic: Not for us" in bench.rows[0]["llm_error"]["message"]


def test_a_stored_answer_with_such_a_kind_is_read():
    stored = msgspec.msgpack.encode({"error": {"kind": "off_topic", "message": "No"}})
    assert msgspec.msgpack.decode(stored, type=Answer).error == RowError("step_failed", "off_topic: No")


def test_token_ids_count_as_themselves_against_a_limit_per_minute():
    assert Pacer(None, 6000).estimate([Request("loglikelihood", [7] * 100, {}, [8] * 20)], 0).tokens == 120


@pytest.mark.parametrize("own", ['{"response_format": {"json_schema": "x"}}', '{"extra_body": {"top_k": "x"}}'])
def test_sampling_of_the_wrong_shape_is_its_rows_error(bench, own):
    bench.write({"prompt": ["a", "b"], "own": [own, "{}"]})
    bench.run(sampling_column="own", max_error_rate=0.5)
    assert bench.errors == {0: "invalid_input"}


@pytest.mark.parametrize(
    "reply",
    [
        {"object": "error", "message": "No Score API here", "type": "BadRequestError", "code": 400},
        {"error": {"message": "No Score API here", "type": "BadRequestError"}},
        {"error": "No Score API here"},
    ],
)
def test_an_error_under_status_200_refuses_the_job_soon_in_the_servers_words(bench, reply):
    bench.write({"prompt": ["a"], "query": ["q"]})
    with serving(lambda *_: reply) as service, pytest.raises(EngineRefused, match="No Score API here"):
        bench.run(engine=service.engine() | {"kind": "vllm", "startup_timeout": 60}, mode="rerank", query="${query}")


@pytest.mark.parametrize(
    ("engine", "args"),
    [
        (SGLang, ["--nnodes", "2"]),
        (SGLang, ["--nnode=2"]),
        (SGLang, ["--node-rank", "1"]),
        (SGLang, ["--nnodes", "1", "--pp-size", "2"]),
        (SGLang, ["--disaggregation-mode", "prefill"]),
        (VLLM, ["-n", "2"]),
        (VLLM, ["--headless"]),
        (VLLM, ["-dp", "2", "-dpl", "1"]),
        (lambda **options: FastDeploy(version=2, **options).resolve(), ["--ips", "a,b"]),
    ],
)
def test_flags_that_need_other_machines_are_refused(engine, args):
    engine(model="m", args=["--nnodes", "1"]).check_launch(None)
    with pytest.raises(InvalidJob, match="args holds"):
        engine(model="m", args=args).check_launch(None)
