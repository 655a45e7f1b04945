"""This store is Google Cloud Storage. A Connection is read as Airflow's Google provider reads it."""

import json
import os
from datetime import timedelta
from typing import Any
from urllib.parse import quote

import google.api_core.exceptions
import google.auth
import google.auth.credentials
import google.auth.impersonated_credentials
import google.auth.transport.requests
import google.cloud.storage
import google.oauth2.service_account
import requests
import smart_open.gcs
from google.auth.exceptions import GoogleAuthError, TransportError
from urllib3.exceptions import HTTPError

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.storage import base
from airflow_llm_provider.storage.base import Entry, ObjectStore, SignedUrl
from airflow_llm_provider.storage.faults import Fault
from airflow_llm_provider.storage.uploads import for_uploads
from airflow_llm_provider.storage.urls import Location
from airflow_llm_provider.types import Login

try:
    from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
except ImportError:  # Airflow 3.1.0 pins version 2, which has them elsewhere.
    from google.resumable_media import DataCorruption, InvalidResponse

_ONE_TRY: dict[str, Any] = {"timeout": (base.CONNECT_TIMEOUT, base.READ_TIMEOUT), "retry": None}
_KEYS = ("key_path", "keyfile_dict", "credential_config_file", "is_anonymous")


class GCS(ObjectStore):
    """An object's generation serves as its version, since its ETag also changes with the metadata."""

    def __init__(self, login: Login | None) -> None:
        extra = base.extras(login, ("google_cloud_platform",), ("key_secret_name", "idp_issuer_url"))
        if len(given := [name for name in _KEYS if extra.get(name)]) > 1:
            raise base.refusal(login, f"sets both {given[0]!r} and {given[1]!r}: keep one")
        try:
            credentials = google_credentials(extra)
        except (GoogleAuthError, OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error.args[0])
            raise base.refusal(login, f"gives no usable Google credentials: {cause}") from None
        self._credentials, self._login, self._extra = credentials, login, extra
        endpoint = {"api_endpoint": extra["endpoint_url"]} if "endpoint_url" in extra else None
        # Objects belong to no project, and None would send the client looking for one.
        self._client = google.cloud.storage.Client(extra.get("project", "-"), credentials, client_options=endpoint)
        # This cache only labels traces, and fills itself with requests that need a further permission.
        self._client._bucket_metadata_cache = None
        for_uploads(self._client._http)

    def _blob(self, location: Location) -> Any:
        return self._client.bucket(location.bucket).blob(location.key)

    def stat(self, location: Location) -> Entry | None:
        blob = self._blob(location)
        blob.reload(**_ONE_TRY)
        return Entry.of(location, location.key, blob.size, blob.generation)

    def page(self, location: Location, prefix: str, token: str | None) -> tuple[list[Entry], str | None]:
        blobs = self._client.list_blobs(
            location.bucket, prefix=prefix, page_token=token, page_size=base.PAGE_SIZE, **_ONE_TRY
        )
        entries = [Entry.of(location, blob.name, blob.size, blob.generation) for blob in next(blobs.pages)]
        return entries, blobs.next_page_token

    def get(self, location: Location, span: range | None = None, version: str | None = None) -> bytes:
        blob = self._blob(location)
        part = {"start": span.start, "end": span.stop - 1, "if_generation_match": version} if span else {}
        return bytes(blob.download_as_bytes(raw_download=True, checksum=None, **part, **_ONE_TRY))

    def sign(self, location: Location, version: str, seconds: int) -> SignedUrl:
        credentials, signer = self._credentials, {}
        endpoint = self._client._connection.API_BASE_URL
        # Without this header, an object that is stored compressed would be unpacked on its way.
        headers = {"Accept-Encoding": "gzip"}
        if isinstance(credentials, google.auth.credentials.AnonymousCredentials):
            path = f"b/{location.bucket}/o/{quote(location.key, safe='')}"
            return SignedUrl(f"{endpoint}/download/storage/v1/{path}?alt=media&generation={version}", headers)
        if not isinstance(credentials, google.auth.credentials.Signing):  # Without a key of ours, IAM signs.
            if not credentials.valid:
                credentials.refresh(google.auth.transport.requests.Request())
            if not (account := getattr(credentials, "service_account_email", None)):
                raise InvalidJob(
                    f"A URL for {location.url} can only be signed by a service account. Give model_conn_id a "
                    "Connection with a key, or with impersonation_chain."
                )
            signer = {"service_account_email": account, "access_token": credentials.token}
        try:
            url = self._blob(location).generate_signed_url(
                timedelta(seconds=seconds), endpoint, version="v4", generation=version, **signer
            )
        except TransportError as error:
            if "PERMISSION_DENIED" not in str(error):
                raise
            raise InvalidJob(
                f"IAM won't sign a URL for {location.url}. Enable the IAM Credentials API, and give the service "
                "account the role Service Account Token Creator on itself."
            ) from error
        return SignedUrl(url, headers)

    def writer(self, location: Location, size: int) -> Any:
        return smart_open.gcs.open(location.bucket, location.key, "wb", client=self._client, blob_open_kwargs=_ONE_TRY)

    def delete(self, location: Location) -> None:
        self._blob(location).delete(**_ONE_TRY)

    def object_store(self, location: Location) -> tuple[str, dict[str, str]]:
        extra = self._extra
        if unknown := [name for name in ("impersonation_chain", "credential_config_file") if extra.get(name)]:
            raise base.refusal(self._login, f"sets {unknown[0]!r}, which deltalake can't use: give it a key instead")
        options = {"google_base_url": extra["endpoint_url"], "allow_http": "true"} if "endpoint_url" in extra else {}
        if isinstance(self._credentials, google.auth.credentials.AnonymousCredentials):
            options["google_skip_signature"] = "true"
        elif "key_path" in extra:
            options["google_service_account"] = extra["key_path"]
        elif "keyfile_dict" in extra:
            options["google_service_account_key"] = json.dumps(_key(extra["keyfile_dict"]))
        return location.url, options

    def classify(self, error: BaseException) -> Fault | None:
        if isinstance(error, google.api_core.exceptions.GoogleAPICallError):
            return Fault.of_status(error.code)
        if isinstance(error, InvalidResponse):
            return Fault.of_status(error.response.status_code)
        if isinstance(error, DataCorruption):
            return Fault.BUSY
        if isinstance(error, requests.RequestException | HTTPError | TransportError | ConnectionError):
            return Fault.UNREACHABLE
        if isinstance(error, GoogleAuthError):
            return Fault.BUSY if error.retryable else Fault.DENIED
        return None


