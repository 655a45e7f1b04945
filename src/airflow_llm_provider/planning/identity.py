"""Identifies a model for the answer cache, where a change that went unnoticed would give wrong answers.

A destination's fingerprint only samples a model's files. Here the weights, the tokenizer, the adapters and any file
that the engine's flags name each count by a commit, their ETags or a hash of all their bytes.
"""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from airflow_llm_provider.checkpoint.plan import short_hash
from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models import stored, weights
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.runtimes.local.state import private_folder
from airflow_llm_provider.storage import normalise
from airflow_llm_provider.threads import in_parallel

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_WORDS = re.compile(r"""[^\s=,"'{}\[\]]+""")
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_MODEL_FILES = ("config.json", "adapter_config.json", "tokenizer.json")
_LARGE = 1 << 30


class ModelIdentity:
    """Making one refuses a model that can't be identified. It reads none of the model's files yet."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, engine = deployment, deployment.engine
        self._known: dict[str, object] = {"engine": engine.identity(), "weights": deployment.weights}
        self._paths: set[str] = set()
        if addresses := engine.runtime.addresses(deployment):
            self._known["addresses"] = sorted(addresses)
            self._take_on_trust("what a server that is running already serves")
            return
        for name in (deployment.model, *engine.further_models()):
            if weights.is_hub_name(name) or weights.is_stored(name):
                self._known[f"of {name}"] = self._commit_or_etags(name)
            else:
                self._add_path(name)
        for word in sorted(_words_of_options(engine) - set(engine.further_models())):
            if _is_file_or_model(word) if engine.runtime.shares_files else word.startswith(("/", "~")):
                self._add_path(word)
            elif "://" in word:
                self._take_on_trust(word)
            elif _HUB_NAME.fullmatch(word) and weights.is_hub_name(word):
                self._known[f"of {word}"] = commit = weights.identify(word, None, deployment.hub_token, None)
                if not commit:
                    self._take_on_trust(word)

    def digest(self) -> str:
        """Hash the identity. The first time that a worker sees a large model, this takes a while."""
        for name in self._paths:
            if not os.path.exists(normalise(name)):
                self._take_on_trust(f"{name}, which is not on this worker")
        deployment = self._deployment
        self._stamps = self._stamp_files()
        if deployment.model in self._paths and deployment.engine.runtime.identify(deployment) != deployment.weights:
            raise InvalidJob(
                f"The files of {deployment.model} have changed since the job was planned or the model was loaded, so "
                "its answers can't be cached. Run the task again."
            )
        hashes = dict(zip(self._stamps, in_parallel(_hash_file, self._stamps.values(), 8), strict=True))
        return short_hash([self._known, hashes])

    def is_unchanged(self) -> bool:
        with contextlib.suppress(OSError):
            return self._stamp_files() == self._stamps
        return False

    def _commit_or_etags(self, name: str) -> str:
        deployment, login = self._deployment, self._deployment.store_login if weights.is_stored(name) else None
        is_model = name == deployment.model
        found = deployment.weights if is_model else weights.identify(name, None, deployment.hub_token, login)
        if not (found and _COMMIT.fullmatch(found)):
            raise InvalidJob(
                f"answer_cache must know exactly which weights answer, and the Hub gave no commit for {name}. Give the "
                "engine a full commit as its revision, name a folder instead, or leave answer_cache out."
            )
        return found

    def _add_path(self, name: str) -> None:
        if self._deployment.engine.runtime.shares_files:
            self._paths.add(name)
        else:
            self._take_on_trust(f"{name}, which is on another machine")

    def _take_on_trust(self, what: str) -> None:
        if not (revision := self._deployment.engine.revision):
            raise InvalidJob(
                f"answer_cache can't see {what}, so it couldn't notice a change of the model. Give the engine a "
                'revision, such as revision="2026-03", and change that whenever the model changes.'
            )
        self._known["revision"] = revision

    def _stamp_files(self) -> dict[str, tuple[str, int, int, int, int]]:
        stamps = {}
        for name in self._paths:
            for relative, file in _files(Path(normalise(name))):
                found = file.stat()
                stamps[f"{name}/{relative}"] = (
                    str(file),
                    found.st_size,
                    found.st_ino,
                    found.st_mtime_ns,
                    found.st_ctime_ns,
                )
        return stamps


def stamp_of_extras(deployment: Deployment) -> list[str | None]:
    """Stamp what the engine loads besides its model, as cheaply as a destination's fingerprint does the model."""
    engine = deployment.engine
    if engine.runtime.addresses(deployment):
        return []
    names = {*engine.further_models(), *filter(_is_file_or_model, _words_of_options(engine))}
    return [
        weights.identify(name, None, deployment.hub_token, deployment.store_login if weights.is_stored(name) else None)
        for name in sorted(names)
        if engine.runtime.shares_files or weights.is_hub_name(name) or weights.is_stored(name)
    ]


def _words_of_options(engine: Engine) -> set[str]:
    return set(
        _WORDS.findall(repr([value for name, value in engine.identity().items() if name not in ("kind", "model")]))
    )


def _is_file_or_model(word: str) -> bool:
    """Other folders, such as one to download to, say nothing about the answers, and may be huge."""
    path = os.path.expanduser(word)
    return os.path.isfile(path) or any(os.path.isfile(os.path.join(path, name)) for name in _MODEL_FILES)


def _files(path: Path) -> Iterator[tuple[str, Path]]:
    if path.is_file():
        yield "", path
    for folder, _, names in os.walk(path, followlinks=True):
        for file in (Path(folder, name) for name in names):
            if stored.is_needed(relative := str(file.relative_to(path))) and file.is_file():
                yield relative, file


def _hash_file(stamp: tuple[str, int, int, int, int]) -> str:
    """Hash a whole file. The worker remembers the hash of a large one, for as long as its stamp is the same."""
    path, size, *_ = stamp
    note = private_folder() / "hashes" / short_hash(stamp)
    with contextlib.suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    if size >= _LARGE:
        log.info("Hashing %s for the answer cache. This worker won't have to again.", path)
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if size >= _LARGE // 64:
        note.parent.mkdir(exist_ok=True)
        note.write_text(digest)
    return digest
