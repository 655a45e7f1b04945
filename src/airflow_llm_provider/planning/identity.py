"""A model has one identity, for a destination and for the answer cache alike.

The weights, the tokenizer, the adapters and any file that the engine's flags name each count by a commit, by their
ETags, or by a hash of every byte, which is taken where the engine will see them. What can't be seen, as on a server
that is running already, counts by the user's ``revision``.
"""

import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from airflow_llm_provider.checkpoint.plan import Plan, model_digest, short_hash
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models import weights
from airflow_llm_provider.models.hashing import is_needed
from airflow_llm_provider.runtimes import RUNTIMES, Deployment
from airflow_llm_provider.runtimes.base import Servable
from airflow_llm_provider.storage import normalise

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_WORDS = re.compile(r"""[^\s=,"'{}\[\]]+""")
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_MODEL_FILES = ("config.json", "adapter_config.json", "tokenizer.json")
_GIVE_REVISION = 'Give the engine a revision, such as revision="2026-03", and change that whenever the model changes.'


@dataclass(frozen=True)
class LoadedModel:
    """A model that is loaded already, with the stamps that its files had then."""

    dispatcher: Dispatcher
    stamps: str


@dataclass(frozen=True)
class ModelIdentity:
    #: Its ``weights`` identify the model itself.
    deployment: Deployment
    #: The identity of each further thing that the engine loads, by its name.
    files: Mapping[str, str | None]
    #: The hash of each file below each path that the engine loads.
    hashes: Mapping[str, Mapping[str, str]]
    #: The names of the things that only the user's ``revision`` can vouch for.
    unseen: Sequence[str]
    #: The stamps of its files on this worker, from before they were hashed.
    stamps: str

    @property
    def entries(self) -> dict[str, Any]:
        """The identity as entries of a fingerprint."""
        engine = msgspec.json.decode(msgspec.json.encode(self.deployment.engine.identity(), enc_hook=str))
        return {"engine": engine, "revision": self.deployment.weights} | ({"files": self.files} if self.files else {})

    @property
    def is_remote(self) -> bool:
        return bool(self.deployment.engine.runtime.addresses(self.deployment))

    def name_in_cache(self) -> str:
        """Hash the identity with what serves it: a remote server's addresses, or the program."""
        runtime, digest = self.deployment.engine.runtime, model_digest(self.entries)
        return short_hash([digest, sorted(runtime.addresses(self.deployment)), runtime.program()])

    def check_unchanged(self) -> None:
        if local_stamps(self.deployment.engine) != self.stamps:
            raise InvalidJob(
                f"The files of {self.deployment.model} have changed since the job was planned or the model was loaded, "
                "so its answers might be another model's. Run the task again once nothing writes to them."
            )

    def require_known(self, earlier: Sequence[Plan], *, for_cache: bool, loaded_here: bool) -> None:
        """Refuse a model whose change couldn't be noticed.

        :param earlier: The plans of results that were paid for, or are finished.
        :param loaded_here: Whether this very task starts the engine.
        """
        engine, model = self.deployment.engine, self.deployment.model
        needs_commit = for_cache and weights.is_hub_name(model) and not self.is_remote
        if needs_commit and not _COMMIT.fullmatch(self.deployment.weights or ""):
            raise InvalidJob(
                f"answer_cache must know exactly which weights answer, and the Hub gave no commit for {model}. "
                "Give the engine a full commit as its revision, name a folder instead, or leave answer_cache out."
            )
        if engine.revision:
            return
        if for_cache and (self.is_remote or self.unseen):
            what = "what a server that is running already serves" if self.is_remote else self.unseen[0]
            raise InvalidJob(f"answer_cache can't see {what}, so it couldn't notice a change. {_GIVE_REVISION}")
        # To a program or a runtime of the user's own, the name may be no model's at all.
        program = engine.runtime.program()
        lost = next((name for name in self.unseen if name in (model, *engine.further_models())), None)
        if not lost or "command" in program or engine.runtime.kind not in RUNTIMES:
            return
        # An engine on this worker fails by itself on a path that isn't there, and in better words. But it may get a
        # model from the Hub that we couldn't. Results that were begun without knowing their model go on like that.
        may_start = all(plan.weights is None for plan in earlier) if earlier else not weights.is_hub_name(lost)
        if may_start and loaded_here and engine.runtime.shares_files and "image" not in program:
            return
        error = InvalidJob(
            f"{lost} can't be found from here, so a change of it couldn't be noticed. Check the name. If only the "
            f"engine can see it: {_GIVE_REVISION[0].lower()}{_GIVE_REVISION[1:]}"
        )
        error.retryable = weights.is_hub_name(lost)  # The Hub may be back for the next try.
        raise error


