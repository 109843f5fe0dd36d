"""Which of Karpenter's new claims are swapped, for what, and in which order."""

import pytest

from everynode.controllers.rightsize.core.launches import CAP_WINDOW, MOST_ATTEMPTS
from everynode.model.catalog import Catalog
from everynode.model.karpenter import DISRUPTED, MACHINE_FINALIZER, POOL_LABEL
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.model.selectors import parse_selector
from everynode.placement.evictability import DO_NOT_DISRUPT
from everynode.placement.scope import Scope
from tests.support import objects, views
from tests.unit.controllers.rightsize.scenes import (
    CATALOG,
    LATE,
    LIMIT_RANGE,
    LOGS,
    NETWORK,
    NODE_CLASS,
    NOW,
    Scene,
    claim,
    events,
    pool,
    static_pod,
    true_since,
    waiting,
)

LARGER = ["m.32", "m.64"]
MISCOUNTED = (pool(), LIMIT_RANGE, LOGS, waiting(), claim())
ADMITTED = objects.pod_spec(cpu="1")
GROWN = objects.daemonset("logs", "obs", cpu="1")
COUNTED = (pool(), GROWN, waiting(cpu="14"), claim())
CRASHING = {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}


def daemon_pod(age, daemonset=LOGS, spec=ADMITTED, **options):
    return views.daemon_pod(daemonset, "elsewhere", spec=spec, created=NOW - age, **options)


SIZING = {
    "a LimitRange sizes a daemon that has no pod yet": (MISCOUNTED, LARGER),
    "its first pod is too new for Karpenter to have seen": ((*MISCOUNTED, daemon_pod(30)), LARGER),
    "a webhook sizes it": ((pool(), LOGS, daemon_pod(30), waiting(), claim()), LARGER),
    "Karpenter has seen its pod": ((*MISCOUNTED, daemon_pod(71), waiting(cpu="14")), None),
    "Karpenter remembers a pod that has gone": ((*MISCOUNTED, waiting(cpu="14")), None),
    "the template states the request": ((pool(), GROWN, waiting(cpu="14"), waiting("b"), claim()), None),
    "Karpenter still has the size from before an update": (
        (
            pool(),
            GROWN,
            daemon_pod(999, GROWN, objects.pod_spec(cpu="600m"), current=False),
            waiting(),
            claim(cpu="15600m"),
        ),
        LARGER,
    ),
    "the daemon was created after the claim": (
        (pool(), views.stored(GROWN, created=NOW + 1), waiting(), claim(pods=1)),
        LARGER,
    ),
    "a daemon selects a late label": (
        (pool(LATE), NETWORK, daemon_pod(999, NETWORK), waiting(), claim(pods=1)),
        LARGER,
    ),
    "the pool sets that label itself": (
        (pool(LATE, {"labels": {"network": "ready"}}), NETWORK, waiting(cpu="14"), waiting("b"), claim()),
        None,
    ),
    "the label is not declared, so the daemon is not expected": (
        (pool(), NETWORK, waiting(), claim(pods=1)),
        None,
    ),
    "pod and daemon fit exactly": ((*MISCOUNTED, waiting(cpu="14900m"), claim(cpu="14900m")), None),
    "they are one millicore over": ((*MISCOUNTED, waiting(cpu="14901m"), claim(cpu="14901m")), LARGER),
    "many small pods": (
        (pool(), LIMIT_RANGE, LOGS, *(waiting(f"p{i}", "500m") for i in range(50)), claim(pods=31)),
        LARGER,
    ),
    "a static pod just fits": ((*COUNTED, *static_pod("900m")), None),
    "a static pod does not fit": ((*COUNTED, *static_pod("901m")), LARGER),
    "it runs in another pool": ((*COUNTED, *static_pod("901m", pool="gpu")), None),
    "it crowds out no daemon": ((pool(), waiting(), claim(pods=1), *static_pod("901m")), None),
    "it only pushes one of several pods to another node": (
        (pool(), GROWN, waiting(cpu="7"), waiting("b", "7"), claim(pods=3), *static_pod("901m")),
        None,
    ),
    "with a miscounted daemon, it rules out the next type too": (
        (*MISCOUNTED, *static_pod("15901m")),
        ["m.64"],
    ),
    "no pod is waiting any longer": ((pool(), LIMIT_RANGE, LOGS, claim()), None),
    "the daemon runs only on the small type": (
        (
            *MISCOUNTED,
            objects.daemonset("logs", "obs", nodeSelector={INSTANCE_TYPE: "m.16"}),
            waiting(cpu="15500m"),
            claim(cpu="15500m"),
        ),
        LARGER,
    ),
    "the limits rule out the largest type": ((*MISCOUNTED, pool(limits={"cpu": "100"})), ["m.32"]),
    "the claim is our provisioner's": ((*MISCOUNTED, claim(finalizers=[MACHINE_FINALIZER])), None),
    "the pool has a fixed size": ((*MISCOUNTED, pool(replicas=1)), None),
    "the pool has changed since": (
        (*MISCOUNTED, claim(annotations={"karpenter.sh/nodepool-hash": "0"})),
        None,
    ),
}


