"""This store is Azure Blob Storage. A Connection is read as Airflow's Microsoft Azure provider reads it."""

import logging
import os
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

import requests
import smart_open.azure
from azure.core import MatchConditions, exceptions
from azure.core.credentials import AzureSasCredential
from azure.identity import ClientSecretCredential, DefaultAzureCredential
from azure.storage.blob import BlobServiceClient, __version__, generate_blob_sas

from airflow_llm_provider.storage import base
from airflow_llm_provider.storage.base import Entry, ObjectStore, SignedUrl
from airflow_llm_provider.storage.faults import Fault
from airflow_llm_provider.storage.uploads import for_uploads
from airflow_llm_provider.storage.urls import Location
from airflow_llm_provider.types import Login

# smart-open gives every upload the same block ids, so two writers of one blob stay apart only within one block.
_BLOCK = 256 << 20
_PASSED_ON = ("proxies", "connection_verify", "api_version")
# Version 12.26, which Airflow 3.1.0 pins, doesn't know this option.
_AS_STORED: dict[str, Any] = {} if __version__.startswith("12.26.") else {"decompress": False}

# The SDK and smart-open log each request at INFO, which would bury a task's log.
_requests_log = logging.getLogger(f"{__name__}.requests")
for _noisy in (_requests_log, logging.getLogger("smart_open.azure")):
    _noisy.setLevel(logging.WARNING)


class Azure(ObjectStore):
    def __init__(self, login: Login | None, account: str) -> None:
        try:
            self._client = blob_service(login, account)
        except ValueError as error:
            raise base.refusal(login, f"can't be used for Azure Blob Storage: {error}") from None
        if account and account != self._client.account_name:
            raise base.refusal(login, f"is for the account {self._client.account_name!r}, and the URL for {account!r}")

    def stat(self, location: Location) -> Entry | None:
        blob = self._client.get_blob_client(location.bucket, location.key).get_blob_properties()
        return None if _is_folder(blob) else Entry.of(location, location.key, blob.size, blob.etag)

    def page(self, location: Location, prefix: str, token: str | None) -> tuple[list[Entry], str | None]:
        container = self._client.get_container_client(location.bucket)
        pages: Any = container.list_blobs(prefix or None, ["metadata"], results_per_page=base.PAGE_SIZE).by_page(token)
        entries = [Entry.of(location, blob.name, blob.size, blob.etag) for blob in next(pages) if not _is_folder(blob)]
        return entries, pages.continuation_token

    def get(self, location: Location, span: range | None = None, version: str | None = None) -> bytes:
        part: dict[str, Any] = {}
        if span:
            part = {"offset": span.start, "length": len(span)}
            part |= {"etag": f'"{version}"', "match_condition": MatchConditions.IfNotModified}
        blob = self._client.get_blob_client(location.bucket, location.key)
        return bytes(blob.download_blob(**_AS_STORED, **part).readall())

    def sign(self, location: Location, version: str, seconds: int) -> SignedUrl:
        credential, now = self._client.credential, datetime.now(UTC)
        start, expiry = now - timedelta(minutes=15), now + timedelta(seconds=seconds)
        key: dict[str, Any] = {}
        if hasattr(credential, "account_key"):
            key = {"account_key": credential.account_key}
        elif hasattr(credential, "get_token"):
            key = {"user_delegation_key": self._client.get_user_delegation_key(start, expiry)}
        if key:
            blob = (str(self._client.account_name), location.bucket, location.key)
            token = generate_blob_sas(*blob, permission="r", start=start, expiry=expiry, **key)
        else:  # A Connection's own SAS token can't sign another, so it is passed on. It may be in the URL already.
            token = getattr(credential, "signature", "").lstrip("?")
        url = self._client.get_blob_client(location.bucket, location.key).url
        return SignedUrl(f"{url}?{token}" if token else url, {"If-Match": f'"{version}"'})

    def writer(self, location: Location, size: int) -> Any:
        return smart_open.azure.open(location.bucket, location.key, "wb", client=self._client, min_part_size=_BLOCK)

    def delete(self, location: Location) -> None:
        self._client.get_blob_client(location.bucket, location.key).delete_blob()

    def object_store(self, location: Location) -> tuple[str, dict[str, str]]:
        credential, (endpoint, _, token) = self._client.credential, self._client.url.partition("?")
        options = {"azure_storage_account_name": str(self._client.account_name)}
        options |= {"azure_storage_endpoint": endpoint.rstrip("/"), "allow_http": "true"}
        if hasattr(credential, "account_key"):
            options["azure_storage_account_key"] = credential.account_key
        elif hasattr(credential, "get_token"):
            options["azure_storage_token"] = credential.get_token("https://storage.azure.com/.default").token
        else:
            options["azure_storage_sas_key"] = getattr(credential, "signature", token).lstrip("?")
        return f"az://{location.bucket}/{location.key}", options

    def classify(self, error: BaseException) -> Fault | None:
        if isinstance(error, exceptions.ServiceRequestError | exceptions.ServiceResponseError):
            return Fault.UNREACHABLE
        if isinstance(error, exceptions.ClientAuthenticationError):
            return Fault.DENIED
        if isinstance(error, exceptions.HttpResponseError):
            code = getattr(error, "error_code", None)
            if code == "ContainerNotFound":
                return Fault.NO_BUCKET
            # Another writer's commit discards our block. An error with no failing status is a body cut short.
            if code == "InvalidBlockList" or (error.status_code or 0) < 300:
                return Fault.BUSY
            return Fault.of_status(error.status_code)
        return Fault.OTHER if isinstance(error, exceptions.AzureError) else None


