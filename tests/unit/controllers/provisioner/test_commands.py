"""A stored disruption command, from its start to the drain or its cancellation."""

import pytest

from everynode.controllers.provisioner.core.disruption.candidates import SETTLED_AFTER
from everynode.controllers.provisioner.core.disruption.commands import FIRST_PAUSE
from everynode.model.disruption_commands import COMMAND
from everynode.model.karpenter import CAPACITY_TYPE
from everynode.model.nodes import ZONE
from everynode.model.planned_moves import MOVES, moves_of
from everynode.placement.scope import Scope
from everynode.reconcile.actions import Outcome, Plan, Result
from tests.support import objects
from tests.support.views import T0, daemon_pod, running, stored
from tests.unit.controllers.provisioner.scenes import (
    TIMEOUT,
    UNHEALTHY_AFTER,
    Scene,
    claim,
    member,
    node,
    pool,
    summary,
    unscheduled,
    waiting,
    workload,
)
from tests.unit.controllers.provisioner.test_disruption import (
    BOUNDED,
    DISRUPTED_TAINT,
    KEPT,
    LOGS,
    PULL_FAILS,
    budgets,
    consolidating,
    expired,
    too_small,
)

STARTED, DRAINED, CANCELLED = (
    ["DisruptionStarted n", "Launching general"],
    ["Expired n"],
    ["DisruptionCancelled n"],
)


def started(*manifests):
    """Return a scene in which the expired node `n` is being replaced, and its replacement."""
    scene = Scene(pool(), *expired(), *manifests)
    assert scene.disrupt() == STARTED
    return scene, scene.created[0]


def is_held(scene, name="n"):
    """Return whether the node is tainted, and whether its claim has a command or moves."""
    annotations = scene.state.claims[name].annotations
    return bool(scene.cluster.nodes[name].taints), COMMAND in annotations or MOVES in annotations


def test_a_node_is_drained_only_once_its_replacement_has_ready_daemons():
    scene, new = started(LOGS, daemon_pod(LOGS, "n"))
    assert (is_held(scene), scene.round(), scene.disrupt(T0 + 5)) == ((True, True), [], [])
    name = scene.boot(new)
    assert (list(moves_of(scene.state.claims["n"])), scene.disrupt(T0 + 6)) == ([name], [])
    scene.put(daemon_pod(LOGS, name, status=running(ready=False)))
    assert scene.disrupt(T0 + 7) == []
    scene.put(daemon_pod(LOGS, name))
    assert (scene.disrupt(T0 + 8), scene.round(T0 + 100)) == (DRAINED, [])


EXPORTERS = [objects.daemonset(name, host_port=9100) for name in ("first", "second")]
HOPELESS = {
    "it fails everywhere": lambda new: [
        LOGS,
        daemon_pod(LOGS, "n", status={"phase": "Pending", **PULL_FAILS}),
    ],
    "another daemon has its port": lambda new: [
        *EXPORTERS,
        daemon_pod(EXPORTERS[1], "n"),
        daemon_pod(EXPORTERS[0], new),
        daemon_pod(EXPORTERS[1], new, bound=False, status=unscheduled()),
    ],
}


@pytest.mark.parametrize("daemons", HOPELESS.values(), ids=HOPELESS)
def test_a_daemon_that_cannot_become_ready_is_not_waited_for(daemons):
    scene, new = started()
    scene.put(*daemons(scene.boot(new)))
    assert scene.disrupt(T0 + 1) == DRAINED


@pytest.mark.parametrize(("trusted", "want"), [("default", []), ("kube-system", DRAINED)])
def test_only_a_trusted_daemon_is_waited_for(trusted, want):
    scope = Scope(trusted_namespaces=frozenset({trusted}))
    scene = Scene(pool(), *expired(), LOGS, daemon_pod(LOGS, "n"), scope=scope)
    assert scene.disrupt() == STARTED
    scene.boot(scene.created[0])
    assert scene.disrupt(T0 + 1) == want


@pytest.mark.parametrize("pod", [{"owner": None}, {"annotations": KEPT}], ids=["bare", "do-not-disrupt"])
def test_a_bare_or_protected_pod_gets_an_expired_nodes_whole_termination_grace_period(pod):
    scene = Scene(pool(), *expired(spec=BOUNDED), workload("kept", cpu="100m", **pod))
    assert scene.disrupt() == STARTED
    scene.boot(scene.created[0])
    assert scene.disrupt(T0 + 1) == DRAINED
    scene.carry_out([scene.lifecycle.plan("n", T0 + 1)])
    assert summary(scene.lifecycle.plan("n", T0 + 1)) == ["Evict Pod web-n", "DrainBlocked"]
    scene.remove("Pod", "web-n")
    steps = [summary(scene.lifecycle.plan("n", T0 + 3601 - left)) for left in (31, 30)]
    assert steps == [["DrainBlocked"], ["Delete Pod kept DrainTimedOut"]]


