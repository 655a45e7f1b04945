"""Finds the API server and signs in to it. A Connection is read as Airflow's Kubernetes provider reads it."""

import contextlib
import os
import ssl
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from airflow_llm_provider.errors import InvalidJob, needs_extra
from airflow_llm_provider.runtimes.far.site import Unreachable
from airflow_llm_provider.runtimes.kubernetes.proxy import proxy_for
from airflow_llm_provider.types import Login

with needs_extra("kubernetes", "The Kubernetes runtime"):
    from kubernetes import client, config

_LOADING = threading.Lock()
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Credentials:
    server: str
    namespace: str
    #: What aiohttp takes for each request.
    options: dict[str, Any] = field(repr=False)


def sign_in(login: Login | None) -> Credentials:
    """Read the configuration afresh, which runs its exec plugin again if it has one. This blocks."""
    who = f"The Connection {login.conn_id!r}" if login else "The worker's own configuration for Kubernetes"
    if login and login.conn_type not in ("kubernetes", "generic", "", None):
        raise InvalidJob(f"{who} has the type {login.conn_type!r}, and needs the type 'kubernetes'.")
    given = login.extra if login else {}
    extra = {key.removeprefix("extra__kubernetes__"): value for key, value in given.items() if _is_set(value)}
    if len(ways := sorted(extra.keys() & {"in_cluster", "kube_config", "kube_config_path"})) > 1:
        raise InvalidJob(f"{who} sets both {ways[0]} and {ways[1]}. Keep one.")
    settings = client.Configuration()
    # The client writes keys to files, which it would remove only at an orderly exit, and shares among threads.
    with _LOADING, tempfile.TemporaryDirectory() as folder:
        try:
            namespace, proxy = _load(extra, settings, folder)
            tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
            if settings.cert_file:
                tls.load_cert_chain(settings.cert_file, settings.key_file)
        except (config.ConfigException, OSError, yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
            # A parser's message quotes the text, which holds keys.
            said = error if isinstance(error, config.ConfigException | OSError) else "it isn't a kubeconfig"
            raise InvalidJob(
                f"{who} can't be used: {str(said).rstrip('.')}. Give the runtime a kubernetes_conn_id, whose extra has "
                "one of kube_config, kube_config_path and in_cluster."
            ) from None
    # Clusters' own authorities seldom meet what Python 3.13 began to demand.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if extra.get("disable_verify_ssl") or not settings.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    options = {
        "ssl": tls,
        "headers": {way["key"]: way["value"] for way in settings.auth_settings().values()},
        "proxy": proxy or proxy_for(settings.host),
        "server_hostname": getattr(settings, "tls_server_name", None),
    }
    return Credentials(settings.host, extra.get("namespace") or namespace or "default", options)


def _is_set(value: object) -> bool:
    return bool(value) and str(value).lower() != "false"


def _load(extra: dict[str, Any], settings: Any, folder: str) -> tuple[str | None, str | None]:
    """Fill the settings in, and return the namespace and the kubeconfig's own proxy."""
    path, text, context = extra.get("kube_config_path"), extra.get("kube_config"), extra.get("cluster_context")
    if extra.get("in_cluster") or not (path or text):
        with contextlib.nullcontext() if extra.get("in_cluster") else contextlib.suppress(config.ConfigException):
            config.load_incluster_config(settings)
            return _OWN_NAMESPACE.read_text().strip(), None
    if text:
        source = text if isinstance(text, dict) else yaml.safe_load(text)
        loader = config.kube_config.KubeConfigLoader(source, context, temp_file_path=folder)
    else:
        merged = config.kube_config.KubeConfigMerger(path or os.environ.get("KUBECONFIG") or "~/.kube/config").config
        if merged is None:
            raise config.ConfigException(f"there is no kubeconfig at {path or 'KUBECONFIG or ~/.kube/config'}")
        loader = config.kube_config.KubeConfigLoader(merged, context, config_base_path=None, temp_file_path=folder)
    loader.load_and_set(settings)
    settings.refresh_api_key_hook = None
    # The client only logs a plugin's failure, and goes on without credentials.
    if "exec" in (loader._user or ()) and not (settings.auth_settings() or settings.cert_file):
        raise Unreachable(
            f"The kubeconfig's exec plugin, {loader._user['exec']['command']}, gave no credentials. "
            "Check that it works on this worker."
        )
    return loader.current_context["context"].get("namespace"), loader._cluster.safe_get("proxy-url")
