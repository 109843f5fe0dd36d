"""The guard first does no harm: when it is down or behind, and when it is sent nonsense."""

import re
import resource
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from everynode.model.admission_review import LARGEST_REVIEW
from tests.live.controllers.guard.steps import (
    CONFIGURATION,
    STARVED,
    WAIVERS,
    bind,
    ca_bundle,
    connect,
    hold_room,
    is_allowed,
    is_held_back,
    node_of,
    reviews_state,
    two_replicas,
    waiting,
    webhook_path,
)
from tests.support import objects
from tests.support.chart import NAME
from tests.support.plane import condition, eventually, free_port, stays
from tests.support.processes import freeze, metric, thaw
from tests.support.proxy import Fault, Proxy
from tests.support.reviews import review_of

ARRIVING = "everynode_guard_reviews_arriving"
CONNECTIONS = "everynode_guard_connections"
LEDGER = "everynode_guard_ledger_entries"


def schedules_into_held_room(plane, name):
    plane.create(objects.pod(name, cpu="2"))
    eventually(lambda: node_of(plane, name), "n")
    plane.delete("Pod", name, grace=0)


def point_webhook_at(plane, address):
    webhook = {"name": "guard.everynode.io", "clientConfig": {"url": f"https://{address}/review"}}
    plane.patch(CONFIGURATION, NAME, {"webhooks": [webhook]}, how="strategic")


def test_pods_schedule_while_the_guard_is_frozen_or_killed(plane, release):
    guard = release.run()
    hold_room(plane)
    web = waiting(plane, "web", "2")
    eventually(lambda: is_held_back(plane, web))

    freeze(guard)
    schedules_into_held_room(plane, "while-frozen")
    thaw(guard)
    eventually(lambda: is_held_back(plane, web))
    guard.kill()
    schedules_into_held_room(plane, "while-dead")


def test_an_unreachable_guard_blocks_nobody_binds_nothing_and_says_so(plane, release):
    guard = release.run()
    assert (metric(guard, ARRIVING), reviews_state(plane)) == (1, "arriving")
    point_webhook_at(plane, f"127.0.0.1:{free_port()}")
    eventually(lambda: reviews_state(plane).startswith("not arriving: "))
    eventually(lambda: plane.events(NAME, "ReviewsNotArriving", "default"))
    assert metric(guard, ARRIVING) == 0
    assert "reviews do not arrive" in guard.logs()

    plane.add_nodes([objects.node("n")])
    plane.create(objects.daemonset("logs", cpu="500m", nodeSelector={"kubernetes.io/os": "none"}))
    plane.create(objects.pod("web", cpu="2"))
    eventually(lambda: node_of(plane, "web"), "n")
    plane.patch("DaemonSet", "logs", {"spec": {"template": {"spec": {"nodeSelector": None}}}})
    eventually(lambda: condition(plane.pods("app=logs")[0], "PodScheduled")["reason"], "Unschedulable")
    eventually(lambda: metric(guard, STARVED), 1)
    plane.control.stop("kube-scheduler")
    try:
        plane.delete("Pod", "web", grace=0)
        stays(lambda: plane.pods("app=logs", node="n"), [], seconds=2)
        point_webhook_at(plane, guard.webhook_address)
        eventually(lambda: plane.pods("app=logs", node="n"))
    finally:
        plane.control.start_scheduler()
    eventually(lambda: (metric(guard, ARRIVING), reviews_state(plane)), (1, "arriving"))