def test_a_command_survives_a_restart_and_its_replacement_is_not_taken_for_empty():
    scene, new = started(budgets({"nodes": "100%"}))
    scene.boot(new)
    scene = Scene(*scene.manifests.values())
    assert (scene.round(T0 + 100), scene.disrupt(T0 + 100)) == ([], DRAINED)
    scene.remove("Pod", "web-n")
    assert scene.disrupt(T0 + 101) == []


UPSETS = {
    "the replacement is deleted": (lambda name: [claim(name, deleted=T0)], "has gone"),
    "the node is marked": (lambda _: [node(annotations=KEPT, taints=DISRUPTED_TAINT)], "do-not-disrupt"),
    "a marked pod slipped in": (lambda _: [workload("late", annotations=KEPT)], "default/late"),
    "another pod took the room": (lambda name: [workload("intruder", name, cpu="1")], "no room elsewhere"),
    "the pool became static": (lambda _: [pool(replicas=1)], "a NodePool that can shrink"),
}


@pytest.mark.parametrize(("upset", "why"), UPSETS.values(), ids=UPSETS)
def test_the_recheck_cancels_a_command_and_untaints_its_node(upset, why):
    scene, new = started(pool(disruption={"consolidateAfter": "1h"}))
    scene.put(*upset(scene.boot(new)))
    assert (scene.disrupt(T0 + 1), is_held(scene)) == (CANCELLED, (False, False))
    assert why in scene.events[-1].message


FAULTY = [*member(checks={"KernelReady": False}), workload()]
REASONS = {
    "still too small": (too_small(), [], "TooSmall"),
    "a workload has shrunk": (too_small(), [workload("web-n", cpu="1")], "DisruptionCancelled"),
    "the daemon has shrunk": (
        too_small(),
        [
            objects.daemonset("logs", cpu="50m"),
            daemon_pod(objects.daemonset("logs", cpu="50m"), "n", bound=False),
        ],
        "DisruptionCancelled",
    ),
    "still unhealthy": (FAULTY, [], "Unhealthy"),
    "healthy again": (FAULTY, [node(taints=DISRUPTED_TAINT)], "DisruptionCancelled"),
}


@pytest.mark.parametrize(("manifests", "changes", "want"), REASONS.values(), ids=REASONS)
def test_the_reason_is_checked_again_before_the_drain(manifests, changes, want):
    scene, now = Scene(pool(disruption={"consolidateAfter": "1h"}), *manifests), T0 + UNHEALTHY_AFTER
    assert scene.disrupt(now) == STARTED
    scene.put(daemon_pod(LOGS, scene.boot(scene.created[0], now)), *changes)
    assert scene.disrupt(now + 1) == [f"{want} n"]


def test_a_terminating_pod_gets_no_place_in_the_planned_moves():
    leaving = workload("leaving", "o", cpu="500m", deleted=T0 + 30)
    scene = Scene(pool(), *expired(), workload("web-n", cpu="500m"), *member("o"), leaving)
    assert scene.disrupt() == ["DisruptionStarted n"]
    assert list(moves_of(scene.state.claims["n"])["o"].values()) == [1]


def test_a_budget_that_closes_meanwhile_holds_back_the_drain():
    scene, new = started()
    scene.boot(new)
    scene.put(budgets({"nodes": "0"}))
    assert scene.disrupt(T0 + 1) == []
    scene.put(pool())
    assert scene.disrupt(T0 + 2) == DRAINED


def test_a_replacement_whose_daemon_never_starts_is_given_up_and_removed():
    scene, new = started(pool(disruption={"consolidateAfter": "Never"}), LOGS, daemon_pod(LOGS, "n"))
    name = scene.boot(new)
    assert scene.disrupt(T0 + TIMEOUT - 1) == []
    assert scene.disrupt(T0 + TIMEOUT) == [*CANCELLED, f"DisruptionStarted {name}"]
    assert "DaemonSet default/logs has no Ready pod" in scene.events[-2].message


def test_cancelled_commands_back_off_across_restarts_until_the_pool_is_edited():
    scene, now = started()[0], T0
    for pause in (FIRST_PAUSE, 2 * FIRST_PAUSE, None):
        scene.remove("NodeClaim", scene.created[-1]["metadata"]["name"])
        assert (scene.disrupt(now), scene.round(now)) == (CANCELLED, [])
        scene = Scene(*scene.manifests.values())
        assert scene.disrupt(now + (pause or 1) - 1) == []
        if pause is None:
            scene.patch("NodePool", "general", {"metadata": {"generation": 2}})
        assert scene.disrupt(now := now + (pause or 1)) == STARTED


