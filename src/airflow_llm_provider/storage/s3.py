"""This store is S3 or a compatible server. A Connection is read as Airflow's Amazon provider reads it."""

import re
from contextlib import closing
from typing import Any

import boto3
import botocore
import botocore.config
import botocore.credentials
import botocore.exceptions
import botocore.session
import botocore.utils
import smart_open.s3
import urllib3.exceptions

from airflow_llm_provider.storage import base
from airflow_llm_provider.storage.base import Entry, ObjectStore, SignedUrl
from airflow_llm_provider.storage.faults import Fault
from airflow_llm_provider.storage.urls import Location
from airflow_llm_provider.types import Login

_MULTIPART_ABOVE = 64 << 20
_CODES = {
    "NoSuchBucket": Fault.NO_BUCKET,
    **dict.fromkeys(("ExpiredToken", "InvalidToken", "InvalidAccessKeyId"), Fault.DENIED),
    **dict.fromkeys(("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded"), Fault.FULL),
    **dict.fromkeys(("RequestTimeout", "SlowDown", "Throttling", "OperationAborted", "IncompleteBody"), Fault.BUSY),
}


class S3(ObjectStore):
    def __init__(self, login: Login | None) -> None:
        try:
            self._session, self._client = _connect(login)
        except (botocore.exceptions.BotoCoreError, TypeError, ValueError) as error:
            raise base.refusal(login, f"can't be used for S3: {error}") from error

    def stat(self, location: Location) -> Entry | None:
        head = self._client.head_object(Bucket=location.bucket, Key=location.key)
        return Entry.of(location, location.key, head["ContentLength"], head.get("ETag"))

    def page(self, location: Location, prefix: str, token: str | None) -> tuple[list[Entry], str | None]:
        after = {"ContinuationToken": token} if token else {}
        page = self._client.list_objects_v2(Bucket=location.bucket, Prefix=prefix, MaxKeys=base.PAGE_SIZE, **after)
        entries = [Entry.of(location, item["Key"], item["Size"], item.get("ETag")) for item in page.get("Contents", ())]
        return entries, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def get(self, location: Location, span: range | None = None, version: str | None = None) -> bytes:
        part = {"Range": f"bytes={span.start}-{span.stop - 1}", "IfMatch": f'"{version}"'} if span else {}
        with closing(self._client.get_object(Bucket=location.bucket, Key=location.key, **part)["Body"]) as body:
            return bytes(body.read())

    def sign(self, location: Location, version: str, seconds: int) -> SignedUrl:
        wanted = {"Bucket": location.bucket, "Key": location.key}
        return SignedUrl(
            self._client.generate_presigned_url("get_object", wanted, seconds), {"If-Match": f'"{version}"'}
        )

    def writer(self, location: Location, size: int) -> Any:
        parts = size > _MULTIPART_ABOVE
        return smart_open.s3.open(location.bucket, location.key, "wb", client=self._client, multipart_upload=parts)

    def delete(self, location: Location) -> None:
        self._client.delete_object(Bucket=location.bucket, Key=location.key)

    def object_store(self, location: Location) -> tuple[str, dict[str, str]]:
        about = self._client.meta
        options = {"aws_region": about.region_name.replace("aws-global", "us-east-1")}
        if not re.fullmatch(r"https://s3(\.[\w-]+)?\.amazonaws\.com", about.endpoint_url):
            options |= {"aws_endpoint_url": about.endpoint_url, "allow_http": "true"}
        if about.config.signature_version is botocore.UNSIGNED:
            return location.url, options | {"aws_skip_signature": "true"}
        key = self._session.get_credentials().get_frozen_credentials()
        options |= {"aws_access_key_id": key.access_key, "aws_secret_access_key": key.secret_key}
        return location.url, options | ({"aws_session_token": key.token} if key.token else {})

    def classify(self, error: BaseException) -> Fault | None:
        errors = botocore.exceptions
        if isinstance(error, errors.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return _CODES.get(error.response.get("Error", {}).get("Code")) or Fault.of_status(status)
        if isinstance(error, errors.ConnectionError | errors.HTTPClientError | urllib3.exceptions.HTTPError):
            return Fault.UNREACHABLE
        if isinstance(error, errors.IncompleteReadError | errors.FlexibleChecksumError):
            return Fault.BUSY
        if isinstance(error, errors.NoCredentialsError):
            return Fault.DENIED
        return Fault.OTHER if isinstance(error, errors.BotoCoreError) else None


def _connect(login: Login | None) -> tuple[Any, Any]:
    extra = base.extras(login, ("aws", "s3"), ("s3_config_file", "profile", "aws_iam_role", "aws_account_id", "host"))
    services = extra.get("service_config", {})
    endpoint = services.get("s3", {}).get("endpoint_url", extra.get("endpoint_url"))
    if login and login.host and not endpoint and not login.host.rstrip("/").endswith("amazonaws.com"):
        raise base.refusal(login, "has a host, which an 'aws' Connection doesn't use: set the extra 'endpoint_url'")
    settings = {
        "connect_timeout": base.CONNECT_TIMEOUT,
        "read_timeout": base.READ_TIMEOUT,
        "max_pool_connections": base.CONNECTIONS,
        "retries": {"total_max_attempts": 1, "mode": "standard"},
        # Otherwise boto3 signs URLs in the old way, which newer buckets and encrypted objects refuse.
        "signature_version": "s3v4",
        # Many compatible servers refuse the checksum trailers that boto3 adds by default.
        **({"request_checksum_calculation": "when_required"} if endpoint else {}),
        **extra.get("config_kwargs", {}),
    }
    if settings.get("signature_version") == "unsigned":
        settings["signature_version"] = botocore.UNSIGNED
    shared = {"config": botocore.config.Config(**settings), "verify": extra.get("verify")}
    session = boto3.Session(**_identity(login, extra))
    if login and "role_arn" in extra:
        sts = {"endpoint_url": services.get("sts", {}).get("endpoint_url"), **shared}
        session = _in_role(session, login, extra, sts)
    return session, session.client("s3", endpoint_url=endpoint, **shared)


def _identity(login: Login | None, extra: dict[str, Any]) -> dict[str, Any]:
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "region_name", "profile_name")
    given = {**extra.get("session_kwargs", {}), **extra}
    if login and login.login and login.password:
        given |= {"aws_access_key_id": login.login, "aws_secret_access_key": login.password}
    halves = [name in given for name in names[:2]]
    if not all(halves) and (any(halves) or (login and (login.login or login.password))):
        raise base.refusal(login, "has only half of an access key: it needs both the id and the secret")
    return {name: given.get(name) for name in names}


