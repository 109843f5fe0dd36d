"""Cost and churn of the provisioner with our scheduler, against the real Karpenter with kube-scheduler.

It needs Karpenter's paths as for `make test-autoscalers`, and a private network:
`python -m tests.support.autoscalers.network python -m bench karpenter`.

Each side scales a fleet up from no nodes, with consolidation off. The Deployments are then scaled down,
consolidation is switched on, and the side runs until no node or pod has changed for a while.

The scale-ups are timed, so they run one after another. The scale-downs mostly wait, so they run together,
each on its own control plane.
"""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate
from typing import NamedTuple

from bench import fleets
from bench.contest import OURS, TIMEOUT
from bench.figures import Figure
from bench.usage import cpu_seconds, peak_mib
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.model.quantities import format_resources, total
from everynode.sandbox.cluster import in_place_of_stock
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from everynode.sandbox.waiting import wait_for
from tests.support.autoscalers import network, paths
from tests.support.autoscalers.karpenter import real_karpenter
from tests.support.autoscalers.pools import KUBE_RESERVED, InstanceType, node_pool, write_catalog
from tests.support.plane import Plane, is_ready

KARPENTER = "Karpenter"
SIDES = OURS, KARPENTER
QUIET_FOR = 75
"""Karpenter needs up to 45 s to begin a move: see `DISRUPTION_DELAY`. This leaves it time to search too."""


class Run(NamedTuple):
    """What one side did with one fleet."""

    cost_up: float
    starved_up: int
    seconds_up: float
    """From the creation of the Deployments until the last pod was bound."""
    cpu_up: float
    cost_down: float
    starved_down: int
    moved: int
    moved_again: int
    """How many of the evicted pods had themselves replaced an evicted pod."""
    most_down: int
    cpu: float
    memory: float


class Scene:
    """A control plane with one side running, and recordings of its nodes and pods."""

    def __init__(self, stack, side, fleet):
        self._fleet, self._prices = fleet, {each.name: each.price for each in fleets.catalog().types}
        plane = Plane(stock=WORKLOAD_CONTROLLERS, scheduler=side == KARPENTER, audit=False)
        self.plane = stack.enter_context(plane)
        types = [
            InstanceType(
                each.name,
                format_resources(total((each.allocatable, KUBE_RESERVED))),
                each.price,
                zones=fleets.ZONES,
            )
            for each in fleets.catalog().types
        ]
        if side == KARPENTER:
            stack.enter_context(real_karpenter(plane, boot=2, types=types))
        else:
            catalog = write_catalog(plane.group.folder, types)
            plane.everynode(*in_place_of_stock(("scheduler", "provisioner")), f"--catalog={catalog}")
        pool = node_pool(consolidate_after="Never", budget=fleet.budget)
        pool["spec"]["disruption"]["consolidationPolicy"] = "WhenEmptyOrUnderutilized"
        pool["spec"]["template"]["spec"]["requirements"] += [
            {"key": ZONE, "operator": "In", "values": fleets.ZONES}
        ]
        for manifest in (pool, *fleets.DAEMONSETS):
            plane.create(manifest)
        self.pods, self.nodes, self.claims = (
            stack.enter_context(plane.record(kind)) for kind in ("Pod", "Node", "NodeClaim")
        )
        names = ("everynode", "karpenter", "kube-scheduler")
        self._pids = [pid for name, pid in plane.pids.items() if name in names]

    def cpu(self):
        return sum(map(cpu_seconds, self._pids))

    def memory(self):
        return sum(map(peak_mib, self._pids))

    def cost(self):
        return sum(self._prices[node["metadata"]["labels"][INSTANCE_TYPE]] for node in self.nodes.current())

    def starved(self):
        """Return how many nodes lack a daemon."""
        daemons = Counter(pod["spec"].get("nodeName") for pod in self.pods.current() if not is_workload(pod))
        return sum(
            daemons[node["metadata"]["name"]] < len(fleets.DAEMONSETS) for node in self.nodes.current()
        )

    def wait_for_replicas(self, wanted, quiet_for):
        """Wait until exactly `wanted` workload pods run, and nothing has come or gone for a while."""

        def settled():
            self.plane.group.check()
            pods = [pod for pod in self.pods.current() if is_workload(pod)]
            changes = (each for watch in (self.pods, self.nodes, self.claims) for each in watch.changes)
            last = max((each.at for each in changes if each.type != "MODIFIED"), default=0)
            all_joined = len(self.nodes.current()) == len(self.claims.current())
            return (
                len(pods) == sum(map(is_running, pods)) == wanted
                and all_joined
                and time.monotonic() > last + quiet_for
            )

        wait_for(lambda: time.sleep(1) or settled(), f"{wanted} pods to settle", TIMEOUT)

    def scale_up(self):
        """Create the workloads, and return the seconds until the last of their pods was bound."""
        started = time.monotonic()
        for workload in self._fleet.workloads:
            for manifest in workload.manifests():
                self.plane.create(manifest)
        self.wait_for_replicas(sum(each.up for each in self._fleet.workloads), quiet_for=5)
        bound = {}
        for change in self.pods.changes:
            if is_workload(change.object) and change.object["spec"].get("nodeName"):
                bound.setdefault(uid(change.object), change.at)
        return max(bound.values()) - started

    def scale_down(self):
        """Scale down and consolidate. Return the values of `moved`, `moved_again` and `most_down`."""
        wanted = sum(each.down for each in self._fleet.workloads)
        for workload in self._fleet.workloads:
            self.plane.patch("Deployment", workload.name, {"spec": {"replicas": workload.down}})
        self.wait_for_replicas(wanted, quiet_for=0)
        first, earlier = {uid(pod) for pod in self.pods.current() if is_workload(pod)}, len(self.pods.changes)
        self.plane.patch("NodePool", "default", {"spec": {"disruption": {"consolidateAfter": "0s"}}})
        time.sleep(QUIET_FOR)
        self.wait_for_replicas(wanted, QUIET_FOR)
        changes = [each for each in self.pods.changes[earlier:] if is_workload(each.object)]
        evicted = {uid(each.object) for each in changes if each.type == "DELETED"}
        running, steps = dict.fromkeys(first, True), []
        for change in changes:
            now = change.type != "DELETED" and is_running(change.object)
            steps.append(running.get(uid(change.object), False) - now)
            running[uid(change.object)] = now
        return len(evicted), len(evicted - first), max(accumulate(steps), default=0)


