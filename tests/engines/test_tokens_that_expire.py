"""The real azure-identity against a stand-in for Microsoft Entra ID, on loopback."""

import itertools
import ssl
import subprocess

import pytest
from aiohttp import web

from airflow_llm_provider.errors import EngineRefused
from airflow_llm_provider.types import Login
from tests.support.services import Service, error, serving

SECRET = "the-secret-of-the-client"


class Entra(Service):
    def __init__(self):
        self.scopes, self.app = [], web.Application()
        self.app.add_routes([web.get("/{path:.*}", self.about), web.post("/tenant/token", self.token)])

    async def about(self, request):
        here = f"{self.url}/tenant"
        return web.json_response({"issuer": here, "authorization_endpoint": here, "token_endpoint": f"{here}/token"})

    async def token(self, request):
        form = await request.post()
        if (form["client_id"], form["client_secret"]) != ("app", SECRET):
            said = {"error": "invalid_client", "error_description": "AADSTS7000215: Invalid client secret provided."}
            return web.json_response(said, status=401)
        self.scopes.append(form["scope"])
        return web.json_response({"access_token": f"token-{len(self.scopes)}", "expires_in": 3600})


@pytest.fixture
def entra(tmp_path):
    made = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=entra"
    made += " -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(made.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with Entra().running(tls) as it:
        own = {"authority": it.url, "disable_instance_discovery": True, "connection_verify": str(tmp_path / "cert.pem")}
        it.extra = {"tenant_id": "tenant", "client_id": "app", "client_secret_auth_config": own}
        yield it


def run(bench, service, password=SECRET, extra=()):
    engine = {"kind": "azureml", "body": {"prompt": "${prompt}"}, "response_path": "text"}
    login = Login(conn_id="llm", host=service.url, password=password, extra=dict(extra))
    return bench.run({"llm": login}, engine=service.engine(conn_id="llm") | engine, mode="completion", max_attempts=1)


def test_a_token_that_expires_is_renewed_once_for_all_that_is_in_flight(bench, entra):
    calls, seen = itertools.count(), set()

    def score(prompt, body, request):
        seen.add(key := request.headers["Authorization"])
        return error(401, "Expired") if next(calls) > 20 and key == "Bearer token-1" else {"text": prompt}

    prompts = bench.write(60)
    with serving(score) as service:
        run(bench, service, extra=entra.extra)
    assert [row["llm_response"] for row in bench.rows] == prompts
    assert entra.scopes == ["https://ml.azure.com/.default"] * 2
    assert seen == {"Bearer token-1", "Bearer token-2"}


def test_a_wrong_secret_and_a_token_that_the_server_never_takes_stop_the_run(bench, entra):
    bench.write(1)
    with serving(lambda *_: error(401, "No role")) as service:
        with pytest.raises(EngineRefused, match="AADSTS7000215"):
            run(bench, service, "not-the-secret", entra.extra)
        assert not service.bodies
        with pytest.raises(EngineRefused, match="No role"):
            run(bench, service, extra=entra.extra)


def test_a_pasted_token_that_expires_leaves_the_task_its_retries(bench):
    bench.write(1)
    with serving(lambda prompt, *_: {"text": "Hi"} if prompt == "Hello" else error(401, "Expired")) as service:
        with pytest.raises(EngineRefused) as refused:
            run(bench, service)
        assert refused.value.retryable
