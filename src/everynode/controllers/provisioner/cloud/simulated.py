"""A launcher whose machines are only Node objects. Annotations on the NodePool make it slow or faulty.

A launcher is the part of the provisioner that starts a machine for each NodeClaim. This one lets the
provisioner run without a cloud, as in the sandbox and in tests.

Its only state is the NodeClaims and Nodes, so a machine goes on booting when everynode restarts.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from everynode.cache.store import Store
from everynode.controllers.provisioner.cloud.launcher import (
    LauncherFailed,
    NoCapacity,
    OnNoCapacity,
    launch_first_available,
)
from everynode.model.catalog import Catalog
from everynode.model.karpenter import LAUNCHED, NODE_CLAIM, NODE_POOL, REGISTERED, NodeClaim, parse_pairs
from everynode.model.machines import Machine
from everynode.model.nodes import INSTANCE_TYPE, NODE
from everynode.model.quantities import Resources, format_resources, parse_resources
from everynode.model.records import Labels
from everynode.model.times import parse_duration
from everynode.reconcile.actions import Action, Create, Outcome, Result
from everynode.solver.simulated_nodes import simulated_node

BOOT_DELAY = "everynode.io/simulated-boot-delay"
NO_CAPACITY = "everynode.io/simulated-no-capacity"
ERROR = "everynode.io/simulated-error"
RESERVED = "everynode.io/simulated-reserved"

_SCHEME = "simulated:///"
_POLL, _POLL_AFTER_REFUSAL = 0.2, 5.0


@dataclass(frozen=True, slots=True)
class _Behaviour:
    """The values of a NodePool's `everynode.io/simulated-*` annotations."""

    boot_delay: float
    no_capacity: frozenset[str]
    error: str
    reserved: Resources
    """How much less allocatable a node has than the catalog says."""

    @classmethod
    def of(cls, annotations: Mapping[str, str]) -> "_Behaviour":
        delay = annotations.get(BOOT_DELAY, "2s")
        try:
            return cls(
                math.inf if delay == "never" else parse_duration(delay),
                frozenset(parse_pairs(annotations.get(NO_CAPACITY, ""))),
                annotations.get(ERROR, ""),
                parse_resources(parse_pairs(annotations.get(RESERVED, ""))),
            )
        except ValueError as error:
            return cls(0.0, frozenset(), f"the NodePool has a wrong everynode.io/simulated-*: {error}", {})


class SimulatedLauncher:
    """A `Launcher` that creates a Node object for each machine, after a boot delay."""

    scheme = _SCHEME
    deregistration_delay = 0.0

    def __init__(self, cluster: Store, catalog: Catalog, do: Callable[[Action], Awaitable[Outcome]]) -> None:
        self._cluster, self._catalog, self._do = cluster, catalog, do
        self._booting = cluster.index(NODE_CLAIM, lambda claim: _is_booting(claim) or None)
        self._nodes = cluster.index(NODE, lambda node: _claim_uid(node.provider_id))

    async def launch(
        self, claim: NodeClaim, choices: Sequence[Labels], on_no_capacity: OnNoCapacity
    ) -> Machine | None:
        return await launch_first_available(partial(self._launch_one, claim), choices, on_no_capacity)

    async def _launch_one(self, claim: NodeClaim, labels: Labels) -> Machine:
        behaviour, name = self._behaviour(claim), labels[INSTANCE_TYPE]
        if behaviour.error:
            raise LauncherFailed(behaviour.error)
        if not behaviour.no_capacity.isdisjoint((name, "*")):
            raise NoCapacity(f"{NO_CAPACITY} rules out {name}")
        return Machine(_SCHEME + claim.uid, claim.uid, {INSTANCE_TYPE: name}, time.time())

    async def machines(self, claim_uid: str = "") -> list[Machine]:
        uids = [claim_uid] if claim_uid else self._nodes.groups()
        booting = [claim for claim in self._booting[True] if claim_uid in ("", claim.uid)]
        found = {claim.uid: (claim.labels, claim.created) for claim in booting}
        found |= {uid: (node.labels, node.created) for uid in uids for node in self._nodes[uid]}
        return [
            Machine(_SCHEME + uid, uid, {INSTANCE_TYPE: labels.get(INSTANCE_TYPE, "")}, launched)
            for uid, (labels, launched) in found.items()
        ]

    async def terminate(self, machine: Machine) -> bool:
        """Do nothing. The provisioner deletes the Node of every machine that it terminates."""
        return True

    async def zones(self) -> Sequence[str]:
        return ()

    async def run(self) -> None:
        """Create each machine's Node after its boot delay, as a kubelet would."""
        joined: set[str] = set()
        while True:
            booting = self._booting[True]
            joined &= {claim.uid for claim in booting}
            due = [claim for claim in booting if claim.uid not in joined and self._has_booted(claim)]
            outcomes = await asyncio.gather(*(self._do(self._create_node(claim)) for claim in due))
            joined.update(
                claim.uid
                for claim, outcome in zip(due, outcomes, strict=True)
                if outcome.result in (Result.DONE, Result.EXISTS)
            )
            refused = any(outcome.result is Result.REFUSED for outcome in outcomes)
            await asyncio.sleep(_POLL_AFTER_REFUSAL if refused else _POLL)

    def _behaviour(self, claim: NodeClaim) -> _Behaviour:
        pool = self._cluster.table(NODE_POOL).get(claim.pool)
        return _Behaviour.of(pool.annotations if pool else {})

    def _has_booted(self, claim: NodeClaim) -> bool:
        return time.time() >= (claim.reached(LAUNCHED) or claim.created) + self._behaviour(claim).boot_delay

    def _create_node(self, claim: NodeClaim) -> Create:
        """Return the write that creates the Node of a claim whose machine has booted."""
        listed = self._catalog.find(claim.labels.get(INSTANCE_TYPE, ""), claim.labels)
        reserved = self._behaviour(claim).reserved
        allocatable = {
            name: max(0, amount - reserved.get(name, 0))
            for name, amount in (listed.allocatable if listed else claim.allocatable).items()
        }
        node = simulated_node(claim.name, claim.labels, (*claim.taints, *claim.startup_taints), allocatable)
        body = {
            "metadata": {"name": node.name, "labels": node.labels},
            "spec": {"providerID": claim.provider_id, "taints": msgspec.to_builtins(node.taints)},
            "status": {
                "allocatable": format_resources(allocatable),
                "capacity": format_resources(claim.capacity),
            },
        }
        return Create(NODE, body, why="its simulated machine has booted")


def _claim_uid(provider_id: str) -> str | None:
    return provider_id.removeprefix(_SCHEME) if provider_id.startswith(_SCHEME) else None


def _is_booting(claim: NodeClaim) -> bool:
    return claim.provider_id.startswith(_SCHEME) and claim.deleted is None and not claim.reached(REGISTERED)
