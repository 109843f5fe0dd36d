"""The guard with more than one process: a leader whose watch breaks, and a second release."""

from tests.live.controllers.guard.steps import hold_room, is_held_back, waiting
from tests.support.chart import NAME, install
from tests.support.plane import eventually, stays
from tests.support.processes import metric
from tests.support.proxy import Fault, Proxy

SHORT_LEASE = ("--lease-duration", "4s", "--lease-renew-deadline", "3s", "--lease-retry", "300ms")
DUPLICATES = "everynode_duplicate_releases"
STALE = "everynode_cache_stale_seconds"


def led_by(run):
    return [name for name in ("guard", "status") if metric(run, "everynode_leader", component=name)]


def failing(plural):
    return lambda call: Fault(500) if call.path == f"/api/v1/{plural}" else None


def test_a_leader_whose_pod_watch_stays_broken_hands_the_guard_to_its_follower(plane, tmp_path):
    hold_room(plane)
    web = waiting(plane, "web", "2")
    # The Lease outlasts the test, so the follower can only get it if the leader gives it up.
    arguments = ("--namespace", plane.namespace, *SHORT_LEASE, "--lease-duration", "10m")
    with Proxy(plane) as proxy:
        proxy.fault = failing("events")
        kubeconfig = proxy.kubeconfig(tmp_path / "kubeconfig")
        first = plane.everynode(*arguments, kubeconfig=kubeconfig, leader_elect=True, wait=False)
        # Only `status` reads Events, so the guard does not wait for their first list.
        eventually(lambda: proxy.injected and led_by(first), ["guard"])
        eventually(lambda: is_held_back(plane, web))
        second = plane.everynode(*arguments, leader_elect=True)
        eventually(lambda: (led_by(first), led_by(second)), (["guard"], ["status"]))

        proxy.fault = None
        eventually(lambda: (led_by(first), led_by(second)), (["guard", "status"], []))

        proxy.fault = failing("pods")
        proxy.cut_watches()
        eventually(lambda: (led_by(first), led_by(second)), ([], ["guard", "status"]))
        eventually(lambda: is_held_back(plane, web))
        assert metric(first, STALE, kind="Pod") >= 3
        assert (metric(first, STALE, kind="Node"), metric(second, STALE)) == (0, 0)

        assert second.stop() == 0
        stays(lambda: led_by(first), [])
        proxy.fault = None
        eventually(lambda: led_by(first), ["guard", "status"])


def test_a_second_release_in_the_same_namespace_reports_that_it_never_leads(plane, release):
    first = release.run(*SHORT_LEASE)
    eventually(lambda: led_by(first), ["guard", "status"])
    replica = release.run(*SHORT_LEASE)
    second = install(plane, {"components": ["guard"]}, release.namespace, "two").run(*SHORT_LEASE, wait=False)

    (event,) = eventually(lambda: plane.events("everynode-guard", "DuplicateRelease", release.namespace))
    assert event["type"] == "Warning"
    assert f"'two-everynode', and also by '{NAME}' in namespace {release.namespace}" in event["message"]
    assert [metric(run, DUPLICATES) for run in (first, replica, second)] == [0, 0, 1]
    assert "another release runs the same component" in second.logs()