def test_a_follower_holds_the_nodes_that_hold_room_while_the_leader_is_silent(plane, release):
    leader, follower = two_replicas(release, "--lease-duration=10m", "--lease-renew-deadline=5m")
    hold_room(plane, objects.node("n"), objects.node("served"))
    (daemon,) = (pod for pod in plane.pods("app=logs") if "served" in str(pod["spec"]["affinity"]))
    assert bind(plane, daemon, "served") == ""
    web, small = waiting(plane, "web", "2"), waiting(plane, "small", "1m")
    eventually(lambda: is_held_back(plane, web) and not is_held_back(plane, small))

    freeze(leader)
    eventually(lambda: is_held_back(plane, small))
    assert is_held_back(plane, web)
    assert bind(plane, small, "served") == ""
    assert metric(follower, "everynode_guard_forwards_total", result="failed")

    assert leader.stop() == 0
    eventually(lambda: metric(follower, "everynode_leader", component="guard"), 1)
    fits = waiting(plane, "fits", "1500m")
    eventually(lambda: is_held_back(plane, web) and not is_held_back(plane, fits))
    assert follower.http("/readyz")[0] == 200


def test_what_the_watches_have_not_shown_yet_is_read_afresh(plane, tmp_path):
    hold_room(plane, objects.node("seen"))
    plane.add_nodes([objects.node("n", taints=["example.test/agent-not-ready:NoSchedule"])])
    with Proxy(plane) as proxy:
        guard = plane.everynode(kubeconfig=proxy.kubeconfig(tmp_path / "kubeconfig"))
        # The guard is ready once it has listed. A watch that began after the silence would still work.
        watches = {("WATCH", "/api/v1/pods"), ("WATCH", "/api/v1/nodes")}
        eventually(lambda: watches <= {(call.method, call.path) for call in proxy.calls})
        proxy.go_silent()
        plane.patch("Node", "n", {"spec": {"taints": None}})
        plane.add_nodes([objects.node("new")])
        web = waiting(plane, "web", "2")
        for node in ("n", "new"):
            eventually(lambda node=node: is_held_back(plane, web, node))

        def has_read_both():
            # Only a review makes the guard read, and a read that takes a silent connection is lost.
            paths = {plane.path("Pod", "web"), plane.path("Node", "n")}
            return is_held_back(plane, web, "n") and paths <= {call.path for call in proxy.calls}

        eventually(has_read_both)

        proxy.fault = lambda call: Fault(500)
        eventually(lambda: not is_held_back(plane, web, "new"))
        assert bind(plane, web, "new") == ""
        eventually(lambda: metric(guard, WAIVERS, reason="unknown"), 1)


def test_a_guard_whose_pod_watch_is_broken_reads_each_node_and_holds_those_that_hold_room(plane, tmp_path):
    plane.add_nodes([objects.node("kept"), objects.node("lost")])
    plane.create(objects.daemonset("logs", cpu="500m"))
    eventually(lambda: len(plane.pods("app=logs", node="kept") + plane.pods("app=logs", node="lost")), 2)
    web = waiting(plane, "web", "1500m")
    with Proxy(plane) as proxy:
        guard = plane.everynode(kubeconfig=proxy.kubeconfig(tmp_path / "kubeconfig"))
        proxy.fault = lambda call: (
            Fault(500) if (call.method, call.path) == ("WATCH", "/api/v1/pods") else None
        )
        proxy.cut_watches()
        eventually(lambda: metric(guard, "everynode_cache_current"), 0)
        plane.control.stop("kube-scheduler")
        try:
            (daemon,) = plane.pods("app=logs", node="lost")
            plane.delete("Pod", daemon["metadata"]["name"], grace=0)
            eventually(lambda: is_held_back(plane, web, "lost"))
            eventually(lambda: not is_held_back(plane, web, "kept"))
        finally:
            plane.control.start_scheduler()


def test_room_is_held_while_the_watch_of_events_is_broken(plane, tmp_path):
    hold_room(plane)
    web = waiting(plane, "web", "2")
    with Proxy(plane) as proxy:
        kubeconfig = proxy.kubeconfig(tmp_path / "kubeconfig")
        guard = plane.everynode("--components=guard,status", kubeconfig=kubeconfig)
        small = waiting(plane, "small", "1m")
        proxy.fault = lambda call: Fault(410) if call.path == "/api/v1/events" else None
        proxy.cut_watches()
        eventually(lambda: metric(guard, "everynode_lists_total", kind="Event") > 2)
        assert metric(guard, "everynode_cache_current") == 0
        # Only a guard that trusts its cache tells these two apart.
        eventually(lambda: is_held_back(plane, web) and not is_held_back(plane, small))


