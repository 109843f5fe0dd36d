"""Finds the daemons that Karpenter leaves out or underestimates when it sizes a node.

Karpenter sizes a DaemonSet by its newest pod, which it looks for once a minute. Without a pod it uses the
template, and so misses what admission adds. It leaves out a DaemonSet that selects a label which the NodePool
does not set, and all static pods.

rightsize uses this to tell whether a new NodeClaim will be too small. A late label is one that a pool's nodes
get only some time after they join.
"""

from functools import reduce
from typing import NamedTuple

from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.model.daemonsets import DAEMONSET
from everynode.model.karpenter import POOL_LABEL, NodePool
from everynode.model.nodes import Node
from everynode.model.pods import POD
from everynode.model.quantities import Resources, describe_resources, larger, shortfall
from everynode.model.times import Instant
from everynode.placement.admission import admitted_requirements
from everynode.placement.daemon_reservation import eligible_daemons
from everynode.placement.daemons import Daemon
from everynode.placement.node_shortfall import requests_of
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope
from everynode.reconcile.actions import EventSpec

KARPENTER_SEES_POD_AFTER = 65.0
"""Karpenter looks at a DaemonSet's pods once a minute. This is that interval, plus a margin."""
_TIME_STEP = 5
"""Times are rounded down to this many seconds, so that one scan of a DaemonSet's pods serves many claims."""
_MOST_CACHED = 2000


class Miscount(NamedTuple):
    """A daemon that needs more of a node than Karpenter counts."""

    daemon: Daemon
    uncounted: Resources
    cure: str
    """What the user can change so that Karpenter counts it. Empty if Karpenter only has to catch up."""

    def events(self) -> tuple[EventSpec, ...]:
        """Return the Event that tells the DaemonSet's owner what to change, if anything."""
        message = (
            f"Karpenter leaves {describe_resources(self.uncounted)} of {self.daemon.key} out of the size of "
            f"new nodes. To cure that, {self.cure}"
        )
        event = EventSpec(DAEMONSET, self.daemon.daemonset, "DaemonMiscounted", message, warning=True)
        return (event,) if self.cure else ()


class Miscounts:
    """Finds the miscounted daemons among those that rightsize may act for."""

    def __init__(self, reservations: ReservationCache, scope: Scope) -> None:
        self._reservations, self._cluster, self._scope = reservations, reservations.cluster, scope
        self._counted: dict[tuple[str, int, float], Resources] = {}
        self._static = self._cluster.index(
            POD, lambda pod: pod.node if pod.is_static and pod.active else None
        )

    def possible(self, pool: NodePool, at: Instant) -> bool:
        """Return False, cheaply, if Karpenter cannot have miscounted any node of the pool at that time."""
        return bool(pool.late_labels or self.static_pods(pool)) or any(
            self._by_size(daemon, at) for daemon in self._reservations.daemons()
        )

    def on(self, node: Node, pool: NodePool, at: Instant) -> list[Miscount]:
        """Return the daemons that Karpenter miscounts if it sizes a node like this one at that time."""
        # A new node would not have the taints that this one has gained, such as `karpenter.sh/disrupted`.
        started = self._reservations.as_initialized(replace(node, taints=pool.taints))
        known = {*pool.node_labels, *(each.key for each in pool.requirements)}
        late = {key: value for key, value in pool.late_labels.items() if key not in known}
        early = replace(started, labels={k: v for k, v in started.labels.items() if k not in late})
        labels = ", ".join(f"{key}={value}" for key, value in sorted(late.items()))
        cure = f"add the labels that it selects ({labels}) to the template of the NodePool {pool.name}"
        miscounts = (
            Miscount(daemon, daemon.requirements.requests, cure)
            if late and not eligible_daemons(early, [daemon])
            else self._by_size(daemon, at)
            for daemon in eligible_daemons(started, self._reservations.daemons())
            if self._scope.covers_daemonset(daemon.daemonset)
        )
        return [each for each in miscounts if each is not None]

    def static_pods(self, pool: NodePool) -> Resources:
        """Return the most that static pods take on any node of the pool."""
        nodes = filter(None, map(self._cluster.nodes.get, self._static.groups()))
        own = (node for node in nodes if node.labels.get(POOL_LABEL) == pool.name)
        return reduce(larger, (requests_of(self._static[node.name]) for node in own), {})

    def _by_size(self, daemon: Daemon, at: Instant) -> Miscount | None:
        real = daemon.requirements.requests
        if daemon.daemonset.created > at:
            return Miscount(daemon, real, "")
        if not (uncounted := shortfall(real, self._counted_requests(daemon, at))):
            return None
        unwritten = {name: real[name] for name in shortfall(real, _template_requests(daemon))}
        cure = f"write requests that add up to {describe_resources(unwritten)} into its pod template"
        return Miscount(daemon, uncounted, cure if unwritten else "")

    def _counted_requests(self, daemon: Daemon, at: Instant) -> Resources:
        """Return the requests of the newest pod that Karpenter has surely seen, or else the template's."""
        daemonset, seen_before = daemon.daemonset, at - at % _TIME_STEP - KARPENTER_SEES_POD_AFTER
        key = daemonset.uid, daemonset.generation, seen_before
        if key not in self._counted:
            if len(self._counted) >= _MOST_CACHED:
                self._counted.clear()
            seen = (pod for pod in self._cluster.owned_by(POD, daemonset) if pod.created <= seen_before)
            newest = max(seen, key=lambda pod: pod.created, default=None)
            self._counted[key] = newest.requirements.requests if newest else _template_requests(daemon)
        return self._counted[key]


def _template_requests(daemon: Daemon) -> Resources:
    """Return the template's requests as Karpenter reads them, without LimitRanges and RuntimeClasses."""
    return admitted_requirements(Store(), daemon.daemonset.namespace, daemon.daemonset.template).requests
