"""Repair and rightsize together: the capacity comes first, and the eviction after."""

from dataclasses import replace

import pytest

from everynode.controllers.repair.core.capacity_requests import ANSWER_WITHIN
from everynode.controllers.repair.core.fix_preview import preview_fix
from everynode.controllers.repair.core.planner import RepairPlanner
from everynode.model.catalog import Catalog
from everynode.model.nodes import ZONE
from everynode.model.rightsize import CAPACITY_REQUEST, LAUNCH_LOG
from everynode.placement.evictability import DO_NOT_DISRUPT
from everynode.placement.scope import Scope
from everynode.reconcile.actions import Evict
from tests.support import objects, views
from tests.unit.controllers.repair.scenes import POLICY, pending, workload
from tests.unit.controllers.rightsize.scenes import CATALOG, NOW, Scene, claim, events, pool

AGENT = objects.daemonset("agent", "obs", cpu="500m")
CRASHING = {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}


class Starved(Scene):
    """Nodes of 4 CPUs that are filled by pods of these sizes, and lack room for `AGENT`."""

    def __init__(self, *manifests, nodes=1, sizes=("1", "2900m"), policy=None, **options):
        self.policy, self.nodes = replace(POLICY, **(policy or {})), [f"n{i}" for i in range(nodes)]
        super().__init__(pool(), AGENT, *manifests, **options)
        self.run(self.planner.log.plan_start("general"))
        for name in self.nodes:
            self.put(claim(name, types=["m.4"], created=NOW - 999))
            self.boot(name)
            self.put(
                pending(AGENT, name), *(workload(f"{name}-{i}", cpu, name) for i, cpu in enumerate(sizes))
            )

    def restart(self):
        super().restart()
        self.repairer = RepairPlanner(self.reservations, Scope(), self.policy)

    def repair(self):
        """Take repair's next step on each starved node."""
        plans = []
        for name in self.nodes:
            plans.append(self.repairer.plan(name, self.now))
            self.repairer.record_outcomes(name, self.run(plans[-1]), self.now)
        return plans

    def start(self, name):
        self.boot(name)
        self.put(views.daemon_pod(AGENT, name))

    def evicted(self):
        return [action.pod.name for _, action in self.writes if isinstance(action, Evict)]

    def requests(self):
        return [name for name in self.nodes if CAPACITY_REQUEST in self.annotations("Node", name)]


def test_many_nodes_share_one_launch_and_nothing_is_evicted_until_its_daemons_are_ready():
    scene = Starved(nodes=3)
    assert "default/n2-0" in events(*scene.repair())["RepairAwaitsCapacity"]
    scene.answer_requests()
    (new,) = scene.ours()
    assert scene.types_of(new) == ["m.4"], "only the type that Karpenter has listed is tried"
    for stage in (scene.launch, scene.boot):
        stage(new)
        scene.answer_requests()
        assert not any(plan.actions for plan in scene.repair())
    scene.put(views.daemon_pod(AGENT, new, status=views.running(ready=False)))
    assert not any(plan.actions for plan in scene.repair())

    scene.put(views.daemon_pod(AGENT, new))
    scene.repair()
    assert scene.evicted() == ["n0-0", "n1-0"]
    assert scene.ours() == [new]


