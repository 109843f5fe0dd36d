"""Compares the plans of a cluster before and after a change, and finds what the change makes worse.

A "plan" is the forecast of `everynode plan`: the nodes to launch, and the pods and daemons that find no room.
A daemon is "starved" on a node that it should run on but does not fit on. The `everynode.io/expect-nodes`
annotation selects the nodes that must run a daemon. A "clause" is one phrase of the failure message.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from everynode.diagnosis.core.wording import count, listing
from everynode.forecast.core.forecast import DaemonFootprint, Forecast, UnplacedWorkload, newly_starved
from everynode.forecast.core.node_groups import type_name
from everynode.forecast.core.starvation import Starved
from everynode.model.catalog import Catalog
from everynode.model.daemonsets import EXPECT_NODES
from everynode.model.karpenter import CAPACITY_TYPE
from everynode.model.nodes import Node
from everynode.model.quantities import CPU, MEMORY
from everynode.model.records import Key

_NOWHERE = DaemonFootprint((), {})


class DaemonChange(NamedTuple):
    """What a change does to one DaemonSet on the existing nodes."""

    daemon: Key
    nodes_before: int
    nodes_after: int
    gained: Sequence[str]
    lost: Sequence[str]
    reserved_before: Mapping[str, int]
    """The millicores and bytes that it reserves on all its nodes together."""
    reserved_after: Mapping[str, int]
    reserved_cost: float
    """The change in the hourly price of the share of its nodes that it reserves."""

    def growth(self, resource: str) -> int:
        return self.reserved_after[resource] - self.reserved_before[resource]


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """The difference between two plans."""

    after: Forecast
    daemons: Sequence[DaemonChange]
    """The DaemonSets that the change names or affects."""
    newly_starved: Sequence[Starved]
    newly_unplaced: Sequence[UnplacedWorkload]
    further_nodes: int
    """How many more nodes must be launched than without the change. It can be negative."""
    cost_before: float
    """The hourly cost of the existing nodes and those to launch, without the nodes that have no price."""
    cost_after: float
    unpriced_nodes: int
    has_prices: bool
    """Whether any node, existing or new, has a price."""
    failures: Sequence[str]
    """What the change makes worse, as clauses. If there are none, it passes."""
    old_faults: int
    """How many starved daemons and unplaced workloads remain that were there before the change."""
    notes: Sequence[str]


def compare(
    before: Forecast, after: Forecast, catalog: Catalog, named: Collection[Key], *, allow_fewer_nodes: bool
) -> Change:
    """Return what changed between two plans. `named` has the DaemonSets among the change's manifests."""
    nodes = {**before.existing_nodes, **after.existing_nodes}
    prices = {name: price for name, node in nodes.items() if (price := _price(node, catalog)) is not None}
    daemons = [
        _daemon_change(key, before, after, prices)
        for key in sorted({*before.daemons, *after.daemons})
        if key in named or before.daemons.get(key) != after.daemons.get(key)
    ]
    starved, unplaced = _newly_starved(before, after), _newly_unplaced(before, after)
    failures = [] if allow_fewer_nodes else [*_coverage_failures(daemons, before, after)]
    failures += _expectation_failures(before, after)
    failures += [each for each in after.manifest_faults if each not in before.manifest_faults]
    failures += [*capacity_failures(starved, unplaced), *_pool_failures(before, after)]
    unpriced = [
        name for name, node in after.existing_nodes.items() if name not in prices and not node.virtual
    ]
    new_priced = [node.launch.offering.type.priced for node in after.nodes]
    notes = *_new_pool_notes(before, after), *_notes(after, starved, catalog, unpriced)
    return Change(
        after=after,
        daemons=daemons,
        newly_starved=starved,
        newly_unplaced=unplaced,
        further_nodes=len(after.nodes) - len(before.nodes),
        cost_before=before.hourly_cost + sum(prices.get(name, 0) for name in before.existing_nodes),
        cost_after=after.hourly_cost + sum(prices.get(name, 0) for name in after.existing_nodes),
        unpriced_nodes=len(unpriced) + new_priced.count(False),
        has_prices=bool(prices or before.hourly_cost or any(new_priced)),
        failures=failures,
        old_faults=len(after.starved) - len(starved) + len(after.unplaced) - len(unplaced),
        notes=list(dict.fromkeys((*after.notes, *notes))),
    )


def _price(node: Node, catalog: Catalog) -> float | None:
    listed = None if node.virtual else catalog.find(type_name(node), node.labels)
    return listed.price if listed and listed.priced else None


def _daemon_change(key: Key, before: Forecast, after: Forecast, prices: Mapping[str, float]) -> DaemonChange:
    """Compare one DaemonSet's nodes, reservations and cost between two plans."""
    old, new = before.daemons.get(key, _NOWHERE), after.daemons.get(key, _NOWHERE)

    def reserved(daemon: DaemonFootprint) -> dict[str, int]:
        return {name: daemon.requests.get(name, 0) * len(daemon.nodes) for name in (CPU, MEMORY)}

    def cost(daemon: DaemonFootprint, nodes: Mapping[str, Node]) -> float:
        """Return the price of the daemon's share. Half of a node's price is for CPU, and half for memory."""
        return sum(
            prices.get(node, 0)
            / 2
            * daemon.requests.get(name, 0)
            / max(nodes[node].allocatable.get(name, 0), 1)
            for node in daemon.nodes
            for name in (CPU, MEMORY)
        )

    return DaemonChange(
        daemon=key,
        nodes_before=len(old.nodes),
        nodes_after=len(new.nodes),
        gained=sorted({*new.nodes} - {*old.nodes}),
        lost=sorted({*old.nodes} - {*new.nodes}),
        reserved_before=reserved(old),
        reserved_after=reserved(new),
        reserved_cost=cost(new, after.existing_nodes) - cost(old, before.existing_nodes),
    )


