"""Which bindings the guard refuses."""

import pytest

from everynode.controllers.guard.core.node_view import ReviewedNode, placeholder_for
from everynode.controllers.guard.core.state import BINDING_LIFETIME
from everynode.model.admission_review import Binding
from everynode.model.selectors import parse_selector
from tests.support import views
from tests.support.objects import container, daemonset, manifest, node, pod
from tests.support.views import T0, daemon_pod
from tests.unit.controllers.guard.scenes import LOGS, NODE, Scene, given_up, outcome, resident, unscheduled

HELD = "held for logs"
BIG = pod("web", cpu="1501m")
EVERYWHERE = [{"operator": "Exists"}]
FARGATE = node("n", labels={"eks.amazonaws.com/compute-type": "fargate"})
EXPORTER = daemonset("logs", hostNetwork=True, containers=[container(ports=[{"containerPort": 9100}])])
REFUSED = {"conditions": [{"type": "ReplicaFailure", "status": "True", "reason": "FailedCreate"}]}

CASES = {
    "it fits beside the daemon": ([NODE, LOGS], pod("web", cpu="1500m"), "admit"),
    "it takes the room of a daemon without a pod": ([NODE, LOGS], BIG, HELD),
    "it takes the room of a waiting daemon pod": ([NODE, LOGS, given_up()], BIG, HELD),
    "residents count": ([NODE, LOGS, resident("1")], pod("web", cpu="501m"), HELD),
    "the daemon is there": ([NODE, LOGS, daemon_pod(LOGS, "n")], pod("web", cpu="1500m"), "admit"),
    "nothing is held, so even too large a pod is not our matter": ([NODE], pod("web", cpu="3"), "admit"),
    "the node is starved already": ([NODE, LOGS, resident("1600m")], pod("web", cpu="400m"), "admit"),
    "it needs nothing that is short": ([NODE, LOGS, resident("1500m")], pod("web", memory="1Gi"), "admit"),
    "only the daemons that lose out are named": (
        [NODE, LOGS, daemonset("mesh", cpu="500m")],
        pod("web", cpu="1001m"),
        "held for mesh",
    ),
    "the last pod slot": ([node("n", pods=2), daemonset("logs"), resident("0")], pod("web"), HELD),
    "a host port that only a containerPort names": ([NODE, EXPORTER], pod("web", host_port=9100), HELD),
    "another host port": ([NODE, EXPORTER], pod("web", host_port=9101), "admit"),
    "a node that is not ready yet": (
        [node("n", taints=["node.kubernetes.io/not-ready:NoSchedule"]), LOGS],
        pod("web", cpu="1501m", tolerations=EVERYWHERE),
        HELD,
    ),
    "a node that the daemon does not tolerate": (
        [node("n", taints=["gpu:NoSchedule"]), LOGS],
        pod("web", cpu="2", tolerations=EVERYWHERE),
        "admit",
    ),
    "a Fargate node": ([FARGATE, daemonset("logs", cpu="500m", tolerations=EVERYWHERE)], BIG, "admit"),
    "the daemon's creates are refused": ([NODE, views.stored(LOGS, status=REFUSED)], BIG, "admit"),
    "the daemon's pod is gated": (
        [NODE, LOGS, given_up(spec={"schedulingGates": [{"name": "wait"}]})],
        BIG,
        "admit",
    ),
    "it is a daemon's pod itself": ([NODE, LOGS], given_up(daemonset("mesh", cpu="2")), "admit"),
    "it could preempt the daemon": ([NODE, LOGS], pod("web", cpu="2", priority=1), "outranked"),
    "it ranks higher but never preempts": (
        [NODE, LOGS],
        pod("web", cpu="2", priority=1, preemptionPolicy="Never"),
        HELD,
    ),
    "it outranks only one of two daemons": (
        [NODE, LOGS, daemonset("mesh", cpu="500m", priorityClassName="system-node-critical")],
        pod("web", cpu="1501m", priority=1),
        "held for mesh",
    ),
}


