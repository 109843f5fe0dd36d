"""The `status` component beside the stock controllers, on a real API server."""

import time

import pytest

from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from tests.live.controllers.daemonset.steps import (
    ABSENT,
    a_missing_object_is_named_until_it_comes,
    add_nodes,
    counters,
    enforce_baseline_pod_security,
    forbid_pods,
    raised,
    rolled_out,
    set_image,
    set_template,
)
from tests.live.controllers.deployment.beyond_stock import STRATEGIES, good_and_bad_images_in_turn
from tests.live.controllers.deployment.stage import (
    BAD,
    PAUSED,
    SUCCEEDED,
    UNDER_WAY,
    V1,
    V2,
    Stage,
    Web,
    name_of,
    note,
    verdict_of,
)
from tests.support.argocd import health_of
from tests.support.objects import daemonset, node, rolling
from tests.support.plane import eventually, stays
from tests.support.processes import metric


@pytest.fixture(scope="module")
def module_plane(start_plane):
    return start_plane(stock=WORKLOAD_CONTROLLERS, scheduler=True, lifted=True)


@pytest.fixture
def eager_status(plane):
    process = plane.everynode("--components", "status", "--missing-after", "2s")
    yield
    assert metric(process, "everynode_plan_errors_total") == 0


def conditions(plane):
    return plane.status("DaemonSet", "logs").get("conditions", [])


def stock_announced_the_second_set(web):
    """Whether the stock controller's verdict named the V2 ReplicaSet as soon as that set was current.

    It makes one attempt to write that verdict, which fails if its cache of the Deployment is behind.
    The old verdict then stays, and resetting it is right.
    """
    deployments = (change.object for change in web.changes("Deployment"))
    first = next(each for each in deployments if note(each, "revision") == "2")
    return name_of(web.sets[V2]) in verdict_of(first)["message"]


def test_a_healthy_cluster_gets_no_writes(plane):
    plane.everynode("--components", "status")

    def lifetime(web, strategy):
        web.start(2, strategy=strategy)
        web.edit(V2)
        web.rests(SUCCEEDED, {V1: 0, V2: 2})
        web.edit(replicas=3, paused=True)
        web.rests(PAUSED, {V1: 0, V2: 3})
        web.edit(paused=False)
        web.rests(SUCCEEDED, {V1: 0, V2: 3})

    with Stage(plane) as stage:
        plane.create(daemonset("logs"))
        scripts = {str(each): lambda web, each=each: lifetime(web, each) for each in STRATEGIES}
        webs = [future.result() for future in stage.play(scripts).values()]
        stale = {web.namespace for web in webs if not stock_announced_the_second_set(web)}
        assert len(stale) < len(webs)
        add_nodes(plane, 2)
        set_image(plane)
        rolled_out(plane, 3)
        stays(lambda: [write for write in plane.writes() if write.namespace not in stale], [], seconds=3)


class TestVerdicts:
    def test_every_failure_is_reported_over_good_and_bad_rounds(self, plane, eager_status):
        with Stage(plane) as stage:
            good_and_bad_images_in_turn(Web(stage, plane.namespace))
        resets = [write for write in plane.writes() if write.resource == "deployments/status"]
        # Each Deployment is edited five times, but most edits need no reset.
        assert 0 < sum(write.code == 200 for write in resets) <= 20 * 4
        assert "it was about ReplicaSet" in plane.events(reason="StaleVerdictReset")[0]["message"]
        plane.forget_writes()
        stays(lambda: [write for write in plane.writes() if write.resource != "events"], [], seconds=3)

    def test_a_success_left_by_an_old_set_is_reset_once_and_the_deadline_starts_afresh(self, plane):
        with Stage(plane) as stage:
            web = Web(stage, plane.namespace)
            web.start(strategy={"type": "Recreate"})
            web.edit(BAD)
            eventually(lambda: web.pods(BAD))
            web.edit(V2)
            web.rests(SUCCEEDED, {V1: 0, BAD: 0, V2: 1})
            web.age_verdict(time.time() - 3600)
            web.edit(BAD)
            web.rests(SUCCEEDED, {V1: 0, BAD: 1, V2: 0})

            # It starts only now, because the earlier edits can leave a stale success too: see
            # `stock_announced_the_second_set`.
            process = plane.everynode("--components", "status")
            web.rests(UNDER_WAY, {V1: 0, BAD: 1, V2: 0})
            stays(lambda: web.verdict["reason"], "FoundNewReplicaSet", seconds=3)
        assert [write.code for write in plane.writes() if write.resource != "events"].count(200) == 1
        assert metric(process, "everynode_plan_errors_total") == 0


@pytest.mark.usefixtures("eager_status")
class TestDaemonSetConditions:
    @pytest.mark.parametrize("strategy", [{"type": "OnDelete"}, rolling()], ids=["OnDelete", "RollingUpdate"])
    def test_a_quota_is_named_until_it_goes(self, plane, strategy):
        add_nodes(plane, 1)
        forbid_pods(plane)
        plane.create(daemonset("logs", strategy=strategy))
        eventually(lambda: raised(plane, "ReplicaFailure")["reason"], "FailedCreate")
        assert raised(plane, "ReplicaFailure")["message"].startswith(
            'pods "logs-" is forbidden: exceeded quota: none'
        )
        assert counters(plane, "desiredNumberScheduled", "numberUnavailable") == (1, 1)
        plane.delete("ResourceQuota", "none")
        rolled_out(plane, 1)
        eventually(lambda: conditions(plane), [])

    def test_pod_security_outlasts_its_events_and_clears_on_a_new_generation(self, plane):
        add_nodes(plane, 1)
        enforce_baseline_pod_security(plane)
        plane.create(daemonset("logs", volumes=[{"name": "host-logs", "hostPath": {"path": "/var/log"}}]))
        eventually(lambda: raised(plane, "DaemonsMissing")["reason"], "CreateRefused")
        failure = raised(plane, "ReplicaFailure")
        assert "baseline" in failure["message"]
        assert "host-logs" in failure["message"]
        plane.request("DELETE", plane.path("Event"))
        stays(lambda: raised(plane, "ReplicaFailure"), failure)
        set_template(plane, volumes=None)
        rolled_out(plane, 1)
        eventually(lambda: conditions(plane), [])

    @pytest.mark.parametrize("kind", ABSENT)
    def test_a_missing_object_is_named(self, plane, kind):
        a_missing_object_is_named_until_it_comes(plane, kind)

    def test_a_missing_daemon_is_reported_with_its_cause_and_clears(self, plane):
        plane.add_nodes([node("small", cpu="100m"), node("large")])
        plane.create(daemonset("logs", cpu="200m"))
        eventually(lambda: "node-too-small on small" in raised(plane, "DaemonsMissing")["message"])
        assert not raised(plane, "ReplicaFailure")
        health = health_of(plane.get("DaemonSet", "logs"))
        assert health.startswith("Degraded: ") and "node-too-small on small" in health
        plane.delete("Node", "small")
        eventually(lambda: conditions(plane), [])
        assert {write.resource for write in plane.writes()} <= {"daemonsets/status", "events"}