def _in_role(session: Any, login: Login, extra: dict[str, Any], sts: dict[str, Any]) -> Any:
    """Return a session whose credentials are renewed before they expire, however long the run."""
    method = extra.get("assume_role_method", "assume_role")
    token_file = extra.get("assume_role_with_web_identity_token_file")
    by_token = method == "assume_role_with_web_identity" and token_file
    if method != "assume_role" and not (by_token and extra.get("assume_role_with_web_identity_federation") == "file"):
        raise base.refusal(login, f"uses {method!r} in a way that is not supported")
    arguments = {
        "RoleSessionName": re.sub(r"[^\w+=,.@-]", "", f"Airflow_{login.conn_id}", flags=re.ASCII)[:64],
        **extra.get("assume_role_kwargs", {}),
        "RoleArn": extra["role_arn"],
    }
    if by_token:
        sts = {**sts, "config": sts["config"].merge(botocore.config.Config(signature_version=botocore.UNSIGNED))}
    client = session.client("sts", **sts)

    def assume() -> dict[str, str]:
        token = {"WebIdentityToken": botocore.utils.FileWebIdentityTokenLoader(token_file)()} if by_token else {}
        granted = getattr(client, method)(**arguments, **token)["Credentials"]
        return {
            "access_key": granted["AccessKeyId"],
            "secret_key": granted["SecretAccessKey"],
            "token": granted["SessionToken"],
            "expiry_time": granted["Expiration"].isoformat(),
        }

    inner = botocore.session.get_session()
    # botocore has no public way to give a session credentials that refresh; Airflow's own hook does the same.
    inner._credentials = botocore.credentials.DeferredRefreshableCredentials(assume, "sts-assume-role")
    return boto3.Session(botocore_session=inner, region_name=session.region_name)
