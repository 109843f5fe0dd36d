"""Which held nodes the guard marks against Karpenter's disruption, and when it unmarks them."""

import pytest

from everynode.controllers.cleanup import plan_cleanup
from everynode.controllers.guard.core.node_marks import HELD_ANNOTATION, RETRY_AFTER
from everynode.model.karpenter import INITIALIZED_LABEL, KARPENTER_POOL_HASH, POOL_LABEL, UNREGISTERED
from everynode.placement.evictability import DO_NOT_DISRUPT
from tests.support import views
from tests.support.autoscalers.pools import node_pool
from tests.support.objects import node
from tests.support.views import T0, daemon_pod
from tests.unit.controllers.guard.scenes import MAX_READY_HOLD, Scene
from tests.unit.controllers.guard.test_readiness import AGENT, STARTING, WEB, agent

MARK = {HELD_ANNOTATION: "true", DO_NOT_DISRUPT: "true"}
UNMARK = dict.fromkeys(MARK)
USERS_MARK = {DO_NOT_DISRUPT: "true"}
READY = daemon_pod(AGENT, "n")
TOLERANT = agent(tolerations=[{"operator": "Exists"}])


def pool_node(annotations=None, initialized=True, hash_key=KARPENTER_POOL_HASH, **more):
    labels = {POOL_LABEL: "default"} | ({INITIALIZED_LABEL: "true"} if initialized else {})
    return node("n", labels=labels, annotations={hash_key: "1", **(annotations or {})}, **more)


CASES = {
    "the daemon is starting": ([pool_node(), AGENT, STARTING], 0, [MARK]),
    "the node is marked already": ([pool_node(MARK), AGENT, STARTING], 0, []),
    "someone removed half of the mark": ([pool_node({HELD_ANNOTATION: "true"}), AGENT], 0, [MARK]),
    "the node is in no NodePool": ([AGENT, STARTING], 0, []),
    "Karpenter has not registered it": ([pool_node(taints=[f"{UNREGISTERED}:NoExecute"]), TOLERANT], 0, []),
    "the daemon does not ask": ([pool_node(), agent("false"), STARTING], 0, []),
    "the user has marked it": ([pool_node(USERS_MARK), AGENT, STARTING], 0, []),
    "the user's mark outlasts the hold": ([pool_node(USERS_MARK), AGENT, READY], 0, []),
    "the daemon is Ready": ([pool_node(MARK), AGENT, READY], 0, [UNMARK]),
    "the deadline has passed": ([pool_node(MARK), AGENT, STARTING], MAX_READY_HOLD, [UNMARK]),
    "the DaemonSet is gone": ([pool_node(MARK)], 0, [UNMARK]),
}


def annotations_of(patches):
    assert all(patch.unchanged for patch in patches)
    return [patch.body["metadata"]["annotations"] for patch in patches]


@pytest.mark.parametrize(("manifests", "at", "wanted"), CASES.values(), ids=CASES)
def test_marks(manifests, at, wanted):
    assert annotations_of(Scene(*manifests).guard.marks.plan(T0 + at)) == wanted


@pytest.mark.parametrize(("annotations", "wanted"), [(MARK, [UNMARK]), (USERS_MARK, [])])
def test_cleanup_removes_only_the_guards_mark(annotations, wanted):
    assert annotations_of(plan_cleanup(views.cluster_of(pool_node(annotations)))) == wanted


def refused_mark(consolidate_after, **node_fields):
    """Return a scene in which the API server has refused to mark a held node, and the Events of that."""
    pool = node_pool(consolidate_after=consolidate_after)
    scene = Scene(pool, pool_node(**node_fields), AGENT, STARTING)
    (patch,) = scene.guard.marks.plan(T0)
    assert scene.review(WEB, at=MAX_READY_HOLD - 1) == "not-ready"
    return scene, scene.guard.marks.record_refusal(patch, "forbidden", T0)


def test_a_refused_mark_is_reported_on_the_daemonset_too_and_tried_again_later():
    scene, events = refused_mark("Never")
    assert [(each.reason, each.kind.name, each.warning) for each in events] == [
        ("NodeMarkRefused", "Node", True),
        ("NodeMarkRefused", "DaemonSet", True),
    ]
    assert all("guard.markHeldNodes" in each.message and "forbidden" in each.message for each in events)
    assert not scene.guard.marks.plan(T0 + RETRY_AFTER - 1)
    assert annotations_of(scene.guard.marks.plan(T0 + RETRY_AFTER)) == [MARK]


@pytest.mark.parametrize(
    ("consolidate_after", "node_fields", "opens_at"),
    [
        ("0s", {}, 10),
        ("1m", {}, 60),
        ("Never", {}, MAX_READY_HOLD),
        ("0s", {"initialized": False}, MAX_READY_HOLD),
        ("0s", {"hash_key": "not-karpenters"}, MAX_READY_HOLD),
    ],
)
def test_an_unmarked_node_is_opened_before_karpenter_can_remove_it(consolidate_after, node_fields, opens_at):
    scene, _ = refused_mark(consolidate_after, **node_fields)
    scene.guard.sweep(T0 + 1)
    assert [scene.review(WEB, at) for at in (opens_at - 1, opens_at)] == ["not-ready", "admit"]


def test_a_node_that_gets_the_annotation_after_all_stays_held():
    scene, _ = refused_mark("0s")
    scene.put(pool_node(USERS_MARK))
    assert scene.review(WEB, at=60) == "not-ready"
