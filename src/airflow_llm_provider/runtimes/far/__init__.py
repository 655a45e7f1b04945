"""What the runtimes that start an engine on another machine share.

A *site* is a cluster or some hosts, and a *place* is what it grants: a Kubernetes Job, a Slurm job or a login. On each
*node* of a place runs our *agent*, which calls the launcher as the task tells it to. The task talks to an agent over
one *link*, in TLS, which also carries the engine's requests. When the task dies, its *remover* gives the places back.
When the link falls silent, the agent ends by itself.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Deployment, Runtime, Servable
from airflow_llm_provider.runtimes.local.installation import Installation

if TYPE_CHECKING:
    from airflow_llm_provider.runtimes.far.fleet import Fleet
    from airflow_llm_provider.runtimes.far.site import Site


@dataclass(kw_only=True)
class FarRuntime(Runtime):
    """:param orphan_timeout: After this many seconds without a word from the task, the far side ends itself.
    :param pending_timeout: Seconds to wait for a place, which ``startup_timeout`` doesn't count.
    :param trusted_network: Allows an engine that listens on every interface without a key, or has several nodes.
    """

    orphan_timeout: float = 60
    pending_timeout: float = 3600
    trusted_network: bool = False

    def check(self, engine: Servable) -> None:
        super().check(engine)
        self.check_timeouts()

    def check_timeouts(self) -> None:
        for option in ("orphan_timeout", "pending_timeout"):
            if not 0 < getattr(self, option) < float("inf"):
                raise InvalidJob(f"The runtime's {option} is {getattr(self, option)}. Give it seconds, above 0.")

    def check_nodes(self, engine: Servable) -> None:
        if not self.trusted_network:
            raise InvalidJob(
                f"With nodes={engine.nodes}, the engine's nodes talk on many ports without a key, where anyone who "
                f"reaches them could read prompts or run code, and {type(self).__name__} can't close those. If a "
                "firewall keeps other machines and users away, give the runtime trusted_network=True."
            )

    @abstractmethod
    def fleet_for(self, deployment: Deployment, only_on: str | None = None) -> Fleet:
        """Return the fleet in whose places the engine runs. With ``only_on``, each is one node on that machine."""

    def fleet(self, sites: Sequence[Site], installation: Installation) -> Fleet:
        from airflow_llm_provider.runtimes.far.fleet import Fleet

        trusted = replace(installation, trusted_network=self.trusted_network or installation.trusted_network)
        return Fleet(sites, trusted, self.orphan_timeout, self.pending_timeout)

    def refuse_auto(self, engine: Servable) -> None:
        for option in ("tensor_parallel", "replicas"):
            if getattr(engine, option) == "auto":
                raise InvalidJob(f'On {type(self).__name__}, {option} can\'t be "auto". Say how many to ask for.')