@pytest.mark.parametrize(("manifests", "types"), SIZING.values(), ids=SIZING)
def test_a_claim_is_swapped_only_if_its_pods_and_daemons_do_not_fit(manifests, types):
    scene = Scene(*manifests)
    scene.step("small")
    assert [scene.types_of(name) for name in scene.ours()] == ([types] if types else [])


def revision(daemonset, number, cpu, created):
    template = objects.daemonset("network", "obs", cpu=cpu, nodeSelector={"network": "ready"})["spec"][
        "template"
    ]
    made = objects.manifest("apps/v1", "ControllerRevision", f"network-{number}", "obs", revision=number)
    return views.stored(made | {"data": {"spec": {"template": template}}}, created=created, owner=daemonset)


MISTYPED = (revision(NETWORK, 1, "100m", NOW - 9000), revision(NETWORK, 2, "1", NOW - 60))
BLOCKED = {
    "no type is large enough": ((claim(types=["m.16"]),), {}, "none of its 1 instance types"),
    "minValues": ((claim(min_values=3),), {}, "minValues"),
    "limits": ((pool(limits={"cpu": "31"}),), {}, "the limits of the NodePool general"),
    "another cloud's catalog": (
        (),
        {"catalog": Catalog(CATALOG.types[:1], "types.csv")},
        "types.csv has none",
    ),
    "a failing release": ((daemon_pod(30, status=CRASHING),), {}, "fails wherever it has room"),
    "a mistyped release": (
        (pool(LATE), objects.daemonset("logs", "obs", cpu="0"), NETWORK, *MISTYPED),
        {},
        "kubectl rollout undo daemonset/network",
    ),
}


@pytest.mark.parametrize(("changes", "options", "why"), BLOCKED.values(), ids=BLOCKED)
def test_a_claim_that_cannot_be_swapped_is_reported_once(changes, options, why):
    scene = Scene(*MISCOUNTED, *changes, **options)
    scene.launch("small")
    assert why in events(scene.step("small"))["RightsizeBlocked"]
    assert not events(scene.step("small"))
    assert not scene.writes


@pytest.mark.parametrize(
    "scope",
    [
        Scope(trusted_namespaces=frozenset({"kube-system"})),
        Scope(daemonsets=parse_selector("tier=agent")),
        Scope(nodes=parse_selector(f"{POOL_LABEL}=other")),
    ],
)
def test_nothing_is_done_for_what_is_untrusted_or_not_selected(scope):
    scene = Scene(*MISCOUNTED, scope=scope)
    assert not events(scene.step("small"))
    assert not scene.writes