@pytest.mark.parametrize(("cluster", "incoming", "want"), CASES.values(), ids=CASES)
def test_review(cluster, incoming, want):
    assert outcome(Scene(*cluster).judge(incoming)) == want


OWN = {"app.kubernetes.io/name": "everynode"}
SCOPES = {
    "a selected node": ({"nodes": parse_selector("kubernetes.io/os=linux")}, BIG, HELD),
    "another node": ({"nodes": parse_selector("pool=a")}, BIG, "not-held"),
    "a selected DaemonSet": ({"daemonsets": parse_selector("!optional")}, BIG, HELD),
    "another DaemonSet": ({"daemonsets": parse_selector("tier=agent")}, BIG, "not-held"),
    "a selected namespace": ({"namespaces": parse_selector("team=a")}, BIG, HELD),
    "another namespace": ({"namespaces": parse_selector("team=b")}, BIG, "exempt"),
    "an unknown namespace": ({"namespaces": parse_selector("!team")}, pod("web", "new", cpu="2"), "exempt"),
    "an exempt namespace": ({"exempt_namespaces": {"default"}}, BIG, "exempt"),
    "an exempt namespace's daemon": ({"exempt_namespaces": {"default"}}, pod("web", "shop", cpu="2"), HELD),
    "a trusted namespace's DaemonSet": ({"trusted_namespaces": {"default"}}, BIG, HELD),
    "an untrusted one's": ({"trusted_namespaces": {"obs"}}, BIG, "not-held"),
    "an untrusted DaemonSet's pod is a workload": (
        {"trusted_namespaces": {"default"}},
        given_up(daemonset("miner", "tenant", cpu="2")),
        HELD,
    ),
    "our own pod": ({"own_namespace": "ours"}, pod("guard", "ours", OWN, cpu="2"), "exempt"),
    "our label elsewhere": ({"own_namespace": "ours"}, pod("web", labels=OWN, cpu="2"), HELD),
}


@pytest.mark.parametrize(("scope", "incoming", "want"), SCOPES.values(), ids=SCOPES)
def test_scope(scope, incoming, want):
    namespace = manifest("v1", "Namespace", "default", labels={"team": "a"})
    assert outcome(Scene(NODE, LOGS, namespace, **scope).judge(incoming)) == want


def test_admitted_bindings_count_before_the_watch_shows_them():
    scene = Scene(NODE, LOGS)
    assert [scene.review(pod(f"web-{index}", cpu="500m")) for index in range(4)] == ["admit"] * 3 + [HELD]


def test_exempt_pods_count_too():
    scene = Scene(NODE, LOGS, exempt_namespaces={"kube-system"})
    assert scene.review(pod("dns", "kube-system", cpu="1")) == "admit"
    assert scene.review(pod("web", cpu="1")) == HELD


def test_a_retry_replaces_its_entry():
    scene, web = Scene(NODE, node("other"), LOGS), pod("web", cpu="1500m")
    assert [scene.review(web), scene.review(web), scene.review(web, node="other")] == ["admit"] * 3
    assert len(scene.cluster.ledger) == 1
    assert scene.review(pod("next", cpu="1500m")) == "admit"


def test_judging_alone_leaves_no_trace():
    scene = Scene(NODE, LOGS)
    scene.judge(BIG), scene.judge(pod("small", cpu="1"))
    assert not (scene.cluster.ledger or scene.state.pods or scene.state.timers.nodes())


def test_an_admitted_binding_counts_although_the_watch_lags_far_behind():
    scene = Scene(NODE, LOGS)
    scene.review(pod("first", cpu="1500m"))
    scene.cluster.ledger.expire(T0 + 3600)
    assert scene.review(pod("second", cpu="500m"), at=3600) == HELD


FATES = {
    "it is still pending": (pod("first", cpu="1500m"), "admit"),
    "it is gone": (None, "admit"),
    "it is on another node": (resident("1500m", "first", "other"), "admit"),
    "it has run and ended": (
        views.stored(resident("1500m", "first"), status={"phase": "Succeeded"}),
        "admit",
    ),
    "it is bound": (resident("1500m", "first"), HELD),
}


