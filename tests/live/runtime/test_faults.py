"""Faults in mid-rollout and mid-burst. `Workload` checks that nothing is duplicated, lost or left held.

The proxy counts requests, so each fault strikes at a chosen write however fast the machine is.
"""

import itertools
import json
import random
import threading
import time

import psutil
import pytest

from everynode.sandbox.cluster import in_place_of_stock
from tests.live.runtime.workload import Workload
from tests.support.objects import manifest
from tests.support.plane import eventually, stays
from tests.support.processes import freeze, metric, thaw
from tests.support.proxy import Fault, Proxy

COMPONENTS = ["daemonset", "replicaset", "deployment", "scheduler"]
SHORT_LEASE = ("--lease-duration", "4s", "--lease-renew-deadline", "3s", "--lease-retry", "300ms")
LONG_LEASE = ("--lease-duration", "600s", "--lease-renew-deadline", "500s", "--lease-retry", "300ms")
"""For a leader that must keep its Leases, however slow the machine is."""
long = pytest.mark.long


def is_work(call):
    return call.method not in ("GET", "WATCH") and "/leases" not in call.path and "/events" not in call.path


def is_binding(call):
    return call.path.endswith("/binding")


def is_pod_creation(call):
    return call.method == "POST" and call.path.endswith("/pods")


def is_pod_deletion(call):
    return call.method == "DELETE" and "/pods/" in call.path


def strike(proxy, action, at=is_binding, count=5):
    """Run `action` while the proxy holds the `count`th such call. Returns an event that says it has."""
    struck, seen = threading.Event(), itertools.count(1)

    def fault(call):
        if at(call) and next(seen) == count:
            action()
            struck.set()

    proxy.fault = fault
    return struck


@pytest.fixture
def start(plane, tmp_path):
    numbers = itertools.count()

    def start(proxy, *arguments, user=None, **options):
        kubeconfig = proxy.kubeconfig(tmp_path / f"config-{next(numbers)}", user)
        shared = (*in_place_of_stock(COMPONENTS), "--namespace", plane.namespace)
        return plane.everynode(*shared, *arguments, kubeconfig=kubeconfig, **options)

    return start


def leads(run):
    return metric(run, "everynode_leader")


@pytest.mark.parametrize(
    ("at", "count"),
    [
        (is_pod_creation, 9),
        pytest.param(is_binding, 5, marks=long),
        pytest.param(is_pod_deletion, 2, marks=long),
    ],
)
def test_killed_and_restarted(plane, proxy, start, at, count):
    run = start(proxy)
    workload = Workload(plane)
    struck = strike(proxy, run.kill, at, count)
    with workload.under_way():
        eventually(struck.is_set)
        assert not workload.finished()
        start(proxy)


@pytest.fixture
def followers_proxy(plane):
    with Proxy(plane) as proxy:
        yield proxy


def test_the_follower_writes_nothing_until_the_leader_is_killed(plane, proxy, followers_proxy, start):
    leader = start(proxy, *LONG_LEASE, leader_elect=True)
    eventually(lambda: leads(leader), len(COMPONENTS))
    follower = start(followers_proxy, *LONG_LEASE, leader_elect=True)
    workload = Workload(plane)
    struck = strike(proxy, leader.kill)
    with workload.under_way():
        eventually(struck.is_set)
        stays(lambda: any(map(is_work, followers_proxy.calls)), False)
        # The dead leader's Leases now run out in a second. The first one guards the others, so it goes last.
        for lease in reversed(plane.list("Lease")):
            plane.patch("Lease", lease["metadata"]["name"], {"spec": {"leaseDurationSeconds": 1}})
    assert leads(follower) == len(COMPONENTS)


def test_a_leader_frozen_past_its_lease_writes_nothing_on_waking_and_can_lead_again(
    plane, proxy, followers_proxy, start
):
    leader = start(proxy, *SHORT_LEASE, leader_elect=True)
    workload = Workload(plane)

    def freeze_when_idle():
        # A request that is half sent cannot be called back, so wait until it has nothing left to send.
        time.sleep(0.3)
        eventually(lambda: psutil.Process(leader.pid).status(), psutil.STATUS_SLEEPING)
        freeze(leader)

    struck = strike(proxy, freeze_when_idle, is_pod_creation, 9)
    with workload.under_way():
        eventually(struck.is_set)
        # It starts only now, or it could take over while the leader is merely slow.
        follower = start(followers_proxy, *LONG_LEASE, leader_elect=True)
        eventually(lambda: leads(follower), len(COMPONENTS))
        earlier = len(proxy.calls)
        thaw(leader)
        eventually(
            lambda: sum("/leases" in call.path for call in proxy.calls[earlier:]) > 2 * len(COMPONENTS)
        )
    writes = [call for call in proxy.calls[earlier:] if call.method not in ("GET", "WATCH")]
    assert [call for call in writes if "/leases" not in call.path] == []
    assert any(map(is_work, followers_proxy.calls))

    assert (leads(leader), follower.stop()) == (0, 0)
    plane.delete("Pod", plane.pods("app=burst")[0]["metadata"]["name"], grace=0)
    eventually(workload.finished)


