"""How long a node that rightsize launched is kept from Karpenter, and what is left afterwards."""

import pytest

from everynode.controllers.cleanup import plan_cleanup
from everynode.controllers.rightsize.core.marked_claims import FILLS_WITHIN, LAUNCHES_WITHIN
from everynode.model.node_startup import STARTUP_TIMEOUT
from everynode.model.rightsize import CAPACITY_REQUEST, LAUNCH_LOG, RIGHTSIZE_ANNOTATION
from everynode.placement.evictability import DO_NOT_DISRUPT, marked_do_not_disrupt
from tests.support import objects, views
from tests.unit.controllers.rightsize.scenes import (
    LATE,
    LIMIT_RANGE,
    LOGS,
    NETWORK,
    NOW,
    Scene,
    claim,
    events,
    pool,
    static_pod,
    true_since,
    waiting,
)


def swapped(*manifests, daemonset=NETWORK, boot=True):
    """Return a scene in which a swap has ended with the pod beside the daemon, and the new claim's name."""
    scene = Scene(pool(LATE), daemonset, waiting(), claim(pods=1), *manifests)
    scene.step("small")
    (name,) = scene.ours()
    scene.launch(name)
    scene.step(name)
    if boot:
        scene.boot(name)
        scene.put(views.daemon_pod(daemonset, name, spec=objects.pod_spec(cpu="1"), created=NOW))
        scene.bind("large", name)
    return scene, name


def marks(scene, name):
    kinds = ("NodeClaim", "Node")
    return {key for kind in kinds for key in scene.annotations(kind, name) if "hash" not in key}


def test_the_mark_lasts_until_karpenter_has_seen_the_daemons_pod():
    scene, name = swapped(LIMIT_RANGE, daemonset=LOGS)
    scene.now = NOW + 61
    assert not scene.step(name).actions
    scene.now = NOW + 70
    assert "counts its daemons in full" in events(scene.step(name))["ConsolidationAllowed"]
    assert not marks(scene, name)
    assert not scene.step(name).actions


@pytest.mark.parametrize(("cpu", "released"), [("14900m", False), ("14901m", True)])
def test_the_mark_stays_if_only_a_static_pod_keeps_the_pod_off_the_smaller_type(cpu, released):
    scene, name = swapped(LIMIT_RANGE, *static_pod("100m"), waiting(cpu=cpu), claim(cpu=cpu), daemonset=LOGS)
    scene.now += 86_400
    scene.step(name)
    assert bool(marks(scene, name)) is not released


DRIFTED = {"status": {"conditions": true_since(NOW, "Launched", "Initialized", "Drifted")}}
CHANGES = {
    "nothing": (lambda scene, name: None, False),
    "the guard takes do-not-disrupt off the node": (
        lambda scene, name: scene.edit("Node", name, {"metadata": {"annotations": {DO_NOT_DISRUPT: None}}}),
        False,
    ),
    "the cure": (lambda scene, name: scene.put(pool(LATE, {"labels": {"network": "ready"}})), True),
    "the DaemonSet is deleted": (lambda scene, name: scene.remove("DaemonSet", "network"), True),
    "drift": (lambda scene, name: scene.edit("NodeClaim", name, DRIFTED), True),
    "the pod ends": (lambda scene, name: scene.remove("Pod", "large"), True),
    "the pod shrinks too little": (
        lambda scene, name: scene.put(waiting(cpu="14901m", nodeName=name)),
        False,
    ),
    "the pod shrinks enough": (lambda scene, name: scene.put(waiting(cpu="14900m", nodeName=name)), True),
    "the pool is deleted": (lambda scene, name: scene.remove("NodePool", "general"), True),
}


@pytest.mark.parametrize(("change", "released"), CHANGES.values(), ids=CHANGES)
def test_the_mark_for_a_late_label_stays_until(change, released):
    scene, name = swapped()
    scene.now += 86_400
    change(scene, name)
    scene.step(name)
    assert marks(scene, name) == (set() if released else {RIGHTSIZE_ANNOTATION, DO_NOT_DISRUPT})
    assert scene.annotations("Node", name) == scene.annotations("NodeClaim", name)


@pytest.mark.parametrize(("after", "remains"), [("0s", True), ("Never", False)])
def test_an_unused_node_is_left_to_karpenter_or_deleted(after, remains):
    scene, name = swapped(pool(LATE, after=after, budget="1"), boot=False)
    scene.boot(name)
    scene.now += FILLS_WITHIN - 1
    assert not scene.step(name).actions
    scene.now += 1
    scene.step(name)
    assert scene.ours() == ([name] if remains else [])
    assert not (remains and marks(scene, name))


def test_the_deletion_of_an_unused_node_waits_for_the_pools_budget():
    scene, name = swapped(pool(LATE, after="Never", budget="0"), boot=False)
    scene.boot(name)
    scene.now += FILLS_WITHIN
    assert not scene.step(name).actions
    scene.put(pool(LATE, after="Never", budget="1"))
    scene.step(name)
    assert scene.ours() == []


def test_a_claim_that_never_gets_a_working_node_is_deleted():
    scene, name = swapped(boot=False)
    scene.now += STARTUP_TIMEOUT - 1
    assert not scene.step(name).actions
    scene.now += 1
    scene.step(name)
    assert not scene.names("NodeClaim")


def test_a_claim_that_is_not_launched_is_soon_deleted_and_the_original_stays():
    scene = Scene(pool(LATE), NETWORK, waiting(), claim(pods=1))
    scene.step("small")
    scene.now += LAUNCHES_WITHIN
    scene.step(scene.ours()[0])
    assert scene.names("NodeClaim") == ["small"]


def test_the_pools_own_do_not_disrupt_annotation_is_kept_and_respected():
    scene, name = swapped(pool(LATE, {"annotations": {DO_NOT_DISRUPT: "true"}}))
    assert marked_do_not_disrupt(scene.cluster.nodes[name])
    scene.remove("DaemonSet", "network")
    scene.step(name)
    assert marks(scene, name) == {DO_NOT_DISRUPT}


def test_rightsizes_own_mark_does_not_stop_repair():
    scene, name = swapped()
    assert not marked_do_not_disrupt(scene.cluster.nodes[name])


@pytest.mark.parametrize("text", ["", "{", "[]", '{"schema":2,"purpose":"swap"}', "[" * 5000])
def test_unreadable_annotations_are_removed_or_replaced(text):
    scene, name = swapped()
    scene.edit("NodeClaim", name, {"metadata": {"annotations": {RIGHTSIZE_ANNOTATION: text}}})
    scene.edit("Node", name, {"metadata": {"annotations": {CAPACITY_REQUEST: text}}})
    scene.edit("NodePool", "general", {"metadata": {"annotations": {LAUNCH_LOG: text}}})
    scene.put(waiting("second"), claim("second", pods=1))
    assert "Rightsized" in events(scene.step("second"))
    scene.step(name)
    scene.answer_requests()
    assert scene.annotations("Node", name).keys() == {"karpenter.sh/nodepool-hash"}


def test_cleanup_removes_everything_that_rightsize_stored():
    scene, name = swapped()
    scene.edit("Node", name, {"metadata": {"annotations": {CAPACITY_REQUEST: "{}"}}})
    for patch in plan_cleanup(scene.cluster):
        scene.apply(patch)
    assert not marks(scene, name) and LAUNCH_LOG not in scene.annotations("NodePool", "general")
    assert not plan_cleanup(scene.cluster)
