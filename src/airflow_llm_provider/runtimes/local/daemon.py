"""The Docker daemon of the engine's machine, reached with the ``docker`` program. Everything here blocks."""

import base64
import contextlib
import json
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.local.state import HOST

log = logging.getLogger(__name__)

_LEAD_TO_IT = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")


class Daemon:
    """Making one refuses a daemon that is missing, or that is on another machine."""

    def __init__(self, machine: str) -> None:
        if not (program := shutil.which("docker")):
            raise InvalidJob(f"There is no docker program on {machine}. Install it there, or use Process(venv=...).")
        self.program, self._machine = program, machine
        self._address = self._run("context", "inspect", "--format", "{{.Endpoints.docker.Host}}").stdout.strip()
        if (host := urlsplit(self._address).hostname) not in (None, "localhost", HOST, "::1"):
            raise InvalidJob(
                f"Docker on {machine} leads to a daemon on {host}, whose loopback and devices are its own. "
                "Use runtime=SSH(...) to run the engine there."
            )
        if (answer := self._run("version")).returncode:
            raise EngineError(
                f"No Docker daemon answers on {machine}: {answer.stderr.strip()} Start it, or set DOCKER_HOST, and "
                "let this user open its socket. A worker that is a container needs /var/run/docker.sock mounted."
            )
        #: The container in which we run ourselves, if it is one of this daemon's.
        self.own_container: Any = None
        # Docker mounts /etc/hostname from a folder that is named after the container.
        with contextlib.suppress(FileNotFoundError):
            if own := re.search(rb"/([0-9a-f]{64})/hostname /etc/hostname ", Path("/proc/self/mountinfo").read_bytes()):
                self.own_container = self._inspect("container", own[1].decode())

    def has_private_network(self) -> bool:
        """Say whether an engine's container would be on this machine's bridges alone."""
        if not self.own_container:
            return True
        networks = self.own_container["NetworkSettings"]["Networks"]
        return {self._inspect("network", name)["Driver"] for name in networks} in ({"bridge"}, {"null"})

    def get_image(self, image: str, login: Mapping[str, str | None] | None) -> Any:
        """Describe the image, and pull it first if the daemon lacks it."""
        if found := self._inspect("image", image):
            return found
        log.info("Pulling the image %s.", image)
        with tempfile.TemporaryDirectory() as folder:
            if login:
                Path(folder, "config.json").write_text(json.dumps({"auths": _auths(image, login)}))
            command = [self.program, *(["--config", folder, "--host", self._address] if login else []), "pull"]
            said = ""
            with subprocess.Popen([*command, "--", image], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pull:
                for line in pull.stdout or ():
                    if (said := line.decode(errors="replace").strip()).endswith("Pull complete"):
                        log.info("Pulled the layer %s.", said.partition(":")[0])
        if found := self._inspect("image", image):
            return found
        raise EngineError(
            f"The image {image} is not on {self._machine}, and can't be pulled: {said.rstrip('.')}. "
            "Check its name and tag. A private registry needs docker_conn_id, with a login that may read it."
        )

    def has_container(self, name: str) -> bool:
        return bool(self._inspect("container", name))

    def removal(self, container: str) -> list[str]:
        """Return the command that removes a container from this daemon, even for a task that knows of another."""
        ours = [f"{name}={os.environ[name]}" for name in _LEAD_TO_IT if name in os.environ]
        unset = [word for name in _LEAD_TO_IT for word in ("-u", name)]
        # Docker refuses while the container is removing itself.
        patiently = ["sh", "-c", 'for _ in 1 2 3 4 5; do "$@" && exit; sleep 0.3; done; exit 1', "sh"]
        return [*patiently, "env", *unset, *ours, self.program, "rm", "--force", "--volumes", container]

    def _inspect(self, kind: str, name: str) -> Any:
        found = self._run(kind, "inspect", "--", name)
        return None if found.returncode else json.loads(found.stdout)[0]

    def _run(self, *words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([self.program, *words], stdin=subprocess.DEVNULL, capture_output=True, text=True)


def _auths(image: str, login: Mapping[str, str | None]) -> dict[str, dict[str, str]]:
    """Write a login as Docker's configuration has it, for the image's own registry alone."""
    first = image.partition("/")[0] if "/" in image else ""
    registry = first if "." in first or ":" in first or first == "localhost" else "docker.io"
    if login["host"] and _site(login["host"]) != _site(registry):
        raise InvalidJob(
            f"The Connection {login['conn_id']!r} is for {_site(login['host'])}, so its password isn't sent to "
            f"{registry}, where {image} is. Start the image's name with its registry, or use another Connection."
        )
    name = "https://index.docker.io/v1/" if _site(registry) == "docker.io" else registry
    return {name: {"auth": base64.b64encode(f"{login['login']}:{login['password']}".encode()).decode()}}


def _site(address: str) -> str:
    host = urlsplit(address if "//" in address else f"//{address}").hostname or ""
    return "docker.io" if host.endswith((".docker.io", ".docker.com")) else host
