"""Which nodes the disruption queue chooses, for each reason."""

import pytest

from everynode.controllers.provisioner.core.disruption.candidates import SETTLED_AFTER
from everynode.controllers.provisioner.core.pools import plan_pool_update
from everynode.model.disruption_commands import command_of
from everynode.model.karpenter import LIFECYCLE_LABELS
from everynode.model.planned_moves import moves_of
from everynode.model.times import parse_instant
from everynode.placement.scope import Scope
from tests.support import objects
from tests.support.updates import updated_daemonset
from tests.support.views import T0, daemon_pod, running, stored
from tests.unit.controllers.provisioner.scenes import (
    REPLACE_AFTER,
    UNHEALTHY_AFTER,
    Scene,
    claim,
    member,
    node,
    pool,
    protected_for,
    unscheduled,
    waiting,
    workload,
)

DISRUPTED_TAINT = ["karpenter.sh/disrupted:NoSchedule"]
KEPT = {"karpenter.sh/do-not-disrupt": "true"}
LOGS = objects.daemonset("logs", cpu="400m")


def chosen(scene, now=T0):
    """Run the queue. Return the reason of each claim's command, and `blocked` for each node that says so."""
    blocked = [each.split()[1] for each in scene.disrupt(now) if each.startswith("ReplacementBlocked")]
    commands = {name: command_of(each) for name, each in scene.state.claims.items()}
    return {name: each.reason for name, each in commands.items() if each} | dict.fromkeys(blocked, "blocked")


def budgets(*each, **more):
    return pool(disruption={"budgets": list(each)}, **more)


EMPTIES = {
    "empty": (member(), ["Empty"]),
    "only daemons and static pods": ([*member(), daemon_pod(LOGS, "n"), workload(owner=node())], ["Empty"]),
    "a finished pod": ([*member(), stored(workload(), status={"phase": "Succeeded"})], ["Empty"]),
    "a workload": ([*member(), workload()], []),
    "a terminating workload": ([*member(), workload(deleted=T0)], []),
    "a waiting pod fits": ([*member(), waiting(cpu="1")], []),
    "a preemptor is on its way": ([*member(), stored(waiting(), status={"nominatedNodeName": "n"})], []),
    "the node is marked": (member(annotations=KEPT), []),
    "the claim is marked": ([claim(annotations=KEPT), node()], []),
    "a daemon's pod is marked": ([*member(), workload(owner=LOGS, annotations=KEPT)], []),
    "still starting": ([claim(stages=2), node()], []),
    "launched by another": ([claim(ours=False), node()], []),
    "no claim": ([node()], []),
    "Never": ([*member(), pool(disruption={"consolidateAfter": "Never"})], []),
    "a pool of fixed size": ([*member(), pool(replicas=1)], []),
}


@pytest.mark.parametrize(("manifests", "want"), EMPTIES.values(), ids=EMPTIES)
def test_empty_nodes(manifests, want):
    assert list(chosen(Scene(pool(), *manifests)).values()) == want


def test_an_empty_node_waits_again_after_each_workload_is_tainted_and_only_then_removed():
    scene = Scene(pool(disruption={"consolidateAfter": "30s"}), *member())
    assert (scene.disrupt(), scene.last_pass.wake_at) == ([], T0 + 30)
    scene.now = T0 + 20
    scene.put(workload(), stored(workload(), status={"phase": "Succeeded"}))
    said = [scene.disrupt(T0 + t) for t in (49, 50, 50.9, 51)]
    assert said == [[], ["DisruptionStarted n"], [], ["Empty n"]]


