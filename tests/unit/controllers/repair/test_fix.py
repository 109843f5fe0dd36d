"""What `everynode fix` plans, and how it shares nodes with the repair component."""

from dataclasses import replace

import pytest

from everynode.controllers.repair.core import destinations
from everynode.controllers.repair.core.fix_preview import preview_fix, stalled_update
from everynode.controllers.repair.core.planner import RepairPlanner
from everynode.placement.topology_index import TopologyIndex
from tests.support import objects, views
from tests.support.plane import run_cli
from tests.support.updates import pod_of_revision, updated_daemonset
from tests.unit.controllers.repair.scenes import (
    LOGS,
    NOW,
    POLICY,
    Scene,
    budget,
    immovable,
    node,
    pending,
    told,
    victims,
    workload,
)

FIX = replace(POLICY, fix_id="ab12", only_daemonsets=["default/logs"])
SPARE = node("spare", cpu="64")


def full(name="n1", **options):
    return [node(name, **options), immovable("1700m", name), workload(f"small-{name}", "200m", name)]


def starved(name="n1", **options):
    return [LOGS, *full(name, **options), pending(on=name)]


def preview(*manifests, **policy):
    scene = Scene(*manifests)
    return preview_fix(scene.reservations, scene.scope, replace(FIX, **policy), NOW)


def growing(cpu, **strategy):
    """An update from 100m that is stuck on n1, and has yet to reach n2."""
    daemonset, *revisions = updated_daemonset({"cpu": "100m"}, {"cpu": cpu})
    daemonset["spec"]["updateStrategy"] = strategy
    old = pod_of_revision(daemonset, 1, "n2")
    old["spec"]["containers"] = objects.daemonset("logs", cpu="100m")["spec"]["template"]["spec"][
        "containers"
    ]
    return [SPARE, daemonset, *revisions, *full("n1"), *full("n2"), pending(daemonset), old]


NO_CLAIM = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]}
PREVIEWS = {
    "two nodes": ([SPARE, *starved("n1"), *starved("n2")], ["n1", "n2"], {}),
    "room elsewhere for only one": (
        [node("spare", cpu="400m"), *starved("n1"), *starved("n2")],
        ["n1"],
        {"n2": "fits on no other node"},
    ),
    "a budget that allows one at a time": (
        [SPARE, *starved("n1"), *starved("n2"), budget("b", 1, {})],
        ["n1", "n2"],
        {},
    ),
    "a budget that allows none": ([SPARE, *starved(), budget("b", 0, {})], [], {"n1": "budget default/b"}),
    "not Ready": ([SPARE, *starved(ready=False)], [], {"n1": "not Ready"}),
    "cordoned": ([SPARE, *starved(unschedulable=True)], [], {"n1": "someone else has cordoned"}),
    "being deleted": ([SPARE, *starved(), views.stored(node(), deleted=NOW)], [], {}),
    "another DaemonSet lacks room": ([SPARE, *full(), objects.daemonset("other", cpu="200m")], [], {}),
    "room is not the problem": ([LOGS, node(), pending(spec=NO_CLAIM)], [], {"n1": "has room, but"}),
    "a rolling update has yet to reach a node": (growing("200m"), ["n1", "n2"], {}),
    "an OnDelete update may never reach it": (growing("200m", type="OnDelete"), ["n1"], {}),
    "a mistyped request": (growing("1500m"), [], dict.fromkeys(("n1", "n2"), "kubectl rollout undo")),
}


@pytest.mark.parametrize(("manifests", "fixed", "blocked"), PREVIEWS.values(), ids=PREVIEWS)
def test_preview(manifests, fixed, blocked):
    got = preview(*manifests)
    assert ([each.node for each in got.fixes], list(got.blocked)) == (fixed, list(blocked))
    assert all(words in got.blocked[name] for name, words in blocked.items())


