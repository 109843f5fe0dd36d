"""Records the facts from which the guard predicts whether a DaemonSet's next pod will really be created.

The guard keeps other pods out of the room that a daemon's next pod needs on a node. That delays them for
nothing if the pod never comes, so `holds.py` first consults these facts. In a staged rollout, everynode
updates a DaemonSet a batch of nodes at a time, and `good` is the revision that it started from.
"""

from collections import Counter
from collections.abc import Callable

from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.rollouts import rollout_state
from everynode.model.times import Instant
from everynode.placement.daemons import Daemon
from everynode.placement.reservation_cache import ReservationCache

STOCK_SCHEDULER = "default-scheduler"
ROLLOUT_STEP = 10.0
"""A rollout counts as moving for this long after a step, beyond its `minReadySeconds`."""
_REPEATED_FAILURES = 2


class DaemonHistory:
    """Knows which rollouts are moving, which daemons keep failing, and which schedulers and devices exist."""

    def __init__(self, reservations: ReservationCache, now: Callable[[], Instant]) -> None:
        self._reservations, self._cluster, self._now = reservations, reservations.cluster, now
        self._stepped_at: dict[str, Instant] = {}
        """By DaemonSet UID: when its template last changed, or its rollout last removed an old pod."""
        self._failures: Counter[tuple[str, str]] = Counter()
        """By DaemonSet UID and node: the pods that have failed since one was last Ready."""
        self._listed_resources: set[str] = set()
        self._scheduled_by = self._cluster.index(POD, _other_scheduler_that_acted)
        """By scheduler name, the pods that a scheduler other than the stock one has tried to place."""
        self._cluster.subscribe(POD, self._on_pod)
        self._cluster.subscribe(DAEMONSET, self._on_daemonset)
        self._cluster.subscribe(NODE, self._on_node)

    def is_rolling_towards(self, daemon: Daemon, node: str, now: Instant) -> bool:
        """Return True if a rolling update may reach the node soon.

        A staged rollout names its next nodes. Any other must have made a step lately.
        """
        daemonset = self._cluster.daemonsets[daemon.key]
        if (state := rollout_state(daemonset)) and state.good not in daemon.update_revision.hashes:
            return node in state.batch and not state.halt_reason
        stepped_at = self._stepped_at.get(daemonset.uid)
        if stepped_at is None or daemonset.on_delete:
            return False
        return now < stepped_at + daemonset.min_ready_seconds + ROLLOUT_STEP

    def keeps_failing(self, daemonset: DaemonSet, node: str) -> bool:
        """Return True if its pods on the node end in the phase Failed, so that its controller backs off."""
        return self._failures[daemonset.uid, node] >= _REPEATED_FAILURES

    def scheduler_exists(self, name: str) -> bool:
        """Return True for the stock scheduler, and for any other that has tried to place an existing pod."""
        return name == STOCK_SCHEDULER or bool(self._scheduled_by[name])

    def some_node_has_listed(self, resource: str) -> bool:
        """Return True if any node has been seen with this resource in its allocatable."""
        return resource in self._listed_resources

    def sweep(self) -> None:
        """Forget the DaemonSets and nodes that no longer exist."""
        uids = {daemonset.uid for daemonset in self._cluster.daemonsets.values()}
        self._stepped_at = {uid: when for uid, when in self._stepped_at.items() if uid in uids}
        for uid, node in list(self._failures):
            if uid not in uids or node not in self._cluster.nodes:
                del self._failures[uid, node]

    def _on_node(self, _: Node | None, new: Node | None) -> None:
        if new is not None:
            self._listed_resources.update(name for name, amount in new.allocatable.items() if amount)

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if (
            old
            and new
            and (old.template_generation, old.on_delete) != (new.template_generation, new.on_delete)
        ):
            self._stepped_at[new.uid] = self._now()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod is None or not pod.is_daemon or pod.owner is None:
            return
        if new is not None and new.ready:
            self._failures.pop((pod.owner.uid, pod.target), None)
        elif new is not None and new.terminal and (old is None or old.active) and new.deleted is None:
            # The DaemonSet controller deletes the first failed pod at once, and later ones after a back-off.
            # So a pod that has already failed when we first see it is not the first.
            self._failures[pod.owner.uid, pod.target] += _REPEATED_FAILURES if old is None else 1
        if (daemonset := self._cluster.owner_of(pod, DAEMONSET)) is not None:
            self._follow_rollout(daemonset, old, new, pod)

    def _follow_rollout(self, daemonset: DaemonSet, old: Pod | None, new: Pod | None, pod: Pod) -> None:
        """Count the removal of an old pod as a step, and a new pod's first failure as the rollout's end."""
        if self._reservations.daemon(daemonset).update_revision.covers(pod):
            if (
                new is not None
                and new.active
                and new.container_failure
                and not (old and old.container_failure)
            ):
                self._stepped_at.pop(daemonset.uid, None)
        elif pod.node in self._cluster.nodes and (new is None or new.deleted is not None):
            # The next step can come only once the old pod has gone, which may take its whole grace period.
            self._stepped_at[daemonset.uid] = max(self._now(), (new and new.deleted) or 0.0)


def _other_scheduler_that_acted(pod: Pod) -> str | None:
    name = pod.requirements.scheduler_name
    if name == STOCK_SCHEDULER:
        return None
    # The API server itself sets the condition on a gated pod.
    marked = pod.unscheduled is not None and pod.unscheduled.reason != "SchedulingGated"
    return name if marked or pod.bound_at is not None else None
