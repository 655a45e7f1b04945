"""The link between a task and its agent, on real sockets."""

import asyncio
import contextlib
import random

import pytest

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.far.certificates import new_certificate
from airflow_llm_provider.runtimes.far.link import Link, LinkClosed
from airflow_llm_provider.runtimes.far.tls import Secured, pinned
from airflow_llm_provider.runtimes.local.state import HOST


@contextlib.asynccontextmanager
async def serving(handler):
    async with await asyncio.start_server(handler, HOST, 0) as server:
        yield server.sockets[0].getsockname()[1]


async def echo(reader, writer):
    with contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)


@contextlib.asynccontextmanager
async def linked(handlers=(), lasting=lambda: 60):
    """Yield the task's and the agent's end. Each connection between them is torn down after `lasting()` seconds."""
    task, agent, accepted = Link({}, as_agent=False), Link(dict(handlers), as_agent=True), asyncio.Queue()

    async def keep_up(port):
        while True:
            ours, theirs = await asyncio.open_connection(HOST, port), await accepted.get()
            carrying = asyncio.gather(task.carry(*ours, 60), agent.carry(*theirs, 60))
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(carrying, lasting())
            finally:
                for _, writer in (ours, theirs):
                    writer.transport.abort()

    async with serving(lambda *streams: accepted.put_nowait(streams)) as port:
        keeping = asyncio.create_task(keep_up(port))
        yield task, agent
        keeping.cancel()
        await asyncio.wait([keeping])


def test_every_byte_arrives_once_and_in_order_however_often_the_connection_breaks():
    chance, breaks = random.Random(1), []

    def lasting():
        breaks.append(chance.uniform(0.002, 0.02))
        return breaks[-1]

    async def send(port, data):
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.closing(writer):
            writer.write(data)
            assert await reader.readexactly(len(data)) == data

    async def main():
        async with serving(echo) as port, linked(lasting=lasting) as (task, _), await task.forward(port) as server:
            while len(breaks) < 20:
                sizes = (1, 100, 70_000, 1_500_000)
                await asyncio.gather(*(send(server.sockets[0].getsockname()[1], chance.randbytes(n)) for n in sizes))

    asyncio.run(asyncio.wait_for(main(), 100))


def test_a_call_returns_or_raises_and_ends_with_the_link():
    async def divide(a, b):
        if a < 0:
            raise InvalidJob("Not that.")
        return a / b

    async def main():
        async with linked({"divide": divide, "wait": asyncio.Event().wait}) as (task, _):
            assert await task.call("divide", a=6, b=3) == 2
            with pytest.raises(InvalidJob, match="Not that"):
                await task.call("divide", a=-1, b=1)
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                await task.call("divide", a=1, b=0)
            asyncio.get_running_loop().call_later(0.01, task.close)
            with pytest.raises(LinkClosed):
                await task.call("wait")

    asyncio.run(main())


def test_the_agent_can_open_no_connection_on_the_worker():
    async def main():
        opened = []
        async with serving(lambda *_: opened.append(1)) as port, linked() as (_, agent):
            with contextlib.closing(await agent.forward(port)) as server:
                _, writer = await asyncio.open_connection(HOST, server.sockets[0].getsockname()[1])
                with pytest.raises(EngineError):  # The reply shows that the task has read all that came before.
                    await agent.call("nothing")
                await asyncio.sleep(0.05)
                writer.close()
        assert opened == []

    asyncio.run(main())


def test_a_writer_is_held_back_by_a_reader_that_is_slower_and_other_streams_go_on():
    piece, pieces, written = bytes(1 << 20), 100, []

    async def flood(_, writer):
        with contextlib.closing(writer):
            for _ in range(pieces):
                writer.write(piece)
                await writer.drain()
                written.append(1)

    async def main():
        async with serving(flood) as port, linked({"ping": lambda: "pong"}) as (task, _):
            with contextlib.closing(await task.forward(port)) as server:
                reader, writer = await asyncio.open_connection(HOST, server.sockets[0].getsockname()[1])
                seen = None
                while seen != (seen := len(written)) or not seen:
                    await asyncio.sleep(0.2)
                    assert await task.call("ping") == "pong"
                assert len(written) < 30  # The kernel's own buffers hold most of these.
                assert len(await reader.read()) == pieces * len(piece)
                writer.close()

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize("stranger", [None, "task", "agent"])
def test_each_end_trusts_only_the_certificate_that_was_made_for_the_other(stranger):
    made = {end: new_certificate() for end in ("task", "agent")}
    keys = {end: (new_certificate() if end == stranger else made[end])[0] for end in made}

    async def agent(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            secured = Secured(reader, writer, pinned(keys["agent"], made["task"][1], as_agent=True))
            await secured.shake_hands()
            secured.write(b"answer" * 10_000)

    async def main():
        async with serving(agent) as port:
            reader, writer = await asyncio.open_connection(HOST, port)
            secured, heard = Secured(reader, writer, pinned(keys["task"], made["agent"][1], as_agent=False)), b""
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                await secured.shake_hands()
                while data := await secured.read(1000):
                    heard += data
            return heard

    assert asyncio.run(main()) == (b"" if stranger else b"answer" * 10_000)
