"""Joins the duplicates that the sort could not, because they were read too far apart."""

import asyncio

from airflow_llm_provider.types import Answer

_MOST_BYTES = 32 << 20


class RecentAnswers:
    """The answers to the latest requests, also while they are in flight."""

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
        if self._size > _MOST_BYTES // 2:
            self._older, self._newer, self._size = self._newer, {}, 0
