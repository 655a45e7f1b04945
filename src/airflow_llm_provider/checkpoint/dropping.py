"""Removes some of the answers in a folder of packs, while runs may read, add to and merge it."""

import contextlib
from collections.abc import Callable

import msgspec

from airflow_llm_provider.checkpoint.lookup import answer_pairs
from airflow_llm_provider.checkpoint.packs import Pack, Packs
from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.storage import Storage

#: Says of an answer's key and its origin whether it must go.
Unwanted = Callable[[bytes, str | None], bool]


class _Origin(msgspec.Struct, gc=False):
    origin: str | None = None


_decode = msgspec.msgpack.Decoder(_Origin).decode


def drop_answers(storage: Storage, url: str, unwanted: Unwanted, *, dry_run: bool = False) -> set[bytes]:
    """Return the keys of the answers that go, of any model. The others are written before their pack is deleted."""
    dropped, seen = set[bytes](), set[str]()
    # A run may have merged a pack before it was deleted here, so the folder is listed until nothing new turns up.
    while new := [pack for pack in Packs(storage, url, "").list() if pack.url not in seen]:
        seen.update(pack.url for pack in new)
        found = [_Dropper(storage, url, pack.model).drop(pack, unwanted, dry_run) for pack in new]
        dropped.update(*filter(None, found))
        if all(keys == set() for keys in found):
            break
    return dropped


class _Dropper(Packs):
    def drop(self, pack: Pack, unwanted: Unwanted, dry_run: bool) -> set[bytes] | None:
        """Return None if the pack is gone. A damaged one is deleted, since it can be neither searched nor used."""
        if (table := self._read(pack)) is None:
            return None
        if pack.url in self._later:
            raise InvalidInput(f"A later release wrote {pack.url}. Upgrade airflow-llm-provider to erase from it.")
        dropped, kept = set(), []
        for key, answer in answer_pairs(table):
            origin = None
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                origin = _decode(answer).origin
            if unwanted(key, origin):
                dropped.add(key)
            else:
                kept.append((key, answer))
        if (dropped or not kept) and not dry_run:
            self._replace([pack], pack.expires, kept)
        return dropped
