"""The guard beside the stock scheduler: long queues, bursts, a lost leader, and daemons that can preempt.

Nodes have 2 CPUs, and need daemons of 200m, 200m and 100m. The pods that wait ask for 500m each. Every
scenario gets a fresh control plane, and is played without the guard and with it.
"""

import threading
import time
from contextlib import contextmanager
from functools import partial

from bench.figures import Figure
from everynode.sandbox import manifests
from everynode.sandbox.cluster import Sandbox
from everynode.sandbox.control_plane import CORE_CONTROLLERS, WORKLOAD_CONTROLLERS
from everynode.sandbox.processes import Process
from everynode.sandbox.scenarios.room import join, node_of, open_under_backlog
from everynode.sandbox.waiting import wait_for
from tests.support.processes import freeze, metric

STARVED = "everynode_guard_starved_nodes_total"


@contextmanager
def cluster(replicas=0, lifted=False):
    """Yield a fresh sandbox and its guards. The first leads, and every review is sent to the last."""
    with Sandbox(controllers=()) as sandbox:
        sandbox.control.start_controllers((*CORE_CONTROLLERS, *WORKLOAD_CONTROLLERS), lifted)
        sandbox.control.start_scheduler(lifted)
        guards = [sandbox.everynode("--components=guard,status", leader_elect=True) for _ in range(replicas)]
        if guards:
            wait_for(lambda: metric(guards[0], "everynode_guard_reviews_arriving"), "reviews to arrive")
        try:
            yield sandbox, guards
        finally:
            for guard in guards:
                guard.kill()


def long_queue(scale):
    sizes = round(100 * scale), round(5000 * scale)
    with cluster() as (sandbox, _):
        stock = open_under_backlog(sandbox, *sizes)
    with cluster(1) as (sandbox, _):
        ours = open_under_backlog(sandbox, *sizes)
    case = "{1:,} pods wait, {0} nodes open".format(*sizes)
    yield f"{case}: nodes starved", "", ours.starved_nodes, stock.starved_nodes, 0
    yield f"{case}: nodes over-committed", "", ours.overcommitted_nodes, None, 0
    yield f"{case}: slowest daemon bound after", "s", ours.slowest_daemon_seconds, None, 10
    yield f"{case}: workloads placed in", "s", ours.placed_seconds, stock.placed_seconds, 1.25


def burst(scale):
    sizes = round(100 * scale), round(2000 * scale)
    with cluster(lifted=True) as (sandbox, _):
        stock = open_under_backlog(sandbox, *sizes)
    with cluster(1, lifted=True) as (sandbox, (guard,)):
        ours = open_under_backlog(sandbox, *sizes)
        wait_for(lambda: metric(guard, STARVED) >= ours.starved_nodes, "the guard to count the starved nodes")
        reviewed = metric(guard, STARVED) - metric(guard, STARVED, reason="unreviewed")
        missed = metric(guard, "everynode_guard_unreviewed_bindings_total")
    case = "{1:,} pods, {0} nodes, limits lifted".format(*sizes)
    yield f"{case}: nodes starved", "", ours.starved_nodes, stock.starved_nodes, 2
    yield f"{case}: lost by a review that arrived", "", reviewed, None, 0
    yield f"{case}: bindings that passed unreviewed", "", missed, None, None
    yield f"{case}: nodes over-committed", "", ours.overcommitted_nodes, None, 0


def interrupted_join(sandbox, nodes, interrupt):
    """Play `join`, and call `interrupt` as the node a quarter of the way through arrives."""
    beside = threading.Thread(target=interrupt)

    def edit(manifest):
        if manifest["metadata"]["name"] == f"node-{max(1, nodes // 4)}":
            beside.start()

    outcome = join(sandbox, nodes, round(7.5 * nodes), edit=edit)
    beside.join()
    return outcome


def lost_leader(scale):
    nodes = max(4, round(20 * scale))
    with cluster() as (sandbox, _):
        stock = interrupted_join(sandbox, nodes, lambda: None)
    for fate, interrupt in (("killed", Process.kill), ("frozen", freeze)):
        with cluster(2) as (sandbox, (leader, _)):
            ours = interrupted_join(sandbox, nodes, partial(interrupt, leader))
        case = f"The leader of two is {fate} as {nodes} nodes join"
        yield f"{case}: nodes starved", "", ours.starved_nodes, stock.starved_nodes, 0


def preempting_daemons(scale):
    nodes = max(4, round(20 * scale))
    outcomes = []
    for replicas in (1, 0):
        with cluster(replicas) as (sandbox, _):
            outcomes.append(join(sandbox, nodes, round(7.5 * nodes), priority_class=True).workloads_killed)
    yield f"Daemons outrank workloads as {nodes} nodes join: pods preempted", "", *outcomes, 0


def slowest_binding(sandbox):
    """Return the longest wait of pods that each fill a node, beside daemons that can never run there."""
    sandbox.add_nodes(manifests.node(f"node-{number}", cpu="2") for number in range(5))
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}
    for name, more in (("no-scheduler", {"schedulerName": "absent"}), ("no-claim", {"volumes": [claim]})):
        sandbox.create(manifests.workload("DaemonSet", name, {**manifests.pod_spec(500), **more}))
    wait_for(lambda: len(sandbox.list("Pod")) == 10, "the daemons' pods to be created")
    waits = []
    for name in (f"web-{number}" for number in range(5)):
        started = time.monotonic()
        sandbox.create(manifests.pod(name, manifests.pod_spec(2000)))
        wait_for(lambda name=name: node_of(sandbox.get("Pod", name)), f"{name} to be bound", 200)
        waits.append(time.monotonic() - started)
    return max(waits)


def useless_holds(_scale):
    with cluster() as (sandbox, _):
        stock = slowest_binding(sandbox)
    with cluster(1) as (sandbox, _):
        ours = slowest_binding(sandbox)
    yield "A pod that no useful hold concerns: bound later than under stock by", "s", ours - stock, None, 2


SCENARIOS = (long_queue, burst, lost_leader, preempting_daemons, useless_holds)
"""Each yields rows: what is measured, its unit, our value, stock's or None, and the target or None."""


def figures_from(what, unit, ours, theirs, target):
    """A time is compared with stock's as a ratio. Stock's count gets a row of its own, as it may be zero."""
    if theirs[0] is None:
        return [Figure(what, unit, ours, at_most=target)]
    if unit:
        return [Figure(what, unit, ours, "stock", theirs, at_most=target)]
    return [Figure(what, unit, ours, at_most=target), Figure("The same under stock", unit, theirs)]


def run(scale, rounds, scenarios=SCENARIOS):
    rows = {}
    for _ in range(rounds):
        for scenario in scenarios:
            for what, unit, ours, theirs, target in scenario(scale):
                rows.setdefault((what, unit, target), []).append((ours, theirs))
    return [
        figure
        for (what, unit, target), values in rows.items()
        for figure in figures_from(what, unit, *zip(*values, strict=True), target)
    ]
