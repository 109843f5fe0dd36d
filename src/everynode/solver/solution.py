"""The solver's output: the nodes to launch, and where each pod goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from everynode.model.catalog import InstanceType
from everynode.model.karpenter import NodePool
from everynode.model.nodes import ZONE
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, total
from everynode.model.records import Key, Labels
from everynode.model.requests import HostPort


class Overhead(NamedTuple):
    """What a new node runs before any workload: its daemons, and its NodePool's static pods."""

    daemons: tuple[Key, ...]
    requests: Resources
    ports: Mapping[HostPort, str]
    """The host ports that are taken, each with a description of the pod that takes it."""
    port_conflicts: tuple[Key, ...]
    """The DaemonSets that select the node but cannot run there, because their host port is taken."""


@dataclass(frozen=True, slots=True, eq=False)
class Offering:
    """A node that could be launched: one instance type of one NodePool, with a zone and a capacity type."""

    pool: NodePool
    type: InstanceType
    labels: Labels
    """The labels that the node registers with, without its hostname and its late labels."""
    allocatable: Resources
    """As observed on the NodePool's real nodes of this type, or else as the catalog states it."""
    overhead: Overhead

    @property
    def zone(self) -> str:
        return self.labels.get(ZONE, "")


@dataclass(frozen=True, slots=True)
class Launch:
    """A new node, and the pods that it is launched for."""

    offering: Offering
    alternatives: tuple[Offering, ...]
    """The pool's other offerings that could hold the same pods, cheapest first.

    Together with `offering`, they satisfy the pool's `minValues`.
    """
    pods: tuple[Pod, ...]

    @property
    def requests(self) -> Resources:
        """The total requests of the node's pods, including its daemons."""
        return total((self.offering.overhead.requests, *(pod.requirements.requests for pod in self.pods)))


class Unplaced(NamedTuple):
    """A pod that no node can take, and the reason."""

    pod: Pod
    message: str


def claim_taken(pod: Pod, holder: Key) -> Unplaced:
    """Report that a pod is unplaced because the pod `holder` uses its ReadWriteOncePod claim."""
    return Unplaced(pod, f"pod {holder} has its ReadWriteOncePod claim")


class PoolSummary(NamedTuple):
    """What a NodePool could launch, whether or not any pod needs it."""

    daemons: frozenset[Key]
    """The DaemonSets that would run on at least one of its offerings."""
    problem: str
    """Why it can launch no node, or an empty string if it can."""
    should_grow: bool
    """False for a pool that has a fixed size or is being deleted."""
    expected_but_excluded: frozenset[Key]
    """The DaemonSets that would not run on an offering that their expect-nodes annotation selects."""


@dataclass(frozen=True, slots=True)
class Solution:
    """The solver's result. Each pod is in exactly one of `launches`, `on_existing` and `unplaced`."""

    launches: tuple[Launch, ...]
    on_existing: Mapping[str, tuple[Pod, ...]]
    """The pods that need no new node, by the name of their node, or of its NodeClaim until it registers."""
    unplaced: tuple[Unplaced, ...]
    lower_bound: float
    """An hourly cost below which no set of nodes can hold the placed pods. It is zero unless requested."""

    @property
    def hourly_cost(self) -> float:
        return sum(launch.offering.type.price for launch in self.launches)
