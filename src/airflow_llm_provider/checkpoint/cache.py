"""The answer cache is a folder of packs that expire.

A pack is kept for at least ``days``. A run that uses an answer from a pack that would expire sooner than that writes
the answer again, so nothing that is in use is ever removed, and no file has to be changed.
"""

import logging
from datetime import UTC, date, datetime

from airflow_llm_provider.checkpoint.lookup import ANSWERS, answer_pairs
from airflow_llm_provider.checkpoint.packs import Pack, Packs
from airflow_llm_provider.errors import StorageError
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Answer

log = logging.getLogger(__name__)

_RENEWED_AT_ONCE, _MOST_UNSAVED_BYTES = 32 << 20, 128 << 20


class AnswerCache(Packs):
    """One model's answers in a cache.

    :param model: The digest of the model and of the program that serves it, which names the packs.
    :param keyed_by: The digest of the model that goes into the answers' keys.
    """

    def __init__(
        self,
        storage: Storage,
        url: str,
        model: str,
        days: int,
        *,
        keyed_by: str = "",
        today: date | None = None,
    ) -> None:
        super().__init__(storage, url, model)
        self._today = today or datetime.now(UTC).date()
        needed = self._today.toordinal() + days
        # Packs are merged only with those that expire on the same day, so few such days are used.
        step = max(1, days // 2)
        self._needed, self._expires = (date.fromordinal(day).isoformat() for day in (needed, needed + -needed % step))
        self.keyed_by = keyed_by
        #: For each pack that expires too soon, a flag for each row that has been written again.
        self._renewed: dict[Pack, bytearray] = {}
        self._renewed_bytes = 0
        #: False once nothing more is to be written.
        self.writable = True

    def expiry(self) -> str:
        return self._expires

    def add(self, key: bytes, answer: Answer) -> None:
        """Hold an answer for the next ``save``, unless so many wait for a slow store that the cache is let go."""
        if self.writable and self.unsaved_bytes > _MOST_UNSAVED_BYTES:
            self.writable = False
            log.warning("This run adds no more answers to the cache %s, whose store doesn't keep up.", self.url)
        if self.writable:
            super().add(key, answer)

    def save(self) -> None:
        """Save what was added. The results matter more than the cache, so a failure is only a warning."""
        with self._saving:
            try:
                if self.writable:
                    super().save()
            except StorageError as error:
                self.writable = False
                log.warning("This run adds no more answers to the cache %s. %s", self.url, error)
            if not self.writable:
                self._unsaved.clear()

    def merge(self, *, only_if_due: bool = False) -> None:
        try:
            if self.writable:
                super().merge(only_if_due=only_if_due)
        except StorageError as error:
            log.warning("The cache %s could not be compacted, which a later run will do. %s", self.url, error)

    def tidy(self) -> None:
        """Remove expired packs, of any model, and the old copies of answers that this run has written again."""
        self.save()
        try:
            if self.writable:
                self._delete(pack for pack in self.list() if pack.expires < self._today.isoformat())
                for pack, renewed in self._renewed.items():
                    table = self._read(pack) or ANSWERS.empty_table()
                    if renewed.count(1) * 2 >= len(table):
                        flags = renewed.ljust(len(table), b"\0")
                        rest = (pair for pair, flag in zip(answer_pairs(table), flags, strict=False) if not flag)
                        self._replace([pack], pack.expires, rest)
        except StorageError as error:
            log.warning("Old answers could not be removed from the cache %s. %s", self.url, error)
        self.merge()

    def _used(self, pack: Pack, row: int, key: bytes, answer: Answer) -> None:
        if pack.expires >= self._needed or not self.writable:
            return
        renewed = self._renewed.setdefault(pack, bytearray())
        renewed.extend(bytes(max(0, row + 1 - len(renewed))))
        if not renewed[row]:
            renewed[row] = 1
            self.add(key, answer)
            self._renewed_bytes += answer.size
            if self._renewed_bytes > _RENEWED_AT_ONCE:
                self._renewed_bytes = 0
                self.save()
