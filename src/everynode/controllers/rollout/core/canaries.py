"""Chooses the nodes to update next, so that each wave covers many pools, zones and architectures.

A staged rollout updates a DaemonSet in growing groups of nodes, called waves. A fault that affects only one
kind of node should show in an early, small wave.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from everynode.model.nodes import ZONE, Node, pool_of

_ARCHITECTURE = "kubernetes.io/arch"

_Traits = tuple[tuple[str, str], ...]


def spread(
    candidates: Iterable[Node], updated: Iterable[Node], count: int, fits: Callable[[Node], bool]
) -> list[Node]:
    """Return up to `count` candidates that `fits` accepts.

    Nodes are taken from the pools, zones and architectures that have the fewest updated nodes so far.
    """
    seen = Counter(trait for node in updated for trait in _traits(node))
    groups: dict[_Traits, list[Node]] = defaultdict(list)
    for node in sorted(candidates, key=lambda node: node.name, reverse=True):
        groups[_traits(node)].append(node)
    chosen: list[Node] = []
    while groups and len(chosen) < count:
        # Prefer a pool, zone or architecture with no updated node at all, and then those with the fewest.
        traits = min(
            groups, key=lambda each: (sum(t in seen for t in each), sum(seen[t] for t in each), each)
        )
        node = groups[traits].pop()
        if not groups[traits]:
            del groups[traits]
        if fits(node):
            chosen.append(node)
            seen.update(traits)
    return chosen


def _traits(node: Node) -> _Traits:
    return ("pool", pool_of(node)), *((label, node.labels.get(label, "")) for label in (ZONE, _ARCHITECTURE))