MONDAY_NOON = parse_instant("2027-02-01T12:00:00Z")
OFFICE_HOURS = {"nodes": "0", "schedule": "0 9 * * mon-fri", "duration": "8h"}
BUDGETS = {
    "the default is a tenth, rounded up": (pool(), [], 0, 2),
    "a number": (budgets({"nodes": "5"}), [], 0, 5),
    "the strictest": (budgets({"nodes": "50%"}, {"nodes": "3"}), [], 0, 3),
    "for another reason": (budgets({"nodes": "0", "reasons": ["Drifted"]}), [], 0, 11),
    "within its hours": (budgets(OFFICE_HOURS, {"nodes": "4"}), [], 0, 0),
    "after its hours": (budgets(OFFICE_HOURS, {"nodes": "4"}), [], 5 * 3600, 4),
    "at the weekend": (budgets(OFFICE_HOURS, {"nodes": "4"}), [], 5 * 86400, 4),
    "one is draining": (budgets({"nodes": "2"}), [claim("x", deleted=T0), node("x")], 0, 1),
    "another autoscaler removes one": (budgets({"nodes": "2"}), [node("x", taints=DISRUPTED_TAINT)], 0, 1),
    "one is unready": (
        budgets({"nodes": "2"}),
        [*member("x", ready=False, since=MONDAY_NOON), workload(on="x")],
        0,
        1,
    ),
    "the unready one is empty": (budgets({"nodes": "1"}), member("x", ready=False, since=MONDAY_NOON), 0, 1),
}


@pytest.mark.parametrize(("budgeted", "more", "later", "want"), BUDGETS.values(), ids=BUDGETS)
def test_budgets(budgeted, more, later, want):
    scene = Scene(budgeted, *(each for n in range(11) for each in member(f"n{n}")), *more)
    assert list(chosen(scene, MONDAY_NOON + later).values()).count("Empty") == want


def too_small(name="n", **pod):
    starved = daemon_pod(LOGS, name, bound=False, status=unscheduled())
    return [LOGS, *member(name), starved, workload(f"web-{name}", name, cpu="1900m", **pod)]


def disruption_budget(allowed, **spec):
    spec["selector"] = {"matchLabels": {"app": "web"}}
    status = {"disruptionsAllowed": allowed, "observedGeneration": 1}
    return objects.manifest("policy/v1", "PodDisruptionBudget", "web", "default", spec=spec, status=status)


BLOCKED, TOO_SMALL = {"n": "blocked"}, {"n": "TooSmall"}
REPLACEMENTS = {
    "too small": (too_small(), TOO_SMALL),
    "one at a time": ([*too_small(), *too_small("o")], TOO_SMALL),
    "no budget": ([*too_small(), budgets({"nodes": "0", "reasons": ["Drifted"]})], {}),
    "the daemon has no pod yet": ([LOGS, *member(), workload(cpu="1900m")], {}),
    "cordoned": ([*too_small(), node(unschedulable=True)], {}),
    "the node is marked": ([*too_small(), node(annotations=KEPT)], BLOCKED),
    "a pod is marked": (too_small(annotations=KEPT), BLOCKED),
    "its mark lasts longer": ([*too_small(), protected_for("31s", "web-n", cpu="1900m")], BLOCKED),
    "its mark has run out": ([*too_small(), protected_for("30s", "web-n", cpu="1900m")], TOO_SMALL),
    "a node of 0.1.0 lacks the labels that a daemon selects": (
        [objects.daemonset("logs", cpu="400m", nodeSelector=LIFECYCLE_LABELS), *too_small()[1:]],
        {},
    ),
    "a pod has no controller": (too_small(owner=None), BLOCKED),
    "a disruption budget allows it": ([*too_small(), disruption_budget(1)], TOO_SMALL),
    "a disruption budget forbids it": ([*too_small(), disruption_budget(0)], BLOCKED),
    "its pods would have nowhere to go": ([*too_small(), pool(limits={"cpu": "2"})], BLOCKED),
    "replacing has not helped": ([*too_small(), claim(plan={"replacements": 3})], BLOCKED),
    "that was long ago": ([*too_small(), claim(plan={"replacements": 3}, created=T0 - 3600)], TOO_SMALL),
}


