"""Bounds the memory that the answers to the requests in flight will take, since they may all come back at once."""

from collections.abc import Mapping

from airflow_llm_provider.types import Request

MOST_BYTES = 256 << 20
# Short answers come back first, so they are trusted only so far.
_LEAST_SHARE = 0.25
_FADING = 0.98


class ReplyRoom:
    """Each request counts with the most that its sampling allows, times the share of that which answers have taken."""

    def __init__(self) -> None:
        #: The most that the answers to the requests in flight can take, by their sampling.
        self.reserved = 0
        #: There is room while ``reserved`` is below this.
        self.most: float = MOST_BYTES
        self._allowed = self._taken = 1.0
        self._sampling: Mapping[str, object] | None = None
        self._each = 0

    def reserve(self, request: Request, count: int) -> int:
        """Make room for so many requests like this one, and return the bytes. The caller takes them off again."""
        if request.sampling is not self._sampling:  # Most of a job's requests share one mapping.
            self._sampling, self._each = request.sampling, request.reply_bytes
        self.reserved += self._each * count
        return self._each * count

    def answered(self, reserved: int, taken: int) -> None:
        self._allowed, self._taken = self._allowed * _FADING + reserved, self._taken * _FADING + taken
        self.most = MOST_BYTES / max(_LEAST_SHARE, self._taken / self._allowed)