def _is_folder(blob: Any) -> bool:
    """With a hierarchical namespace, a folder is listed as an empty blob."""
    return any(key.lower() == "hdi_isfolder" and value == "true" for key, value in (blob.metadata or {}).items())


def blob_service(login: Login | None, account: str) -> BlobServiceClient:
    extra = base.extras(login, ("wasb", "adls"), ("certificate_path", "certificate_data", "credential"))
    settings = {
        "session": for_uploads(requests.Session()),
        "retry_total": 0,
        "connection_timeout": base.CONNECT_TIMEOUT,
        "read_timeout": base.READ_TIMEOUT,
        "logger": _requests_log,
        **{name: extra[name] for name in _PASSED_ON if name in extra},
    }
    secret = extra.get("connection_string") if login else os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    if secret:
        return BlobServiceClient.from_connection_string(secret, **settings)
    if login is None:
        if not (account := account or os.environ.get("AZURE_STORAGE_ACCOUNT", "")):
            raise ValueError("no account is named. Give a Connection, or set AZURE_STORAGE_ACCOUNT")
        credential = os.environ.get("AZURE_STORAGE_KEY") or DefaultAzureCredential()
        return BlobServiceClient(f"https://{account}.blob.core.windows.net", credential, **settings)
    if extra.get("sas_token", "").startswith(("https://", "http://")):
        return BlobServiceClient(extra["sas_token"], **settings)
    return BlobServiceClient(_account_url(login, extra, account), _credential(login, extra), **settings)


def _account_url(login: Login, extra: dict[str, Any], account: str) -> str:
    host: str = extra.get("account_url") or login.host or ""
    if "://" not in host and "." not in host:
        # A bare host is the account's name in an 'adls' Connection, and beside a service principal's id.
        own = None if "tenant_id" in extra else login.login
        if not (name := (host or own if login.conn_type == "adls" else own or host) or account):
            raise ValueError("it names no storage account")
        return f"https://{name}.blob.core.windows.net"
    url = urlsplit(host if "://" in host else f"https://{host}")
    port = f":{login.port}" if login.port and not url.port else ""
    return url._replace(netloc=url.netloc.replace(".dfs.", ".blob.") + port).geturl()


def _credential(login: Login, extra: dict[str, Any]) -> Any:
    if tenant := extra.get("tenant_id"):
        config = extra.get("client_secret_auth_config", {})
        return ClientSecretCredential(tenant, login.login or "", login.password or "", **config)
    if "shared_access_key" in extra:
        return extra["shared_access_key"]
    if "sas_token" in extra:
        return AzureSasCredential(extra["sas_token"])
    if key := login.password or extra.get("account_key"):
        return key
    identity: dict[str, Any] = {
        name: extra[name] for name in ("managed_identity_client_id", "workload_identity_tenant_id") if name in extra
    }
    if tenant := identity.get("workload_identity_tenant_id"):
        identity["additionally_allowed_tenants"] = [tenant]
    return DefaultAzureCredential(**identity)
