"""Knows the keys of all the answers that stored rows were made from, among many millions."""

import pyarrow as pa

from airflow_llm_provider.checkpoint.lookup import KeyIndex
from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.types import KEY_BYTES


class KeysInUse:
    def __init__(self) -> None:
        self._index, self._is_sorted = KeyIndex(Scratch(bool(disk_room()))), True

    def add(self, keys: bytes) -> None:
        """Add keys that are joined."""
        array = pa.Array.from_buffers(pa.binary(KEY_BYTES), len(keys) // KEY_BYTES, [None, pa.py_buffer(keys)])
        self._index.add(pa.chunked_array([array]))
        self._is_sorted = False

    def __contains__(self, key: bytes) -> bool:
        if not self._is_sorted:
            self._index.sort()
            self._is_sorted = True
        return any(self._index.places(key))
