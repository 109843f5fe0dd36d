"""The races in which the stock programs starve nodes, played with the guard."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from everynode.sandbox.processes import Process
from everynode.sandbox.scenarios.room import is_daemon, join, node_of, update
from tests.live.controllers.guard.steps import NOBODY, bind, mark_unschedulable, two_replicas, waiting
from tests.support import objects
from tests.support.plane import condition, eventually, is_ready, settings
from tests.support.processes import freeze, metric

_FIRST_BACKOFF = 1.0


def use_limits(plane, lifted):
    plane.run_stock(*WORKLOAD_CONTROLLERS, lifted=lifted)
    plane.control.start_scheduler(lifted)


@pytest.fixture(scope="module", params=["default limits", "lifted limits"])
def limits(request, module_plane):
    lifted = request.param == "lifted limits"
    if lifted:
        use_limits(module_plane, lifted=True)
    yield
    if lifted:
        use_limits(module_plane, lifted=False)


def harmless(outcome):
    """The starved nodes of a scenario that must kill, reject and over-commit nothing."""
    assert (outcome.workloads_killed, outcome.rejected_pods, outcome.overcommitted_nodes) == (0, 0, 0)
    return outcome.starved_nodes


def joining(plane, nodes=6, backlog=24, gap=0.05, edit=None):
    outcome = join(plane, nodes, backlog, gap, edit=edit)
    assert outcome.starved_nodes or outcome.workloads_bound == 3 * nodes
    return harmless(outcome)


def joining_not_ready(plane):
    """For longer than the back-off that a node's arrival can cost the backlog."""

    def slow(manifest):
        if manifest["kind"] == "Node":
            manifest["metadata"]["annotations"] = {settings.READY_AFTER: "2500ms"}

    return joining(plane, edit=slow)


def updating(plane, nodes=3, backlog=12):
    outcome = update(plane, nodes, backlog)
    assert outcome.starved_nodes or outcome.workloads_bound == 0
    return harmless(outcome)


def replacing(plane, node, daemon, **rival):
    """The daemon's pod is deleted while rivals wait for what it has. 1 if a rival gets that."""
    plane.add_nodes([node])
    plane.create(daemon)
    (first,) = eventually(lambda: [pod for pod in plane.pods() if is_ready(pod)])
    plane.create_all(objects.pod(f"rival-{index}", **rival) for index in range(4))
    eventually(lambda: all(condition(pod, "PodScheduled") for pod in plane.pods()))
    time.sleep(_FIRST_BACKOFF)
    plane.delete("Pod", first["metadata"]["name"], grace=0)
    (winner,) = eventually(lambda: [pod for pod in plane.pods() if node_of(pod)])
    return int(not is_daemon(winner))


def last_pod_slot(plane):
    return replacing(plane, objects.node("n", pods=1), objects.daemonset("logs"))


def host_port(plane):
    exporter = objects.container(ports=[{"containerPort": 9100}])
    daemon = objects.daemonset("exporter", hostNetwork=True, containers=[exporter])
    return replacing(plane, objects.node("n"), daemon, host_port=9100)


def guarded(plane, scenario):
    with plane.scratch():
        assert scenario(plane) == 0, scenario


SMALL = (joining, joining_not_ready, updating, last_pod_slot, host_port)
FULL_SIZE = {
    "join": partial(joining, nodes=20, backlog=150, gap=0.25),
    "update": partial(updating, nodes=8, backlog=200),
    "update on 40 nodes": partial(updating, nodes=40, backlog=200),
}


@pytest.mark.usefixtures("limits")
def test_the_guard_starves_no_node(plane, release):
    guard = release.run()
    for scenario in SMALL:
        guarded(plane, scenario)
    # Each refusal is a binding that would have taken a daemon's room under stock.
    assert metric(guard, "everynode_guard_refusals_total", reason="held")
    assert not metric(guard, "everynode_guard_waivers_total", reason="error")
    assert "cannot " not in guard.logs(), "the roles lack something"


@pytest.mark.long
@pytest.mark.usefixtures("limits")
@pytest.mark.parametrize("scenario", FULL_SIZE.values(), ids=FULL_SIZE)
def test_the_guard_starves_no_node_where_stock_does(plane, release, scenario):
    with plane.scratch():
        assert scenario(plane) > 0
    release.run()
    guarded(plane, scenario)


@pytest.mark.parametrize("scenario", [joining, pytest.param(FULL_SIZE["join"], marks=pytest.mark.long)])
def test_nodes_join_unharmed_with_every_review_sent_to_the_follower(plane, release, scenario):
    leader, follower = two_replicas(release)
    guarded(plane, scenario)
    forwarded = metric(follower, "everynode_guard_forwards_total")
    assert forwarded >= metric(leader, "everynode_guard_reviews_total") > 0


def pod_for_a_held_node(plane, name):
    """Add a node that the scenarios' pods avoid, whose daemon is never bound. Return a small pod for it."""
    namespace = plane.new_namespace()
    plane.add_nodes([objects.node(name, taints=[f"{name}:NoSchedule"])])
    only_there = {
        "nodeSelector": {"kubernetes.io/hostname": name},
        "tolerations": [{"key": name, "operator": "Exists"}],
    }
    plane.create(objects.daemonset(name, namespace, cpu="500m", schedulerName=NOBODY, **only_there))
    mark_unschedulable(plane, *eventually(lambda: plane.pods(namespace=namespace)))
    return waiting(plane, "small", "100m", namespace)


@pytest.mark.parametrize("fate", [Process.kill, freeze], ids=["kill", "freeze"])
def test_no_node_is_starved_when_the_leader_of_two_is_lost_during_a_join(plane, release, fate):
    leader, follower = two_replicas(release)
    # On the joining nodes, every daemon may happen to be bound first, and then nothing has to be refused.
    # This pod would fit beside its node's daemon, so only a replica that lacks the ledger refuses it.
    small = pod_for_a_held_node(plane, "aside")

    def interrupt(manifest):
        if manifest["metadata"]["name"] == "node-5":
            fate(leader)
            refusals.append(threads.submit(bind, plane, small, "aside"))

    with ThreadPoolExecutor(1) as threads:
        refusals = []
        assert joining(plane, nodes=20, backlog=100, gap=0.1, edit=interrupt) == 0
    assert "is held for DaemonSet" in refusals[0].result()
    assert metric(follower, "everynode_guard_refusals_total", reason="unverified")


def test_daemons_that_outrank_workloads_preempt_none_on_joining_nodes(plane, release):
    guard = release.run()
    assert harmless(join(plane, nodes=20, backlog=100, gap=0.1, priority_class=True)) == 0

    # A pod that really lacks room still preempts.
    plane.create(objects.pod("urgent", cpu="1", priorityClassName="daemons-first"))
    eventually(lambda: node_of(plane.get("Pod", "urgent")))
    assert metric(guard, "everynode_guard_preemption_reviews_total", result="admitted")
