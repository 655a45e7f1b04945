"""Finds out which weights a model's name stands for today."""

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


def identify(model: str, revision: str | None, hub_token: str | None, store_login: Login | None) -> str | None:
    """Return the commit of a model on the Hub, or a digest of its ETags in object storage. A path has neither."""
    if is_stored(model):
        return stored.digest(stored.StoredModel(model, store_login).files())
    if store_login:
        raise InvalidJob(f"model_conn_id is for a model at s3://, gs:// or azure://, not {model}. Leave it out.")
    return (_commit(model, revision, hub_token) or revision) if is_hub_name(model) else None


def _commit(model: str, revision: str | None, token: str | None) -> str | None:
    import huggingface_hub

    try:
        return huggingface_hub.model_info(model, revision=revision, token=token, timeout=10).sha
    except Exception as error:  # Whatever the Hub says, the engine may still find the model, in its cache or elsewhere.
        reason = str(error).strip().partition("\n")[0]
    try:
        cached = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:
        cached = None
    if isinstance(cached, str):
        return Path(cached).parent.name
    log.info("The Hub gave no commit for %s (%s), and this worker has no copy of it.", model, reason)
    return None