SOUND = review_of("shop", "web", "n")
MALFORMED = {
    "empty": ("POST", "/review", b"", 400),
    "not JSON": ("POST", "/review", b"\xff\x00<html>", 400),
    "cut short": ("POST", "/review", SOUND[:100], 400),
    "another kind": ("POST", "/review", b'{"apiVersion": "v1", "kind": "Pod"}', 400),
    "no request": ("POST", "/review", SOUND.replace(b'"request"', b'"response"'), 400),
    "a field of the wrong type": ("POST", "/review", review_of("shop", 7, "n"), 400),
    "nested without end": ("POST", "/review", b'{"a":' + b"[" * 100_000, 400),
    "just too large": ("POST", "/review", SOUND.ljust(LARGEST_REVIEW + 1), 413),
    "far too large": ("POST", "/review", SOUND.ljust(20 * 2**20), 413),
    "too large, in chunks": ("POST", "/review", [b" " * 2**16] * 16, 413),
    "another method": ("GET", "/review", None, 405),
    "another path": ("POST", "/other", SOUND, 404),
}


def status_of(plane, guard, method, path, body):
    with connect(plane, guard) as connection:
        connection.request(method, path, body)
        return connection.getresponse().status


def test_malformed_and_made_up_reviews_harm_nobody(plane, release):
    guard = release.run()
    hold_room(plane)
    statuses = {name: status_of(plane, guard, *case[:3]) for name, case in MALFORMED.items()}
    assert statuses == {name: case[3] for name, case in MALFORMED.items()}
    assert metric(guard, "everynode_guard_reviews_total", result="malformed") == len(MALFORMED)

    real, big = waiting(plane, "real", "1500m"), waiting(plane, "big", "2")
    waiting(plane, "gated", "1500m", schedulingGates=[{"name": "example.test/wait"}])
    eventually(lambda: is_held_back(plane, big))

    reads = metric(guard, "everynode_api_requests_total", method="GET", code="404")

    def make_up(sender):
        reviews = [review_of(plane.namespace, f"ghost-{sender}-{index}", "n") for index in range(100)]
        reviews += [
            review_of(plane.namespace, "real", "n", uid="another"),
            review_of(plane.namespace, "real", "no-such-node"),
            review_of(plane.namespace, "real", "n", dryRun=True),
            review_of(plane.namespace, "gated", "n"),
        ]
        with connect(plane, guard) as connection:
            return all(is_allowed(connection, review) for review in reviews)

    with ThreadPoolExecutor(4) as senders:
        assert all(senders.map(make_up, range(4)))
    assert metric(guard, LEDGER) == 0
    assert metric(guard, "everynode_api_requests_total", method="GET", code="404") == reads
    assert is_held_back(plane, big)

    # Without the token, a claim that a real pod is being bound keeps no other pod out.
    waiting(plane, "decoy", "1500m")
    with connect(plane, guard) as connection:
        for path in ("/review", f"/review/{'0' * 32}"):
            assert is_allowed(connection, review_of(plane.namespace, "decoy", "n"), path)
        assert metric(guard, LEDGER) == 0
        assert not is_held_back(plane, real)

        # With the token it counts, for longer than any watch should lag.
        assert is_allowed(connection, review_of(plane.namespace, "decoy", "n"), webhook_path(plane))
    stays(lambda: is_held_back(plane, real), seconds=6)
    assert metric(guard, "everynode_guard_waivers_total", reason="hold-expired") == 0
    assert metric(guard, "everynode_guard_waivers_total", reason="error") == 0