@pytest.mark.parametrize(("latest", "want"), FATES.values(), ids=FATES)
def test_a_read_confirms_or_drops_an_admission_that_the_watch_never_shows(latest, want):
    scene = Scene(NODE, LOGS, pod("first", cpu="1500m"))
    scene.review(pod("first", cpu="1500m"))
    assert scene.state.overdue_admissions(T0 + BINDING_LIFETIME - 1) == []
    (overdue,) = scene.state.overdue_admissions(T0 + BINDING_LIFETIME)
    scene.state.confirm_or_drop(overdue, latest and views.record(latest), T0 + BINDING_LIFETIME)
    assert scene.review(pod("second", cpu="500m"), at=BINDING_LIFETIME) == want


@pytest.mark.parametrize(
    ("cached", "latest", "entries"),
    [(False, None, 0), (False, pod("first"), 1), (True, None, 1)],
    ids=["it came and went unseen", "it may yet be bound", "the watch will show its end"],
)
def test_a_pod_that_the_cache_lacks_is_read_within_seconds(cached, latest, entries):
    scene = Scene(NODE, LOGS, *([pod("first")] if cached else []))
    scene.review(pod("first"))
    for overdue in scene.state.overdue_admissions(T0 + 2):
        scene.state.confirm_or_drop(overdue, latest and views.record(latest), T0 + 2)
    assert len(scene.cluster.ledger) == entries


@pytest.mark.parametrize("later", [["SchedulerError"], ["SchedulerError", "Unschedulable"]])
def test_an_error_that_is_not_our_refusal_does_not_turn_a_wait_for_capacity_into_delay(later):
    scene, web = Scene(NODE, LOGS), pod("web", cpu="2")
    scene.review(web)
    for at, reason in [(5, "Unschedulable"), *((600, each) for each in later)]:
        scene.state.note_waiting(views.record(views.stored(web, status=unscheduled(reason))), T0 + at)
    assert scene.state.delay(views.record(web), T0 + 600) == 5


def test_a_read_does_not_drop_an_admission_that_came_after_it():
    scene, first = Scene(NODE, LOGS), pod("first", cpu="1500m")
    scene.review(first)
    (overdue,) = scene.state.overdue_admissions(T0 + 40)
    scene.review(first, at=41)
    scene.state.confirm_or_drop(overdue, views.record(first), T0 + 40)
    assert len(scene.cluster.ledger) == 1


@pytest.mark.parametrize(
    ("exact", "shown", "want"), [(False, False, "unverified"), (False, True, "admit"), (True, False, "admit")]
)
def test_in_doubt_a_node_holds_room_until_its_admitted_daemon_is_shown_there(exact, shown, want):
    scene = Scene(NODE, LOGS, given_up())
    scene.exact = exact
    assert scene.review(given_up()) == "admit"
    if shown:
        scene.put(daemon_pod(LOGS, "n"))
    assert scene.review(pod("web", cpu="1m")) == want


SMALL = pod("web", cpu="1m")
IN_DOUBT = {
    "the node has its daemon": ([daemon_pod(LOGS, "n")], SMALL, "admit"),
    "its daemon is missing": ([], SMALL, "unverified"),
    "its daemon is being replaced": ([daemon_pod(LOGS, "n", deleted=T0 + 30)], SMALL, "unverified"),
    "it is starved already": ([resident("1600m")], SMALL, "admit"),
    "the pod is exempt": ([], pod("dns", "kube-system", cpu="1m"), "unknown"),
    "the pod outranks the daemon": ([], pod("web", cpu="1m", priority=1), "unknown"),
    "the pod is the daemon's": ([], given_up(), "admit"),
}


