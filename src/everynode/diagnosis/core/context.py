"""The cluster that is being diagnosed, at one moment, with the look-ups that several diagnoses share."""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain

from everynode.diagnosis.core.wording import natural_order
from everynode.model.daemonsets import DAEMONSET, ControllerRevision, DaemonSet
from everynode.model.deployments import DEPLOYMENT, REPLICASET
from everynode.model.events import DAEMONSET_EVENT, POD_WARNING, STATEFULSET_EVENT, Event
from everynode.model.karpenter import NODE_CLAIM, NodeClaim
from everynode.model.leases import GUARD_LEASE
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.policies import NAMESPACE, RESOURCE_QUOTA, SERVICE_ACCOUNT
from everynode.model.records import Key, Kind, Object, key_of
from everynode.model.replicated import STATEFULSET
from everynode.model.taints import Taint
from everynode.model.times import Instant, format_duration
from everynode.model.webhooks import WEBHOOK_CONFIGURATION
from everynode.model.workloads import Workload
from everynode.placement.daemon_coverage import revisions_of
from everynode.placement.node_health import is_leaving, stuck_startup_taints
from everynode.placement.pod_health import POD_GRACE, PodHealth, pod_health
from everynode.placement.reservation_cache import OPTIONAL_ROOM_KINDS, ROOM_KINDS, ReservationCache
from everynode.placement.undersized_launch import claim_of
from everynode.reconcile.pod_control import FAILED_CREATE

DIAGNOSIS_KINDS: tuple[Kind[Object], ...] = (
    *ROOM_KINDS,
    *OPTIONAL_ROOM_KINDS,
    DEPLOYMENT,
    REPLICASET,
    STATEFULSET,
    STATEFULSET_EVENT,
    DAEMONSET_EVENT,
    POD_WARNING,
    NODE_CLAIM,
    NAMESPACE,
    SERVICE_ACCOUNT,
    RESOURCE_QUOTA,
    WEBHOOK_CONFIGURATION,
    GUARD_LEASE,
)
"""Every kind that a diagnosis can use. It works with any subset, and reports which kinds were absent."""


