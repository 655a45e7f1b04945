"""How a row reaches the engine."""

from collections.abc import Awaitable, Callable

from airflow_llm_provider.dispatch.queue import RequestGroup
from airflow_llm_provider.types import Answer, EngineInfo, Request

Check = Callable[[Answer], Awaitable[Answer]]
#: A request with this sampling has a new answer each time, so a stored one belongs to its row, and is never cached.
OF_ONE_ROW = {"temperature": 1}


class WouldAsk(Exception):
    """A row that is being replayed needs an answer that isn't stored."""

    def __init__(self, request: Request) -> None:
        super().__init__(f"No answer is stored for this {request.mode} request.")
        self.request = request


class Asker:
    """Sends one output row's requests. In a job, a subclass also saves its follow-ups, and finds them again."""

    __slots__ = ("_group", "row_id", "sample")

    def __init__(self, group: RequestGroup | None, row_id: str = "", sample: int = 0) -> None:
        self._group, self.row_id, self.sample = group, row_id, sample

    @property
    def engine(self) -> EngineInfo:
        return self._group.queue.engine if self._group else EngineInfo()

    def ask(self, request: Request) -> Awaitable[Answer]:
        """Send one of the requests that the row was prepared with. No stored answer was found for those."""
        return self._send(request)

    async def follow_up(self, request: Request, check: Check | None = None) -> Answer:
        """Send a request that wasn't known when the row was prepared. ``check`` may give its answer an error."""
        answer = await self._send(request)
        return await check(answer) if check else answer

    async def once(self, request: Request, run: Callable[[], Awaitable[Answer]]) -> Answer:
        """Return the outcome of the user's own function, which ``run`` calls and ``request`` describes."""
        return await run()

    async def context_length(self) -> int | None:
        return self.engine.context_length

    async def count_tokens(self, request: Request) -> Answer:
        """Count a text's tokens, which are the answer's ``prompt_tokens``."""
        return await self.follow_up(request)

    def keep(self, request: Request, reply: Answer, *, paid: bool) -> None:
        """Save the checked reply to the row's first request, because it won't be the row's result."""

    def _send(self, request: Request) -> Awaitable[Answer]:
        if self._group is None:
            raise WouldAsk(request)
        return self._group.ask(request)
