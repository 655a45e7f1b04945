"""Hashes every byte of a model's files. This also runs on other machines, so it needs only the standard library."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models.cache import cache_root
from airflow_llm_provider.threads import in_parallel

log = logging.getLogger(__name__)

_REMEMBERED_BYTES, _SLOW_BYTES = 16 << 20, 1 << 30
# What Transformers' Trainer, Accelerate, FSDP and DeepSpeed save beside the weights. It is several times their size.
_NOT_FOR_SERVING = re.compile(
    r"""(^|/)(
        \.
        | (checkpoint-\d+ | global_step\d+ | optimizer(_\d+)? | runs | wandb)/
        | [^/]*(optimizer|optim_states)[^/]*\.(pt|pth|bin|safetensors|distcp)$
        | (scheduler|scaler|rng_state|random_states|training_args)[^/]*\.(pt|pth|bin|pkl)$
        | trainer_state\.json$
    )""",
    re.VERBOSE,
)


def is_needed(name: str) -> bool:
    """Whether serving the model may need the file with this path in its folder."""
    return not _NOT_FOR_SERVING.search(name)


def hash_files(path: str | Path) -> dict[str, str] | None:
    """Return the SHA-256 of each file that serving needs, by its path below ``path``, or None if there is no file.

    A single file has the name "". This blocks, and takes a while the first time that a machine sees a large model.
    """
    try:
        files = dict(sorted(_files(Path(os.path.expanduser(path)).absolute())))
        return dict(zip(files, in_parallel(_hash_file, files.values(), 8), strict=True)) or None
    except OSError as error:
        raise InvalidJob(
            f"{path} can't be read on {os.uname().nodename} ({error}), so a change of it couldn't be noticed. "
            "Let this user read all of it."
        ) from None


def _files(path: Path) -> Iterator[tuple[str, Path]]:
    if path.is_file():
        yield "", path
    for folder, _, names in os.walk(path, followlinks=True):
        for file in (Path(folder, name) for name in names):
            if is_needed(relative := str(file.relative_to(path))) and file.is_file():
                yield relative, file


def _hash_file(path: Path) -> str:
    """Hash a whole file. The machine remembers the hash of a large one, for as long as nothing touches the file."""
    found = path.stat()
    stamp = repr((str(path), found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns))
    note = cache_root() / "hashes" / hashlib.sha256(stamp.encode()).hexdigest()
    with contextlib.suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    if found.st_size >= _SLOW_BYTES:
        log.info("Hashing %s, so that a change of the model will be noticed.", path)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    if found.st_size >= _REMEMBERED_BYTES:
        with contextlib.suppress(OSError):  # Without the note, the next run only takes longer.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest.hexdigest())
    return digest.hexdigest()
