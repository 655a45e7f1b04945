"""Gets tokens from Microsoft Entra ID, for a server whose Connection describes a service principal."""

import logging

from airflow_llm_provider.errors import EngineRefused, InvalidJob, RowFailed, needs_extra
from airflow_llm_provider.types import Login

_AZURE_ML = "https://ml.azure.com/.default"
_AZURE_OPENAI = "https://cognitiveservices.azure.com/.default"
# The SDK logs each request at INFO.
_requests_log = logging.getLogger(f"{__name__}.requests")
_requests_log.setLevel(logging.WARNING)


def new_token(login: Login, kind: str, proxy: str | None) -> str:
    """Get a token for an engine of this kind. A credential would give its cached one, so each call makes its own."""
    with needs_extra("azure", f"The tenant_id of the Connection {login.conn_id!r}"):
        from azure.core.exceptions import AzureError
        from azure.identity import ClientSecretCredential

    tenant, client = login.extra["tenant_id"], login.extra.get("client_id") or login.login
    options = {"logger": _requests_log, "proxies": proxy and {"https": proxy}, "use_env_settings": False}
    options |= login.extra.get("client_secret_auth_config", {})
    try:
        credential = ClientSecretCredential(tenant, client or "", login.password or "", **options)
    except ValueError as error:
        raise InvalidJob(
            f"The Connection {login.conn_id!r} has a tenant_id, so it needs a client_id in its extra too, and the "
            f"client's secret as its password ({error})."
        ) from None
    try:
        with credential:
            scope = login.extra.get("scope") or (_AZURE_ML if kind == "azureml" else _AZURE_OPENAI)
            return credential.get_token(scope).token
    except AzureError as error:
        said = f"Microsoft Entra ID gave no token for the Connection {login.conn_id!r}: {error}"
        if "AADSTS" in str(error):  # Its own refusals have such a code, and an outage has none.
            raise EngineRefused(f"{said} Check the tenant_id, the client_id and the password.") from None
        raise RowFailed("unavailable", said) from None
