"""A private Docker daemon in a network namespace of its own, a near-empty image, and a registry on loopback."""

import base64
import contextlib
import ctypes
import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import docker

from tests.support.jobs import wait_for
from tests.support.real import VENVS

CLONE_NEWNET = 0x40000000
#: The image is all but empty. These lend it the machine's programs, the interpreter and the checkout.
LENT = [
    f"{path}:{path}:ro"
    for path in dict.fromkeys(("/usr", sys.base_prefix, str(VENVS.parent), str((VENVS / "docker").resolve().parent)))
]


@contextlib.contextmanager
def own_network():
    """Until the block ends, this thread and all that it starts have only a loopback of their own."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        assert libc.unshare(CLONE_NEWNET) == 0, f"These tests need root: {os.strerror(ctypes.get_errno())}"
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNET) == 0


@contextlib.contextmanager
def private_daemon():
    """Yields its socket's path."""
    with tempfile.TemporaryDirectory(prefix="dockerd-") as folder, open(f"{folder}/log", "w") as log:
        socket = f"{folder}/docker.sock"
        settings = {
            "hosts": [f"unix://{socket}"],
            **{name: f"{folder}/{name}" for name in ("data-root", "exec-root", "pidfile", "deprecated-key-path")},
            **dict.fromkeys(("iptables", "ip6tables", "ip-masq"), False),
        }
        Path(folder, "daemon.json").write_text(json.dumps(settings))
        env = {"PATH": f"{VENVS}/docker/usr/sbin:{VENVS}/docker/usr/bin:{os.environ['PATH']}"}
        command = ["unshare", "--mount", VENVS / "docker/usr/sbin/dockerd", "--config-file", f"{folder}/daemon.json"]
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as daemon:

            def answers():
                assert daemon.poll() is None, Path(log.name).read_text()[-3000:]
                with contextlib.suppress(docker.errors.DockerException):
                    return docker.APIClient(f"unix://{socket}").ping()

            try:
                wait_for(answers, what="the daemon")
                yield socket
            finally:
                daemon.terminate()


def layer(files=()):
    """A root file system, as a tar archive, that is complete once `LENT` is mounted."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:

        def add(name, content=b"", **fields):
            member = tarfile.TarInfo(name).replace(mode=0o1777, deep=False)
            for field, value in {"size": len(content), **fields}.items():
                setattr(member, field, value)
            tar.addfile(member, io.BytesIO(content))

        for name in ("tmp", "etc", "root", "sbin"):
            add(name, type=tarfile.DIRTYPE)
        for name in ("bin", "lib", "lib64"):
            add(name, type=tarfile.SYMTYPE, linkname=f"usr/{name}")
        for name, text in {"etc/passwd": "root:x:0:0::/root:/bin/sh\n", **dict(files)}.items():
            add(name, text.encode())
    return archive.getvalue()


@contextlib.contextmanager
def registry(user, password, files=()):
    """Serves one image, to this login alone, and yields its name."""

    def described(blob, kind):
        digest = f"sha256:{hashlib.sha256(blob).hexdigest()}"
        pages[f"/v2/engine/blobs/{digest}"] = pages[f"/v2/engine/manifests/{digest}"] = blob
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(blob), "digest": digest}

    pages, tar = {"/v2/": b"{}"}, layer(files)
    root = {"type": "layers", "diff_ids": [described(tar, "")["digest"]]}
    config = json.dumps({"os": "linux", "architecture": "amd64", "config": {}, "rootfs": root}).encode()
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": described(config, "container.image.v1+json"),
        "layers": [described(gzip.compress(tar), "image.rootfs.diff.tar.gzip")],
    }
    pages["/v2/engine/manifests/1"] = json.dumps(manifest).encode()
    described(pages["/v2/engine/manifests/1"], "")
    secret = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = 401 if self.headers["Authorization"] != secret else 200 if self.path in pages else 404
            body = pages[self.path] if status == 200 else b""
            self.send_response(status)
            self.send_header("WWW-Authenticate", 'Basic realm="tests"')
            self.send_header("Content-Type", manifest["mediaType"])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:-1])
            if "/blobs/" in self.path:
                time.sleep(0.2)  # The daemon may report no progress for a layer that arrives all at once.
            self.wfile.write(body[-1:])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}/engine:1"
        finally:
            server.shutdown()