def test_the_api_server_restarts_and_the_only_replica_carries_on(plane, proxy, start):
    run = start(proxy, *SHORT_LEASE, leader_elect=True)
    workload = Workload(plane)
    struck = strike(proxy, lambda: plane.control.stop("kube-apiserver"))
    with workload.under_way(restarts=True):
        eventually(struck.is_set)
        eventually(lambda: leads(run), 0)
        assert run.http("/healthz")[0] == 200
        plane.compact_etcd()
        plane.control.start_api_server()
    assert metric(run, "everynode_lists_total", kind="Node") > 1


def test_watches_break_and_their_versions_expire(plane, proxy, start):
    run = start(proxy)
    workload = Workload(plane)
    struck = strike(proxy, lambda: None, is_pod_creation, 9)
    with workload.under_way():
        eventually(struck.is_set)
        expired = set()

        def expire_each_once(call):
            if call.method == "WATCH" and call.path not in expired:
                expired.add(call.path)
                return Fault(410)
            return None

        proxy.fault = expire_each_once
        proxy.cut_watches()
        eventually(lambda: metric(run, "everynode_lists_total", kind="Pod"), 2)


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=long) for seed in range(2, 6))])
def test_requests_are_throttled_fail_and_lose_their_answers(plane, proxy, start, seed):
    start(proxy)
    workload, dice = Workload(plane), random.Random(seed)
    faults = [Fault(429, retry_after=0), Fault(500), Fault(500, after_forwarding=True), Fault(429)]
    with workload.under_way():
        proxy.fault = lambda call: dice.choice(faults) if dice.random() < 0.4 else None
        eventually(lambda: sum(proxy.injected.values()) >= 30 and len(proxy.injected) == len(faults))
        proxy.fault = None


def test_every_connection_dies_in_silence(plane, proxy, start):
    start(proxy, "--request-timeout", "3s")
    workload = Workload(plane)
    strike(proxy, proxy.go_silent)
    with workload.under_way():
        eventually(lambda: proxy.injected["silence"])


class Tokens:
    """Real tokens of one ServiceAccount. Each is bound to a Secret, and is revoked with it."""

    def __init__(self, plane):
        self._plane = plane
        group = "rbac.authorization.k8s.io"
        role = {"apiGroup": group, "kind": "ClusterRole", "name": "cluster-admin"}
        account = {"kind": "ServiceAccount", "name": "default", "namespace": plane.namespace}
        plane.create(
            manifest(f"{group}/v1", "ClusterRoleBinding", plane.namespace, roleRef=role, subjects=[account])
        )

    def issue(self, name):
        self._plane.create(manifest("v1", "Secret", name))
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": name}}
        path = self._plane.path("ServiceAccount", "default", subresource="token")
        return self._plane.request("POST", path, {"spec": spec})["status"]["token"]

    def revoke(self, name):
        self._plane.delete("Secret", name)


def test_the_token_is_rotated_and_the_old_one_revoked(plane, proxy, start, tmp_path):
    tokens, file = Tokens(plane), tmp_path / "token"
    file.write_text(tokens.issue("old"))
    run = start(proxy, *LONG_LEASE, user={"tokenFile": str(file)}, leader_elect=True)
    workload, new = Workload(plane), tokens.issue("new")

    def rotate():
        file.write_text(new)
        tokens.revoke("old")

    strike(proxy, rotate)
    with workload.under_way():
        # The server trusts a token for ten more seconds from its cache.
        eventually(lambda: metric(run, "everynode_api_requests_total", code="401"))
        eventually(lambda: proxy.calls[-1].token == new)

    def renewals():
        return {lease["spec"]["renewTime"] for lease in plane.list("Lease")}

    earlier = renewals()
    eventually(lambda: renewals().isdisjoint(earlier))
    assert leads(run) == len(COMPONENTS)


def test_an_exec_credential_expires(plane, proxy, start, tmp_path):
    tokens, answer, version = Tokens(plane), tmp_path / "answer", "client.authentication.k8s.io/v1"
    old, new = tokens.issue("old"), tokens.issue("new")

    def offer(token, seconds):
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))
        status = {"token": token, "expirationTimestamp": expiry}
        answer.write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))

    offer(old, 3)
    start(
        proxy, "--qps", "10", user={"exec": {"apiVersion": version, "command": "cat", "args": [str(answer)]}}
    )
    workload = Workload(plane)
    strike(proxy, lambda: offer(new, 3600))
    with workload.under_way():
        pass
    assert [call.token for call in proxy.calls if is_work(call)][-1] == new
