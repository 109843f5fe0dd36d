"""Restarts, launches that fail, and the times when the provisioner must keep its hands still."""

import time
from datetime import UTC, datetime

import pytest

from everynode.controllers.provisioner.core.draining import EXCLUDE_FROM_LOAD_BALANCERS
from tests.live.controllers.provisioner.steps import (
    CATALOG,
    QUICK,
    WITHOUT_PROVISIONER,
    ever,
    names,
    pool,
    running,
    said,
    scale,
    types,
)
from tests.support import objects
from tests.support.plane import condition, eventually, is_ready, stays
from tests.support.processes import metric


@pytest.fixture(scope="module")
def module_plane(start_plane):
    plane = start_plane()
    plane.everynode(*WITHOUT_PROVISIONER, "--qps", "0")
    return plane


def provisioner(plane, *flags, **options):
    return plane.everynode(
        "--components", "provisioner", "--catalog", str(CATALOG), *QUICK, *flags, **options
    )


def simulate(plane, what, value):
    plane.annotate("NodePool", "general", {f"everynode.io/simulated-{what}": value})


def unschedulable(plane, count):
    eventually(
        lambda: sum(condition(pod, "PodScheduled").get("status") == "False" for pod in plane.pods()), count
    )


def solves(run):
    return metric(run, "everynode_provisioner_solve_seconds_count")


def workloads_served(claims):
    """Count the pods that these claims were sized for, without the one daemon on each."""
    return sum(int(claim["spec"]["resources"]["requests"]["pods"]) - 1 for claim in claims)


def test_a_restart_launches_nothing_twice_and_new_pods_are_still_served(plane):
    plane.create(pool(simulated={"boot-delay": "never"}))
    plane.create(objects.daemonset("logs", cpu="200m"))
    for name, cpu in (("a", "1100m"), ("b", "700m"), ("c", "300m")):
        plane.create(objects.deployment(name, replicas=4, cpu=cpu))
    unschedulable(plane, 12)

    with plane.record("NodeClaim") as claims:
        first = provisioner(plane)
        eventually(lambda: workloads_served(claims.current()), 12)
        eventually(lambda: all(is_ready(each, "Launched") for each in claims.current()))
        first.kill()
        launched = names(ever(claims))

        second = provisioner(plane)
        earlier = eventually(lambda: solves(second))
        plane.delete("Pod", names(plane.pods("app=a"))[0])
        eventually(lambda: solves(second) > earlier)
        stays(lambda: names(ever(claims)), launched)

        plane.create(objects.deployment("d", cpu="12"))
        eventually(lambda: len(claims.current()), len(launched) + 1)
        simulate(plane, "boot-delay", "0")
        for name, count in (("a", 4), ("b", 4), ("c", 4), ("d", 1)):
            running(plane, name, count)


def test_a_consolidation_survives_a_restart_and_an_edit_of_the_pool_then_replaces_the_node(plane):
    plane.create(pool(disruption={"consolidationPolicy": "WhenEmptyOrUnderutilized"}))
    plane.create(objects.daemonset("logs", cpu="200m"))
    for name, cpu in (("big", "5"), ("web", "2500m")):
        plane.create(objects.deployment(name, cpu=cpu))
    unschedulable(plane, 2)

    with plane.record("NodeClaim") as claims:
        first = provisioner(plane)
        running(plane, "big", 1)
        [pod] = running(plane, "web", 1)
        simulate(plane, "boot-delay", "never")
        scale(plane, "big", 0)
        eventually(lambda: types(claims.current()), ["large", "medium"])
        first.kill()

        second = provisioner(plane)
        stage = {"pool": "general", "reason": "Underutilized", "stage": "started"}
        eventually(lambda: metric(second, "everynode_provisioner_disruptions", **stage), 1)
        eventually(lambda: "disrupted" in str(plane.get("Node", pod["spec"]["nodeName"])["spec"]))
        assert names(running(plane, "web", 1)) == names([pod])
        simulate(plane, "boot-delay", "0")
        eventually(lambda: types(plane.list("Node")), ["medium"])
        running(plane, "web", 1)

        plane.patch("NodePool", "general", {"spec": {"template": {"metadata": {"labels": {"team": "a"}}}}})
        eventually(lambda: [each["metadata"]["labels"].get("team") for each in plane.list("Node")], ["a"])
        running(plane, "web", 1)
        assert [types([each]) for each in ever(claims)] == [["large"], ["medium"], ["medium"]]
    for reason in ("Underutilized", "Drifted"):
        assert metric(second, "everynode_provisioner_removals_total", reason=reason) == 1


def test_errors_are_shown_and_retried_and_a_shortage_moves_on_to_the_next_type(plane):
    run = provisioner(plane)
    plane.create(pool(simulated={"error": "the account is locked", "no-capacity": "small,medium"}))
    plane.create(objects.deployment("web", cpu="1"))
    eventually(lambda: condition(plane.list("NodeClaim")[0], "Launched")["message"], "the account is locked")
    [claim] = names(plane.list("NodeClaim"))

    simulate(plane, "error", None)
    running(plane, "web", 1)
    assert names(plane.list("NodeClaim")) == [claim]
    [node] = plane.list("Node")
    assert (types([node]), node["metadata"]["labels"]["example.test/size"]) == (["large"], "8")
    eventually(lambda: metric(run, "everynode_provisioner_shortages_total"), 2)

    simulate(plane, "no-capacity", "*")
    plane.create(objects.deployment("big", cpu="20"))
    assert "has capacity" in said(plane, "NoCapacity")
    assert "capacity" in said(plane, "NotProvisioned", namespace=plane.namespace)
    eventually(lambda: names(plane.list("NodeClaim")), [claim])