@pytest.mark.parametrize(("manifests", "want"), REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_which_nodes_are_replaced(manifests, want):
    scene = Scene(pool(), *manifests)
    assert (chosen(scene), chosen(scene, T0 + REPLACE_AFTER)) == ({}, want)


def starved_by(daemonset, *more):
    pod = daemon_pod(daemonset, "n", bound=False, status=unscheduled())
    return [daemonset, *member(), pod, workload(cpu="1900m"), *more]


EXPORTERS = [objects.daemonset(name, cpu="50m", host_port=9100) for name in ("first", "second")]
PULL_FAILS = {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]}
FAILING = daemon_pod(LOGS, "other", status={"phase": "Pending", **PULL_FAILS})
POINTLESS = {
    "another daemon has its host port": (
        starved_by(EXPORTERS[1], EXPORTERS[0], daemon_pod(EXPORTERS[0], "n")),
        "could not run there",
    ),
    "no instance type is large enough": (
        starved_by(objects.daemonset("logs", cpu="900")),
        "could not run there",
    ),
    "its image cannot be pulled": (starved_by(LOGS, FAILING), "ImagePullBackOff"),
    "its request was mistyped": (
        starved_by(*updated_daemonset({"cpu": "150m"}, {"cpu": "1500m"})),
        "kubectl rollout undo",
    ),
}


@pytest.mark.parametrize(("manifests", "why"), POINTLESS.values(), ids=POINTLESS)
def test_no_node_is_replaced_for_a_daemon_that_a_new_node_would_not_help(manifests, why):
    scene = Scene(pool(), *manifests)
    assert chosen(scene, T0 + REPLACE_AFTER) == BLOCKED
    assert why in scene.events[0].message


def test_a_node_is_replaced_for_a_daemon_that_only_a_larger_node_can_hold():
    scene = Scene(pool(), *starved_by(objects.daemonset("logs", cpu="2100m")))
    assert chosen(scene, T0 + REPLACE_AFTER) == TOO_SMALL
    [new] = scene.created
    assert scene.state.claims[new["metadata"]["name"]].plan.replacements == 1


GREEDY = stored(objects.daemonset("greedy", namespace="tenant", cpu="400m"), created=T0 - 1000)
ROOM_FOR_ONE = [*too_small(), workload("web-n", cpu="1500m"), GREEDY]
TRUST = {
    "every namespace is trusted": (too_small(), (), ["n"]),
    "its namespace is trusted": (too_small(), ("default",), ["n"]),
    "its namespace is not": (too_small(), ("kube-system",), []),
    "a trusted DaemonSet ranks first and has the room": (ROOM_FOR_ONE, ("default", "tenant"), ["n"]),
    "an untrusted DaemonSet ranks first": (ROOM_FOR_ONE, ("default",), []),
}


@pytest.mark.parametrize(("manifests", "trusted", "want"), TRUST.values(), ids=TRUST)
def test_a_node_is_replaced_only_for_a_trusted_daemonset(manifests, trusted, want):
    scene = Scene(pool(), *manifests, scope=Scope(trusted_namespaces=frozenset(trusted)))
    assert list(chosen(scene, T0 + REPLACE_AFTER)) == want


def adopted(*manifests):
    """A scene in which each claim has the hash of the pool as it is now."""
    scene = Scene(pool(), *manifests)
    for _ in ("its observations", "its status and its claims"):
        scene.carry_out([plan_pool_update(scene.state, "general", T0)])
    return scene


def only_types(*types):
    return {"requirements": [{"key": "node.kubernetes.io/instance-type", "operator": "In", "values": types}]}


TAINT = {"key": "a", "effect": "PreferNoSchedule"}
RELABELLED = {"metadata": {"labels": {"team": "a"}}}
EDITS = {
    "a label": ({"template": RELABELLED}, True),
    "an annotation": ({"template": {"metadata": {"annotations": {"a": "b"}}}}, True),
    "a taint": ({"template": {"spec": {"taints": [TAINT]}}}, True),
    "a startup taint": ({"template": {"spec": {"startupTaints": [TAINT]}}}, True),
    "the expiry": ({"template": {"spec": {"expireAfter": "1h"}}}, True),
    "the default expiry, written out": ({"template": {"spec": {"expireAfter": "43200m"}}}, False),
    "requirements that exclude the node": ({"template": {"spec": only_types("medium")}}, True),
    "requirements that the node meets": ({"template": {"spec": only_types("small", "medium")}}, False),
    "limits and weight": ({"limits": {"cpu": "50"}, "weight": 2}, False),
}


