"""Repair beside the stock controllers and scheduler."""

import json

import pytest

from everynode.controllers.repair.core.cordon import REPAIR_ANNOTATION
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from tests.live.controllers.repair.starving import (
    AT_ONCE,
    OPEN,
    OURS,
    THEIRS,
    evicted,
    has_daemon,
    messages,
    starve,
    state,
)
from tests.support import chart, objects
from tests.support.plane import eventually, is_ready, settings, stays
from tests.support.processes import metric
from tests.support.proxy import Fault, Proxy

WAIT = ("--components", "repair", *AT_ONCE)
EVICT = (*WAIT, "--repair", "evict")


@pytest.fixture(scope="module")
def module_plane(start_plane):
    return start_plane(stock=WORKLOAD_CONTROLLERS, scheduler=True, lifted=True)


def add_backlog(plane):
    """Pods that want any room that comes free on n1."""
    plane.create(
        objects.deployment("backlog", replicas=3, cpu="150m", nodeSelector={"kubernetes.io/hostname": "n1"})
    )
    eventually(lambda: len(plane.pods("app=backlog")), 3)


def finish_workload(plane, app="small-n1"):
    plane.patch("Deployment", app, {"spec": {"replicas": 0}})


@pytest.mark.parametrize("components", [["repair"], ["guard", "status", "repair"]], ids=",".join)
def test_under_the_charts_roles_the_least_is_moved_and_the_daemon_gets_the_room(plane, components):
    starve(plane)
    add_backlog(plane)
    eventually(lambda: has_daemon(plane, "spare"))
    assert not has_daemon(plane), "an extra node alone is no fix"
    release = chart.install(plane, {"components": components, "repair": {"mode": "evict"}})
    run = release.run(*AT_ONCE)

    eventually(lambda: has_daemon(plane))
    eventually(lambda: state(plane), OPEN)
    assert evicted(plane) == ["small"]
    eventually(lambda: any(map(is_ready, plane.pods("app=small-n1", node="spare"))))
    assert not plane.pods("app=backlog", node="n1")
    for reason in ("RepairStarted", "RepairEvicted", "RepairFinished"):
        for kind in ("Node", "DaemonSet"):
            eventually(
                lambda reason=reason, kind=kind: messages(plane, reason, kind), what=f"{reason} on {kind}"
            )
    assert '"message": "RepairEvicted"' in run.logs()
    assert "--trusted-namespace" in run.logs(), "an install that evicts for any namespace is warned"
    eventually(lambda: metric(run, "everynode_repair_evictions_total"), 1)
    eventually(lambda: metric(run, "everynode_repairs_total", outcome="repaired"), 1)
    assert not [write for write in plane.writes(release.user) if write.code == 403]


def test_nothing_is_evicted_for_a_daemonset_until_its_namespace_is_trusted(plane):
    starve(plane)
    run = plane.everynode(*EVICT, "--trusted-namespace", "kube-system")
    stays(lambda: (state(plane), evicted(plane)), (OPEN, []))
    assert "--trusted-namespace" not in run.logs()
    run.kill()
    plane.everynode(*EVICT, "--trusted-namespace", "kube-system", "--trusted-namespace", plane.namespace)
    eventually(lambda: (has_daemon(plane), state(plane), evicted(plane)), (True, OPEN, ["small"]))


def test_the_charts_notes_warn_of_evictions_for_every_namespace(plane):
    def warns(*values):
        flags = (f"--set={value}" for value in values)
        return "WARNING: Anyone" in plane.helm("install", "notes", chart.CHART, "--dry-run", *flags).stdout

    assert warns("repair.mode=evict")
    assert not warns("repair.mode=evict", "scope.trustedNamespaces={kube-system}")
    assert not warns("repair.mode=wait")


