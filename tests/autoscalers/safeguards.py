"""Scenarios in which something stands in everynode's way. Only the real Karpenter plays them.

The stand-in knows no limits or budgets, and has no timers of its own.
"""

from everynode.model.rightsize import LAUNCH_LOG, RIGHTSIZE_ANNOTATION
from everynode.placement.evictability import DO_NOT_DISRUPT
from tests.support import objects
from tests.support.autoscalers import scenarios
from tests.support.autoscalers.pools import node_pool
from tests.support.plane import ALL, eventually


def tight_limits(trial):
    """The pool's limits hold the larger node, but not beside the one that is too small."""
    scenarios.add_daemon_sized_by_limit_range(trial.plane)
    trial.start(node_pool(limits={"cpu": "32"}), scenarios.LARGE_TYPES)
    outcome = scenarios.one_large_pod(trial)
    assert outcome.boots == 1, outcome
    return outcome


def crash_and_cleanup(trial):
    """everynode is killed once its claim exists. Later it is stopped, and `cleanup` removes its marks."""
    plane = trial.plane
    with scenarios.daemon_with_late_label(trial):
        plane.create(objects.deployment("large", cpu="15"))
        eventually(lambda: len(trial.claims.current()), 2)
        trial.everynode.kill()
        successor = trial.run_everynode()
        trial.settle()
    outcome = trial.outcome()
    assert (outcome.launches, outcome.boots, outcome.starved, outcome.evicted) == (2, 1, 0, 0), outcome
    assert len(plane.list("NodeClaim")) == 1
    assert _marks(plane) == {LAUNCH_LOG, RIGHTSIZE_ANNOTATION, DO_NOT_DISRUPT}

    successor.stop()
    plane.cli("cleanup", check=True)
    eventually(lambda: _marks(plane), set())
    return outcome


def drift_and_cure(trial):
    """A node that rightsize keeps drifts. Then the user applies the cure that the Event names."""
    plane = trial.plane

    def replace_node_by_drift(labels):
        trial.begin()
        plane.patch("NodePool", "default", {"spec": {"template": {"metadata": {"labels": labels}}}})
        eventually(lambda: trial.outcome().survivors, 0, timeout=300)
        trial.settle()
        outcome = trial.outcome()
        assert (outcome.nodes, outcome.starved, outcome.evicted, outcome.boots) == (1, 0, 1, 1), outcome
        return outcome

    with scenarios.daemon_with_late_label(trial):
        plane.create(objects.deployment("large", cpu="15"))
        trial.wait_until_steady()
        assert replace_node_by_drift({"release": "2"}).launches == 2
        assert f"({scenarios.LATE_LABEL}=ready)" in plane.events("network", "DaemonMiscounted")[0]["message"]
        outcome = replace_node_by_drift({scenarios.LATE_LABEL: "ready"})
    assert (outcome.launches, outcome.first_type) == (1, "m.32"), outcome
    assert _marks(plane) == {LAUNCH_LOG}
    return outcome


def consolidation_to_too_small(trial):
    """A pod leaves a node that Karpenter launched, and it tries to move the other to too small a type."""
    plane = trial.plane
    with scenarios.daemon_with_late_label(trial):
        plane.create_all([objects.deployment("large", cpu="15"), objects.deployment("other", cpu="10")])
        trial.wait_until_steady()
        trial.begin()
        plane.delete("Deployment", "other")
        eventually(lambda: plane.events(reason="ConsolidationBlocked", namespace="default"))
        trial.settle()
    outcome = trial.outcome()
    # The one pod that was deleted is `other`.
    assert (outcome.survivors, outcome.boots, outcome.evicted, outcome.starved) == (1, 0, 1, 0), outcome
    assert len(plane.list("NodeClaim")) == 1
    return outcome


def budget_and_bad_release(trial):
    """A budget of zero keeps a node from being replaced, and so does a mistyped update of the daemon."""
    plane = trial.plane

    def blocked_by(words):
        eventually(lambda: any(words in each["message"] for each in plane.events("logs", "RepairBlocked")))
        assert not trial.autoscaler.disrupt(patience=15)

    plane.create(objects.daemonset("logs", cpu="100m"))
    trial.start(node_pool(consolidate_after="Never", budget="0"), ["m.4", "m.8"])
    plane.create(objects.deployment("large", cpu="3800m"))
    trial.wait_until_steady()
    scenarios.await_next_second()
    trial.begin()

    scenarios.update_daemon(plane, objects.pod_spec("example.test/app:2", cpu="1500m"))
    blocked_by("kubectl rollout undo")
    scenarios.update_daemon(plane, objects.pod_spec("example.test/app:3", cpu="150m"))
    blocked_by("the budgets of the NodePool")
    assert (trial.outcome().launches, trial.outcome().evicted) == (0, 0)

    plane.patch("NodePool", "default", {"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}})
    eventually(lambda: trial.outcome().survivors, 0, timeout=300)
    trial.wait_until_steady()
    outcome = trial.outcome()
    assert (outcome.launches, outcome.evicted, outcome.waited_for_boot) == (1, 1, 0), outcome
    return outcome


def hold_without_the_mark(trial):
    """The guard may not patch nodes, so it opens a held node before Karpenter can remove it."""
    plane = trial.plane
    namespace = scenarios.add_daemon_that_holds_nodes(plane)
    trial.start(node_pool(consolidate_after="0s"), ["m.2"])
    plane.create(objects.deployment("web", cpu="500m"))
    eventually(lambda: plane.events("agent", "NodeMarkRefused", namespace))
    assert not trial.autoscaler.disrupt(), "the node was removed while it was held"
    assert plane.pods()[0]["spec"].get("nodeName")
    assert "guard.markHeldNodes" in plane.events("agent", "HoldExpired", namespace)[0]["message"]
    return trial.outcome()


def miscount_without_rightsize(trial):
    """The guard refuses a pod on three nodes that are too small, and then admits it to end the loop."""
    with scenarios.daemon_with_late_label(trial):
        trial.plane.create(objects.deployment("large", cpu="15"))
        trial.settle()
    outcome = trial.outcome()
    assert (outcome.starved, outcome.causes) == (1, {"undersized-at-launch"}), outcome
    assert outcome.launches <= 4, outcome
    return outcome


def _marks(plane):
    found = (each for kind in ("NodePool", "NodeClaim", "Node") for each in plane.list(kind, ALL))
    keys = {key for each in found for key in each["metadata"].get("annotations", {})}
    return keys & {LAUNCH_LOG, RIGHTSIZE_ANNOTATION, DO_NOT_DISRUPT}
