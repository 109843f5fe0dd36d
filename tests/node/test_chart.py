"""The chart and the image on a real node, beside the stock controllers. The tests share one release."""

import base64
import json
import ssl
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import pytest

from everynode.model.webhooks import ARRIVING, BOUND_BY, GUARD, REVIEWS
from tests.node import images
from tests.node.cluster import BUSYBOX, NODE, TIMEOUT, eventually
from tests.support import objects
from tests.support.chart import CHART, NAME, render
from tests.support.plane import condition, is_ready
from tests.support.processes import freeze, sum_of_samples, thaw
from tests.support.reviews import review_of

WEBHOOK = "ValidatingWebhookConfiguration"
VALUES = {
    "image": {"repository": images.EVERYNODE, "tag": images.TAG, "pullPolicy": "Never"},
    # There is no second node for an evicted pod to go to.
    "repair": {"mode": "evict", "assumeAutoscaler": True},
    # The rest gives an emulated processor time.
    "guard": {"timeoutSeconds": 10, "maxHold": "5m"},
    "extraArgs": ["--lease-duration=60s", "--lease-renew-deadline=45s", "--lease-retry=5s"],
    "startupProbe": {"periodSeconds": 5, "failureThreshold": TIMEOUT // 5, "timeoutSeconds": 30},
    "livenessProbe": {"timeoutSeconds": 30},
    "readinessProbe": {"timeoutSeconds": 30},
}


def address_of(pod, port_name):
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    return pod["status"]["podIP"], ports[port_name]


class Replicas:
    """The pods of the release."""

    def __init__(self, cluster):
        self._cluster = cluster

    def pods(self):
        return self._cluster.pods(namespace=NAME)

    def wait_until_ready(self):
        """Wait until both are Ready, and the leader's probes come back through the Service."""
        eventually(lambda: [is_ready(pod) for pod in self.pods()], [True, True])
        eventually(lambda: self.metric(self.leader(), "everynode_guard_reviews_arriving"), 1)

    def leader(self):
        holder = self._cluster.get("Lease", f"{NAME}-guard", NAME)["spec"]["holderIdentity"]
        return next(pod for pod in self.pods() if pod["metadata"]["name"] in holder)

    def follower(self):
        leader = self.leader()["metadata"]["name"]
        return next(pod for pod in self.pods() if pod["metadata"]["name"] != leader)

    def metric(self, pod, name, **labels):
        """Return the sum of a pod's samples that have this name and at least these labels."""
        with closing(HTTPConnection(*address_of(pod, "metrics"), timeout=TIMEOUT)) as connection:
            connection.request("GET", "/metrics")
            return sum_of_samples(connection.getresponse().read().decode(), name, **labels)

    def assert_healthy(self):
        """Assert that no replica has restarted or logged a traceback."""
        for pod in self.pods():
            log = self._cluster.kubectl("logs", "--namespace", NAME, pod["metadata"]["name"]).stdout
            print(log)  # pytest shows it if the test fails
            assert "Traceback" not in log
            assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


@pytest.fixture(scope="module")
def installed(session_cluster):
    session_cluster.new_namespace(NAME, {"pod-security.kubernetes.io/enforce": "restricted"})
    in_namespace = ("--namespace", NAME)
    session_cluster.helm("install", NAME, CHART, *in_namespace, "--values", "-", stdin=json.dumps(VALUES))
    yield Replicas(session_cluster)
    session_cluster.helm("uninstall", NAME, *in_namespace, "--ignore-not-found")
    eventually(Replicas(session_cluster).pods, [])


@pytest.fixture
def replicas(installed):
    installed.wait_until_ready()
    yield installed
    installed.assert_healthy()


def assert_the_guard_keeps_the_room(cluster):
    """Update a daemon on a full node, and assert that the pod that waits for its room is refused."""
    cluster.update_daemon_on_full_node()
    (filler,) = cluster.pods("app=filler")

    waited = cluster.cli("wait", "daemonset/logs", f"--timeout={TIMEOUT}s", timeout=2 * TIMEOUT)
    assert waited.returncode == 0, waited.stdout + waited.stderr
    assert [pod["metadata"]["labels"]["pod-template-generation"] for pod in cluster.ready_pods("logs")] == [
        "2"
    ]
    assert "nodeName" not in cluster.get("Pod", "waiting")["spec"]
    assert [pod["metadata"]["uid"] for pod in cluster.ready_pods("filler")] == [filler["metadata"]["uid"]]
    refusal = f"room on node {NODE} is held for DaemonSet {cluster.namespace}/logs"
    eventually(lambda: any(refusal in event["message"] for event in cluster.events("waiting")))


def test_a_daemon_keeps_its_room_through_an_update_on_a_full_node(cluster, replicas):
    eventually(lambda: cluster.get(WEBHOOK, NAME)["metadata"]["annotations"][REVIEWS], ARRIVING)
    assert_the_guard_keeps_the_room(cluster)


def test_the_guard_binds_a_daemon_that_the_scheduler_does_not_reach(cluster, replicas):
    scheduler = cluster.control.running["kube-scheduler"]
    freeze(scheduler)
    try:
        cluster.add_daemon()
        (daemon,) = eventually(lambda: cluster.ready_pods("logs"))
    finally:
        thaw(scheduler)
    assert daemon["metadata"]["annotations"][BOUND_BY] == GUARD


def test_repair_evicts_a_pod_for_a_daemon_that_is_added_to_a_full_node(cluster, replicas):
    cluster.create(objects.deployment("small", image=BUSYBOX, cpu="200m"))
    (small,) = eventually(lambda: cluster.ready_pods("small"))
    filler = cluster.fill_node()

    cluster.add_daemon()
    eventually(lambda: cluster.ready_pods("logs"))
    eventually(lambda: cluster.events("logs", "RepairFinished"))
    eventually(lambda: cluster.events(small["metadata"]["name"], "RepairEvicted"))
    eventually(lambda: cluster.get("Node", NODE)["spec"].get("unschedulable"), None)
    assert cluster.ready_pods("small") == []
    assert [pod["metadata"]["uid"] for pod in cluster.ready_pods("filler")] == [filler["metadata"]["uid"]]


def test_the_follower_passes_a_review_to_the_address_of_the_leaders_pod(cluster, replicas):
    config = cluster.get(WEBHOOK, NAME)["webhooks"][0]["clientConfig"]
    trust = ssl.create_default_context(cadata=base64.b64decode(config["caBundle"]).decode())
    trust.check_hostname = False  # the certificate names the Service, which may choose either pod
    follower, forwards = replicas.follower(), "everynode_guard_forwards_total"
    before = replicas.metric(follower, forwards, result="answered")
    review = review_of(cluster.namespace, "absent", NODE, dryRun=True)
    with closing(HTTPSConnection(*address_of(follower, "webhook"), context=trust)) as connection:
        connection.request("POST", config["service"]["path"], review)
        assert connection.getresponse().status == 200
    assert replicas.metric(follower, forwards, result="answered") > before


def test_the_follower_takes_over_when_the_leader_is_lost(cluster, replicas):
    lost, follower = (pod["metadata"]["name"] for pod in (replicas.leader(), replicas.follower()))
    # Until the follower leads, the cordon keeps a replacement from starting and taking the Lease.
    cluster.kubectl("cordon", NODE)
    cluster.delete("Pod", lost, NAME, grace=0)
    eventually(lambda: replicas.leader()["metadata"]["name"], follower)
    eventually(lambda: replicas.metric(replicas.leader(), "everynode_guard_reviews_arriving"), 1)

    cluster.kubectl("uncordon", NODE)
    replicas.wait_until_ready()
    assert_the_guard_keeps_the_room(cluster)


def test_uninstalling_stops_the_replicas_cleanly_and_leaves_the_cluster_working(cluster, replicas):
    cluster.add_daemon()
    (daemon,) = eventually(lambda: cluster.ready_pods("logs"))
    cluster.create(objects.daemonset("refused", image=BUSYBOX, serviceAccountName="absent"))
    eventually(lambda: condition(cluster.get("DaemonSet", "refused"), "ReplicaFailure"))
    replicas.assert_healthy()

    with cluster.record("Pod", NAME) as history:
        cluster.helm("uninstall", NAME, "--namespace", NAME)
        eventually(replicas.pods, [])
    last_seen = [change.object["status"] for change in history.changes if change.type == "DELETED"]
    assert [each["containerStatuses"][0]["state"]["terminated"]["exitCode"] for each in last_seen] == [0, 0]

    cluster.cli("cleanup", check=True)
    assert [
        each for each in render(VALUES) if cluster.find(each["kind"], each["metadata"]["name"], NAME)
    ] == []
    assert not condition(cluster.get("DaemonSet", "refused"), "ReplicaFailure")
    assert [pod["metadata"]["uid"] for pod in cluster.ready_pods("logs")] == [daemon["metadata"]["uid"]]
    cluster.create(objects.pod("afterwards", image=BUSYBOX))
    eventually(lambda: is_ready(cluster.get("Pod", "afterwards")))