def test_waiting_keeps_a_backlog_out_until_room_has_drained_also_across_a_crash(plane):
    starve(plane)
    add_backlog(plane)
    release = chart.install(plane, {"components": ["repair"]})
    run = release.run(*AT_ONCE, leader_elect=False)
    eventually(lambda: state(plane), OURS)
    run.kill()
    finish_workload(plane)
    eventually(lambda: has_daemon(plane))
    assert state(plane) == OURS

    release.run(*AT_ONCE, leader_elect=False)
    eventually(lambda: state(plane), OPEN)
    assert evicted(plane) == []


@pytest.mark.long
def test_a_wait_is_bounded_and_not_repeated_at_once(plane):
    starve(plane)
    with plane.record("Node") as nodes:
        plane.everynode(*WAIT, "--repair-timeout", "2s")
        eventually(lambda: messages(plane, "RepairExpired"))
        assert "the next is due at" in eventually(lambda: messages(plane, "RepairBlocked"))[0]
    versions = [each.object for each in nodes.changes if each.object["metadata"]["name"] == "n1"]
    seen = {
        (v["spec"].get("unschedulable", False), REPAIR_ANNOTATION in v["metadata"].get("annotations", {}))
        for v in versions
    }
    assert seen == {OURS, OPEN}
    assert state(plane) == OPEN


def test_a_crash_while_the_victim_terminates_costs_no_second_pod(plane):
    starve(plane, pod_annotations={settings.STOP_AFTER: settings.NEVER}, terminationGracePeriodSeconds=3600)
    run = plane.everynode(*EVICT)
    eventually(lambda: evicted(plane))
    run.kill()
    plane.everynode(*EVICT)
    stays(lambda: (state(plane), evicted(plane)), (OURS, ["small"]))
    (victim,) = plane.pods("app=small-n1", node="n1")
    plane.delete("Pod", victim["metadata"]["name"], grace=0)
    eventually(lambda: (has_daemon(plane), state(plane)), (True, OPEN))
    assert evicted(plane) == ["small"]


def test_budgets_hold_and_the_repair_follows_when_one_opens(plane):
    starve(plane)
    spec = {"selector": {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["logs"]}]}}
    plane.create(
        objects.manifest("policy/v1", "PodDisruptionBudget", "all", spec={**spec, "minAvailable": 4})
    )
    run = plane.everynode(*EVICT)
    assert "disruption budget" in eventually(lambda: messages(plane, "RepairBlocked", "DaemonSet"))[0]
    eventually(lambda: metric(run, "everynode_repair_nodes", state="blocked"), 1)
    assert {write.resource for write in plane.writes()} == {"events"}

    plane.patch("PodDisruptionBudget", "all", {"spec": {"minAvailable": 3}})
    eventually(lambda: (has_daemon(plane), state(plane)), (True, OPEN))
    assert evicted(plane) == ["small"]
    eventually(lambda: metric(run, "everynode_repair_nodes", state="blocked"), 0)


def test_an_operators_cordon_is_never_lifted(plane):
    starve(plane)
    plane.kubectl("cordon", "n1")
    run = plane.everynode(*WAIT)
    assert "someone else has cordoned" in eventually(lambda: messages(plane, "RepairBlocked"))[0]
    assert state(plane) == THEIRS

    plane.kubectl("uncordon", "n1")
    eventually(lambda: state(plane), OURS)
    run.kill()
    plane.kubectl("uncordon", "n1")
    plane.kubectl("cordon", "n1")
    finish_workload(plane)
    eventually(lambda: has_daemon(plane))
    plane.everynode(*WAIT)
    eventually(lambda: state(plane), THEIRS)
    stays(lambda: state(plane), THEIRS, seconds=0.5)


