"""Finds out which weights a model's name stands for today."""

import contextlib
import logging
import os
from pathlib import Path

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models import stored
from airflow_llm_provider.storage import normalise
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)


def is_hub_name(model: str) -> bool:
    return not (model.startswith(("/", ".", "~")) or ":/" in model or os.path.exists(model))


def is_stored(model: str) -> bool:
    """Whether the model is in object storage."""
    return not (is_hub_name(model) or os.path.isabs(normalise(model)))


def identify(
    model: str, revision: str | None, hub_token: str | None, store_login: Login | None, hub_cache: str | None = None
) -> str | None:
    """Return the commit of a model on the Hub, or a digest of its ETags in object storage. A path has neither.

    :param hub_cache: The folder in which the engine keeps the Hub's models, if that isn't the worker's usual one.
    """
    if is_stored(model):
        return stored.digest(stored.StoredModel(model, store_login).files())
    if store_login:
        raise InvalidJob(f"model_conn_id is for a model at s3://, gs:// or azure://, not {model}. Leave it out.")
    return (_commit(model, revision, hub_token, hub_cache) or revision) if is_hub_name(model) else None


def _commit(model: str, revision: str | None, token: str | None, cache: str | None) -> str | None:
    import huggingface_hub

    try:
        return huggingface_hub.model_info(model, revision=revision, token=token, timeout=10).sha
    except Exception as error:  # Whatever the Hub says, the engine may still find the model, in its cache or elsewhere.
        reason = str(error).strip().partition("\n")[0]
    with contextlib.suppress(OSError, ValueError):
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
            )
        ).name
    log.info("The Hub gave no commit for %s (%s), and this worker has no copy of it.", model, reason)
    return None
