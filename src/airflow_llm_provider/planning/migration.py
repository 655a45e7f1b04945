"""Lets what formats 1 and 2 stored go on, with nothing paid for again.

Those formats knew a folder's model by samples of its files, and knew nothing of the program that served it. Where all
that they did know is unchanged, their answers are taken to be this model's. From then on it is known in full.
"""

import hashlib
import logging
import os
import uuid
from pathlib import Path

import msgspec
from msgspec.structs import replace

from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.packs import Packs
from airflow_llm_provider.checkpoint.plan import (
    FORMAT_VERSION,
    READING_VERSION,
    RESULTS_VERSION,
    Formerly,
    Plan,
    short_hash,
)
from airflow_llm_provider.errors import NotFound
from airflow_llm_provider.models import weights
from airflow_llm_provider.models.hashing import is_needed
from airflow_llm_provider.planning.fingerprint import fingerprint, templates
from airflow_llm_provider.planning.identity import ModelIdentity, is_file_or_model, words_of_options
from airflow_llm_provider.planning.listing import wanted_columns
from airflow_llm_provider.planning.opened import OpenJob
from airflow_llm_provider.sources.base import Shard
from airflow_llm_provider.storage import Storage, join, normalise

log = logging.getLogger(__name__)

_SAMPLES, _SAMPLE_BYTES = 32, 32_768


def formerly(old: Plan | None, model: ModelIdentity) -> Formerly | None:
    """Say how the destination's results know this model, if they are its answers and know it less exactly."""
    now = model.entries
    if not old or (old.fingerprint["engine"], old.revision) != (now["engine"], model.deployment.engine.revision):
        return None
    if old.format_version < RESULTS_VERSION:
        is_same = old.weights in (None, _former_identity(model, model.deployment.model))
        return Formerly(old.weights, _former_digest(model, old.weights)) if is_same else None
    if old.fingerprint.get("files") != now.get("files"):
        return None
    if old.weights == now["revision"]:
        return old.formerly
    return (old.formerly or Formerly(None, old.model)) if old.weights is None else None


def former_cache(storage: Storage, url: str, model: ModelIdentity, *, claim: bool) -> tuple[str, str] | None:
    """Return the name and the key's digest of this model's answers in a cache of format 2, if it has any.

    Nothing says which program gave them, so they go to the first one that uses them, and to no other.
    """
    deployment, revision = model.deployment, _former_identity(model, model.deployment.model)
    engine, seen = deployment.engine, model.hashes if model.deployment.engine.runtime.shares_files else {}
    known: dict[str, object] = {"engine": engine.identity(), "weights": revision}
    if model.is_remote:
        known["addresses"] = sorted(engine.runtime.addresses(deployment))
    for name, identity in {deployment.model: revision, **model.files}.items() if not model.is_remote else ():
        if name not in model.hashes and (name not in model.unseen or weights.is_hub_name(name)):
            known[f"of {name}"] = None if name in model.unseen else identity
    if model.is_remote or model.unseen or len(seen) < len(model.hashes):
        known["revision"] = engine.revision
    name = short_hash([known, {f"{path}/{file}": one for path, files in seen.items() for file, one in files.items()}])
    if not any(pack.model == name for pack in Packs(storage, url, name).list()):
        return None
    own = msgspec.json.encode({"format_version": FORMAT_VERSION, "model": model.name_in_cache()})
    try:
        if storage.read(marker := join(url, f"{name}.owner")) != own:
            return None
    except NotFound:
        if claim:
            storage.write(marker, own)
    return name, _former_digest(model, revision)


def finished_plan(
    opened: OpenJob, inventory: Inventory, files: list[Shard], model: ModelIdentity, engine_stamp: str
) -> Plan | None:
    """Return a plan of format 1 as it is, if it is finished and this run has nothing to add or to change.

    That format found other rows or prompts in some files, so reading them again would look like a change.
    """
    job, old = opened.job, inventory.plan
    if not (old and old.reading < READING_VERSION and inventory.is_finished and old.parts) or job.csv or job.function:
        return None
    if {(file.name, file.stamp) for file in files} != {(shard.name, shard.stamp) for shard in old.shards}:
        return None
    if (old.wanted, old.prompt) != (wanted_columns(job), templates(job)):
        return None
    carried = ResultColumns(job, opened.mode(old.schema), old.schema).carried
    plan = replace(
        old,
        format_version=RESULTS_VERSION,
        id=uuid.uuid4().hex,
        engine_stamp=engine_stamp,
        fingerprint=fingerprint(job, model.entries, carried),
        formerly=formerly(old, model),
    )
    if inventory.pending(plan) or plan.sealed != old.sealed:
        return None
    log.info("%s was finished by an earlier release, and is left as it is.", job.folder)
    return plan


def _former_digest(model: ModelIdentity, revision: str | None) -> str:
    engine = model.deployment.engine
    names = {*engine.further_models(), *filter(is_file_or_model, words_of_options(engine))}
    further = [
        _former_identity(model, name)
        for name in sorted(names)
        if not model.is_remote and (engine.runtime.shares_files or weights.is_hub_name(name) or weights.is_stored(name))
    ]
    return short_hash([model.entries["engine"], revision, *further])


def _former_identity(model: ModelIdentity, name: str) -> str | None:
    is_model = name == model.deployment.model
    if model.is_remote or weights.is_hub_name(name) or weights.is_stored(name):
        return model.deployment.weights if is_model else None if name in model.unseen else model.files.get(name)
    if not (path := Path(normalise(name))).exists():
        return None
    digest = hashlib.sha256()
    for file in [path] if path.is_file() else sorted(path.iterdir()):
        if file.is_file() and is_needed(file.name):
            size = file.stat().st_size
            digest.update(f"{file.name}\0{size}\0".encode())
            with file.open("rb") as content:
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    digest.update(os.pread(content.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:40]
