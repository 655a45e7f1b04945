"""Lists the files of a folder, in little memory, and leaves out litter."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.sources.bundles import Members
from airflow_llm_provider.sources.files.listing import matches
from airflow_llm_provider.sources.media.pieces import FILES
from airflow_llm_provider.storage import Entry, Storage

_LITTER = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|icon\r|_success|", re.IGNORECASE | re.DOTALL)
_NAMED = 10


def extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


class Folder:
    """The files at a URL that have one of these extensions, sorted by their paths."""

    def __init__(self, storage: Storage, url: str, extensions: Collection[str]) -> None:
        root, entries = _scan(storage, url, extensions)
        self._root, self._files = root.rstrip("/") + "/", list[bytes]()
        #: The files of other kinds: how many have each extension, and the first paths.
        self._others, self._examples = Counter[str](), list[str]()
        for entry in entries:
            if extension(path := entry.url[len(self._root) :]) in extensions:
                self._files.append(f"{path}\0{entry.stamp}\0{entry.size}".encode(errors="surrogateescape"))
            else:
                self._others[extension(path) or "no extension"] += 1
                self._examples = sorted([*self._examples, path])[:_NAMED]
            if len(self._files) > FILES:
                raise InvalidInput(f"{url} holds more than the limit of {FILES:,} files. Split the job by subfolder.")
        self._files.sort()
        fields = (file.split(b"\0") for file in self._files)
        self.members = Members((path, stamp, int(size)) for path, stamp, size in fields)

    def __len__(self) -> int:
        return len(self._files)

    def entry(self, place: int) -> Entry:
        path, stamp, size = self._files[place].decode(errors="surrogateescape").split("\0")
        return Entry(self._root + path, int(size), stamp)

    def path(self, place: int) -> str:
        return self._files[place].partition(b"\0")[0].decode(errors="backslashreplace")

    def left_out(self) -> str:
        """Count and name the files of other kinds, if there are any."""
        if not (count := self._others.total()):
            return ""
        kinds = ", ".join(f"{number:,} {kind!r}" for kind, number in self._others.most_common(_NAMED))
        names = ", ".join(map(repr, self._examples)) + (", and more" if count > _NAMED else "")
        return f"{count:,} file(s) are of a kind that isn't read ({kinds}), and are left out: {names}."


def _scan(storage: Storage, url: str, extensions: Collection[str]) -> tuple[str, Iterable[Entry]]:
    """Return the folder at which paths start, and the files."""
    if "*" not in url and extension(url) in extensions and (file := storage.stat(url)):
        return url.rpartition("/")[0], [file]
    root = url[: url.rindex("/", 0, url.index("*"))] if "*" in url else url
    pattern = url[len(root) + 1 :].lower().split("/") if "*" in url else []

    def enter(folder: str) -> bool:
        return matches(folder.lower().split("/"), pattern, partly=True)

    def is_wanted(entry: Entry) -> bool:
        *folders, name = entry.url[len(root) :].lstrip("/").lower().split("/")
        # Unlike with tables, a file whose name starts with an underscore is an ordinary one.
        fits = matches([*folders, name], pattern) or matches([*folders, f" {name}"], pattern)
        return fits and not _LITTER.fullmatch(name)

    return root, filter(is_wanted, storage.scan(root or "/", enter=enter))
