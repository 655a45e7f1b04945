"""How an engine is installed on its machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

#: What to do about an engine that other machines could reach.
CLOSE_IT = (
    "Run it with runtime=Docker() or SSH(runtime=Docker()), where it has a network of its own. If a firewall or a "
    "NetworkPolicy keeps other machines away from its ports, give the runtime trusted_network=True."
)
#: For a program, the entry point of its makers' image, which prepares the environment and then runs that program.
ENTRY_POINTS = {"text-generation-launcher": "/tgi-entrypoint.sh"}


@dataclass(frozen=True, kw_only=True)
class Installation:
    """A runtime's options, as plain values that can be sent to another machine."""

    venv: str | None = None
    #: A folder that is searched before PATH, where there is no venv.
    programs: str | None = None
    command: Sequence[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: Whether an engine may listen to other machines.
    trusted_network: bool = False
    #: Whether the engine is to be started in a container. A pod has an image too, but is a container already.
    in_docker: bool = False
    #: Whether a replica has other nodes, for which a container needs its machine's own network.
    has_peers: bool = False
    image: str | None = None
    volumes: Sequence[str] = ()
    shm_size: str = ""
    #: The ``conn_id``, ``host``, ``login`` and ``password`` of the Connection to the image's registry.
    registry: Mapping[str, str | None] | None = field(default=None, repr=False)
