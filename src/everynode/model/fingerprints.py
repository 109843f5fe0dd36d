"""Hashes of what a pod needs from a node, by which stored plans refer to pods.

Plans do not name their pods, because a scheduler may swap equivalent pods and a controller may replace one.
"""

import hashlib
from functools import lru_cache

import msgspec

from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import Pod


def digest(*parts: object) -> str:
    """Return a short hash of values that can be encoded as JSON. The order of a dict does not affect it."""
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:10]


def fingerprint(pod: Pod) -> str:
    """Return a hash of what the pod needs from a node.

    It is stored, so it must not change between versions.
    """
    return _fingerprint(
        pod.namespace, pod.requirements, (*pod.claims, *(disk.name for disk in pod.requirements.disks))
    )


@lru_cache(maxsize=256)
def _fingerprint(namespace: str, requirements: PodRequirements, volumes: tuple[str, ...]) -> str:
    where = requirements.node_selector, requirements.node_affinity, requirements.tolerations
    beside = requirements.pod_affinity, requirements.pod_anti_affinity, requirements.spread
    return digest(namespace, requirements.requests, requirements.ports, volumes, where, beside)
