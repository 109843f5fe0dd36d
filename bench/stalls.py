"""How long the scheduler blocks the event loop while it preempts among 5,000 nodes and 150,000 pods.

Generated objects are put into the real cache, with no API server. An attempt to schedule a pod is split into
steps, and the longest step is compared with the whole attempt.
"""

import time

import msgspec

from bench import realistic
from bench.figures import Figure
from bench.largest import KINDS, PODS_PER_NODE
from everynode.cache.store import Store
from everynode.controllers.scheduler.core.scheduler import Scheduler
from everynode.model.nodes import ZONE
from everynode.model.pods import POD
from everynode.placement.reservation_cache import ReservationCache
from everynode.runtime.garbage_collector import tune_collector
from everynode.sandbox import manifests

_SPREAD = {"topologyKey": ZONE, "maxSkew": 1, "labelSelector": {"matchLabels": {"app": "urgent"}}}
CASES = {
    "Workloads give way": (manifests.pod_spec(15_000), "preempting"),
    "The same, with zone spread": (
        {**manifests.pod_spec(15_000), "topologySpreadConstraints": [_SPREAD]},
        "preempting",
    ),
    "Only a daemon's room will do": (manifests.pod_spec(realistic.NODE_MILLICORES - 300), "preempting"),
    "No node is large enough": (manifests.pod_spec(realistic.NODE_MILLICORES + 1), "unschedulable"),
}
"""The pod's spec in each case, and the result that its attempt must have."""


def _put(cluster, item):
    kind = KINDS[item["kind"].encode()]
    cluster.put(kind, kind.decode(msgspec.json.encode(item)))


def attempt(scheduler, cluster, spec, expected_result):
    """Schedule one high-priority pod, and return the milliseconds that each step takes."""
    pod = manifests.pod("urgent", {**spec, "priority": 10})
    pod["metadata"] |= {"namespace": "default", "labels": {"app": "urgent"}}
    _put(cluster, pod)
    loop, before, steps = scheduler.begin(), scheduler.results[expected_result], []
    going_on = True
    while going_on is True:
        started = time.perf_counter()
        going_on = loop.advance(time.time())
        steps.append(1000 * (time.perf_counter() - started))
    assert scheduler.results[expected_result] == before + 1, scheduler.results
    scheduler.end()
    cluster.remove(POD, "default/urgent")
    return steps


def run(scale, rounds):
    tune_collector()
    nodes, cluster = max(10, round(5000 * scale)), Store()
    scheduler = Scheduler(ReservationCache(cluster), "default-scheduler", lambda: None)
    for item in realistic.cluster(nodes, nodes * PODS_PER_NODE):
        _put(cluster, item)
    figures = []
    for name, case in CASES.items():
        # Discard the first attempt, which also fills the node arrays and the topology counts.
        _, *attempts = [attempt(scheduler, cluster, *case) for _ in range(rounds + 1)]
        longest, whole = [*map(max, attempts)], [*map(sum, attempts)]
        figures.append(Figure(f"{name}: longest step", "ms", longest, "whole attempt", whole))
    return figures
