"""Says what a row's result would be now, from stored answers alone. No engine is asked."""

import asyncio
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.reuse import Reuse, follow_up_key, stored_key
from airflow_llm_provider.checkpoint.row_asker import RowAsker
from airflow_llm_provider.checkpoint.row_keys import is_erased
from airflow_llm_provider.checkpoint.wordings import Wordings
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.modes.asker import Check, WouldAsk
from airflow_llm_provider.modes.base import Mode, Prepared
from airflow_llm_provider.planning.planned import PlannedJob
from airflow_llm_provider.types import Answer, Request


@dataclass(frozen=True)
class NewRequest:
    """A row would send this request, and the destination holds no answer to it."""

    request: Request
    #: The answers to the row's calls before this one.
    answers: tuple[str | None, ...] = ()


class RememberingAsker(RowAsker):
    """Keeps the texts of a row's answers, since its later prompts may quote them.

    :param note: It is shown each call's prompt, with the answers before it.
    """

    def __init__(self, *arguments: Any, note: Callable[[object, list[str | None]], None] | None = None) -> None:
        super().__init__(*arguments)
        self.answers: list[str | None] = []
        self._note = note

    async def follow_up(self, request: Request, check: Check | None = None) -> Answer:
        if self._note:
            self._note(request.prompt, self.answers)
        answer = await super().follow_up(request, check)
        self.answers.append(answer.text)
        return answer


def checked_again(mode: Mode, result: Answer) -> Answer | None:
    """Hold a stored result to today's checks. Return None if the row would now go on asking."""
    has_used_its_tries = mode.job.ask_again and mode.job.ask_again.applies_to(result)
    return mode.result_of(result) or (result if has_used_its_tries else None)


class Replay:
    """:param cache: Opens the job's answer cache, where a destination of format 2 may have some of its calls."""

    def __init__(self, planned: PlannedJob, cache: Callable[[], AnswerCache | None]) -> None:
        self._planned, self._cache, self.mode = planned, cache, planned.new_mode()
        self._keys = planned.reuse(None, with_calls=False)

    @functools.cached_property
    def _reuse(self) -> Reuse:
        return self._planned.reuse(self._cache(), refresh=True)

    async def result(
        self, row: Prepared | Answer, saved: Answer, row_id: str, sample: int, *, same_requests: bool
    ) -> Answer | NewRequest:
        """Return the row's result, or the first request that it would have to send.

        :param same_requests: Whether the row is known to begin with the requests that ``saved`` was made from.
        """
        if same_requests and is_erased(saved):
            return saved
        if isinstance(row, Answer):
            return row
        if row.direct:
            if same_requests or self._began_with(row.requests, sample, saved):
                return await asyncio.to_thread(checked_again, self.mode, saved) or NewRequest(row.requests[0])
            if saved.key:
                return NewRequest(row.requests[0])
        asker = RememberingAsker(None, self._reuse, row_id, sample)
        try:
            answer = await self.mode.answer(row, asker)
        except WouldAsk as unanswered:
            return NewRequest(unanswered.request, tuple(asker.answers))
        if answer.error and answer.error.transient and not saved.error:
            raise ProviderError(f"The row {row_id} can't be checked against its stored result: {answer.error.message}")
        return replace(answer, model=saved.model, used=asker.used)

    def earlier_prompts(
        self, new: NewRequest, saved: Answer, values: list[object], row_id: str, sample: int
    ) -> Iterator[Any]:
        """Yield prompts that the row is proved to have been asked, as far as the destination has their wordings."""
        for prompt in Wordings(self._planned.destination).prompts([*values, *new.answers]):
            request = replace(new.request, prompt=prompt)
            if saved.key:
                if self._began_with([request], sample, saved):
                    yield prompt
            elif self._reuse.may_hold(request, self._reuse.key([request], sample), row_id):
                yield prompt

    def _began_with(self, requests: Sequence[Request], sample: int, saved: Answer) -> bool:
        key = self._keys.key(requests, sample)
        return saved.key in (stored_key(key), follow_up_key(key, self._planned.plan.fingerprint))
