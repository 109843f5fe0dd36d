"""What the guard's live tests share."""

import base64
import json
import ssl
from contextlib import closing
from http.client import HTTPSConnection
from urllib.parse import urlsplit

from tests.support import objects
from tests.support.chart import NAME
from tests.support.plane import ALL, Refused, eventually
from tests.support.processes import metric

NOBODY = "nobody"
"""A scheduler that does not run. Its pods wait until a test binds them."""
CONFIGURATION = "ValidatingWebhookConfiguration"
REVIEW_TIMEOUT = 3
"""The webhook's timeout here, where other control planes share the CPUs. Benchmarks keep the default."""
STARVED = "everynode_guard_starved_nodes_total"
WAIVERS = "everynode_guard_waivers_total"
REFUSALS = "everynode_guard_refusals_total"


def node_of(plane, pod, namespace=None):
    return plane.get("Pod", pod, namespace)["spec"].get("nodeName")


def hold_room(plane, *nodes, name="logs"):
    """Add nodes of 2 CPUs, and a 500m daemon whose scheduler finds no room and never binds its pods."""
    plane.add_nodes(nodes or [objects.node("n")])
    plane.create(objects.daemonset(name, cpu="500m", schedulerName=NOBODY))
    eventually(lambda: len(plane.pods(f"app={name}")), max(1, len(nodes)))
    for pod in plane.pods(f"app={name}"):
        mark_unschedulable(plane, pod)


def mark_unschedulable(plane, pod):
    """Do what a scheduler does with a pod that does not fit.

    It shows the guard that this scheduler exists.
    """
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    meta = pod["metadata"]
    plane.patch(
        "Pod", meta["name"], {"status": {"conditions": [condition]}}, meta["namespace"], subresource="status"
    )


def waiting(plane, name, cpu, namespace="default", **more):
    return plane.create(objects.pod(name, namespace, cpu=cpu, schedulerName=NOBODY, **more))


def bind(plane, pod, node="n", dry_run=False):
    """Send a binding through the API server. Gives the refusal, or an empty string."""
    meta = pod["metadata"]
    body = {"metadata": {"name": meta["name"], "uid": meta["uid"]}, "target": {"name": node}}
    path = plane.path("Pod", meta["name"], meta["namespace"], "binding")
    try:
        plane.request("POST", path, body, {"dryRun": "All" if dry_run else ""})
    except Refused as refusal:
        if refusal.status != 403:
            raise
        return refusal.message
    return ""


def is_held_back(plane, pod, node="n"):
    return "is held for DaemonSet" in bind(plane, pod, node, dry_run=True)


def ca_bundle(plane):
    return base64.b64decode(plane.get(CONFIGURATION, NAME)["webhooks"][0]["clientConfig"]["caBundle"])


def webhook_path(plane):
    """Return the path that the configuration names, with its token."""
    return urlsplit(plane.get(CONFIGURATION, NAME)["webhooks"][0]["clientConfig"]["url"]).path


def subjects(plane, reason):
    """Return the kind of object and the type of each such event about this test's objects."""
    events = plane.events(reason=reason, namespace=ALL)
    return {
        (each["involvedObject"]["kind"], each["type"])
        for each in events
        if plane.namespace in each["message"]
    }


def reviews_state(plane):
    return plane.get(CONFIGURATION, NAME)["metadata"]["annotations"]["everynode.io/reviews"]


def connect(plane, guard):
    """A connection that trusts what the API server trusts."""
    trust = ssl.create_default_context(cadata=ca_bundle(plane).decode())
    return closing(HTTPSConnection(guard.webhook_address, context=trust, timeout=30))


def is_allowed(connection, review, path="/review"):
    connection.request("POST", path, review)
    return json.load(connection.getresponse())["response"]["allowed"]


def two_replicas(release, *arguments):
    """A leader, and a follower to which the API server sends every review."""
    leader = release.run(*arguments)
    follower = release.run(*arguments)
    eventually(lambda: metric(follower, "everynode_guard_forwards_total", result="answered"))
    return leader, follower
