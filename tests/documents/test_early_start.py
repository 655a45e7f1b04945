"""The model loads while a slow source is still being counted, but only if it is certain to be needed."""

import dataclasses
import threading
import time

import pyarrow as pa
import pytest

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.sources.base import Layout, Shard, Source, Span
from airflow_llm_provider.sources.media.progress import Progress
from airflow_llm_provider.sources.spec import SourceSpec
from tests.support.jobs import Fake, wait_for


@dataclasses.dataclass
class Slow(SourceSpec):
    """One row, whose counting waits for the engine, or for a second."""

    kind = "slow"

    fake: str
    ending: str

    def open(self, surroundings):
        return SlowSource(Fake(self.fake), self.ending, surroundings.nearly_described)


@dataclasses.dataclass
class SlowSource(Source):
    schema = pa.schema({"prompt": pa.string()})

    fake: Fake
    ending: str
    nearly_described: object

    def shards(self):
        return [Shard("one", "/one", 1, "1")]

    def describe(self, shard):
        self.nearly_described()
        if self.ending == "alone":
            time.sleep(1)
            assert not self.fake.starts
        else:
            wait_for(lambda: self.fake.starts, 30, "the engine to start")
        if self.ending == "failure":
            raise InvalidInput("It went wrong.")
        return Layout(self.schema, [Span(1, 1)])

    def read(self, shard, schema, *, start=0, stop=None):
        yield pa.record_batch([["a"]], schema)


def test_the_engine_that_started_early_does_the_work(bench):
    bench.run(source=Slow(str(bench.fake.folder), "success"))
    bench.assert_answered(["a"])
    assert bench.fake.starts == 1
    bench.fake.assert_gone()


def test_it_is_stopped_if_the_planning_fails(bench):
    with pytest.raises(InvalidInput, match="It went wrong"):
        bench.run(source=Slow(str(bench.fake.folder), "failure"))
    assert not bench.fake.survivors


def test_it_waits_if_a_cache_may_have_every_answer(bench):
    engine = bench.fake.engine({"revision": "a" * 40})
    bench.run(source=Slow(str(bench.fake.folder), "alone"), engine=engine, answer_cache=bench.folder / "cache")
    bench.assert_answered(["a"])


def test_a_folder_is_nearly_counted_only_near_its_end_and_with_a_row_to_ask():
    progress = Progress("in", (told := threading.Event()).set)
    progress.expect(1_000_000)
    time.sleep(1)
    progress.add(10, to_ask=True)
    progress.add(900_000, to_ask=False)
    assert not told.is_set()
    progress.add(10, to_ask=True)
    assert told.is_set()