@pytest.mark.parametrize(("pods", "incoming", "want"), IN_DOUBT.values(), ids=IN_DOUBT)
@pytest.mark.parametrize("source", ["its own cache", "a fresh read"])
def test_a_replica_without_the_ledger_admits_nothing_to_a_node_that_holds_room(source, pods, incoming, want):
    cached = pods if source == "its own cache" else [daemon_pod(LOGS, "n", name="long-gone")]
    scene = Scene(NODE, LOGS, *cached, exempt_namespaces={"kube-system"})
    scene.exact = False
    view = scene.view()
    if source == "a fresh read":
        view = ReviewedNode.from_read(scene.cluster, view.node, map(views.record, pods))
    assert outcome(scene.reviewer.judge(views.record(incoming), view, T0)) == want


def test_refusals_in_doubt_end_with_the_hold():
    scene = Scene(NODE, LOGS)
    scene.exact = False
    assert [scene.review(SMALL, at) for at in (0, 59, 60)] == ["unverified", "unverified", "unknown"]


@pytest.mark.parametrize(("pods", "want"), [([], "unverified"), ([daemon_pod(LOGS, "n")], "unknown")])
def test_a_pod_of_unknown_size_is_admitted_only_where_no_room_is_held(pods, want):
    unknown = placeholder_for(Binding("default", "web", "uid", "n", False))
    assert Scene(NODE, LOGS, *pods).review(unknown) == want


@pytest.mark.parametrize(("daemons", "want"), [([LOGS], "unverified"), ([], "unknown")])
def test_a_node_that_is_too_new_for_the_watch_holds_room(daemons, want):
    assert outcome(Scene(*daemons).reviewer.judge_unknown_node(views.record(SMALL), "new", T0)) == want


def test_a_binding_into_room_that_we_cannot_see_shows_that_we_are_behind():
    old = daemon_pod(LOGS, "n")
    scene, web = Scene(NODE, LOGS, old, resident("1500m")), views.record(pod("web", cpu="100m"))
    assert scene.reviewer.contradicts_cache(web, scene.view(), T0)
    scene.remove(old)
    assert not scene.reviewer.contradicts_cache(web, scene.view(), T0)
    assert scene.review(pod("web", cpu="100m")) == HELD


def test_a_hold_is_announced_once_on_the_daemonset_and_the_node():
    scene = Scene(NODE, LOGS, resident("1500m"))
    scene.review(pod("first", cpu="100m")), scene.review(pod("second", cpu="100m"))
    assert scene.reported() == [("RoomHeld", "DaemonSet", False), ("RoomHeld", "Node", False)]
    assert "default/logs (cpu 500m) on node n" in scene.events[0].message


def pool(name, count):
    return [node(f"{name}{index}", labels={"karpenter.sh/nodepool": name}) for index in range(count)]


def test_after_three_nodes_too_small_for_a_pod_and_the_daemons_it_is_admitted():
    scene = Scene(*pool("a", 4), *pool("b", 1), LOGS)
    tries = [scene.review(BIG, node=name) for name in ("a0", "a0", "a1", "a2", "a2", "b0")]
    assert tries == [HELD] * 6
    assert scene.reported().count(("NodeTooSmall", "Pod", True)) == 4
    assert scene.review(pod("another-size", cpu="1600m"), node="a3") == HELD
    assert scene.review(pod("same-size", cpu="1501m"), node="a3") == "launch-loop"


def test_nodes_that_are_merely_full_are_no_launch_loop():
    nodes = pool("a", 5)
    names = [each["metadata"]["name"] for each in nodes]
    scene = Scene(*nodes, LOGS, *(resident("1", f"on-{name}", name) for name in names))
    assert [scene.review(pod("web", cpu="1"), node=name) for name in names] == [HELD] * 5
    assert ("NodeTooSmall", "Pod", True) not in scene.reported()


def test_what_is_remembered_is_swept_away_with_its_cause():
    scene = Scene(*pool("a", 1), LOGS)
    scene.review(BIG, node="a0"), scene.review(pod("small"), node="a0")
    scene.put(resident("0", "small", "a0"))
    scene.guard.sweep(T0 + 7200)
    assert (list(scene.state.pods), scene.state.undersized_nodes) == ([views.uid_of(pod("small"))], {})
    scene.remove(pod("small"))
    scene.guard.sweep(T0 + 7200)
    assert not scene.state.pods