def test_the_new_claim_keeps_the_originals_requirements_but_not_what_its_launch_chose():
    original = claim(labels={POOL_LABEL: "general", "team": "b", ZONE: "east"})
    more = [{"key": "team", "operator": "In", "values": ["a", "b"]}, {"key": ZONE, "operator": "Exists"}]
    original["spec"]["requirements"] += more
    scene = Scene(*MISCOUNTED, pool(template={"labels": {"tier": "web"}}), original)
    scene.launch("small")
    scene.step("small")

    made = scene.stored["NodeClaim", scene.ours()[0]]
    assert made["metadata"]["labels"] == {
        POOL_LABEL: "general",
        "team": "b",
        "tier": "web",
        "cloud.test/nodeclass": "default",
    }
    assert made["metadata"]["annotations"].items() >= {
        ("karpenter.sh/nodepool-hash", "1"),
        (DO_NOT_DISRUPT, "true"),
    }
    assert made["metadata"]["ownerReferences"][0]["name"] == "general"
    assert [each["key"] for each in made["spec"]["requirements"]] == [INSTANCE_TYPE, "team", ZONE]
    assert made["spec"]["resources"]["requests"]["cpu"] == "16"
    assert (made["spec"]["nodeClassRef"], made["spec"]["expireAfter"]) == (NODE_CLASS, "100h")


@pytest.mark.parametrize(
    ("manifests", "cure"),
    [
        (MISCOUNTED, "write requests that add up to cpu 1 into its pod template"),
        (
            (pool(LATE), NETWORK, waiting(), claim(pods=1)),
            "(network=ready) to the template of the NodePool general",
        ),
    ],
)
def test_the_daemonset_is_told_the_lasting_cure(manifests, cure):
    assert cure in events(Scene(*manifests).step("small"))["DaemonMiscounted"]


def test_a_claim_that_was_launched_large_enough_is_left_alone():
    scene = Scene(*MISCOUNTED)
    scene.launch("small", "m.32")
    assert not scene.step("small").actions


def test_a_claim_whose_node_runs_a_workload_is_left_alone():
    scene = Scene(*MISCOUNTED, waiting("other", "1m"))
    scene.boot("small")
    assert scene.planner.plan("small", NOW).actions
    scene.bind("other", "small")
    assert not scene.step("small").actions


def test_the_original_goes_only_once_the_new_claim_is_launched():
    scene = Scene(*MISCOUNTED)
    scene.step("small")
    (new,) = scene.ours()
    assert not scene.step(new).actions and not scene.step("small").actions
    scene.launch(new)
    scene.step(new)
    assert scene.names("NodeClaim") == [new]


def test_the_new_claim_goes_instead_if_the_original_has_got_a_workload():
    scene = Scene(*MISCOUNTED)
    scene.step("small")
    scene.boot("small")
    scene.bind("large", "small")
    scene.launch(scene.ours()[0])
    scene.step(scene.ours()[0])
    assert scene.names("NodeClaim") == ["small"]


def test_the_original_goes_first_if_the_limits_cannot_hold_both():
    scene = Scene(*MISCOUNTED, pool(limits={"cpu": "32"}))
    scene.launch("small")
    assert [type(each).__name__ for each in scene.step("small").actions] == ["Patch", "Delete", "Create"]
    assert [scene.types_of(name) for name in scene.names("NodeClaim")] == [["m.32"]]


def test_a_claim_that_karpenter_cannot_launch_is_tried_a_few_times_and_the_original_stays():
    scene = Scene(*MISCOUNTED)
    for _ in range(MOST_ATTEMPTS):
        scene.step("small")
        scene.remove("NodeClaim", scene.ours()[0])
        scene.now += 15
    assert "has failed 3 times" in events(scene.step("small"))["RightsizeBlocked"]
    assert scene.names("NodeClaim") == ["small"]


def test_the_cap_outlasts_a_restart_and_the_claims_and_ends_after_an_hour():
    scene = Scene(*MISCOUNTED, claim("second"), cap=1)
    scene.step("small")
    scene.remove("NodeClaim", scene.ours()[0])
    scene.restart()
    scene.now += CAP_WINDOW - 1
    assert "--rightsize-max-launches" in events(scene.step("second"))["RightsizeBlocked"]
    scene.now += 2
    assert "Rightsized" in events(scene.step("second"))


