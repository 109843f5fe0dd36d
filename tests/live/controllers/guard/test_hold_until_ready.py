"""A DaemonSet that asks for it keeps workloads off a new node until it is Ready there."""

from datetime import datetime

from everynode.model.karpenter import POOL_LABEL
from everynode.sandbox import settings
from tests.live.controllers.guard.steps import REFUSALS, node_of
from tests.support import objects
from tests.support.plane import condition, eventually, stays
from tests.support.processes import metric


def add_agent(plane, guard, value="true", **spec):
    """Add the DaemonSet, in a namespace of its own, and a node.

    Return that namespace once the guard has both.
    """
    namespace = plane.new_namespace()
    agent = objects.daemonset("agent", namespace, cpu="100m", **spec)
    agent["metadata"]["annotations"] = {"everynode.io/hold-until-ready": value}
    plane.create(agent)
    plane.add_nodes([objects.node("n")])
    eventually(lambda: metric(guard, "everynode_missing_daemons", daemonset="agent"), 1)
    return namespace


def test_workloads_wait_for_the_daemon_but_what_it_may_need_does_not(plane, release):
    guard = release.run()
    security = add_agent(plane, guard, pod_annotations={settings.IGNORE: "true"})
    plane.create(objects.pod("web", cpu="100m"))
    plane.create(objects.pod("operator", security, cpu="100m"))
    eventually(lambda: node_of(plane, "operator", security), "n")
    eventually(lambda: "until it is Ready" in condition(plane.get("Pod", "web"), "PodScheduled")["message"])
    (agent,) = eventually(lambda: plane.pods("app=agent", security, node="n"))
    stays(lambda: node_of(plane, "web"), None, seconds=2)
    eventually(lambda: plane.events("n", "NodeHeld", "default"))
    # By default, the chart does not let the guard mark a node of Karpenter's.
    plane.patch("Node", "n", {"metadata": {"labels": {POOL_LABEL: "default"}}})
    refusals = eventually(lambda: plane.events("agent", "NodeMarkRefused", security))
    assert 'cannot patch resource "nodes"' in refusals[0]["message"]

    plane.annotate("Pod", agent["metadata"]["name"], {settings.IGNORE: None}, security)
    eventually(lambda: node_of(plane, "web"), "n")
    assert metric(guard, REFUSALS, reason="not-ready")
    assert metric(guard, "everynode_guard_holds_expired_total") == 0


def test_the_node_is_opened_when_the_daemon_fails_everywhere(plane, release):
    guard = release.run("--max-ready-hold=1h")
    security = add_agent(
        plane, guard, image=f"example.test/{settings.PULL_ERROR}", pod_annotations={settings.IGNORE: "true"}
    )
    plane.create(objects.pod("web", cpu="100m"))
    eventually(lambda: metric(guard, REFUSALS, reason="not-ready"))

    (agent,) = eventually(lambda: plane.pods("app=agent", security, node="n"))
    plane.annotate("Pod", agent["metadata"]["name"], {settings.IGNORE: None}, security)
    eventually(lambda: node_of(plane, "web"), "n")
    eventually(lambda: "is Ready on no node" in plane.events("agent", "HoldExpired", security)[0]["message"])


def test_the_node_is_opened_at_the_deadline_and_a_mistyped_annotation_is_reported(plane, release):
    guard = release.run("--max-ready-hold=6s")
    plane.create(objects.pod("web", cpu="100m", nodeSelector={"open": "yes"}))
    security = add_agent(plane, guard, image=f"example.test/{settings.NEVER_READY}")
    plane.patch("Node", "n", {"metadata": {"labels": {"open": "yes"}}})
    eventually(lambda: node_of(plane, "web"), "n")
    bound = condition(plane.get("Pod", "web"), "PodScheduled")["lastTransitionTime"]
    created = plane.get("Node", "n")["metadata"]["creationTimestamp"]
    assert (datetime.fromisoformat(bound) - datetime.fromisoformat(created)).total_seconds() >= 6

    plane.annotate("DaemonSet", "agent", {"everynode.io/hold-until-ready": "yes"}, security)
    eventually(lambda: plane.events("agent", "InvalidAnnotation", security))
