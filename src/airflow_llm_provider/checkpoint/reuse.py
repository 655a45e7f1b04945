"""Finds answers that were paid for, in the answer cache or among the destination's calls, and saves new ones."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.counts import is_empty
from airflow_llm_provider.checkpoint.packs import Packs
from airflow_llm_provider.checkpoint.plan import Plan, short_hash
from airflow_llm_provider.protocols.client import cut_at_stop
from airflow_llm_provider.types import KEY_BYTES, Answer, Bill, Endpoint, Request

#: A request that is looked up, with its key and its row's id.
Wanted = tuple[Request, bytes, str]
#: The origin of a call that was collected from a batch without its row, and so is just as the service gave it.
STRAY = "batch"

_CUT_SHORT = ("content_filter", "abort", "error")


def is_cacheable(request: Request, answer: Answer) -> bool:
    """Say whether the request alone has decided this answer, so that any other row may have it too."""
    if answer.error or answer.finish_reason in _CUT_SHORT or not _is_repeatable(request):
        return False
    if answer.finish_reason == "length":  # A full context or a service's own limit may have ended it sooner.
        return (answer.completion_tokens or 0) >= request.sampling.get("max_tokens", 0) and not is_empty(answer)
    return request.mode == "count_tokens" or not is_empty(answer)


def stored_key(key: bytes) -> bytes:
    """Return the key under which a destination stores the result of a row that made only its first requests."""
    return key[:KEY_BYTES]


def other_key(key: bytes) -> bytes | None:
    """Return the cache's key, where it isn't the destination's."""
    return key[KEY_BYTES:] or None


def stored_keys(request: Request, key: bytes, row_id: str) -> tuple[bytes, bytes]:
    """Return the keys under which a call's answer may be among the destination's calls, and in the cache."""
    own = _call_key(request, key, row_id)
    return own, key[-KEY_BYTES:] if _is_repeatable(request) else own


class Reuse:
    """One job's stored answers.

    The destination's *calls* are the requests of rows that made more than their first. They let such a row go on where
    it was, after a kill or a change of the job.

    :param tokenizer: Says where the model's tokenizer is, if the engine can't count tokens itself.
    """

    def __init__(self, plan: Plan, calls: Packs | None, cache: AnswerCache | None, tokenizer: Endpoint | None) -> None:
        self.calls, self.cache, self.tokenizer, self.samples = calls, cache, tokenizer, plan.samples
        self.stores: list[Packs] = [store for store in (calls, cache) if store]
        #: The destination that pays for what is added to the cache, and what the answers found there had cost.
        self.origin: str | None = None
        self.from_cache = Bill()
        self._plan, self._served = plan, plan.served
        self._model = plan.model.encode()
        # A cache may know the model under another digest than the destination, if an earlier release began either.
        self._model_in_cache = cache.keyed_by.encode() if cache and cache.keyed_by != plan.model else None

    def key(self, requests: Sequence[Request], sample: int) -> bytes:
        """Hash what a row or a call asks. The key begins with the destination's, and ends with the cache's."""
        key = _key(self._model, requests, sample)
        return key + _key(self._model_in_cache, requests, sample) if self._model_in_cache else key

    def lasting_id(self, row_id: str) -> str:
        """Return the id that goes into the keys of a row's sampled calls. It stays when erased rows leave."""
        if not self._plan.erased:
            return row_id
        shard, _, row = row_id.rpartition(":")
        return f"{shard}:{self._plan.former_row(shard, int(row))}"

    def find_first(self, wanted: Iterable[Wanted]) -> list[Answer | None]:
        """Look up the requests that rows begin with. This blocks."""
        return [own or cached for own, cached in self._find(list(wanted))]

    def find(self, wanted: Sequence[Wanted], *, keep: bool = False) -> list[Answer | None]:
        """Look up calls.

        :param keep: Whether those from the cache join the destination's own, so that it can replay its rows alone.
        """
        found = self._find(wanted)
        for call, (_, cached) in zip(wanted, found, strict=True):
            if cached and keep:
                self.add_call(*call, cached)
        return [own or cached for own, cached in found]

    def may_hold(self, request: Request, key: bytes, row_id: str) -> bool:
        in_calls = self.calls and self.calls.may_hold(_call_key(request, key, self.lasting_id(row_id)))
        return bool(in_calls or (self.cache and self.cache.may_hold(key[-KEY_BYTES:])))

    def add_call(self, request: Request, key: bytes, row_id: str, answer: Answer) -> None:
        if self.calls:
            self.calls.add(_call_key(request, key, self.lasting_id(row_id)), replace(answer, origin=row_id))

    def add_to_cache(self, request: Request, key: bytes, answer: Answer) -> None:
        if self.cache and is_cacheable(request, answer):
            self.cache.add(key[-KEY_BYTES:], replace(answer, call_tokens=None, origin=self.origin))

    def adopt(self, request: Request, key: bytes, checked: Answer) -> None:
        """Cache a stored answer that a row has taken, if it is a stray one, which no row had checked before."""
        if checked.origin == STRAY and self.cache and not self.cache.may_hold(key[-KEY_BYTES:]):
            self.add_to_cache(request, key, checked)

    def _find(self, wanted: Sequence[Wanted]) -> list[tuple[Answer | None, Answer | None]]:
        keys = [_call_key(request, key, self.lasting_id(row_id)) for request, key, row_id in wanted]
        own = self.calls.find(keys) if self.calls else {}
        missing = {one[1][-KEY_BYTES:]: one[0] for one, key in zip(wanted, keys, strict=True) if key not in own}

        def suits(key: bytes, answer: Answer) -> bool:
            is_same_model = not (self._served and answer.model) or answer.model in self._served
            return is_same_model and is_cacheable(missing[key], answer)

        cached = self.cache.find(missing, suits) if self.cache else {}
        self.from_cache.add(Bill.stated(cached.values()))
        return [
            (_as_asked(own[key], one[0]), None) if key in own else (None, cached.get(one[1][-KEY_BYTES:]))
            for one, key in zip(wanted, keys, strict=True)
        ]


def follow_up_key(key: bytes, fingerprint: Mapping[str, Any]) -> bytes:
    """Return the key of a result that took further requests, which follow from the first and from these arguments."""
    arguments = short_hash([fingerprint.get("ask_again"), fingerprint.get("truncate_column")])
    return _hash(stored_key(key) + arguments.encode())


def _as_asked(call: Answer, request: Request) -> Answer:
    """A service may have taken only some of a request's stop strings."""
    return cut_at_stop(call, request) if call.origin == STRAY else call


def _key(model: bytes, requests: Sequence[Request], sample: int) -> bytes:
    """Two samples of one request have different keys."""
    if len(requests) == 1 and (not sample or requests[0].deterministic):
        return requests[0].digest(model)[:KEY_BYTES]
    return _hash(b"".join([request.digest(model) for request in requests]) + str(sample).encode())


def _call_key(request: Request, key: bytes, row_id: str) -> bytes:
    """Return the key among the destination's calls, where an answer without a seed belongs to its row alone."""
    return stored_key(key) if _is_repeatable(request) else _hash(stored_key(key) + row_id.encode())


def _is_repeatable(request: Request) -> bool:
    return request.deterministic or "seed" in request.sampling


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:KEY_BYTES]
