"""The base class of the clients that use gRPC. Their messages are in ``protos``, compiled into one descriptor set."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator
from importlib.resources import files
from typing import Any, ClassVar
from urllib.parse import urlsplit

from airflow_llm_provider.errors import EngineRefused, Overloaded, RowFailed, needs_extra
from airflow_llm_provider.protocols.client import MAX_REPLY_BYTES, Client, Served, reply_too_large
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Endpoint

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    # By default a channel waits up to two minutes to reconnect, and inherits that wait from earlier channels.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
)
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "RESOURCE_EXHAUSTED": 429,
    "DEADLINE_EXCEEDED": 504,
}


@functools.cache
def descriptors() -> Any:
    """Load the messages' descriptors, or raise an error that names the missing extra.

    Unlike generated modules, a descriptor set suits every protobuf release. The pool is our own, so that these names
    can't clash with those of an engine's package.
    """
    with needs_extra("grpc", "This engine"):
        import grpc  # noqa: F401
        from google.protobuf import descriptor_pb2, descriptor_pool
    pool, compiled = descriptor_pool.DescriptorPool(), files(__package__).joinpath("protos", "descriptors.binpb")
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file:
        pool.Add(file)
    return pool


class GrpcClient(Client):
    """Calls one replica over one channel."""

    service: ClassVar[str]

    def __init__(self, engine: Served, endpoint: Endpoint) -> None:
        import grpc

        super().__init__(engine, endpoint)
        address = urlsplit(endpoint.url if "//" in endpoint.url else f"//{endpoint.url}")
        options = (*_OPTIONS, ("grpc.http_proxy", endpoint.proxy) if endpoint.proxy else ("grpc.enable_http_proxy", 0))
        if address.scheme in ("grpcs", "https"):
            self._channel = grpc.aio.secure_channel(address.netloc, grpc.ssl_channel_credentials(), options)
        else:
            self._channel = grpc.aio.insecure_channel(address.netloc + ("" if address.port else ":80"), options)
        key = {"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
        self._metadata = tuple(({name.lower(): value for name, value in endpoint.headers.items()} | key).items())

    async def close(self) -> None:
        await self._channel.close()

    async def healthy(self) -> bool:
        try:
            async with asyncio.timeout(10):
                return await self.says_ready()
        except (TimeoutError, Overloaded):
            return True
        except RowFailed:
            return False

    @abstractmethod
    async def says_ready(self) -> bool:
        """Ask the engine, in the cheapest way that its protocol has."""

    async def call(self, method: str, /, **fields: Any) -> Any:
        with self._calling(self._channel.unary_unary, method, fields) as call:
            return _understood(await call)

    async def stream(self, method: str, /, **fields: Any) -> AsyncGenerator[Any, None]:
        # On the wire, a stream of one request is the same as a single request.
        with self._calling(self._channel.unary_stream, method, fields) as call:
            size = 0
            async for reply in call:
                if (size := size + _understood(reply).ByteSize()) > MAX_REPLY_BYTES:
                    raise reply_too_large()
                self.chunks += 1
                yield reply

    def failure(self, code: Any, details: str, request: object) -> Exception:
        """Look a status other than OK up in the table of verdicts."""
        url, label = self.endpoint.url, f"gRPC {code.name}"
        if code.name == "UNIMPLEMENTED":
            return EngineRefused(f"{url} doesn't serve {self.service} ({label}: {details}). Check the engine and port.")
        status = _HTTP_STATUSES.get(code.name, 503)
        if status == 429 and "larger than max" in details:
            status = 413
        return ErrorReply(status, details, label, request=request).verdict(url, self.engine.model)

    @contextlib.contextmanager
    def _calling(self, start: Any, name: str, fields: dict[str, Any]) -> Iterator[Any]:
        import grpc
        from google.protobuf import message_factory

        method = descriptors().FindServiceByName(self.service).methods_by_name[name]
        try:
            request = message_factory.GetMessageClass(method.input_type)(**fields).SerializeToString()
        except (TypeError, ValueError) as error:
            raise RowFailed("rejected", f"The protocol can't carry this request: {error}") from error
        parse = message_factory.GetMessageClass(method.output_type).FromString
        call = start(f"/{self.service}/{name}", response_deserializer=parse)(request, metadata=self._metadata)
        try:
            yield call
        except grpc.aio.AioRpcError as error:
            raise self.failure(error.code(), error.details() or "", fields) from None
        finally:
            call.cancel()


def _understood(reply: Any) -> Any:
    if reply is None:  # This is how grpc.aio reports a message that it can't parse.
        raise RowFailed("unavailable", "The reply is not what the protocol says.")
    return reply
