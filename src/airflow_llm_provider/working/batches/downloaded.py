"""One batch's answers, which wait on the disk for their rows."""

from array import array
from collections.abc import Iterator, Mapping

import msgspec

from airflow_llm_provider.scratch import Kept, Scratch
from airflow_llm_provider.types import Answer

_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Answer).decode
_CHUNK_BYTES = 64 << 10


class Downloaded(Mapping[int, Answer]):
    """Answers by the numbers of their requests. A round may hold a million, so none has an object of its own."""

    def __init__(self, requests: int, scratch: Scratch) -> None:
        self._scratch, self._chunks, self._open = scratch, list[Kept](), bytearray()
        #: Each answer's chunk, and its bounds there. A request without one stops at 0.
        self._chunk, self._start, self._stop = (array("I", [0]) * requests for _ in range(3))

    def add(self, number: int, answer: Answer) -> None:
        self._chunk[number], self._start[number] = len(self._chunks), len(self._open)
        self._open += _encode(answer)
        self._stop[number] = len(self._open)
        if len(self._open) >= _CHUNK_BYTES:
            self._chunks.append(self._scratch.keep(bytes(self._open)))
            self._open.clear()

    def __getitem__(self, number: int) -> Answer:
        chunk, start, stop = self._chunk[number], self._start[number], self._stop[number]
        if not stop:
            raise KeyError(number)
        return _decode(self._chunks[chunk].read(start, stop) if chunk < len(self._chunks) else self._open[start:stop])

    def __contains__(self, number: object) -> bool:
        return isinstance(number, int) and bool(self._stop[number])

    def __iter__(self) -> Iterator[int]:
        return (number for number, stop in enumerate(self._stop) if stop)

    def __len__(self) -> int:
        return len(self._stop) - self._stop.count(0)
