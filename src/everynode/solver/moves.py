"""The output of consolidation: moves that remove nodes, and what each one saves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from everynode.model.pods import Pod
from everynode.solver.offerings import minimums_of
from everynode.solver.solution import Launch, Offering

MIN_SAVING = 0.05
"""The share of the removed nodes' hourly price that a move must save."""


@dataclass(frozen=True, slots=True)
class Move:
    """Some nodes to remove, the nodes to launch in their place, and where their pods go."""

    nodes: tuple[str, ...]
    launches: tuple[Launch, ...]
    on_existing: Mapping[str, tuple[Pod, ...]]
    """The pods that go to nodes that already exist, by the name of that node."""
    cost_before: float
    """The hourly price of `nodes`. An empty node of a type that is not in the catalog counts as zero."""

    @property
    def pods(self) -> tuple[Pod, ...]:
        """All the pods that are evicted."""
        return tuple(chain(*self.on_existing.values(), *(launch.pods for launch in self.launches)))

    @property
    def empty(self) -> bool:
        """Whether the nodes run no workload."""
        return not self.on_existing and not self.launches

    @property
    def cost_after(self) -> float:
        """The hourly price of the replacements, if each gets its first choice of instance type."""
        return sum(launch.offering.type.price for launch in self.launches)


@dataclass(frozen=True, slots=True)
class ConsolidationResult:
    """The moves that may start now. They share no node and no free room, so each can be started alone."""

    moves: tuple[Move, ...]
    blocked: Mapping[str, str]
    """The candidates that must not be removed, each with the reason."""
    unexamined: frozenset[str]
    """The candidates that the search did not reach within its limit. Begin the next search with them."""


def within_price(launches: Sequence[Launch], limit: float) -> tuple[Launch, ...] | None:
    """Drop alternatives until the launches cost at most `limit`, whichever types they get.

    Returns None if even the types that `minValues` demands cost more than that.
    """
    needed = [_least_ceiling(launch) for launch in launches]
    if sum(needed) > limit:
        return None
    # Share the limit among the launches, in proportion to the least that each one needs.
    factor = limit / sum(needed) if any(needed) else 1.0
    return tuple(
        replace(
            launch,
            alternatives=tuple(each for each in launch.alternatives if each.type.price <= price * factor),
        )
        for launch, price in zip(launches, needed, strict=True)
    )


def _least_ceiling(launch: Launch) -> float:
    """Return the lowest price up to which the launch's offerings satisfy their pool's `minValues`."""
    minimums = minimums_of(launch.offering.pool)
    kept: list[Offering] = []
    for offering in (launch.offering, *launch.alternatives):
        kept.append(offering)
        if all(len({each.labels.get(key) for each in kept} - {None}) >= least for key, least in minimums):
            break
    return max(each.type.price for each in kept)
