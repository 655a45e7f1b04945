"""The files of a model in object storage."""

import hashlib
import re
from collections.abc import Collection, Mapping

from airflow_llm_provider.errors import InvalidInput, StorageError
from airflow_llm_provider.models.hashing import is_needed
from airflow_llm_provider.storage import Entry, SignedUrl, Storage, normalise
from airflow_llm_provider.types import Login


class StoredModel:
    """:param only: The names of the files that are wanted, where that is not all."""

    def __init__(self, url: str, login: Login | None, only: Collection[str] | None = None) -> None:
        self.url = normalise(url)
        self.storage = Storage(login)
        self._only = only
        self._listed: dict[str, Entry] = {}

    def files(self) -> dict[str, Entry]:
        """List the files that serving needs, by their path in the model's folder."""
        found = {entry.url.removeprefix(f"{self.url}/"): entry for entry in self.storage.list(self.url)}
        for name in found:
            if "\0" in name or {"", ".", ".."} & set(name.split("/")):
                raise InvalidInput(
                    f"The model {self.url} has a file named {name!r}, which is no plain path. Remove it."
                )
        if needed := {name: entry for name, entry in found.items() if is_needed(name)}:
            return {name: entry for name, entry in needed.items() if self._only is None or name in self._only}
        holds = f"only training's own files, such as {next(iter(found))}" if found else "no files"
        raise InvalidInput(f"The model {self.url} has {holds}. Name the folder that holds its weights and config.")

    def version(self, weights: str | None) -> str:
        return weights if weights and re.fullmatch("[0-9a-f]{40}", weights) else digest(self.files())

    def sizes(self, version: str) -> dict[str, int]:
        self._listed = self.files()
        if digest(self._listed) != version:
            raise StorageError(f"The model {self.url} has changed since this run was planned. Run it again.")
        return {name: entry.size for name, entry in self._listed.items()}

    def read(self, name: str, start: int, length: int) -> bytes:
        # With the entry, the store refuses any version but the one that was listed.
        with self.storage.open(self._listed[name].url, entry=self._listed[name]) as source:
            source.seek(start)
            return source.read(length)

    def sign(self, name: str, seconds: int) -> SignedUrl:
        return self.storage.sign(self._listed[name], seconds)


def digest(files: Mapping[str, Entry]) -> str:
    """Hash the files' names, sizes and ETags."""
    listing = "".join(f"{name}\0{entry.stamp}\0" for name, entry in sorted(files.items()))
    return hashlib.sha256(listing.encode()).hexdigest()[:40]