def test_a_replacement_falls_back_to_on_demand_however_many_spot_launches_fail():
    choices = {ZONE: list("abcd"), CAPACITY_TYPE: ["spot", "on-demand"]}
    requirements = [{"key": key, "operator": "In", "values": values} for key, values in choices.items()]
    scene, now = started(pool(template={"spec": {"requirements": requirements}}))[0], T0
    assert scene.created[0]["metadata"]["labels"][CAPACITY_TYPE] == "spot"
    while (new := scene.created[-1]["metadata"])["labels"][CAPACITY_TYPE] == "spot":
        for labels in scene.lifecycle.plan(new["name"], now).choices:
            scene.unavailable.add(labels, now)
        scene.carry_out([scene.lifecycle.plan(new["name"], now)], now)
        now += 1
        assert scene.disrupt(now) == [*CANCELLED, *STARTED]


def test_a_command_that_was_stored_on_only_some_claims_is_cancelled():
    scene = Scene(budgets({"nodes": "2"}), *expired(), *expired("o"), node("spare", cpu="8"))
    [first, second] = scene.plan_disruption()[1].actions
    scene.carry_out([Plan([[first]])])
    scene.disruption.record_outcomes([Outcome(second, Result.REFUSED)], T0)
    assert scene.disrupt() == [*CANCELLED, "DisruptionStarted o"]


def test_no_pass_runs_until_the_watch_shows_the_last_writes_or_a_new_term_begins():
    scene = Scene(pool(), *member())
    scene.plan_disruption()
    assert scene.disruption.pending_writes(T0) is not None
    scene.disruption.start_term()
    assert scene.disruption.pending_writes(T0) is None


STALE = {"a pod arrived": workload("late"), "the pool was edited": stored(pool(), deleted=T0)}


@pytest.mark.parametrize("change", STALE.values(), ids=STALE)
def test_a_command_that_went_stale_during_its_planning_is_not_stored(change):
    scene = Scene(pool(), *expired())
    result = scene.disruption.planner(scene.cloud(T0), T0)(scene.state)
    scene.put(change)
    assert (len(result.new_commands), [plan.actions for plan in scene.disruption.apply(result, T0)]) == (
        1,
        [[]],
    )


@pytest.mark.parametrize("annotations", [{}, {COMMAND: "{"}], ids=["no command", "an unreadable one"])
def test_a_taint_without_a_command_is_removed(annotations):
    scene = Scene(pool(), claim(annotations=annotations), node(taints=DISRUPTED_TAINT), workload())
    assert (scene.disrupt(), scene.cluster.nodes["n"].taints) == ([], ())


def test_a_pending_pod_gets_its_own_node_beside_a_command():
    scene, _ = started()
    scene.put(waiting("more", cpu="1500m"))
    assert [each["spec"]["resources"]["requests"]["cpu"] for each in scene.round()] == ["1500m"]


def tight(following, filler):
    """The pods of `n` fit on `a` and `b`. With a large `filler`, the small pod must not go to `a`."""
    pods = [workload("large", cpu="1200m"), workload("small", cpu="600m")]
    pods += [
        workload(f"on-{name}", name, cpu=cpu, annotations=KEPT)
        for name, cpu in (("a", filler), ("b", "1300m"))
    ]
    general = consolidating()
    return Scene(general, *member(), *member("a"), *member("b"), *pods, following=following)


@pytest.mark.parametrize(("following", "want"), [((), []), (("default-scheduler",), ["DisruptionStarted n"])])
def test_a_tight_move_needs_a_scheduler_that_follows_the_plan(following, want):
    assert tight(following, "700m").disrupt(T0 + SETTLED_AFTER) == want


def test_beside_the_stock_scheduler_a_move_that_has_become_tight_is_cancelled():
    scene = tight((), "100m")
    assert scene.disrupt(T0 + SETTLED_AFTER) == ["DisruptionStarted n"]
    scene.put(workload("more", "a", cpu="600m"))
    assert scene.disrupt(T0 + SETTLED_AFTER + 1) == CANCELLED


EXPIRIES = {
    "they fit in any order": ((), "100m", "10", []),
    "they fit only as planned": ((), "700m", "10", ["1800m"]),
    "their scheduler follows the plan": (("default-scheduler",), "700m", "10", []),
    "the pool is at its limit": ((), "700m", "6", []),
}


@pytest.mark.parametrize(("following", "filler", "limit", "launched"), EXPIRIES.values(), ids=EXPIRIES)
def test_the_pods_of_an_expired_node_get_a_new_one_if_their_scheduler_could_strand_one(
    following, filler, limit, launched
):
    scene = tight(following, filler)
    scene.put(pool(limits={"cpu": limit}), expired()[0])
    assert scene.disrupt()[0] == "DisruptionStarted n"
    assert [each["spec"]["resources"]["requests"]["cpu"] for each in scene.created] == launched
    for each in scene.created:
        scene.boot(each)
    assert scene.disrupt(T0 + 1) == DRAINED
