"""Takes the stand-in's NodeClaims through launch, registration and termination, as Karpenter does."""

import hashlib
import json
import time

from everynode.model.karpenter import CAPACITY_TYPE, DISRUPTED, INITIALIZED_LABEL, POOL_LABEL, UNREGISTERED
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.quantities import format_resources
from everynode.model.times import format_instant
from everynode.sandbox.cluster import has_joined
from tests.support import objects
from tests.support.autoscalers.karpenter import taint_keys
from tests.support.autoscalers.pools import ZONE
from tests.support.autoscalers.stand_in_sizing import is_daemon
from tests.support.plane import Refused, is_ready

POOL_HASH = "karpenter.sh/nodepool-hash"
_FINALIZER = "karpenter.sh/termination"


def pool_hash(pool):
    template = pool["spec"]["template"]
    return hashlib.sha256(json.dumps(template.get("metadata"), sort_keys=True).encode()).hexdigest()[:16]


def hash_annotations(pool):
    return {POOL_HASH: pool_hash(pool), f"{POOL_HASH}-version": "v3"}


def pool_labels(pool):
    """Return the labels that Karpenter knows a pool's nodes will have."""
    written = pool["spec"]["template"].get("metadata", {}).get("labels", {})
    known = {POOL_LABEL: pool["metadata"]["name"], "kubernetes.io/os": "linux", CAPACITY_TYPE: "on-demand"}
    return written | known


def allowed_types(spec, types):
    """Return the types that the requirements of a NodeClaim or a pool's template allow, cheapest first."""
    rules = [each for each in spec["requirements"] if each["key"] == INSTANCE_TYPE]
    return [
        each
        for each in sorted(types, key=lambda each: each.price)
        if all((each.name in rule["values"]) == (rule["operator"] == "In") for rule in rules)
    ]


def claim_for(pool, launch):
    """Return the NodeClaim for a planned launch. It allows every type that fits."""
    name, spec = pool["metadata"]["name"], pool["spec"]["template"]["spec"]
    requirements = [
        *(each for each in spec["requirements"] if each["key"] != INSTANCE_TYPE),
        {"key": INSTANCE_TYPE, "operator": "In", "values": sorted(each.name for each in launch.types)},
        {"key": POOL_LABEL, "operator": "In", "values": [name]},
    ]
    owner = {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "name": name,
        "uid": pool["metadata"]["uid"],
    }
    metadata = {
        "generateName": f"{name}-",
        "labels": pool_labels(pool),
        "annotations": hash_annotations(pool),
        "ownerReferences": [{**owner, "blockOwnerDeletion": True}],
    }
    spec = {
        **spec,
        "requirements": requirements,
        "resources": {"requests": format_resources(launch.requests)},
    }
    return {"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": spec}


def set_taint(plane, node, key, effect):
    """Give a node this taint, or remove the taint if `effect` is None."""
    if (key in taint_keys(node)) != bool(effect):
        taints = [each for each in node["spec"].get("taints", ()) if each["key"] != key]
        taints += [{"key": key, "effect": effect}] if effect else []
        metadata = {"resourceVersion": node["metadata"]["resourceVersion"]}
        plane.patch("Node", node["metadata"]["name"], {"metadata": metadata, "spec": {"taints": taints}})


class ClaimLifecycle:
    """Advances every NodeClaim, whoever created it. A claim's Node has the claim's name."""

    def __init__(self, plane, types, boots):
        self._plane, self._types, self._boots = plane, types, boots
        self._boots_at = {}

    def advance(self, claim, node):
        """Make the next write, if any, that the claim or its node needs."""
        metadata = claim["metadata"]
        if "deletionTimestamp" in metadata:
            self._terminate(claim, node)
        elif not is_ready(claim, "Launched"):
            self._launch(claim)
        elif node is None:
            if time.monotonic() >= self._boots_at[metadata["uid"]]:
                self._plane.create(_node_of(claim))
        elif not is_ready(claim, "Registered"):
            copied = {"annotations": metadata.get("annotations", {})}
            copied["labels"] = {"karpenter.sh/registered": "true"}
            node = self._plane.patch("Node", metadata["name"], {"metadata": copied})
            set_taint(self._plane, node, UNREGISTERED, None)
            self._reach(claim, ["Registered"], nodeName=metadata["name"])
        elif not is_ready(claim, "Initialized") and has_joined(node):
            labels = {INITIALIZED_LABEL: "true"}
            self._plane.patch("Node", metadata["name"], {"metadata": {"labels": labels}})
            self._reach(claim, ["Initialized", "Ready"])

    def _launch(self, claim):
        name, cheapest = claim["metadata"]["name"], allowed_types(claim["spec"], self._types)[0]
        labels = {
            INSTANCE_TYPE: cheapest.name,
            "kubernetes.io/arch": cheapest.architecture,
            "topology.kubernetes.io/zone": ZONE,
        }
        self._plane.patch("NodeClaim", name, {"metadata": {"labels": labels, "finalizers": [_FINALIZER]}})
        self._boots_at[claim["metadata"]["uid"]] = time.monotonic() + self._boots[cheapest.name]
        sizes = {"capacity": cheapest.capacity, "allocatable": format_resources(cheapest.allocatable)}
        self._reach(claim, ["Launched"], providerID=f"stand-in://{name}", **sizes)

    def _reach(self, claim, stages, **status):
        stamp = format_instant(time.time())
        conditions = [
            *claim.get("status", {}).get("conditions", ()),
            *(
                {"type": each, "status": "True", "reason": each, "lastTransitionTime": stamp}
                for each in stages
            ),
        ]
        patch = {"status": {**status, "conditions": conditions}}
        self._plane.patch("NodeClaim", claim["metadata"]["name"], patch, subresource="status")

    def _terminate(self, claim, node):
        """Taint the node, evict its workloads, and then delete it with its daemons and release the claim."""
        plane, name = self._plane, claim["metadata"]["name"]
        if node is not None:
            set_taint(plane, node, DISRUPTED, "NoSchedule")
            pods = plane.pods(namespace="", node=name)
            if workloads := [pod for pod in pods if not is_daemon(pod)]:
                for pod in workloads:
                    self._evict(pod["metadata"])
                return
            plane.delete("Node", name)
            for pod in pods:
                plane.delete("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"], grace=0)
        plane.patch("NodeClaim", name, {"metadata": {"finalizers": None}})

    def _evict(self, metadata):
        name, namespace = metadata["name"], metadata["namespace"]
        eviction = objects.manifest("policy/v1", "Eviction", name, namespace)
        try:
            self._plane.request("POST", self._plane.path("Pod", name, namespace, "eviction"), eviction)
        except Refused as refusal:
            if refusal.status != 429:
                raise


def _node_of(claim):
    metadata, status = claim["metadata"], claim["status"]
    return objects.node(
        metadata["name"],
        labels=metadata["labels"],
        taints=[f"{UNREGISTERED}:NoExecute"],
        more=status["allocatable"],
        providerID=status["providerID"],
    )