class DiagnosisContext:
    """A cluster and the time at which it is judged. Make a new one whenever the cluster changes.

    `excerpt` says that the input may leave out whole namespaces, as a dump can.

    `wait` passes two more arguments. A rollout does not wait for a node that joined after `wait_began` and
    is still starting its pod, and it is not finished until its pods have stayed up for `settle` seconds.
    """

    def __init__(
        self,
        reservations: ReservationCache,
        now: Instant,
        excerpt: bool = False,
        wait_began: Instant | None = None,
        settle: float = 0.0,
    ) -> None:
        self.excerpt = excerpt
        self.wait_began = wait_began
        self.settle = settle
        self.reservations = reservations
        self.cluster = reservations.cluster
        self.now = now
        self._namespaces: dict[Kind[Object], set[str]] = {}

    def lacks(self, *kinds: Kind[Object]) -> dict[Kind[Object], str]:
        """Return those of the given kinds that could not be read, each with the reason."""
        return {kind: self.cluster.unavailable[kind] for kind in kinds if kind in self.cluster.unavailable}

    def left_out(self, kind: Kind[Object], namespace: str) -> dict[Kind[Object], str]:
        """Return the kind and a reason if the input is an excerpt with no such object in the namespace.

        Call it when a workload's status says that such objects exist. The result has the form of `lacks`.
        """
        if kind not in self._namespaces:
            self._namespaces[kind] = {record.namespace for record in self.cluster.table(kind).values()}
        if not self.excerpt or namespace in self._namespaces[kind]:
            return {}
        return {kind: f"the input has none in namespace {namespace}"}

    def is_recent(self, when: Instant, within: float = POD_GRACE) -> bool:
        """Return whether fewer than `within` seconds have passed since `when`."""
        return self.now - when < within

    def age(self, when: Instant) -> str:
        """Return the time since `when` as text, such as `3m20s`."""
        return format_duration(self.now - when)

    @cached_property
    def nodes(self) -> list[Node]:
        """All nodes, sorted by name, with node-2 before node-10."""
        return sorted(self.cluster.nodes.values(), key=lambda node: natural_order(node.name))

    @cached_property
    def has_statuses(self) -> bool:
        """Whether any workload, node or pod has a status. An export may have had them all removed."""
        cluster = self.cluster
        workloads: Iterable[Workload] = chain(cluster.daemonsets.values(), cluster.table(DEPLOYMENT).values())
        return (
            any(each.observed_generation or each.conditions for each in workloads)
            or any(node.readiness for node in cluster.nodes.values())
            or any(pod.phase != "Pending" or pod.unscheduled or pod.started for pod in cluster.pods.values())
        )

    @cached_property
    def has_timestamps(self) -> bool:
        """Whether any workload, node or pod has a creation time. An export may have had them all removed."""
        kinds: tuple[Kind[Object], ...] = DAEMONSET, DEPLOYMENT, STATEFULSET, NODE, POD
        return any(each.created for kind in kinds for each in self.cluster.table(kind).values())

    @cached_property
    def tainted_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.taints]

    @cached_property
    def leaving_nodes(self) -> list[Node]:
        """The nodes that are being removed, and have been emptied or have recently shut down."""
        return [node for node in self.nodes if is_leaving(self.cluster, node, self.now)]

    @cached_property
    def stuck_startup_taints(self) -> list[tuple[Node, list[Taint]]]:
        """The nodes that keep startup taints although all their daemons run, each with those taints."""
        found = (
            (node, stuck_startup_taints(self.reservations, node, self.now)) for node in self.tainted_nodes
        )
        return [(node, taints) for node, taints in found if taints]

    @cached_property
    def idle_launches(self) -> list[tuple[NodeClaim, Node]]:
        """The nodes that Karpenter launched and that run no workload, each with its NodeClaim."""
        launched = ((claim, node) for node in self.nodes if (claim := claim_of(self.cluster, node)))
        return [
            (claim, node)
            for claim, node in launched
            if not any(pod.is_workload for pod in self.cluster.node_info(node.name).pods.values())
        ]

    @cached_property
    def refusals(self) -> dict[str, Event]:
        """The latest FailedCreate event of each DaemonSet, by the DaemonSet's UID."""
        events = sorted(self.cluster.table(DAEMONSET_EVENT).values(), key=lambda event: event.last_seen)
        return {self._uid_in(event): event for event in events if event.reason == FAILED_CREATE}

    def _uid_in(self, event: Event) -> str:
        """Return the UID of the object that an event is about.

        An event that gives only a name is about the DaemonSet of that name, unless it predates that
        DaemonSet.
        """
        about = event.about
        if about.uid or about.kind != DAEMONSET.name:
            return about.uid
        named = self.cluster.daemonsets.get(key_of(about.namespace or event.namespace, about.name))
        return named.uid if named and named.created <= event.last_seen else ""

    @cached_property
    def pending_standalone_pods(self) -> list[Pod]:
        """The unschedulable workload pods outside Deployments: the oldest for each set of requirements."""
        waiting = (pod for pod in self.cluster.pods.values() if pod.unscheduled and not pod.node)
        oldest = {}
        for pod in sorted(waiting, key=lambda pod: (pod.created, pod.key), reverse=True):
            parent = self.cluster.owner_of(pod, REPLICASET)
            deployed = parent and parent.owner and parent.owner.kind == DEPLOYMENT.name
            if pod.active and pod.is_workload and not deployed:
                oldest[pod.requirements] = pod
        return list(oldest.values())

    def health(self, pod: Pod) -> PodHealth:
        """Return the health of a bound pod, taking its warning events into account."""
        if pod.ready:
            return pod_health(pod, self.now)
        # The kubelet warns about the network for as long as a new node is not Ready.
        node = self.cluster.nodes.get(pod.node)
        ready_since = (node.readiness.since if node and node.readiness and node.ready else None) or 0.0
        warnings = (
            event
            for event in self._pod_warnings.get(pod.key, ())
            if (event.about.uid == pod.uid if event.about.uid else event.last_seen >= pod.created)
            and not (event.reason == "NetworkNotReady" and event.last_seen <= ready_since)
        )
        return pod_health(pod, self.now, warnings)

    def has_settled(self, pod: Pod) -> bool:
        """Return whether a Ready pod has stayed up for the settling time."""
        return not self.settle or self.health(pod).stayed_up(self.settle, self.now)

    @cached_property
    def _pod_warnings(self) -> dict[Key, list[Event]]:
        """The warning events about pods, by the pod's key. A dump puts all its events in this table."""
        by_pod: dict[Key, list[Event]] = {}
        for event in self.cluster.table(POD_WARNING).values():
            if event.is_warning and event.about.kind == POD.name:
                key = key_of(event.about.namespace or event.namespace, event.about.name)
                by_pod.setdefault(key, []).append(event)
        return by_pod

    def revisions(self, daemonset: DaemonSet) -> list[ControllerRevision]:
        """Return the DaemonSet's ControllerRevisions, newest first."""
        return revisions_of(self.cluster, daemonset)
