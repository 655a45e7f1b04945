"""Saves the calls that one row makes, and sends none whose answer is stored."""

from collections import Counter
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.reuse import Reuse, stored_key, stored_keys
from airflow_llm_provider.dispatch.queue import RequestGroup
from airflow_llm_provider.modes.asker import OF_ONE_ROW, Asker, Check, WouldAsk
from airflow_llm_provider.modes.expected import as_replied
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer, Endpoint, Request

_CONTEXT_LENGTH = Request("context_length", "", OF_ONE_ROW)


class RowAsker(Asker):
    """Saves each follow-up of one output row, and sends none whose answer is stored.

    Without a ``group`` it replays the row: it gives stored failures too, and raises ``WouldAsk`` for all else.

    :param room: Waits while so much is unsaved that no more should be asked for.
    """

    __slots__ = ("_repeats", "_reuse", "_room", "_used", "paid", "recalled", "recalled_tokens")

    def __init__(
        self,
        group: RequestGroup | None,
        reuse: Reuse,
        row_id: str,
        sample: int,
        room: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(group, row_id, sample)
        self._reuse, self._room = reuse, room
        self._repeats: Counter[bytes] | None = None
        self._used: dict[bytes, None] | None = None
        #: The calls that the engine has answered, and those whose answers were stored, with their tokens.
        self.paid = self.recalled = self.recalled_tokens = 0

    @property
    def followed_up(self) -> bool:
        return self._repeats is not None

    @property
    def used(self) -> bytes | None:
        """The keys of the row's stored answers, joined, by which they can be erased with it."""
        return b"".join(self._used) if self._used else None

    def ask(self, request: Request) -> Awaitable[Answer]:
        return self._group.ask(request) if self._group else self._replay_first(request)

    async def follow_up(self, request: Request, check: Check | None = None) -> Answer:
        request, key = self._numbered(request)
        if reply := await self._recall(request, key):
            self._count(request, reply, paid=False)
            checked = await check(reply) if check and not reply.error else reply
            self._reuse.adopt(request, key, checked)
            return checked
        if self._room:
            await self._room()
        self._save(request, key, reply := await self._send(request))
        checked = await check(reply) if check and not reply.error else reply
        if not checked.error:
            self._reuse.add_to_cache(request, key, reply)
        return checked

    async def once(self, request: Request, run: Callable[[], Awaitable[Answer]]) -> Answer:
        request, key = self._numbered(request)
        if not (reply := await self._recall(request, key)):
            self._save(request, key, reply := await run())
        return reply

    async def context_length(self) -> int | None:
        """Return the engine's own, which is saved for a replay."""
        if not self._group:
            return (await self._replay_first(_CONTEXT_LENGTH)).prompt_tokens
        key = self._reuse.key([_CONTEXT_LENGTH], self.sample)
        self._use(_CONTEXT_LENGTH, key)
        self._reuse.add_call(_CONTEXT_LENGTH, key, self.row_id, Answer(prompt_tokens=self.engine.context_length))
        return self.engine.context_length

    async def count_tokens(self, request: Request) -> Answer:
        if self._reuse.tokenizer is None:
            return await self.follow_up(request)
        return Answer(prompt_tokens=await off_loop(_count_tokens, self._reuse.tokenizer, str(request.prompt)))

    def keep(self, request: Request, reply: Answer, *, paid: bool) -> None:
        request, key = self._numbered(request)
        if not (paid and self._group):
            self._use(request, key)
            self._reuse.adopt(request, key, reply)
            self._count(request, as_replied(reply), paid=False)
            return
        self._save(request, key, as_replied(reply))
        if not reply.error:
            self._reuse.add_to_cache(request, key, as_replied(reply))

    async def _replay_first(self, request: Request) -> Answer:
        reply = await self._recall(request, self._reuse.key([request], self.sample))
        assert reply
        return reply

    async def _recall(self, request: Request, key: bytes) -> Answer | None:
        """Return the stored answer. In a replay there is always one, or else this raises."""
        places = [(request, key)]
        if not self._group:
            places += [self._of_failure(request, key, transient=transient) for transient in (False, True)]
        wanted = [(*place, self.row_id) for place in places if self._reuse.may_hold(*place, self.row_id)]
        found = await off_loop(self._reuse.find, wanted, keep=self._group is not None) if wanted else []
        reply = next(filter(None, found), None)
        if not (reply or self._group):
            raise WouldAsk(request)
        for asked, stored, _ in wanted:
            self._use(asked, stored)
        return reply

    def _of_failure(self, request: Request, key: bytes, *, transient: bool) -> tuple[Request, bytes]:
        """Return the place of a failed reply. It has a key of its own, since a row that runs for real asks again."""
        failed = Request("transient failure" if transient else "failure", stored_key(key).hex(), request.sampling)
        return failed, self._reuse.key([failed], 0)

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

    def _save(self, request: Request, key: bytes, reply: Answer) -> None:
        self._count(request, reply, paid=True)
        place = self._of_failure(request, key, transient=reply.error.transient) if reply.error else (request, key)
        self._use(*place)
        self._reuse.add_call(*place, self.row_id, reply)

    def _use(self, request: Request, key: bytes) -> None:
        self._used = self._used or {}
        self._used.update(dict.fromkeys(stored_keys(request, key, self._reuse.lasting_id(self.row_id))))

    def _count(self, request: Request, reply: Answer, *, paid: bool) -> None:
        if request.mode in ("count_tokens", "once") or reply.error:
            return
        self.paid += paid
        if not paid:
            self.recalled += 1
            self.recalled_tokens += reply.completion_tokens or 0


def _count_tokens(tokenizer: Endpoint, text: str) -> int:
    from airflow_llm_provider.models.tokenizer import load_tokenizer  # It is slow to import, and seldom needed.

    return len(load_tokenizer(tokenizer).encode(text, add_special_tokens=False))