def google_credentials(extra: dict[str, Any]) -> Any:
    if extra.get("is_anonymous") or (not extra and os.environ.get("STORAGE_EMULATOR_HOST")):
        return google.auth.credentials.AnonymousCredentials()
    scopes = _listed(extra.get("scope", "https://www.googleapis.com/auth/cloud-platform"))
    service_account = google.oauth2.service_account.Credentials
    if "key_path" in extra:
        credentials = service_account.from_service_account_file(extra["key_path"], scopes=scopes)
    elif "keyfile_dict" in extra:
        credentials = service_account.from_service_account_info(_key(extra["keyfile_dict"]), scopes=scopes)
    elif config := extra.get("credential_config_file"):
        if isinstance(config, str) and not config.lstrip().startswith("{"):
            credentials, _ = google.auth.load_credentials_from_file(config, scopes=scopes)
        else:
            credentials, _ = google.auth.load_credentials_from_dict(_mapping(config), scopes=scopes)
    else:
        credentials, _ = google.auth.default(scopes=scopes)
    if chain := _listed(extra.get("impersonation_chain", ())):
        credentials = google.auth.impersonated_credentials.Credentials(credentials, chain[-1], scopes, chain[:-1])
    return credentials.with_quota_project(extra["quota_project_id"]) if "quota_project_id" in extra else credentials


def _key(value: Any) -> dict[str, Any]:
    """A key pasted into Airflow's form often has its line breaks escaped twice."""
    key = _mapping(value)
    return key | {"private_key": key.get("private_key", "").replace("\\n", "\n")}


def _listed(value: Any) -> list[str]:
    return [item.strip() for item in (value.split(",") if isinstance(value, str) else value)]


def _mapping(value: Any) -> dict[str, Any]:
    return dict(json.loads(value) if isinstance(value, str) else value)