def uid(pod):
    return pod["metadata"]["uid"]


def is_workload(pod):
    return pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"


def is_running(pod):
    return is_ready(pod) and "deletionTimestamp" not in pod["metadata"]


def measure(cases):
    """Return the `Run` of each case, which is a fleet and a side. Each is also printed when it ends."""
    with ExitStack() as stack:
        scenes, ups = [], []
        for fleet, side in cases:
            scenes.append(scene := Scene(stack, side, fleet))
            idle, seconds = scene.cpu(), scene.scale_up()
            ups.append((scene.cost(), scene.starved(), seconds, scene.cpu() - idle))

        def finish(case, scene, up):
            idle, churn = scene.cpu(), scene.scale_down()
            cpu = up[-1] + scene.cpu() - idle
            result = Run(*up, scene.cost(), scene.starved(), *churn, cpu, scene.memory())
            print(f"{case[0].name}, {case[1]}: {result}", file=sys.stderr, flush=True)
            return result

        # If this is interrupted, the control planes stop first, which ends the threads.
        threads = ThreadPoolExecutor(len(scenes))
        stack.callback(threads.shutdown, wait=False)
        return dict(zip(cases, threads.map(finish, cases, scenes, ups), strict=True))


def figures(fleet, rounds):
    """Return one fleet's figures, given the result of `measure` for each round."""
    ours, theirs = (Run(*zip(*(each[fleet, side] for each in rounds), strict=True)) for side in SIDES)
    name = f"{KARPENTER} {paths.karpenter()[2]}"

    def compared(what, unit, field, **target):
        return Figure(
            f"{fleet.name}: {what}", unit, getattr(ours, field), name, getattr(theirs, field), **target
        )

    def against_bound(what, costs, replicas, at_most):
        pods = [pod for each in fleet.workloads for pod in fleets.pods_of(each, getattr(each, replicas))]
        bounds = [fleets.lower_bound(pods)] * len(rounds)
        return Figure(f"{fleet.name}: {what}", "an hour", costs, "lower bound", bounds, at_most=at_most)

    return [
        against_bound("cost after the scale-up", ours.cost_up, "up", 1.02),
        compared("cost after the scale-up", "an hour", "cost_up", at_most=0.95),
        against_bound("cost after the scale-down", ours.cost_down, "down", 1.03),
        compared("cost after the scale-down", "an hour", "cost_down", at_most=1),
        compared("pods moved", "", "moved", at_most=min(theirs.moved) - 1, by_ratio=False),
        compared("pods moved twice", "", "moved_again", at_most=0, by_ratio=False),
        compared("most pods down at once", "", "most_down", by_ratio=False),
        compared("nodes lacking a daemon after the scale-up", "", "starved_up", at_most=0, by_ratio=False),
        compared("nodes lacking a daemon at the end", "", "starved_down", at_most=0, by_ratio=False),
        compared("time until all pods are bound", "s", "seconds_up", at_most=1),
        compared("CPU for the scale-up", "s", "cpu_up", at_most=1),
        compared("CPU in all", "s", "cpu", at_most=1),
        compared("peak memory", "MiB", "memory", at_most=1),
    ]


def run(scale, rounds):
    paths.karpenter()
    network.require_private()
    scaled = [fleet.scaled(scale) for fleet in (fleets.LOAD_TEST, fleets.MIXED)]
    cases = [(fleet, side) for fleet in scaled for side in SIDES]
    results = [measure(cases[::-1] if round_ % 2 else cases) for round_ in range(rounds)]
    return [each for fleet in scaled for each in figures(fleet, results)]
