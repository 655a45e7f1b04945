"""Reads an ``http(s)`` address that a row names, within limits, and from no private host that the job doesn't allow."""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.prompts.images import MAX_FILE_BYTES
from airflow_llm_provider.threads import off_loop

_MOST_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Azure's platform answers every machine at this address, though it lies in a public range.
_AZURE_PLATFORM = ipaddress.ip_address("168.63.129.16")


def is_web_address(address: str) -> bool:
    return address[:8].lower().startswith(("http://", "https://"))


def shown(address: str) -> str:
    """Return an address without its login and its query, which may be secrets."""
    return re.sub(r"(?<=//)[^/]*@", "", re.split(r"[?#]", address)[0])[:300] if "://" in address else address[:300]


def is_public(host: str) -> bool:
    """Say whether an IP address is one of the public internet. One of IPv6 may hold one of IPv4, which then decides."""
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    is_special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
    return address.is_global and not is_special and address != _AZURE_PLATFORM


async def read_from_web(address: str, allowed: Sequence[str], seconds: float, *, etag_will_do: bool = False) -> bytes:
    """Return the content, or raise ``RowFailed``.

    :param etag_will_do: Return the ETag in place of the content, if the server gives one that stands for every byte.
    """
    import aiohttp  # It is slow to import, and a Dag file needn't.

    name = shown(address)
    try:
        async with asyncio.timeout(seconds):
            url = _parsed(address)
            for _ in range(_MOST_REDIRECTS + 1):
                resolver: Any = await _Checked.of(url, allowed, name)
                async with (
                    aiohttp.ClientSession(connector=aiohttp.TCPConnector(resolver=resolver)) as session,
                    session.get(url, allow_redirects=False) as reply,
                ):
                    if reply.status not in (301, 302, 303, 307, 308) or "Location" not in reply.headers:
                        return await _content(reply, name, etag_will_do=etag_will_do)
                    url = url.join(_parsed(reply.headers["Location"]))
    except TimeoutError:
        raise RowFailed("timeout", f"{name} didn't arrive in {seconds:g} s.") from None
    except aiohttp.ClientConnectorCertificateError as error:
        raise RowFailed("unavailable", f"{name} has no trusted certificate: {error.certificate_error}") from None
    except ValueError:
        raise RowFailed("invalid_input", f"{name} is no valid address, or leads to one that isn't.") from None
    except (aiohttp.ClientError, OSError) as error:  # The text of aiohttp's errors may hold the whole address.
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise RowFailed("unavailable", f"{name} can't be fetched: {reason}.") from None
    raise RowFailed("invalid_input", f"{name} redirects more than {_MOST_REDIRECTS} times.")


def _parsed(address: str) -> Any:
    """An address that needs no quoting is sent as it is written, since a signature may cover its spelling."""
    from yarl import URL

    return URL(address, encoded=bool(re.fullmatch("[!-~]+", address)))


async def _content(reply: Any, name: str, *, etag_will_do: bool) -> bytes:
    if reply.status != 200:
        is_transient = reply.status in (408, 429) or reply.status >= 500
        raise RowFailed("unavailable" if is_transient else "invalid_input", f"{name} gave the status {reply.status}.")
    if etag_will_do and (etag := reply.headers.get("ETag")) and not etag.startswith("W/"):
        return ascii((reply.url.path, etag)).encode()  # An ETag tells apart only the versions of one file.
    data = bytearray()
    async for piece in reply.content.iter_any():
        data += piece
        if max(len(data), reply.content_length or 0) > MAX_FILE_BYTES:
            raise RowFailed("too_long", f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB.")
    return bytes(data)


class _Checked:
    """A resolver that gives only the IP addresses that were checked, since a name may change its own at any time."""

    def __init__(self, found: list[Any]) -> None:
        self._found = found

    @classmethod
    async def of(cls, url: Any, allowed: Sequence[str], name: str) -> "_Checked":
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ValueError(name)
        found = await off_loop(socket.getaddrinfo, url.raw_host, url.port, type=socket.SOCK_STREAM)
        if not (_is_allowed(url, allowed) or all(is_public(str(place[0])) for *_, place in found)):
            raise RowFailed(
                "invalid_input",
                f"{name} leads to a private address, at {url.origin()}. To allow that, add it to allowed_addresses.",
            )
        return cls(found)

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[dict[str, Any]]:
        same = {"hostname": host, "port": port, "flags": socket.AI_NUMERICHOST}
        return [{**same, "host": place[0], "family": kind, "proto": proto} for kind, _, proto, _, place in self._found]


def _is_allowed(url: Any, allowed: Sequence[str]) -> bool:
    """Say whether a prefix covers the URL. It must end where a name does: ``http://a`` doesn't cover ``http://ab``."""
    if ".." in re.split(r"[/\\;]", unquote(url.path)):  # A server may take this for a step out of the prefix.
        return False
    text = f"{url.origin()}{url.raw_path}/"
    for prefix in (str(_parsed(each)) for each in allowed if is_web_address(each)):
        ends = "/" if "/" in prefix.partition("://")[2] else "/:"
        if text.startswith(prefix) and (prefix.endswith("/") or text[len(prefix)] in ends):
            return True
    return False
