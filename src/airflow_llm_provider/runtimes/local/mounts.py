"""Which of a machine's folders a container gets. Each appears at the path that it has on the machine."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_llm_provider.errors import InvalidJob

_VOLUME = re.compile(r"([^:]+):(/[^:]*)(:[\w,]+)?")


class Mounts:
    """Gathers the options for Docker.

    :param volumes: The runtime's own. Nothing of ours is mounted over them.
    :param own: The container in which we run ourselves, if any. The daemon knows only the host's paths.
    """

    def __init__(self, volumes: Sequence[str], own: Mapping[str, Any] | None) -> None:
        self._own = own["Mounts"] if own else None
        self.volumes: list[str] = []
        #: The source of each of the runtime's volumes by its path in the container, or None for a named volume.
        self._theirs: dict[Path, Path | None] = {}
        self.ours: dict[Path, dict[str, Any]] = {}
        for volume in volumes:
            if not (match := _VOLUME.fullmatch(volume)):
                raise InvalidJob(f"The volume {volume!r} must be like /on/host:/in/container, with :ro if read-only.")
            source = os.path.expanduser(match[1])
            is_path = "/" in source or source.startswith(".")
            self.volumes.append(f"{os.path.abspath(source) if is_path else source}:{match[2]}{match[3] or ''}")
            self._theirs[Path(match[2])] = Path(os.path.abspath(source)) if is_path else None

    def in_volumes(self, path: Path) -> bool:
        """Whether this path in the container is on one of the runtime's own volumes."""
        return any(map(path.is_relative_to, self._theirs))

    def touch(self, path: Path) -> bool:
        """Whether any of the runtime's own volumes is above or below this path in the container."""
        return self.in_volumes(path) or any(target.is_relative_to(path) for target in self._theirs)

    def source_of(self, path: Path) -> Path | None:
        """Find a path that is on those volumes among our own files, or return None if it can't be seen from here."""
        if any(path in target.parents for target in self._theirs):
            return None
        if not (source := self._theirs[target := max(filter(path.is_relative_to, self._theirs))]):
            return None
        source /= path.relative_to(target)
        if self._own is None:
            return source
        ours = [mount for mount in self._own if mount["Source"] and source.is_relative_to(mount["Source"])]
        return Path(ours[0]["Destination"], source.relative_to(ours[0]["Source"])) if ours else None

    def add_cache(self, folder: Path, volume: str, target: Path | None = None) -> None:
        """Mount a folder to write to. Where the host can't see it, the named volume takes its place."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            source = None
        else:
            source = self._on_host(folder)
        self._add(target or folder, type="bind" if source else "volume", source=source or volume)

    def add_model(self, path: Path) -> None:
        """Mount a file or folder to read. One that the worker lacks may be in the image."""
        if not path.exists() or self.in_volumes(path):
            return
        # In a snapshot from the Hub, each file is a link to another folder.
        links = [file for file in path.rglob("*") if file.is_symlink() and file.exists()]
        linked = {Path(os.path.normpath(link.parent / link.readlink())) for link in links}
        for each in (path, *(target for target in linked if not target.is_relative_to(path))):
            if not (source := self._on_host(each)):
                raise InvalidJob(
                    f"{each} exists only inside this worker's container, where the engine's can't see it. Mount a "
                    "volume there in the worker. For a model in object storage, do so at AIRFLOW_LLM_CACHE_DIR."
                )
            self._add(each, type="bind", source=source, readonly="true")

    def _add(self, target: Path, **mount: object) -> None:
        if not self.in_volumes(target):
            self.ours[target] = {"target": str(target), **mount}

    def _on_host(self, path: Path) -> str | None:
        path = path.resolve()
        if self._own is None:
            return str(path)
        above = [mount for mount in self._own if path.is_relative_to(mount["Destination"])]
        nearest = max(above, key=lambda mount: len(mount["Destination"]), default=None)
        if not (nearest and nearest["Source"]):
            return None
        return str(nearest["Source"] / path.relative_to(nearest["Destination"]))