def test_claims_that_never_register_are_given_up_and_capped_across_a_restart(plane):
    first = provisioner(plane, "--launch-timeout", "2s")
    plane.create(pool(simulated={"boot-delay": "never"}))
    with plane.record("NodeClaim") as claims:
        plane.create(objects.deployment("web", cpu="1"))
        assert "3 launches" in said(plane, "LaunchesCapped", namespace=plane.namespace)
        eventually(claims.current, [])
        eventually(lambda: metric(first, "everynode_provisioner_removals_total", reason="TimedOut"), 3)
        first.kill()

        second = provisioner(plane)
        eventually(lambda: metric(second, "everynode_provisioner_stuck_pods", reason="capped"), 1)
        assert len(ever(claims)) == 3

        simulate(plane, "boot-delay", "0")
        plane.patch("NodePool", "general", {"spec": {"weight": 2}})
        running(plane, "web", 1)


def test_a_dry_run_and_a_pause_hold_back_claims_and_the_launcher(plane):
    plane.create(pool(simulated={"error": "not yet"}))
    plane.create(objects.deployment("web", cpu="1"))
    dry = provisioner(plane, "--dry-run")
    eventually(lambda: "would create" in dry.logs())
    assert plane.list("NodeClaim") == []

    run = provisioner(plane, "--namespace", plane.namespace)
    eventually(lambda: condition(plane.list("NodeClaim")[0], "Launched")["status"], "False")
    plane.annotate("Namespace", plane.namespace, {"everynode.io/paused": "true"})
    eventually(lambda: metric(run, "everynode_paused"), 1)
    simulate(plane, "error", None)
    eventually(lambda: "would launch" in dry.logs())

    def launches():
        return [metric(each, "everynode_provisioner_launches_total") for each in (dry, run)]

    stays(launches, [0, 0], seconds=2.5)
    plane.annotate("Namespace", plane.namespace, {"everynode.io/paused": None})
    running(plane, "web", 1)
    assert launches() == [0, 1]


def test_only_the_leader_launches_and_its_successor_cleans_up(plane):
    flags = ("--namespace", plane.namespace, "--lease-retry", "500ms")
    leader = provisioner(plane, *flags, leader_elect=True)
    eventually(lambda: metric(leader, "everynode_leader"), 1)
    follower = provisioner(plane, *flags, leader_elect=True)
    plane.create(pool())
    plane.create(objects.deployment("web", replicas=2, host_port=80))
    running(plane, "web", 2)
    assert [metric(each, "everynode_provisioner_launches_total") for each in (leader, follower)] == [2, 0]
    assert metric(follower, "everynode_queue_depth", component="provisioner") == 0

    leader.stop()
    plane.delete("Node", names(plane.list("Node"))[0])
    assert "was deleted" in said(plane, "Gone")
    scale(plane, "web", 0)
    eventually(lambda: plane.list("Node") + plane.list("NodeClaim"), [])


def test_it_stops_when_karpenter_runs_but_not_for_a_lease_left_behind(plane):
    def renewed(when):
        return {"renewTime": datetime.fromtimestamp(when, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}

    spec = {"holderIdentity": "karpenter-1", "leaseDurationSeconds": 600, **renewed(time.time() - 3600)}
    name = "karpenter-leader-election"
    plane.create(objects.manifest("coordination.k8s.io/v1", "Lease", name, "default", spec=spec))
    run = provisioner(plane)
    plane.create(pool())
    eventually(lambda: is_ready(plane.get("NodePool", "general")))

    plane.patch("Lease", name, {"spec": renewed(time.time())})
    assert run.wait() == 2
    assert "Karpenter is running: karpenter-1 holds" in run.logs()

    plane.create(objects.deployment("web", cpu="1"))
    assert provisioner(plane, wait=False).wait() == 2
    assert plane.list("NodeClaim") == []


def test_a_drain_leaves_the_load_balancers_and_waits_for_a_budget_only_until_the_grace_period_ends(plane):
    provisioner(plane)
    plane.create(pool(template={"spec": {"terminationGracePeriod": "1h"}}))
    plane.create(objects.deployment("held", cpu="100m", terminationGracePeriodSeconds=1))
    [held] = running(plane, "held", 1)
    node = held["spec"]["nodeName"]
    # This pod needs the whole hour to stop, so the drain cannot wait for its budget at all.
    plane.create(
        objects.pod("slow", labels={"app": "slow"}, nodeName=node, terminationGracePeriodSeconds=3600)
    )
    running(plane, "slow", 1)
    spec = {"minAvailable": 2, "selector": {}}
    plane.create(objects.manifest("policy/v1", "PodDisruptionBudget", "all", "default", spec=spec))

    plane.delete("NodeClaim", node)
    assert "terminationGracePeriod" in said(plane, "DrainTimedOut", "slow", plane.namespace)
    assert held["metadata"]["name"] in said(plane, "DrainBlocked", node)
    assert EXCLUDE_FROM_LOAD_BALANCERS in plane.get("Node", node)["metadata"]["labels"]
    assert "deletionTimestamp" not in plane.get("Pod", held["metadata"]["name"])["metadata"]

    plane.delete("PodDisruptionBudget", "all")
    eventually(lambda: node in names(plane.list("Node") + plane.list("NodeClaim")), False)
