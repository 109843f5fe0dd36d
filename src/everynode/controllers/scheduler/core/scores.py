"""Scores the nodes that a pod fits on. Each score is between 0 and 1, and has kube-scheduler's weight.

All nodes are scored at once with NumPy. `NodeArrays` has one row per node, `rows` and `at` select some of
them, and `unheld` is what is free on a node after the room kept for its missing DaemonSet pods.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from everynode.model.affinity_terms import siblings_query, terms_of
from everynode.model.nodes import HOSTNAME, ZONE, Node
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import POD, Pod
from everynode.model.quantities import CPU, MEMORY
from everynode.model.taints import PREFER_NO_SCHEDULE, untolerated
from everynode.placement.domain_counts import DomainCounts
from everynode.placement.node_arrays import At, NodeArrays
from everynode.placement.node_index import ABSENT, Numbers
from everynode.placement.topology_index import CountKey

_REPLICATED = ("ReplicaSet", "StatefulSet", "ReplicationController")
_DEFAULT_SKEWS = {HOSTNAME: 3, ZONE: 5}
"""The `maxSkew` values of kube-scheduler's default spread constraints."""
_SMALL_IMAGE = 23 * 1024**2
_LARGE_IMAGE = 1000 * 1024**2

Score = Callable[[NodeArrays, Pod, Numbers], Numbers | None]
"""A function that scores the nodes in the given rows, or returns None if it would score them all alike."""


def scores(arrays: NodeArrays, pod: Pod, rows: Numbers) -> Numbers:
    """Return the weighted sum of all scores for each of the rows. Higher is better."""
    requirements = pod.requirements

    def for_room(at: At) -> Numbers:
        return _least_allocated(arrays, requirements, at) + _balance(arrays, requirements, at)

    total = arrays.by_room(("score", requirements.size), for_room)[rows]
    for score, weight in _WEIGHTS:
        if (found := score(arrays, pod, rows)) is not None:
            total += found if weight == 1 else weight * found
    return total


def _least_allocated(arrays: NodeArrays, requirements: PodRequirements, at: At) -> Numbers:
    """Prefer the nodes that would have the largest share of CPU and memory left."""
    cpu, memory = [
        np.minimum((arrays.scored_use[name][at] + requirements.scored_requests.get(name, 0)) * share[at], 1.0)
        for name, share in arrays.per_allocatable.items()
    ]
    score: Numbers = 1.0 - (cpu + memory) * 0.5
    return score


def _balance(arrays: NodeArrays, requirements: PodRequirements, at: At) -> Numbers | float:
    """Prefer the nodes whose CPU and memory would be equally full."""
    requests = requirements.requests
    if not (CPU in requests or MEMORY in requests) or CPU not in arrays.free or MEMORY not in arrays.free:
        return 0.0
    cpu, memory = [
        (arrays.unheld[name][at] - requests.get(name, 0)) * share[at]
        for name, share in arrays.per_allocatable.items()
    ]
    score: Numbers = 1.0 - abs(cpu - memory) * 0.5
    return score


def _scaled(values: Numbers) -> Numbers | None:
    """Divide the values by the highest, or return None if that is zero."""
    highest = values.max()
    return values / highest if highest else None


def _taint_toleration(arrays: NodeArrays, pod: Pod, rows: Numbers) -> Numbers | None:
    """Prefer the nodes with the fewest PreferNoSchedule taints that the pod does not tolerate."""
    tolerations = pod.requirements.tolerations

    def untolerated_count(node: Node) -> int:
        return len(untolerated(node.taints, tolerations, (PREFER_NO_SCHEDULE,)))

    counts = arrays.derived(("untolerated", tolerations), untolerated_count, np.int32)
    share = _scaled(counts[rows]) if np.count_nonzero(counts) else None
    return None if share is None else 1.0 - share


