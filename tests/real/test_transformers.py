"""What `transformers serve` would ignore under status 200, and so the provider does for it."""

from airflow_llm_provider.hooks import EngineHook
from tests.support.real import real_transformers


def test_stop_strings_end_an_answer_and_a_temperature_samples():
    with EngineHook(real_transformers(continuous_batching=False)).serve() as server:
        (counted,) = server.generate(["1, 2, 3, 4,"], mode="completion", sampling={"stop": "7", "max_tokens": 20})
        names = server.generate(["Make up a name."] * 4, sampling={"temperature": 2, "max_tokens": 6})
    assert (counted.text.strip(), counted.finish_reason) == ("5, 6,", "stop")
    assert len({answer.text for answer in names}) > 2