def _newly_starved(before: Forecast, after: Forecast) -> list[Starved]:
    """Return the daemons that are starved only after the change.

    The two plans launch different nodes, so on new nodes only the DaemonSet is compared, and not the node.
    """
    on_new_nodes_before = {each.daemon for each in before.starved if each.node not in before.existing_nodes}
    return [
        each
        for each in newly_starved(after.starved, before)
        if each.node in after.existing_nodes or each.daemon not in on_new_nodes_before
    ]


def _newly_unplaced(before: Forecast, after: Forecast) -> list[UnplacedWorkload]:
    """Return each workload's unplaced pods beyond the number that it had before."""
    excused, worse = Counter[Key](), []
    for each in before.unplaced:
        excused[each.workload] += each.pods
    for each in after.unplaced:
        old = min(each.pods, excused[each.workload])
        excused[each.workload] -= old
        if each.pods > old:
            worse.append(each._replace(pods=each.pods - old))
    return worse


def _coverage_failures(daemons: Sequence[DaemonChange], before: Forecast, after: Forecast) -> Iterator[str]:
    for each in daemons:
        if each.lost:
            yield f"{each.daemon} would leave {len(each.lost):,} of its {count(each.nodes_before, 'node')}"
    # A pool may have no nodes today, or its manifest may add a taint that only its future nodes get.
    already = {each.daemon for each in daemons if each.lost}
    for name, pool in after.pools.items():
        if name in before.pools and not pool.problem:
            for key in sorted(before.pools[name].daemons - pool.daemons - already):
                yield f"{key} would no longer run on new nodes of NodePool {name}"


def _expectation_failures(before: Forecast, after: Forecast) -> Iterator[str]:
    """Yield a clause for each expect-nodes annotation that is newly unmet. No flag excuses these."""
    demands = f"that its {EXPECT_NODES} annotation demands"
    for key, daemon in sorted(after.daemons.items()):
        if nodes := daemon.expected_but_excluded - before.daemons.get(key, _NOWHERE).expected_but_excluded:
            yield f"{key} would not run on {count(len(nodes), 'node')} {demands} ({listing(sorted(nodes))})"
    for name, pool in after.pools.items():
        old = before.pools[name].expected_but_excluded if name in before.pools else frozenset()
        for key in sorted(pool.expected_but_excluded - old):
            yield f"{key} would not run on new nodes of NodePool {name} {demands}"


def capacity_failures(starved: Sequence[Starved], unplaced: Sequence[UnplacedWorkload]) -> list[str]:
    """Return a clause for each starved daemon, and one for all the unplaced pods."""
    nodes_by_daemon = sorted(Counter(each.daemon for each in starved).items())
    failures = [f"{daemon} would not fit on {count(nodes, 'node')}" for daemon, nodes in nodes_by_daemon]
    if unplaced:
        failures.append(f"{count(sum(each.pods for each in unplaced), 'pod')} would have no node")
    return failures


def _pool_failures(before: Forecast, after: Forecast) -> Iterator[str]:
    for name, pool in after.pools.items():
        old = before.pools.get(name)
        if pool.problem and pool.should_grow and not (old and old.problem):
            yield f"NodePool {name} could launch no node"


def _new_pool_notes(before: Forecast, after: Forecast) -> Iterator[str]:
    """Yield a note for each added NodePool whose nodes would lack a daemon that every node has today."""
    nodes = sum(not node.virtual for node in after.existing_nodes.values())
    everywhere = {key for key, daemon in after.daemons.items() if nodes and len(daemon.nodes) == nodes}
    for name, pool in after.pools.items():
        if name not in before.pools and not pool.problem and (absent := sorted(everywhere - pool.daemons)):
            yield f"NodePool {name} would lack daemons that every node has today: {listing(absent, 8)}."


def _notes(
    after: Forecast, starved: Sequence[Starved], catalog: Catalog, unpriced: list[str]
) -> Iterator[str]:
    """Yield the notes on what the comparison assumes or leaves out."""
    nodes = after.existing_nodes
    if not nodes:
        yield "The input has no nodes, so only the nodes to launch are compared."
    elif len(unpriced) < len(nodes):
        yield f"Instance types and prices are from {catalog.source}."
    if unpriced:
        types = listing(sorted({type_name(nodes[name]) for name in unpriced}))
        left_out = count(len(unpriced), "existing node")
        yield f"The costs leave out {left_out}, for lack of a price for {types}. Give prices with --prices."
    spot = [node for node in nodes.values() if node.labels.get(CAPACITY_TYPE) == "spot"]
    if spot and CAPACITY_TYPE not in catalog.label_keys:
        yield "The catalog has no spot prices, so spot nodes are priced like any other."
    if stuck := {each.node for each in starved if each.node in nodes} - {each.node for each in after.moved}:
        yield f"No pods are planned to move off {listing(sorted(stuck), 8)}, so the cost leaves that out."
    if after.moved:
        yield "Pods move only if something evicts or preempts them. Disruption budgets are not checked."