def replacing(reason):
    """Return a scene in which Karpenter has begun to replace the node `old` with the claim `small`."""
    scene = Scene(pool(LATE), NETWORK, waiting(), claim("old", types=["m.32"]))
    scene.boot("old")
    scene.bind("large", "old")
    scene.now += 600
    conditions = true_since(NOW, "Initialized") + true_since(scene.now, "DisruptionReason", reason=reason)
    scene.edit("NodeClaim", "old", {"status": {"conditions": conditions}})
    scene.edit("Node", "old", {"spec": {"taints": [objects.taint(f"{DISRUPTED}:NoSchedule")]}})
    scene.put(claim(pods=1, types=["m.16"], created=scene.now))
    return scene


@pytest.mark.parametrize(("reason", "stopped"), [("Underutilized", True), ("Drifted", False)])
def test_a_consolidation_to_a_size_that_cannot_work_is_stopped(reason, stopped):
    scene = replacing(reason)
    scene.step("small")
    scene.step("old")
    assert (DO_NOT_DISRUPT in scene.annotations("Node", "old")) is stopped
    assert scene.names("NodeClaim") == (["old"] if stopped else ["old", "small"])


BACKLOGS = {
    "a pod of its size": (waiting("replica"), False),
    "a small pod": (waiting("replica", cpu="100m"), True),
    "a pod that is too large": (waiting("replica", cpu="500"), True),
    "a pod for other nodes": (waiting("replica", nodeSelector={"team": "other"}), True),
    "a gated pod": (objects.pod("replica", cpu="15", schedulingGates=[{"name": "queue"}]), True),
}


@pytest.mark.parametrize(("pending", "stopped"), BACKLOGS.values(), ids=BACKLOGS)
def test_a_claim_that_pending_pods_could_fill_is_not_taken_for_a_consolidation(pending, stopped):
    scene = replacing("Underutilized")
    scene.put(pending)
    scene.step("small")
    assert ("small" not in scene.names("NodeClaim")) is stopped
    assert (DO_NOT_DISRUPT in scene.annotations("Node", "old")) is stopped


def test_only_the_fullest_node_of_a_stopped_consolidation_is_marked():
    scene = replacing("Underutilized")
    scene.put(claim("light", types=["m.8"]), waiting("little", cpu="100m"))
    scene.boot("light")
    scene.bind("little", "light")
    scene.edit(
        "NodeClaim",
        "light",
        {"status": {"conditions": scene.stored["NodeClaim", "old"]["status"]["conditions"]}},
    )
    scene.edit("Node", "light", {"spec": scene.stored["Node", "old"]["spec"]})
    scene.step("small")
    assert [name for name in scene.names("Node") if DO_NOT_DISRUPT in scene.annotations("Node", name)] == [
        "old"
    ]


def test_a_consolidation_that_a_static_pod_rules_out_stays_stopped_on_a_node_with_several_pods():
    scene = replacing("Underutilized")
    scene.remove("DaemonSet", "network")
    scene.put(objects.daemonset("logs", "obs", cpu="0"), *static_pod("200m"), waiting("little", cpu="500m"))
    scene.put(waiting(cpu="15800m"), claim(cpu="15800m", types=["m.16"], created=scene.now))
    for pod in ("large", "little"):
        scene.bind(pod, "old")
    scene.step("small")
    scene.step("old")
    assert (scene.names("NodeClaim"), DO_NOT_DISRUPT in scene.annotations("Node", "old")) == (["old"], True)


@pytest.mark.parametrize(
    ("after", "cpu", "deleted"), [(1, "15", True), (1, "15100m", False), (6, "15", False)]
)
def test_a_second_claim_for_a_stopped_consolidation_is_deleted_and_not_swapped(after, cpu, deleted):
    scene = replacing("Underutilized")
    scene.step("small")
    scene.now += after
    scene.put(claim("again", cpu, pods=1, created=scene.now))
    scene.step("again")
    assert (scene.names("NodeClaim") == ["old"]) is deleted


def test_a_claim_that_looks_like_a_stopped_replacement_is_swapped_if_a_pending_pod_needs_it():
    scene = replacing("Underutilized")
    scene.step("small")
    scene.now += 1
    scene.put(waiting("replica"), claim("again", "15", pods=1, created=scene.now))
    scene.step("again")
    assert {"old", "again"} < set(scene.names("NodeClaim"))