def test_idle_connections_are_capped_and_closed_and_reviews_are_still_answered(plane, release):
    guard = release.run()
    hold_room(plane)
    web = waiting(plane, "web", "2")
    eventually(lambda: is_held_back(plane, web))
    resource.prlimit(guard.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))

    host, port = guard.webhook_address.split(":")
    trust = ssl.create_default_context(cadata=ca_bundle(plane).decode())
    with ExitStack() as idle:
        for index in range(1500):
            sock = idle.enter_context(socket.create_connection((host, int(port)), timeout=30))
            if index % 3:  # the rest never start their handshake
                idle.enter_context(trust.wrap_socket(sock, server_hostname=host))
        assert 1 < metric(guard, CONNECTIONS) <= 512
        assert is_held_back(plane, web)
        assert guard.http("/healthz")[0] == 200
        eventually(lambda: metric(guard, CONNECTIONS) <= 25, what="all but the API server's to be closed")
    assert is_held_back(plane, web)


def test_a_namespace_selector_that_something_adds_is_named(plane, release):
    guard = release.run()
    assert plane.get(CONFIGURATION, NAME)["metadata"]["annotations"]["admissions.enforcer/disabled"] == "true"
    hold_room(plane)
    web = waiting(plane, "web", "2")

    def exclude(*namespaces):
        rule = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": list(namespaces)}
        webhook = {"name": "guard.everynode.io", "namespaceSelector": {"matchExpressions": [rule]}}
        plane.patch(CONFIGURATION, NAME, {"webhooks": [webhook]}, how="strategic")

    exclude("kube-system", release.namespace)
    eventually(lambda: "namespaceSelector (kubernetes.io/metadata.name NotIn" in reviews_state(plane))
    eventually(lambda: "kube-system" in reviews_state(plane) and "firewall" not in reviews_state(plane))
    assert metric(guard, ARRIVING) == 0
    assert is_held_back(plane, web)

    assert bind(plane, waiting(plane, "dns", "2", "kube-system")) == ""
    eventually(lambda: metric(guard, STARVED, reason="unreviewed"), 1)
    exclude("no-such-namespace")
    eventually(lambda: (metric(guard, ARRIVING), reviews_state(plane)), (1, "arriving"))


def test_a_configuration_without_a_token_works_and_is_given_one(plane, release):
    guard = release.run()
    hold_room(plane)
    first, second = waiting(plane, "first", "1500m"), waiting(plane, "second", "500m")
    point_webhook_at(plane, guard.webhook_address)
    eventually(lambda: re.fullmatch("/review/[0-9a-f]{32}", webhook_path(plane)))

    # A GitOps tool takes the token away again. The guard does not fight over it, and trusts the plain path.
    point_webhook_at(plane, guard.webhook_address)
    with connect(plane, guard) as connection:
        claim = review_of(plane.namespace, "first", "n", first["metadata"]["uid"])
        eventually(lambda: is_allowed(connection, claim) and metric(guard, LEDGER))
    eventually(lambda: is_held_back(plane, second))
    assert webhook_path(plane) == "/review"


def test_a_guard_that_can_read_nothing_still_keeps_its_own_binding_from_overcommitting(plane, tmp_path):
    plane.add_nodes([objects.node("n")])
    big = waiting(plane, "big", "2")
    plane.control.stop("kube-scheduler")
    try:
        with Proxy(plane) as proxy:
            guard = plane.everynode(kubeconfig=proxy.kubeconfig(tmp_path / "kubeconfig"))
            plane.create(objects.daemonset("logs", cpu="500m"))
            eventually(lambda: plane.pods("app=logs", node="n"))
            proxy.fault = lambda call: Fault(500)
            proxy.cut_watches()
            eventually(lambda: metric(guard, "everynode_cache_current"), 0)
            eventually(lambda: "has just gone to a daemon" in bind(plane, big, dry_run=True))
    finally:
        plane.control.start_scheduler()
