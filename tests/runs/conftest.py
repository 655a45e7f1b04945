import pytest

from tests.support.jobs import MODEL, Fake


@pytest.fixture(scope="module")
def fake_server(tmp_path_factory):
    """A fake engine that a module's tests share, since each start takes a while."""
    fake = Fake(tmp_path_factory.mktemp("fake"))
    with fake.remote(delay=0.02, names=MODEL) as url:
        fake.as_engine = {"kind": "vllm", "model": MODEL, "revision": "one", "runtime": {"kind": "remote", "url": url}}
        yield fake


@pytest.fixture
def remote_job(bench, fake_server):
    """Makes the arguments of a job on that server, with at most four requests in flight."""
    fake_server.forget()
    return lambda **arguments: bench.job(**{"engine": fake_server.as_engine, "max_concurrency": 4, **arguments})
