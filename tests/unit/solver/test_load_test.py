"""The costs on Karpenter's load test if pods are bound as planned. `bench/karpenter.py` runs it live."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from bench import fleets
from everynode.model.pods import POD
from everynode.placement.reservation_cache import ReservationCache
from everynode.solver.consolidation import after_moves, consolidate
from everynode.solver.snapshot import take_snapshot
from everynode.solver.solve import solve
from tests.support import views
from tests.unit.solver.builders import ZONE, nodepool, requirement
from tests.unit.solver.consolidating import input_for, pool_node


def empty_cluster():
    return views.cluster_of(nodepool("general", requirement(ZONE, "In", *fleets.ZONES)), *fleets.DAEMONSETS)


def scale_up(cluster, catalog, pods, batch):
    """Launch nodes for the pods a batch at a time, bind the pods, and return the hourly cost."""
    cost = 0.0
    for start in range(0, len(pods), batch):
        solution = solve(
            take_snapshot(ReservationCache(cluster), catalog, pods[start : start + batch], views.T0)
        )
        placed = dict(solution.on_existing)
        for launch in solution.launches:
            name, offering = f"node-{len(cluster.nodes)}", launch.offering
            views.put(cluster, pool_node(name, offering.type.name, offering.zone, catalog=catalog))
            placed[name] = launch.pods
        for name, own in placed.items():
            for pod in own:
                cluster.put(POD, replace(pod, node=name))
        cost += solution.hourly_cost
    return cost


def scale_down(cluster, rng, workload):
    """Delete pods as a ReplicaSet does: first those on the nodes that have the most of them."""
    pods = [pod for pod in cluster.pods.values() if pod.labels["app"] == workload.name]
    on_node = Counter(pod.node for pod in pods)
    rng.shuffle(pods)
    for pod in sorted(pods, key=lambda pod: on_node[pod.node])[workload.down :]:
        cluster.remove(POD, pod.key)


def outcome(fleet, batch, budget):
    """Return the costs after scaling up and down, as shares of their lower bounds, and the pods moved."""
    rng, catalog = random.Random(0), fleets.catalog()
    cluster = empty_cluster()
    pods = [pod for each in fleet.workloads for pod in fleets.pods_of(each, each.up)]
    rng.shuffle(pods)
    cost = scale_up(cluster, catalog, pods, batch)
    up = cost / fleets.lower_bound(pods)
    for workload in fleet.workloads:
        scale_down(cluster, rng, workload)
    given, moved = input_for(cluster, catalog, (budget, budget)), []
    while moves := consolidate(given).moves:
        cost -= sum(move.cost_before - move.cost_after for move in moves)
        moved += [pod.key for move in moves for pod in move.pods]
        given = after_moves(given, moves)
    return up, cost / fleets.lower_bound([replace(pod, node="") for pod in cluster.pods.values()]), moved


def test_a_fleet_of_a_few_nodes_in_three_zones_is_packed_near_the_lower_bound():
    pods = [pod for each in fleets.MIXED.workloads for pod in fleets.pods_of(each, each.down)]
    cost = scale_up(empty_cluster(), fleets.catalog(), pods, len(pods))
    assert cost <= 1.02 * fleets.lower_bound(pods)


@pytest.mark.parametrize(("batch", "budget"), [(1000, 2), (200, 100)])
def test_karpenters_load_test_stays_near_the_lower_bound(batch, budget):
    up, down, moved = outcome(fleets.LOAD_TEST, batch, budget)
    assert up <= 1.02
    assert down <= 1.03
    assert len(set(moved)) == len(moved) < 196
