"""The work that faults interrupt: two rollouts, a burst and a new node, all at once.

At the end the pods fill the nodes exactly, so any room that stays held leaves a pod Pending.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext

from everynode.sandbox.manifests import image_patch
from tests.support.objects import IMAGE, daemonset, deployment, node, replicaset, rolling
from tests.support.plane import eventually, is_ready, stays

NODES, WEB, BURST = 4, 4, 20
MILLICORES = {"logs": 200, "web": 300, "burst": 300}
NODE_MILLICORES = 2000
NEW_IMAGE = "example.test/app:2"


def app(pod):
    return pod["metadata"]["labels"]["app"]


def image(pod):
    return pod["spec"]["containers"][0]["image"]


def pinned_node(pod):
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0]


def serving(pods, name):
    return sum(
        app(pod) == name and is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in pods
    )


class Workload:
    def __init__(self, plane):
        """Needs an everynode that acts. Returns once the first versions are running."""
        self._plane = plane
        plane.add_nodes(node(f"n{index}") for index in range(1, NODES))
        plane.create(daemonset("logs", cpu="200m", strategy=rolling(1)))
        plane.create(deployment("web", replicas=WEB, cpu="300m", strategy=rolling(1, 1)))
        eventually(self._pod_counts, {("logs", IMAGE, True): NODES - 1, ("web", IMAGE, True): WEB})
        self._first_pods = {pod["metadata"]["name"] for pod in plane.pods()}

    @contextmanager
    def under_way(self, restarts=False):
        """Start the work, let the block disturb it, then check how it went and how it ended.

        If the API server `restarts`, no watch survives, so the audit log is all the history there is.
        """
        plane = self._plane
        plane.forget_writes()
        with nullcontext() if restarts else plane.record("Pod") as recording:
            plane.patch("DaemonSet", "logs", image_patch(NEW_IMAGE), how="strategic")
            plane.patch("Deployment", "web", image_patch(NEW_IMAGE), how="strategic")
            plane.create(node("n0"))
            plane.create(replicaset("burst", replicas=BURST, cpu="300m"))
            yield
            self._check_the_end()

        removed = {
            write.name for write in plane.writes(None) if (write.verb, write.resource) == ("delete", "pods")
        }
        assert removed <= self._first_pods, f"also deleted: {removed - self._first_pods}"
        # A server that is killed has not logged the requests that it was still answering.
        assert restarts or removed == self._first_pods
        if recording:
            for pods in list(recording.states())[len(self._first_pods) :]:
                _check_one_moment(pods)

    def finished(self):
        wanted = {
            ("logs", NEW_IMAGE, True): NODES,
            ("web", NEW_IMAGE, True): WEB,
            ("burst", IMAGE, True): BURST,
        }
        return self._pod_counts() == wanted

    def _pod_counts(self):
        return dict(Counter((app(pod), image(pod), is_ready(pod)) for pod in self._plane.pods()))

    def _check_the_end(self):
        plane = self._plane

        def settled():
            assert self.finished(), self._pod_counts()
            logs, web = plane.status("DaemonSet", "logs"), plane.status("Deployment", "web")
            assert (logs["updatedNumberScheduled"], logs["numberAvailable"]) == (NODES, NODES)
            assert (web["replicas"], web["updatedReplicas"], web["availableReplicas"]) == (WEB, WEB, WEB)
            assert plane.status("ReplicaSet", "burst")["readyReplicas"] == BURST

        eventually(settled, None, timeout=150)
        stays(self.finished, seconds=0.3)
        assert (len(plane.list("ControllerRevision")), len(plane.list("ReplicaSet"))) == (2, 3)


def _check_one_moment(pods):
    used = Counter()
    for pod in pods:
        assert pod["status"]["phase"] != "Failed", "a kubelet rejected a pod"
        if "nodeName" in pod["spec"]:
            used[pod["spec"]["nodeName"]] += MILLICORES[app(pod)]
    assert max(used.values()) <= NODE_MILLICORES
    assert max(Counter(pinned_node(pod) for pod in pods if app(pod) == "logs").values()) == 1
    assert serving(pods, "logs") >= NODES - 2
    assert serving(pods, "web") >= WEB - 1