@pytest.mark.parametrize(("spec", "drifts"), EDITS.values(), ids=EDITS)
def test_which_edits_of_a_pool_replace_its_nodes(spec, drifts):
    scene = adopted(*member(), workload(cpu="1"))
    scene.put(pool(**spec))
    assert chosen(scene) == ({"n": "Drifted"} if drifts else {})


def test_a_launched_node_matches_its_pool_until_it_expires():
    scene = Scene(pool(template={**RELABELLED, "spec": {"expireAfter": "2h"}}), waiting(cpu="1"))
    name = scene.boot(*scene.round())
    scene.put(workload(on=name, cpu="1"))
    assert (chosen(scene, T0 + 7199), scene.last_pass.wake_at) == ({}, T0 + 7200)
    assert chosen(scene, T0 + 7200) == {name: "Expired"}


def test_an_upgrade_replaces_no_node_however_old_it_is_or_however_its_pool_was_edited():
    edited = budgets(
        {"nodes": "100%"}, template={**RELABELLED, "spec": {"expireAfter": "1h", **only_types("huge")}}
    )
    old = claim(spec={"expireAfter": "Never"}, created=T0 - 10**8), node(), workload(cpu="1")
    assert chosen(Scene(edited, *old)) == {}
    scene = adopted(edited, *old)
    assert chosen(scene) == chosen(scene, T0 + 10**8) == {}
    scene.put(pool())
    assert chosen(scene, T0 + 10**8) == {"n": "Drifted"}


def expired(name="n", spec=None, **pod):
    old = claim(name, spec={"expireAfter": "1h", **(spec or {})}, created=T0 - 3600)
    return [old, node(name), workload(f"web-{name}", name, cpu="1500m", **pod)]


EXPIRED, BOUNDED = {"n": "Expired"}, {"terminationGracePeriod": "1h"}
SCRATCH = {"volumes": [{"name": "scratch", "emptyDir": {}}]}
ALWAYS_ALLOW = disruption_budget(0, unhealthyPodEvictionPolicy="AlwaysAllow")
UNREADY = stored(expired()[2], status=running(ready=False))
RENEWALS = {
    "two of three": (
        [budgets({"nodes": "2"}), *expired(), *expired("o"), *expired("p")],
        {"n": "Expired", "o": "Expired"},
    ),
    "no budget for drift": ([budgets({"nodes": "0", "reasons": ["Drifted"]}), *expired()], {}),
    "the limit has room for one replacement": (
        [budgets({"nodes": "2"}, limits={"cpu": "6"}), *expired(), *expired("o")],
        {"n": "Expired", "o": "blocked"},
    ),
    "local storage": (expired(**SCRATCH), EXPIRED),
    "a pod is marked": (expired(annotations=KEPT), BLOCKED),
    "a disruption budget forbids it": ([*expired(), disruption_budget(0)], BLOCKED),
    "it forbids it for an unready pod too": ([*expired(), UNREADY, disruption_budget(0)], BLOCKED),
    "it always lets an unready pod go": ([*expired(), UNREADY, ALWAYS_ALLOW], EXPIRED),
    "but the pod is Ready": ([*expired(), ALWAYS_ALLOW], BLOCKED),
    "the drain is bounded": ([*expired(spec=BOUNDED, annotations=KEPT), disruption_budget(0)], EXPIRED),
    "but the node is marked": ([*expired(spec=BOUNDED), node(annotations=KEPT)], BLOCKED),
    "cordoned": ([*expired(), node(unschedulable=True)], {}),
}


@pytest.mark.parametrize(("manifests", "want"), RENEWALS.values(), ids=RENEWALS)
def test_which_expired_nodes_are_replaced(manifests, want):
    assert chosen(Scene(pool(), *manifests)) == want


