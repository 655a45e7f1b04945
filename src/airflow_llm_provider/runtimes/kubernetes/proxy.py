"""Chooses the proxy for the API server from the environment, by the rules of Go and so of ``kubectl``."""

import contextlib
import ipaddress
import os
from urllib.parse import urlsplit


def proxy_for(server: str) -> str | None:
    address = urlsplit(server)
    host, port = address.hostname or "", address.port or (443 if address.scheme == "https" else 80)
    exceptions = ["localhost", "127.0.0.0/8", "::1", *_variable("NO_PROXY").lower().split(",")]
    if not (proxy := _variable(f"{address.scheme.upper()}_PROXY")):
        return None
    if any(_covers(entry, host, port) for entry in map(str.strip, exceptions) if entry):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry is a range of addresses, or a host with its subdomains and perhaps a port. A dot leaves the host out."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    name = entry.removesuffix(f":{port}").strip("[]").removeprefix("*")
    return entry == "*" or host == name or host.endswith(name if name.startswith(".") else f".{name}")
