"""Estimates how much of each node's price pays for room that no pod uses.

The estimate only decides which nodes consolidation tries first. The solver decides what a move saves.

For each NodePool, a linear program finds the cheapest mix of node types that covers the total requests of its
workloads. The program's dual values give a price for one unit of each resource. A node's waste is the part of
its price that its own pods' requests, at those prices, do not account for.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from everynode.model.karpenter import NodePool
from everynode.model.quantities import minus
from everynode.solver.consolidation_input import instance_type_of, pool_name
from everynode.solver.lp import Program
from everynode.solver.offerings import offerings_of
from everynode.solver.problem import Floats
from everynode.solver.snapshot import ExistingNode, Snapshot
from everynode.solver.snapshot_changes import workloads_on


def wasted_shares(snapshot: Snapshot) -> dict[str, float]:
    """Return, for each node that has a price, the share of that price that pays for unused room."""
    by_pool = defaultdict[str, list[ExistingNode]](list)
    for existing in snapshot.nodes:
        if instance_type_of(snapshot, existing.node):
            by_pool[pool_name(existing.node)].append(existing)
    shares: dict[str, float] = {}
    for pool in snapshot.pools:
        if nodes := by_pool[pool.name]:
            names = (each.node.name for each in nodes)
            shares.update(zip(names, _wasted_in(snapshot, pool, nodes).tolist(), strict=True))
    return shares


def _wasted_in(snapshot: Snapshot, pool: NodePool, nodes: Sequence[ExistingNode]) -> Floats:
    """Return the wasted share of each of these nodes of one pool."""
    requests = [[pod.requirements.requests for pod in workloads_on(each)] for each in nodes]
    names = sorted({name for own in requests for each in own for name, amount in each.items() if amount})
    used = np.array([[sum(each.get(name, 0) for each in own) for name in names] for own in requests], float)
    types = filter(None, (instance_type_of(snapshot, each.node) for each in nodes))
    price = np.array([each.price for each in types])
    room = used + np.array([[max(each.free.get(name, 0), 0) for name in names] for each in nodes])

    offerings = {(each.type, id(each.overhead)): each for each in offerings_of(pool, snapshot, {})}.values()
    available = (minus(each.allocatable, each.overhead.requests) for each in offerings)
    # The mix may use copies of the pool's present nodes, and any node that the pool could launch.
    rooms = np.array([*room, *([max(each.get(name, 0), 0) for name in names] for each in available)])
    prices = np.array([*price, *(each.type.price for each in offerings)])
    worth = used @ _resource_prices(used.sum(axis=0), rooms, prices)
    shares: Floats = 1 - worth / np.maximum(price, 1e-9)
    return shares


def _resource_prices(demand: Floats, rooms: Floats, prices: Floats) -> Floats:
    """Return what one unit of each resource costs in the cheapest mix of node types that covers `demand`."""
    if not len(demand):
        return demand
    unit = np.maximum(rooms.max(axis=0), 1)
    program = Program()
    program.add_rows(demand / unit)
    program.add_columns(prices, np.tile(np.arange(len(demand)), (len(prices), 1)), rooms / unit)
    optimum = program.solve()
    return np.zeros(len(demand)) if optimum is None else optimum.duals / unit