KEPT_BY_OPERATOR = {"spec": {"unschedulable": True}}, {"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}}


@pytest.mark.parametrize("edit", KEPT_BY_OPERATOR, ids=["cordoned", "do-not-disrupt"])
def test_nothing_is_launched_for_a_node_that_the_operator_has_since_set_aside(edit):
    scene = Starved()
    scene.repair()
    scene.edit("Node", "n0", edit)
    assert "RepairBlocked" in events(*scene.repair())
    scene.answer_requests()
    assert (scene.requests(), scene.ours()) == ([], [])


def test_the_old_and_the_new_node_are_kept_from_karpenter_until_the_last_repair_has_ended():
    scene = Starved()
    scene.repair()
    scene.answer_requests()
    (new,) = scene.ours()
    scene.start(new)
    scene.now += 300
    scene.repair()
    scene.put(workload("replacement", "1", new))
    scene.answer_requests()
    assert not scene.step(new).actions and not scene.step("n0").actions
    assert DO_NOT_DISRUPT in scene.annotations("Node", "n0")

    scene.put(views.daemon_pod(AGENT, "n0"))
    assert "RepairFinished" in events(*scene.repair())
    scene.step(new)
    scene.step("n0")
    assert scene.annotations("Node", "n0") == {}
    assert DO_NOT_DISRUPT not in scene.annotations("Node", new)
    assert scene.names("NodeClaim") == [new, "n0"]


def test_a_pod_that_has_room_elsewhere_needs_no_launch():
    scene = Starved(claim("spare", types=["m.2"]))
    scene.start("spare")
    scene.repair()
    assert (scene.evicted(), scene.requests()) == (["n0-0"], [])


@pytest.mark.parametrize(("budget", "replaced"), [("2", 2), ("1", 1), ("0", 0)])
def test_nodes_too_small_for_their_one_pod_are_replaced_within_the_budget(budget, replaced):
    # Repair cordons at most half of a cluster's nodes.
    others = objects.node("other-1"), objects.node("other-2")
    scene = Starved(pool(budget=budget), *others, nodes=2, sizes=["3800m"])
    scene.repair()
    scene.answer_requests()
    for new in scene.ours():
        assert scene.types_of(new)[0] != "m.4"
        scene.start(new)
        assert not scene.step(new).actions
    said = events(*scene.repair())
    assert ("budgets of the NodePool" in said.get("RepairBlocked", "")) is (replaced < 2)
    assert len(scene.evicted()) == replaced
    for new in scene.ours() * 2:
        scene.step(new)
    assert len(scene.names("NodeClaim")) - len(scene.ours()) == 2 - replaced


REFUSALS = {
    "untrusted": (
        {"scope": Scope(trusted_namespaces=frozenset({"kube-system"}))},
        (),
        "that rightsize trusts",
    ),
    "another cloud": ({"catalog": Catalog(CATALOG.types[:1], "types.csv")}, (), "types.csv"),
    "the cap": ({"cap": 1}, (pool({LAUNCH_LOG: f'[{{"claim":"x","at":{NOW - 99:.0f}}}]'}),), "max-launches"),
    "no type is large enough": (
        {"catalog": Catalog(CATALOG.types[:2]), "sizes": ["3800m"]},
        (),
        "no new node",
    ),
    "the limits": ({"sizes": ["3800m"]}, (pool(limits={"cpu": "11"}),), "limit"),
}


@pytest.mark.parametrize(("options", "manifests", "why"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_blocks_the_repair_with_its_reason(options, manifests, why):
    scene = Starved(*manifests, **options)
    scene.repair()
    scene.answer_requests()
    assert why in events(*scene.repair())["RepairBlocked"]
    assert not scene.ours() and not scene.evicted()


def test_a_release_that_turns_out_bad_gets_no_launch():
    scene = Starved()
    scene.repair()
    scene.put(views.daemon_pod(AGENT, "elsewhere", status=CRASHING))
    scene.answer_requests()
    assert not scene.ours()


def test_with_an_assumed_autoscaler_a_refusal_falls_back_to_evicting_first():
    scene = Starved(catalog=Catalog(()), policy={"assume_autoscaler": True})
    scene.repair()
    assert not scene.evicted()
    scene.answer_requests()
    scene.repair()
    assert scene.evicted() == ["n0-0"]


@pytest.mark.parametrize("same_process", [True, False])
def test_only_a_silent_rightsize_in_another_process_is_given_up_on(same_process):
    scene = Starved(policy={"with_rightsize": same_process})
    scene.repair()
    scene.now += ANSWER_WITHIN - 1
    scene.repair()
    assert not scene.evicted()
    scene.now += 1
    scene.repair()
    assert scene.evicted() == ([] if same_process else ["n0-0"])


def test_a_node_that_never_comes_ends_the_request_and_backs_off():
    scene = Starved()
    scene.repair()
    scene.answer_requests()
    scene.now += POLICY.timeout
    assert "RepairExpired" in events(*scene.repair())
    assert "the next is due at" in events(*scene.repair())["RepairBlocked"]
    assert not scene.requests() and not scene.evicted()


def test_a_request_is_withdrawn_when_the_node_needs_no_repair_after_all():
    scene = Starved()
    scene.repair()
    scene.remove("Pod", "n0-1")
    scene.repair()
    assert not scene.requests()


def test_capacity_is_requested_only_for_the_next_few_minutes_of_repairs():
    scene = Starved(nodes=7, policy={"evictions_per_minute": 1})
    scene.repair()
    assert len(scene.requests()) == 5


def test_the_zone_is_fixed_only_if_a_pod_depends_on_it():
    zones = [{"key": ZONE, "operator": "In", "values": ["east", "west"]}]
    for selector, allowed in (({}, ["east", "west"]), ({ZONE: "west"}, ["west"])):
        scene = Starved(pool(requirements=zones))
        scene.edit("Node", "n0", {"metadata": {"labels": {ZONE: "west"}}})
        scene.put(workload("n0-0", "1", "n0", nodeSelector=selector))
        scene.repair()
        scene.answer_requests()
        requirements = scene.stored["NodeClaim", scene.ours()[0]]["spec"]["requirements"]
        assert [list(each["values"]) for each in requirements if each["key"] == ZONE] == [allowed]


def test_fix_offers_to_move_a_large_pod_only_where_rightsize_runs():
    scene = Starved(sizes=["3800m"])
    policy = replace(POLICY, only_daemonsets=["obs/agent"])
    (fix,) = preview_fix(scene.reservations, Scope(), policy, scene.now).fixes
    assert [pod.name for pod in fix.plan.without_destination] == ["n0-0"]
    scene.put(pool())
    assert list(preview_fix(scene.reservations, Scope(), policy, scene.now).blocked) == ["n0"]