@pytest.mark.parametrize("evict", [True, False])
@pytest.mark.parametrize(("allow_growth", "repairs"), [(False, False), (True, True)])
def test_no_room_is_made_for_a_mistyped_request_unless_it_is_allowed(evict, allow_growth, repairs):
    daemonset, *revisions = updated_daemonset({"cpu": "150m"}, {"cpu": "1500m"})
    manifests = SPARE, node(), daemonset, *revisions, pending(daemonset), workload("web", "1")
    plan = Scene(*manifests, evict=evict, allow_growth=allow_growth).step()
    assert bool(plan.actions) == repairs
    assert repairs or "rollout undo daemonset/logs -n default --to-revision=1" in told(plan)["RepairBlocked"]


@pytest.mark.parametrize(("at_once", "want"), [(1, "default/logs"), (2, None)])
def test_an_update_that_is_stuck_on_a_failed_node_is_not_waited_for(at_once, want):
    scene = Scene(*growing("200m", rollingUpdate={"maxUnavailable": at_once}))
    _, later = preview_fix(scene.reservations, scene.scope, FIX, NOW).fixes
    assert (
        stalled_update(scene.reservations, later, []),
        stalled_update(scene.reservations, later, ["n1"]),
    ) == (
        None,
        want,
    )


def test_only_the_pods_that_were_shown_are_evicted():
    plan = Scene(SPARE, *starved(), only_victims=["another"]).step()
    assert "was not in the list" in told(plan)["RepairBlocked"]


def test_the_component_leaves_a_node_to_fix_until_that_must_have_died():
    scene = Scene(SPARE, *starved(), fix_id="ab12")
    assert victims(scene.step()) == ["small-n1"]
    scene.planner = RepairPlanner(scene.reservations, scene.scope, POLICY)
    assert not scene.step(now=NOW + FIX.timeout).actions
    assert "has stopped" in told(scene.step(now=NOW + FIX.timeout + 30))["RepairAbandoned"]
    assert not scene.cordoned()


@pytest.mark.parametrize(("uncordoned", "want"), [(False, []), (True, ["small-n2"])])
def test_the_node_of_a_killed_run_counts_against_half_of_the_cluster_only_while_cordoned(uncordoned, want):
    scene = Scene(SPARE, *starved("n1"), *starved("n2"), fix_id="killed")
    scene.step("n1")
    if uncordoned:
        scene.edit_node("n1", spec={"unschedulable": None})
    scene.planner = RepairPlanner(scene.reservations, scene.scope, FIX)
    assert victims(scene.step("n2", now=NOW + 1)) == want


@pytest.mark.parametrize(("component_evicts", "want"), [(False, ["small-n1"]), (True, [])])
def test_fix_takes_over_only_a_repair_that_has_evicted_nothing(component_evicts, want):
    scene = Scene(SPARE, *starved(), evict=component_evicts)
    scene.step()
    scene.planner = RepairPlanner(scene.reservations, scene.scope, FIX)
    assert victims(scene.step(now=NOW + 1)) == want


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["deploy/web"], "DaemonSets only"),
        (["logs"], "not a workload"),
        (["ds/logs", "--timeout", "0"], "2s"),
    ],
)
def test_bad_arguments_are_refused_before_any_cluster_is_read(arguments, words):
    result = run_cli("fix", *arguments, "--kubeconfig", "/nonexistent")
    assert (result.returncode, words in result.stderr) == (2, True)


def many_starved(number):
    """Starved nodes, and as many spare nodes that each have room for one victim."""
    spares = [node(f"spare-{each}", cpu="400m") for each in range(number)]
    return [*spares, *(manifest for each in range(number) for manifest in starved(f"n{each}"))]


def test_nodes_that_earlier_moves_will_fill_do_not_hide_the_other_nodes(monkeypatch):
    monkeypatch.setattr(destinations, "NODES_TRIED", 3)
    got = preview(*many_starved(8))
    assert (len({name for each in got.fixes for name in each.plan.moves}), got.blocked) == (8, {})


def test_the_preview_looks_up_a_number_of_pods_that_is_proportional_to_the_starved_nodes(monkeypatch):
    locate, lookups = TopologyIndex.locate, []
    monkeypatch.setattr(TopologyIndex, "locate", lambda *args: lookups.append(1) or locate(*args))

    def work(number):
        lookups.clear()
        assert len(preview(*many_starved(number)).fixes) == number
        return len(lookups)

    assert 0 < work(40) <= 5 * work(10)
