"""What the nodes of one place do together before their engines start."""

import asyncio
import itertools
import logging
import random
from collections.abc import Sequence
from typing import Any

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes.far.node import Node
from airflow_llm_provider.runtimes.far.place import Place
from airflow_llm_provider.threads import all_of

log = logging.getLogger(__name__)

# A cluster may take some seconds to apply a NetworkPolicy that admits a new pod.
_KNOCKING_SECONDS = 20


async def introduce(place: Place) -> list[Any]:
    """Return each node's ``address`` and ``variables``, once each has reached all the others.

    An engine whose nodes can't reach each other says nothing, and holds its devices until its time is up.
    """
    nodes = place.nodes
    peers = [nodes[1], *[nodes[0]] * (len(nodes) - 1)]
    doors = await all_of(
        *(node.call("open_door", peer=peer.whereabouts.address) for node, peer in zip(nodes, peers, strict=True))
    )

    async def knock(node: Node, other: Node) -> None:
        address, port = (doors[nodes.index(other)][key] for key in ("address", "port"))
        if not await node.call("knock", address=address, port=port, seconds=_KNOCKING_SECONDS):
            raise EngineError(
                f"The engine's node on {node.name} can't reach the one on {other.name}, at {address} and port {port}. "
                "Let the nodes connect to each other on every TCP port. If they share another network, name its "
                "interface with GLOO_SOCKET_IFNAME in the runtime's env."
            )

    await all_of(*itertools.starmap(knock, itertools.permutations(nodes, 2)))
    doors_of = zip(nodes, doors, strict=True)
    await all_of(*(place.site.refuse_open(node.whereabouts, door["address"], door["port"]) for node, door in doors_of))
    await all_of(*(node.call("close_door") for node in nodes))
    log.info("The nodes reach each other at %s.", " and ".join(door["address"] for door in doors))
    return doors


async def lease_together(nodes: Sequence[Node]) -> list[Any]:
    """Lease devices on all the nodes. None are kept while another node's are waited for, which could take hours."""
    asking = {node: asyncio.create_task(node.call("lease")) for node in nodes}
    try:
        while True:
            await asyncio.wait(asking.values(), return_when=asyncio.FIRST_COMPLETED)
            # Two tasks that each have a part must not give up at the same moment.
            _, waiting = await asyncio.wait(asking.values(), timeout=random.uniform(1, 3))
            granted = {node: task.result() for node, task in asking.items() if task.done()}
            if not waiting:
                return list(granted.values())
            busy = " and ".join(node.name for node in nodes if node not in granted)
            log.info("Giving the other nodes' devices back until there are some on %s.", busy)
            await all_of(*(node.call("release") for node in granted))
            await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            asking |= {node: asyncio.create_task(node.call("lease")) for node in granted}
    finally:
        for task in asking.values():
            task.cancel()
        await asyncio.gather(*asking.values(), return_exceptions=True)
