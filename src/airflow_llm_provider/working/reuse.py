"""Finds answers that were paid for, in the answer cache or among the destination's calls, and saves new ones."""

import asyncio
import hashlib
import math
from collections.abc import Iterable, Sequence

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.packs import Packs
from airflow_llm_provider.checkpoint.plan import Plan, short_hash
from airflow_llm_provider.modes.prompts.images import has_image_address
from airflow_llm_provider.planning.context import JobContext
from airflow_llm_provider.planning.identity import ModelIdentity, stamp_of_extras
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import KEY_BYTES, Answer, EngineInfo, Request

_RECENT_BYTES = 64 << 20


def is_cacheable(request: Request) -> bool:
    """Whether the request decides its answer, so that any other row may have that too."""
    return (request.deterministic or "seed" in request.sampling) and not has_image_address(request.prompt)


class RecentAnswers:
    """The answers to the latest requests, also while in flight, for duplicates that the sort could not join."""

    def __init__(self) -> None:
        self._newer: dict[bytes, asyncio.Future[Answer | None]] = {}
        self._older: dict[bytes, asyncio.Future[Answer | None]] = {}
        self._size = 0

    def get(self, key: bytes) -> asyncio.Future[Answer | None] | None:
        return self._newer.get(key) or self._older.get(key)

    def expect(self, key: bytes) -> asyncio.Future[Answer | None]:
        self._newer[key] = expected = asyncio.Future[Answer | None]()
        return expected

    def settle(self, expected: asyncio.Future[Answer | None], answer: Answer | None) -> None:
        expected.set_result(answer)
        self._size += 300 + (answer.size if answer else 0)
        if self._size > _RECENT_BYTES // 2:
            self._older, self._newer, self._size = self._newer, {}, 0


class Caches:
    """The answer caches of one task. Its jobs share them, so that each cache's keys are read once."""

    def __init__(self, deployment: Deployment, *, read_only: bool = False) -> None:
        self._deployment, self._read_only = deployment, read_only
        self._opened: dict[tuple[str, str | None, int], AnswerCache] = {}
        self.recent = RecentAnswers()

    def open(self, context: JobContext) -> AnswerCache | None:
        """Return the job's cache, with all that has been added to it so far. This blocks."""
        job = context.job
        if not job.answer_cache:
            return None
        url, conn_id, days = which = (job.answer_cache, job.destination_conn_id, job.answer_cache_days)
        if which not in self._opened:
            model, storage = ModelIdentity(self._deployment), Storage(self._deployment.logins.get(conn_id or ""))
            self._opened[which] = AnswerCache(storage, url, model.digest(), days, model_is_unchanged=model.is_unchanged)
            self._opened[which].writable = not self._read_only
        cache = self._opened[which]
        cache.save()
        cache.refresh()
        return cache

    def tidy(self) -> None:
        for cache in self._opened.values():
            cache.tidy()


class Reuse:
    """One job's stored answers. Making one blocks.

    The destination's *calls* are the requests of rows that made more than their first. They let such a row go on where
    it was, after a kill or a change of the job.
    """

    def __init__(self, context: JobContext, plan: Plan, cache: AnswerCache | None, *, with_calls: bool = True) -> None:
        model = short_hash([plan.fingerprint["engine"], plan.weights, *stamp_of_extras(context.deployment())])
        self._model = model.encode()
        self.samples, engine = context.job.samples, context.job.engine
        #: Says where the model's tokenizer is, if the engine can't count tokens itself.
        self.tokenizer = None if "truncate_column" in engine.features else context.deployment().endpoint()
        self.cache = cache
        # A preview is there to show what the job does now.
        self.calls = context.destination.calls(model) if with_calls and not context.job.preview else None
        self.stores: list[Packs] = [store for store in (self.calls, cache) if store]

    def key(self, requests: Sequence[Request], sample: int) -> bytes:
        """Hash what a row or a call asks. Two samples of one request have different keys."""
        if len(requests) == 1 and (not sample or requests[0].deterministic):
            return requests[0].digest(self._model)[:KEY_BYTES]
        return _hash(b"".join([request.digest(self._model) for request in requests]) + str(sample).encode())

    def call_key(self, request: Request, key: bytes, row_id: str) -> bytes:
        """Return the key among the destination's calls, where an answer without a seed belongs to its row alone."""
        return key if request.deterministic or "seed" in request.sampling else _hash(key + row_id.encode())

    def find(self, wanted: Iterable[tuple[Request, bytes, str]]) -> list[Answer | None]:
        """Look up requests, each given with its key and its row's id. This blocks."""
        keys = [(self.call_key(*one), one[1] if self.cache and is_cacheable(one[0]) else b"") for one in wanted]
        own = self.calls.find(key for key, _ in keys) if self.calls else {}
        cached = self.cache.find(key for call, key in keys if key and call not in own) if self.cache else {}
        return [own.get(call) or cached.get(key) for call, key in keys]

    def may_hold(self, request: Request, key: bytes, row_id: str) -> bool:
        in_calls = self.calls and self.calls.may_hold(self.call_key(request, key, row_id))
        return bool(in_calls or (self.cache and self.cache.may_hold(key)))

    def add_call(self, request: Request, key: bytes, row_id: str, answer: Answer) -> None:
        if self.calls:
            self.calls.add(self.call_key(request, key, row_id), answer)

    def add_to_cache(self, request: Request, key: bytes, answer: Answer, engine: EngineInfo) -> None:
        if (
            self.cache
            and not answer.error
            and is_cacheable(request)
            and not _ran_out_of_context(request, answer, engine)
        ):
            self.cache.add(key, answer)


def _ran_out_of_context(request: Request, answer: Answer, engine: EngineInfo) -> bool:
    """Some engines cut an answer off when their context is full. With a longer one, it would be another answer."""
    made = answer.completion_tokens or 0
    if answer.finish_reason != "length" or made >= request.sampling.get("max_tokens", 0):
        return False
    return (answer.prompt_tokens or 0) + made >= 0.9 * (engine.context_length or math.inf)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:KEY_BYTES]