def test_a_node_that_is_blocked_for_one_reason_is_replaced_for_another():
    scene = Scene(pool(), *POINTLESS["another daemon has its host port"][0], expired()[0])
    assert scene.disrupt(T0 + REPLACE_AFTER)[:2] == ["ReplacementBlocked n", "DisruptionStarted n"]


@pytest.mark.parametrize(("limit", "launches"), [("10", 1), ("4", 0)])
def test_pods_go_to_a_node_that_is_replaced_next_only_if_nothing_can_be_launched(limit, launches):
    scene = Scene(pool(limits={"cpu": limit}), *expired(), *expired("o"), workload("web-o", "o", cpu="100m"))
    assert (chosen(scene), len(scene.created)) == (EXPIRED, launches)


def fleet(size, down):
    """Nodes with a workload each, of which the first so many are not Ready."""
    members = (member(f"n{n}", ready=n >= down) for n in range(size))
    return [*(each for pair in members for each in pair), *(workload(f"w{n}", f"n{n}") for n in range(size))]


ALL = budgets({"nodes": "100%"})
OUTAGES = {
    "one of five": (fleet(5, 1), {"n0": "Unhealthy"}),
    "the only node": (fleet(1, 1), {"n0": "Unhealthy"}),
    "two of ten, one at a time": (fleet(10, 2), {"n0": "Unhealthy"}),
    "two of five": ([ALL, *fleet(5, 2)], {"n0": "blocked", "n1": "blocked"}),
    "other pools are down too": (
        [*fleet(5, 1), *(node(name, ready=False, labels={"karpenter.sh/nodepool": "x"}) for name in "ab")],
        {"n0": "blocked"},
    ),
    "no budget": ([budgets({"nodes": "0"}), *fleet(5, 1)], {}),
    "no budget for drift": (
        [budgets({"nodes": "0", "reasons": ["Drifted"]}), *fleet(5, 1)],
        {"n0": "Unhealthy"},
    ),
    "a failed check counts towards the stop": (
        [ALL, *fleet(5, 1), node("n1", checks={"KernelReady": False})],
        {"n0": "blocked", "n1": "blocked"},
    ),
    "it is marked": ([*fleet(5, 1), claim("n0", annotations=KEPT)], {"n0": "blocked"}),
}


@pytest.mark.parametrize(("manifests", "want"), OUTAGES.values(), ids=OUTAGES)
def test_which_unhealthy_nodes_are_replaced(manifests, want):
    scene = Scene(pool(), *manifests)
    assert (chosen(scene, T0 + UNHEALTHY_AFTER - 1), chosen(scene, T0 + UNHEALTHY_AFTER)) == ({}, want)


@pytest.mark.parametrize(
    ("condition", "status", "after"),
    [
        ("Ready", "Unknown", 1800),
        ("ContainerRuntimeReady", False, 1800),
        ("KernelReady", False, 1800),
        ("NetworkingReady", False, 1800),
        ("StorageReady", False, 1800),
        ("AcceleratedHardwareReady", False, 600),
        ("KernelReady", True, None),
        ("KernelReady", "Unknown", None),
        ("MemoryPressure", False, None),
    ],
)
def test_the_conditions_that_make_a_node_unhealthy(condition, status, after):
    scene = Scene(pool(), *member(checks={condition: status}), workload())
    assert chosen(scene, T0 + (after or 9999) - 1) == {}
    assert chosen(scene, T0 + (after or 9999)) == ({"n": "Unhealthy"} if after else {})


def consolidating(**disruption):
    return pool(disruption={"consolidationPolicy": "WhenEmptyOrUnderutilized", **disruption})


