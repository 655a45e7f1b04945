"""Saves the calls that one row makes, and sends none whose answer is stored."""

from collections import Counter

from msgspec.structs import replace

from airflow_llm_provider.dispatch.queue import RequestGroup
from airflow_llm_provider.modes.asker import Asker, Check
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer, Endpoint, Request
from airflow_llm_provider.working.reuse import Reuse


class RowAsker(Asker):
    """Saves each follow-up of one output row, and sends none whose answer is stored."""

    __slots__ = ("_repeats", "_reuse", "paid", "recalled", "recalled_tokens")

    def __init__(self, group: RequestGroup, reuse: Reuse, row_id: str, sample: int) -> None:
        super().__init__(group, row_id, sample)
        self._reuse = reuse
        self._repeats: Counter[bytes] | None = None
        #: The calls that the engine has answered, and those whose answers were stored, with their tokens.
        self.paid = self.recalled = self.recalled_tokens = 0

    @property
    def followed_up(self) -> bool:
        return self._repeats is not None

    async def follow_up(self, request: Request, check: Check | None = None) -> Answer:
        request, key = self._numbered(request)
        if self._reuse.may_hold(request, key, self.row_id):
            (reply,) = await off_loop(self._reuse.find, [(request, key, self.row_id)])
            if reply:
                self._count(request, reply, paid=False)
                return check(reply) if check else reply
        return self._save(request, key, await self._group.ask(request), check)

    async def count_tokens(self, request: Request) -> Answer:
        if self._reuse.tokenizer is None:
            return await self.follow_up(request)
        return Answer(prompt_tokens=await off_loop(_count_tokens, self._reuse.tokenizer, str(request.prompt)))

    def keep(self, request: Request, reply: Answer, check: Check, *, paid: bool) -> None:
        request, key = self._numbered(request)
        if paid:
            self._save(request, key, reply, check)
        else:
            self._count(request, reply, paid=False)

    def _numbered(self, request: Request) -> tuple[Request, bytes]:
        """Return the request and its key. When a row repeats a sampled request, both get the number of the repeat."""
        self._repeats = self._repeats or Counter()
        key = self._reuse.key([request], self.sample)
        step = self._repeats[key] * self._reuse.samples
        self._repeats[key] += 1
        if request.deterministic or not step:
            return request, key
        if "seed" in request.sampling:
            request = replace(request, sampling={**request.sampling, "seed": request.sampling["seed"] + step})
        return request, self._reuse.key([request], self.sample + step)

    def _save(self, request: Request, key: bytes, reply: Answer, check: Check | None) -> Answer:
        if reply.error:
            return reply
        self._count(request, reply, paid=True)
        self._reuse.add_call(request, key, self.row_id, reply)
        checked = check(reply) if check else reply
        if not checked.error:
            self._reuse.add_to_cache(request, key, reply, self.engine)
        return checked

    def _count(self, request: Request, reply: Answer, *, paid: bool) -> None:
        if request.mode == "count_tokens":
            return
        self.paid += paid
        if not paid:
            self.recalled += 1
            self.recalled_tokens += reply.completion_tokens or 0


def _count_tokens(tokenizer: Endpoint, text: str) -> int:
    from airflow_llm_provider.models.tokenizer import load_tokenizer  # It is slow to import, and seldom needed.

    return len(load_tokenizer(tokenizer).encode(text, add_special_tokens=False))