def _node_affinity(arrays: NodeArrays, pod: Pod, rows: Numbers) -> Numbers | None:
    """Prefer the nodes that match the pod's preferred node affinity terms, by weight."""
    preferred = pod.requirements.preferred_nodes
    if not preferred:
        return None

    def weight(node: Node) -> int:
        return sum(each.weight for each in preferred if each.preference.matches(node.name, node.labels))

    return _scaled(arrays.derived(("preferred", preferred), weight, np.int32)[rows])


def _spread(arrays: NodeArrays, pod: Pod, rows: Numbers) -> Numbers | None:
    """Prefer the domains with the fewest matching pods, by the pod's ScheduleAnyway constraints.

    A replica that has no spread constraint at all is spread from its siblings over hosts and zones.
    """
    topology_index, soft = arrays.topology_index, terms_of(pod).soft_spread
    found: list[tuple[DomainCounts, int]] = [
        (topology_index.counts(CountKey((term.query,), term.key, term.scope)), term.max_skew) for term in soft
    ]
    if not pod.requirements.spread and pod.owner is not None and pod.owner.kind in _REPLICATED:
        query = siblings_query(pod.namespace, pod.owner.uid)
        siblings = partial(arrays.reservations.cluster.owned_by, POD, pod.owner)
        found = [
            (topology_index.counts(CountKey((query,), key), siblings), n) for key, n in _DEFAULT_SKEWS.items()
        ]
    if not found:
        return None
    labelled = np.ones(len(rows), bool)
    if soft:
        for counts, _ in found:
            labelled &= counts.topology_key.by_row[rows] != ABSENT
        rows = rows[labelled]
        if not len(rows):
            return None
    penalty = np.zeros(len(rows))
    for counts, max_skew in found:
        domains = counts.topology_key.by_row[rows]
        choices = len(rows) if counts.topology_key.key == HOSTNAME else np.count_nonzero(np.bincount(domains))
        by_domain = counts.array() * math.log(choices + 2) + (max_skew - 1)
        by_domain[ABSENT] = 0
        penalty += by_domain[domains]
    # kube-scheduler rounds here too. With few pods, that changes how far apart the scores are.
    most = np.rint(penalty, out=penalty).max()
    score = np.zeros(len(labelled))
    score[labelled] = (most + penalty.min() - penalty) / most if most else 1.0
    return score


def _pod_affinity(arrays: NodeArrays, pod: Pod, rows: Numbers) -> Numbers | None:
    """Score by the pod's preferred affinity and anti-affinity, and by other pods' terms that match it."""
    topology_index = arrays.topology_index
    found = [
        (term, topology_index.counts(CountKey((term.query,), term.key))) for term in terms_of(pod).preferred
    ]
    found += topology_index.terms_matching(pod)
    weighted = [
        term.weight * counts.array()[counts.topology_key.by_row[rows]]
        for term, counts in found
        if term.weight
    ]
    if not weighted:
        return None
    total = np.sum(weighted, axis=0)
    return _scaled(total - total.min())


def _image_locality(arrays: NodeArrays, pod: Pod, rows: Numbers) -> Numbers | None:
    """Prefer the nodes that already have the pod's images.

    An image counts for less the fewer nodes have it, so that pods do not all go to the first node that pulled
    it.
    """
    present = []
    for image in pod.requirements.images:
        name = image if ":" in image.rpartition("/")[2] else f"{image}:latest"
        sizes = arrays.derived(("image", name), partial(_image_size, name), np.float64)
        if nodes_with_image := np.count_nonzero(sizes):
            present.append(sizes[rows] * (nodes_with_image / len(arrays.rows.row_of)))
    if not present:
        return None
    ceiling = _LARGE_IMAGE * len(pod.requirements.images)
    score: Numbers = np.clip((np.sum(present, axis=0) - _SMALL_IMAGE) / (ceiling - _SMALL_IMAGE), 0.0, 1.0)
    return score


def _image_size(name: str, node: Node) -> int:
    return node.images.get(name, 0)


_WEIGHTS: tuple[tuple[Score, int], ...] = (
    (_taint_toleration, 3),
    (_node_affinity, 2),
    (_spread, 2),
    (_pod_affinity, 2),
    (_image_locality, 1),
)
