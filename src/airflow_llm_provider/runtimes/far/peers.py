"""On a node: finds the address at which its replica's other nodes reach it, and tests that before any engine starts."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.threads import off_loop

_SIOCGIFADDR = 0x8915


class Door:
    """A port that accepts connections and serves nothing. Like the engines' own, it is chosen at random."""

    async def open(self, peer: str) -> dict[str, Any]:
        """Listen on the interface that leads to this other node, or on the one that GLOO_SOCKET_IFNAME names."""
        interfaces, named = [*_interfaces()], os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        if named:
            address = next((address for name, address in interfaces if name == named), None)
        else:
            address = await off_loop(_source_for, peer)
        if not address:
            raise InvalidJob(
                f"{socket.gethostname()} has no address {f'on {named}' if named else f'that leads to {peer}'}. Set "
                "GLOO_SOCKET_IFNAME in the runtime's env to the network interface that the nodes share."
            )
        self._server = await asyncio.start_server(lambda _, writer: writer.close(), address, 0)
        interface = next((name for name, own in interfaces if own == address), None)
        # NCCL takes a name without the sign for the beginning of any.
        ours = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface and f"={interface}"}
        variables = {name: os.environ.get(name, value) for name, value in ours.items()}
        return {"address": address, "port": self._server.sockets[0].getsockname()[1], "variables": variables}

    async def knock(self, address: str, port: int, seconds: float) -> bool:
        """Say whether another node's door opens within this time."""
        deadline = time.monotonic() + seconds
        while not (opened := await opens(address, port)) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        return opened

    def close(self) -> None:
        self._server.close()


async def opens(address: str, port: int) -> bool:
    # On Python 3.10, asyncio has a TimeoutError of its own.
    with contextlib.suppress(OSError, asyncio.exceptions.TimeoutError):
        _, writer = await asyncio.wait_for(asyncio.open_connection(address, port), 2)
        writer.close()
        return True
    return False


def _source_for(peer: str) -> str | None:
    """Ask the kernel which of our addresses it would use. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None


def _interfaces() -> Iterator[tuple[str, str]]:
    """List the network interfaces with their addresses, IPv4 first."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                yield name, socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24])
    with contextlib.suppress(FileNotFoundError):
        for address, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if not address.startswith("fe80"):
                yield name, socket.inet_ntop(socket.AF_INET6, bytes.fromhex(address))