@pytest.mark.parametrize("how", [pytest.param("apply", marks=pytest.mark.long), "drain"])
def test_an_operator_takes_over_our_cordon(plane, how):
    starve(plane)
    plane.everynode(*WAIT)
    eventually(lambda: state(plane), OURS)
    if how == "drain":
        plane.kubectl("drain", "n1", "--ignore-daemonsets")
    else:
        cordon = objects.manifest("v1", "Node", "n1", spec={"unschedulable": True})
        plane.kubectl("apply", "--server-side", "-f", "-", stdin=json.dumps(cordon))
        finish_workload(plane)
    eventually(lambda: (has_daemon(plane), state(plane)), (True, THEIRS))
    eventually(lambda: messages(plane, "RepairAbandoned"))


def test_a_dry_run_names_the_victim_and_writes_nothing(plane):
    starve(plane)
    release = chart.install(plane, {"repair": {"mode": "evict"}, "dryRun": True})
    run = release.run(*AT_ONCE)
    line = eventually(lambda: next(line for line in run.logs().splitlines() if "would evict" in line))
    assert "/small-n1-" in line
    assert "cordon to make room" in run.logs()
    assert plane.writes(release.user, ignore=()) == []


def test_several_nodes_are_repaired_one_at_a_time_and_not_while_paused(plane):
    names = ("n1", "n2", "n3")
    starve(plane, names, sizes={"large": "1750m", "small": "150m"})
    plane.annotate("Namespace", plane.namespace, {"everynode.io/paused": "true"})
    plane.everynode(*EVICT, "--repair-max-nodes", "1", "--namespace", plane.namespace)
    stays(plane.writes, [])
    with plane.record("Node") as nodes:
        plane.annotate("Namespace", plane.namespace, {"everynode.io/paused": None})
        eventually(lambda: all(has_daemon(plane, name) and state(plane, name) == OPEN for name in names))
    assert max(sum("unschedulable" in node["spec"] for node in seen) for seen in nodes.states()) == 1
    assert evicted(plane) == ["small"] * 3


def test_cleanup_removes_what_is_ours_and_nothing_else(plane):
    starve(plane)
    run = plane.everynode("--components", "status,repair", *AT_ONCE, "--missing-after", "0", "--set-stalled")

    def conditions():
        return {each["type"] for each in plane.status("DaemonSet", "logs").get("conditions", ())}

    eventually(lambda: (state(plane), conditions()), (OURS, {"DaemonsMissing", "Stalled"}))
    run.stop()
    foreign = {"status": {"conditions": [{"type": "Audited", "status": "True"}]}}
    plane.patch("DaemonSet", "logs", foreign, subresource="status", how="strategic")
    plane.annotate("Node", "spare", {REPAIR_ANNOTATION: "{}"})
    plane.kubectl("cordon", "spare")

    rehearsal = plane.cli("cleanup", "--dry-run", check=True).stdout
    assert "Node n1: uncordon (dry run)" in rehearsal
    assert (state(plane), len(conditions())) == (OURS, 3)

    powerless = chart.install(plane, {"dryRun": True})
    refused = plane.cli("cleanup", "--kubeconfig", powerless.kubeconfig)
    assert refused.returncode == 2
    assert "3 object(s) could not be cleaned" in refused.stderr

    assert plane.cli("cleanup", check=True).stdout == rehearsal.replace(" (dry run)", "")
    assert (state(plane), state(plane, "spare"), conditions()) == (OPEN, THEIRS, {"Audited"})
    assert plane.cli("cleanup", check=True).stdout == "Nothing to clean up.\n"


@pytest.mark.parametrize(("code", "named"), [(403, True), (404, False)])
def test_cleanup_names_a_kind_that_may_exist_but_cannot_be_listed(plane, tmp_path, code, named):
    with Proxy(plane) as proxy:
        proxy.fault = lambda call: Fault(code) if call.path.endswith("/nodeclaims") else None
        said = plane.cli("cleanup", "--kubeconfig", proxy.kubeconfig(tmp_path / "kubeconfig"), check=True)
    assert ("NodeClaims could not be listed" in said.stdout) is named
    assert ("Nothing to clean up" in said.stdout) is not named