OVERSIZED = [claim(types=("large",)), node("n", "large", cpu="8"), workload(cpu="1")]
UNDERUTILIZED = {"n": "Underutilized"}
POLICIES = {
    "under-used": ([consolidating()], SETTLED_AFTER, UNDERUTILIZED),
    "its pods have not settled": ([consolidating()], SETTLED_AFTER - 1, {}),
    "before consolidateAfter": ([consolidating(consolidateAfter="5m")], 299, {}),
    "after consolidateAfter": ([consolidating(consolidateAfter="5m")], 300, UNDERUTILIZED),
    "Never": ([consolidating(consolidateAfter="Never")], 300, {}),
    "WhenEmpty": ([pool()], 300, {}),
    "Balanced": ([consolidating(consolidationPolicy="Balanced")], 300, {}),
    "no budget": ([consolidating(budgets=[{"nodes": "0", "reasons": ["Underutilized"]}])], 300, {}),
    "the claim is marked": ([consolidating(), claim(types=("large",), annotations=KEPT)], 300, {}),
    "a pending pod needs the room": ([consolidating(), waiting("more", cpu="6")], 300, {}),
}


@pytest.mark.parametrize(("manifests", "later", "want"), POLICIES.values(), ids=POLICIES)
def test_when_an_under_used_node_is_consolidated(manifests, later, want):
    assert chosen(Scene(*OVERSIZED, *manifests), T0 + later) == want


@pytest.mark.parametrize(("busy_for", "starts_after"), [(10, 25), (100, 75)])
def test_a_search_waits_a_minute_at_most_for_other_nodes_to_settle(busy_for, starts_after):
    busy = claim("o", types=("large",)), node("o", "large", cpu="8")
    scene = Scene(consolidating(), *OVERSIZED, *busy, workload("pinned", "o", cpu="1", annotations=KEPT))
    for second in range(5, 100, 5):
        writes = scene.disrupt(T0 + second)
        if second <= busy_for:
            scene.put(workload(f"job-{second}", "o", cpu="10m"))
        if writes:
            break
    assert (second, writes) == (starts_after, ["DisruptionStarted n"])


@pytest.mark.parametrize("healthy", [True, False])
def test_pods_are_not_moved_to_a_node_that_fails_a_health_check(healthy):
    other = claim("o", types=("large",)), node("o", "large", cpu="8", checks={"KernelReady": healthy})
    scene = Scene(consolidating(), *OVERSIZED, *other, workload("pinned", "o", cpu="1", annotations=KEPT))
    assert chosen(scene, T0 + SETTLED_AFTER) == UNDERUTILIZED
    assert ("o" in moves_of(scene.state.claims["n"])) is healthy


MOVED_AT = T0 + SETTLED_AFTER + 1


def moving_to_another_node():
    """The drain of `n` has begun, and its pod has a successor on `o`, which is itself too large."""
    pinned = workload("pinned", "o", cpu="1", annotations=KEPT)
    scene = Scene(
        consolidating(), *OVERSIZED, claim("o", types=("large",)), node("o", "large", cpu="8"), pinned
    )
    assert scene.disrupt(MOVED_AT - 1) + scene.disrupt(MOVED_AT) == ["DisruptionStarted n", "Underutilized n"]
    scene.remove("Pod", "web")
    scene.put(workload("successor", "o", cpu="1", created=MOVED_AT), workload("pinned", "o", cpu="1"))
    return scene


@pytest.mark.parametrize("restart", ["never", "during the drain", "after the drain"])
def test_moved_pods_do_not_move_again_within_the_cool_down(restart):
    scene = moving_to_another_node()
    if restart == "during the drain":
        scene = Scene(*scene.manifests.values())
    for kind in ("NodeClaim", "Node"):
        scene.remove(kind, "n")
    scene.disrupt(MOVED_AT + 1)
    if restart == "after the drain":
        scene = Scene(*scene.manifests.values())
    assert (chosen(scene, MOVED_AT + 3599), scene.last_pass.wake_at) == ({}, MOVED_AT + 3600)
    assert chosen(scene, MOVED_AT + 3600) == {"o": "Underutilized"}


def test_a_scale_down_ends_the_cool_down():
    scene = moving_to_another_node()
    scene.disrupt(MOVED_AT + 1)
    for kind, name in (("NodeClaim", "n"), ("Node", "n"), ("Pod", "pinned")):
        scene.remove(kind, name)
    assert chosen(scene, MOVED_AT + 1 + SETTLED_AFTER) == {"o": "Underutilized"}