def identify(
    deployment: Deployment, earlier: Iterable[Plan] = (), loaded: LoadedModel | None = None, *, is_check: bool = False
) -> ModelIdentity:
    """Identify the model. This blocks, and takes a while the first time that a machine sees a large one.

    :param earlier: The plans of results that were paid for, or are finished. A Hub model stays at their commit.
    :param is_check: Whether nothing will be asked, so that a model which isn't here may be taken for theirs.
    """
    engine, model = deployment.engine, deployment.model
    same = (
        plan for plan in earlier if (plan.fingerprint["engine"].get("model"), plan.revision) == (model, engine.revision)
    )
    before = next((plan.fingerprint for plan in same), {})
    stamps = loaded.stamps if loaded else local_stamps(engine)
    if engine.runtime.addresses(deployment):  # The results survive a move to a server that is running already.
        revision = before.get("revision") or engine.runtime.identify(deployment)
        return ModelIdentity(dataclasses.replace(deployment, weights=revision), before.get("files", {}), {}, (), stamps)

    names = {*engine.further_models(), *_named_in_options(deployment)} - {model}
    paths = sorted(name for name in {model, *names} if _is_path(name))
    hashes = {path: found for path, found in engine.runtime.hash_files(deployment, paths).items() if found}
    found: dict[str, str | None] = {path: short_hash(of_files) for path, of_files in hashes.items()}
    for name in sorted(names - set(paths)):
        if weights.is_hub_name(name) or name in engine.further_models():
            login = deployment.store_login if weights.is_stored(name) else None
            found[name] = weights.identify(name, None, deployment.hub_token, login)
    if loaded and (in_memory := loaded.dispatcher.pool.deployment.weights):
        found[model] = in_memory
    elif weights.is_hub_name(model) and before.get("revision"):
        found[model] = before["revision"]
    else:
        found[model] = engine.runtime.identify(deployment) or found.get(model)
    unseen = [name for name in (model, *sorted(names)) if not found.get(name)]
    if is_check and model in unseen and before.get("revision"):
        log.info("%s can't be found from here. It is taken to be unchanged, which a run will check.", model)
        found[model] = before["revision"]
        names |= before.get("files", {}).keys()
    # An outage of the Hub must not make an adapter or a tokenizer look changed.
    files = {name: found.get(name) or before.get("files", {}).get(name) or engine.revision for name in sorted(names)}
    deployment = dataclasses.replace(deployment, weights=found[model] or engine.revision)
    return ModelIdentity(deployment, {name: one for name, one in files.items() if one}, hashes, unseen, stamps)


def local_stamps(engine: Servable) -> str:
    """Stamp those of the engine's files that are on this worker."""
    names = {str(engine.model), *engine.further_models(), *filter(is_file_or_model, words_of_options(engine))}
    stamps = []
    for path in sorted(map(normalise, filter(_is_path, names))) if engine.runtime.shares_files else ():
        below = (os.path.join(folder, name) for folder, _, files in os.walk(path, followlinks=True) for name in files)
        for file in (path, *sorted(file for file in below if is_needed(os.path.relpath(file, path)))):
            if os.path.isfile(file):
                found = os.stat(file)
                stamps.append((file, found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns))
    return short_hash(stamps)


def words_of_options(engine: Servable) -> set[str]:
    options = [value for name, value in engine.identity().items() if name not in ("kind", "model")]
    return set(_WORDS.findall(repr(options)))


def is_file_or_model(word: str) -> bool:
    """Other folders, such as one to download to, say nothing about the answers, and may be huge."""
    path = os.path.expanduser(word)
    return os.path.isfile(path) or any(os.path.isfile(os.path.join(path, name)) for name in _MODEL_FILES)


def _named_in_options(deployment: Deployment) -> set[str]:
    """Return the words in the engine's options that name a file or a model, such as a chat template or a draft."""
    runtime = deployment.engine.runtime
    words = words_of_options(deployment.engine) - set(deployment.engine.further_models())
    named = {word for word in words if "://" in word or (_HUB_NAME.fullmatch(word) and weights.is_hub_name(word))}
    if runtime.shares_files:
        return named | set(filter(is_file_or_model, words))
    paths = {word for word in words if word.startswith(("/", "~"))}
    files = {path for path in paths if os.path.splitext(path)[1]}
    signs = runtime.hash_files(
        deployment, [f"{path}/{name}" for path in sorted(paths - files) for name in _MODEL_FILES]
    )
    return named | files | {sign.rpartition("/")[0] for sign, found in signs.items() if found}


def _is_path(name: str) -> bool:
    return not weights.is_hub_name(name) and ("://" not in name or name.startswith("file://"))
