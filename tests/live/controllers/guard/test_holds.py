"""How holds begin and end, and the ways of limiting them."""

from tests.live.controllers.guard.steps import (
    CONFIGURATION,
    REVIEW_TIMEOUT,
    STARVED,
    bind,
    hold_room,
    is_held_back,
    mark_unschedulable,
    node_of,
    subjects,
    waiting,
)
from tests.support import objects
from tests.support.chart import NAME, install, only
from tests.support.plane import condition, eventually, stays
from tests.support.processes import metric

PAUSED = "everynode.io/paused"


def test_a_daemon_whose_pods_are_refused_holds_workloads_back_for_max_hold_only(plane):
    # Without `status`, nothing tells the guard of the refusal, and only its clock can end the hold.
    guard = install(
        plane, {"components": ["guard"], "guard": {"maxHold": "2s", "timeoutSeconds": REVIEW_TIMEOUT}}
    ).run()
    plane.add_nodes([objects.node("n")])
    plane.create(objects.daemonset("logs", cpu="500m", serviceAccountName="absent"))
    eventually(lambda: metric(guard, "everynode_missing_daemons", daemonset="logs"), 1)
    plane.create(objects.pod("web", cpu="2"))

    eventually(lambda: node_of(plane, "web"), "n")
    assert "is held for DaemonSet" in plane.events("web", "FailedScheduling")[0]["message"]
    eventually(lambda: subjects(plane, "RoomHeld"), {("DaemonSet", "Normal"), ("Node", "Normal")})
    eventually(lambda: subjects(plane, "HoldExpired"), {("DaemonSet", "Warning"), ("Node", "Warning")})
    assert metric(guard, "everynode_guard_holds_expired_total", daemonset="logs") == 1
    assert metric(guard, "everynode_guard_waivers_total", reason="hold-expired") == 1
    eventually(lambda: metric(guard, "everynode_guard_delay_seconds_count"), 1)
    assert metric(guard, "everynode_guard_delay_seconds_sum") >= 2
    eventually(lambda: metric(guard, "everynode_missing_daemons", cause="room-taken"), 1)
    eventually(lambda: metric(guard, STARVED, reason="hold-expired"), 1)


def test_with_status_running_the_hold_ends_as_soon_as_the_refusal_is_known(plane, release):
    release.run("--max-hold=1h")
    plane.add_nodes([objects.node("n")])
    plane.create(objects.daemonset("logs", cpu="500m", serviceAccountName="absent"))
    eventually(lambda: condition(plane.get("DaemonSet", "logs"), "ReplicaFailure"))
    plane.create(objects.pod("web", cpu="2"))
    eventually(lambda: node_of(plane, "web"), "n")


def test_the_guard_and_its_successor_refuse_what_would_overcommit_a_node_after_its_binding(plane, release):
    plane.add_nodes([objects.node("n")])
    plane.create(objects.pod("resident", cpu="2", nodeName="n"))
    plane.create(objects.daemonset("logs", cpu="500m"))
    eventually(lambda: condition(plane.pods("app=logs")[0], "PodScheduled")["reason"], "Unschedulable")
    assumed = waiting(plane, "assumed", "2", "kube-system")
    plane.control.stop("kube-scheduler")
    try:
        guard = release.run()
        plane.delete("Pod", "resident", grace=0)
        (daemon,) = eventually(lambda: plane.pods("app=logs", node="n"))
    finally:
        plane.control.start_scheduler()
    assert daemon["metadata"]["annotations"] == {"everynode.io/bound-by": "guard"}
    eventually(lambda: subjects(plane, "DaemonBound"), {("DaemonSet", "Normal"), ("Node", "Normal")})
    eventually(lambda: "has just gone to a daemon" in bind(plane, assumed, dry_run=True))

    assert guard.stop() == 0
    release.run()
    eventually(lambda: "has just gone to a daemon" in bind(plane, assumed, dry_run=True))


def test_nodes_too_small_for_a_pod_and_the_daemon_are_not_launched_for_ever(plane, release):
    guard = release.run()
    plane.create(objects.daemonset("logs", cpu="500m", schedulerName="slow"))
    mark_unschedulable(plane, plane.create(objects.pod("tried", schedulerName="slow")))
    plane.create(objects.pod("large", cpu="1800m"))

    def fate(node):
        """The daemon always loses the race for the node, and takes its room once that is held."""
        if node_of(plane, "large"):
            return "bound"
        if plane.events(node, "RoomHeld", "default"):
            (daemon,) = (pod for pod in plane.pods("app=logs") if "nodeName" not in pod["spec"])
            bind(plane, daemon, node)
            return "refused"
        return None

    fates = []
    for name in ("small-1", "small-2", "small-3", "small-4"):
        plane.add_nodes([objects.node(name, labels={"karpenter.sh/nodepool": "small"})])
        fates.append(eventually(lambda name=name: fate(name)))
    assert fates == ["refused", "refused", "refused", "bound"]
    assert metric(guard, "everynode_guard_waivers_total", reason="launch-loop") == 1
    eventually(lambda: subjects(plane, "NodeTooSmall"), {("Pod", "Warning"), ("Node", "Warning")})


def test_selectors_exemptions_and_fargate_limit_what_is_held(plane):
    scope = {"nodeSelector": "!spared", "namespaceSelector": "!spared", "daemonSetSelector": "!spared"}
    release = install(plane, {"scope": scope, "guard": {"timeoutSeconds": REVIEW_TIMEOUT}})
    guard = release.run()
    fargate = objects.node("fargate", labels={"eks.amazonaws.com/compute-type": "fargate"})
    hold_room(plane, objects.node("n"), objects.node("spared", labels={"spared": "yes"}), fargate)
    web = waiting(plane, "web", "2")
    eventually(lambda: is_held_back(plane, web))

    assert not is_held_back(plane, web, "spared")
    assert not is_held_back(plane, web, "fargate")
    eventually(lambda: metric(guard, "everynode_missing_daemons"), 2)
    own = only(release.manifests, "Deployment")["spec"]["template"]["metadata"]["labels"]
    for namespace, labels in (
        ("kube-system", None),
        (plane.new_namespace(labels={"spared": "yes"}), None),
        (release.namespace, own),
    ):
        assert not is_held_back(plane, waiting(plane, "exempt", "2", namespace, labels=labels))
    plane.patch("DaemonSet", "logs", {"metadata": {"labels": {"spared": "yes"}}})
    eventually(lambda: not is_held_back(plane, web))


def test_a_pause_admits_everything_and_writes_nothing_until_it_is_lifted(plane, release):
    guard = release.run()
    hold_room(plane, objects.node("n"), objects.node("other"))
    first, second = waiting(plane, "first", "2"), waiting(plane, "second", "2")
    eventually(lambda: is_held_back(plane, first))

    plane.annotate("Namespace", release.namespace, {PAUSED: "true"})
    eventually(lambda: metric(guard, "everynode_paused"), 1)
    plane.forget_writes()
    assert bind(plane, first) == ""
    eventually(lambda: metric(guard, "everynode_guard_would_refuse_total"), 1)
    eventually(lambda: metric(guard, STARVED, reason="paused"), 1)
    stays(lambda: plane.writes(release.user), [])

    plane.annotate("Namespace", release.namespace, {PAUSED: None})
    eventually(lambda: is_held_back(plane, second, "other"))


def test_a_dry_run_counts_what_it_would_refuse_and_changes_nothing(plane):
    release = install(plane, {"dryRun": True})
    guard = release.run()
    hold_room(plane)
    eventually(lambda: metric(guard, "everynode_missing_daemons"), 1)
    plane.create(objects.pod("web", cpu="2"))

    eventually(lambda: node_of(plane, "web"), "n")
    eventually(lambda: metric(guard, "everynode_guard_would_refuse_total"), 1)
    eventually(lambda: metric(guard, "everynode_missing_daemon_node_seconds_total", daemonset="logs") > 0)
    assert '"would refuse"' in guard.logs()
    assert plane.writes(release.user, ignore=(), dry_runs=True) == []
    assert plane.find(CONFIGURATION, NAME) is None
