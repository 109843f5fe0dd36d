"""Computes how much room a node holds for its daemons, and whether a pod would take that room.

Workloads may use a node's allocatable resources less what its DaemonSets need, whether or not their pods
exist yet. The scheduler, the guard, repair, the provisioner and diagnosis all use this one rule.

Room is requested resources, a pod slot and host ports. A daemon is a DaemonSet's pod, and a workload is an
ordinary pod. Daemons get room in order of rank: highest priority first, and then the oldest DaemonSet. The
ledger lists the "assumed" pods, whose bindings were sent or admitted but are not in the watch yet.
"""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from everynode.cache.store import Store
from everynode.model.nodes import Node
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, minus, shortfall, total
from everynode.model.requests import clashing_ports
from everynode.model.selectors import has_labels
from everynode.placement.daemons import Daemon, without_resources
from everynode.placement.eligibility import Eligibility, eligibility


class Hold(Struct, frozen=True):
    """Room that one node reserves for a DaemonSet's next pod."""

    daemon: Daemon
    requirements: PodRequirements
    """The requirements of that next pod."""
    delta: Resources
    """The resources that it needs beyond those of the pods that it replaces."""
    replaces: tuple[Pod, ...]
    """The DaemonSet's pods on this node that must end first. Their resources pass to the next pod."""
    pod: Pod | None
    """The next pod, if it has been created."""

    @property
    def missing(self) -> bool:
        """True if the node has no live pod of the daemon. False if the hold only prepares for an update."""
        return all(pod.deleted is not None for pod in self.replaces)


class NodeReservations(Struct, frozen=True):
    """One node's free resources, and the holds on them."""

    node: Node
    free: Resources
    """Allocatable less the requests of bound and assumed pods, including terminating ones."""
    holds: tuple[Hold, ...]
    """The holds, in the order of `Daemon.rank`."""
    unfit: tuple[Hold, ...]
    """The daemons that would not fit even after all terminating pods end. Nothing is held for them."""

    @property
    def held(self) -> Resources:
        """The total of the resources that are held."""
        return total(hold.delta for hold in self.holds)

    @property
    def for_workloads(self) -> Resources:
        """The resources that are free and not held. An amount can be negative."""
        return minus(self.free, self.held) if self.holds else self.free

    def holds_against(self, pod: Pod) -> Sequence[Hold]:
        """Return the holds that a pod must respect. For a daemon's pod, those ranked before its own."""
        if pod.owner is not None and pod.is_daemon:
            for place, hold in enumerate(self.holds):
                if hold.daemon.daemonset.uid == pod.owner.uid:
                    return self.holds[:place]
        return self.holds

    def holds_broken_by(
        self, pod: Pod, among: Iterable[Hold] | None = None, beside: Collection[Pod] = ()
    ) -> list[Hold]:
        """Return the holds whose daemons would no longer fit if the pod were bound here.

        `among` replaces the holds to check. `beside` lists other pods that are about to arrive. DaemonSet
        pods among those are not counted, because they use their own holds.
        """
        requests = pod.requirements.requests
        if beside:
            arriving = total(
                each.requirements.requests for each in (pod, *beside) if each is pod or not each.is_daemon
            )
            requests = {resource: arriving[resource] for resource in requests}
        left = {resource: self.free.get(resource, 0) - amount for resource, amount in requests.items()}
        broken = []
        for hold in self.holds_against(pod) if among is None else among:
            short = False
            for resource in hold.requirements.requests.keys() & left.keys():
                left[resource] -= hold.delta.get(resource, 0)
                short = short or left[resource] < 0
            if short or clashing_ports(hold.requirements.ports, pod.requirements.ports):
                broken.append(hold)
        return broken


def eligible_daemons(started: Node, daemons: Iterable[Daemon]) -> list[Daemon]:
    """Return the daemons that should run on a node. Pass the node as `as_initialized` returns it."""
    if started.virtual:
        return []
    return [
        daemon
        for daemon in daemons
        if daemon.daemonset.deleted is None
        and eligibility(daemon.daemonset, started) is Eligibility.RUN
        # A RuntimeClass can add to the pod's node selector, so that it never runs on this node.
        and has_labels(started.labels, daemon.requirements.node_selector)
    ]


def room_on(
    cluster: Store, node: Node, eligible: Iterable[Daemon], without: Collection[Pod] = ()
) -> NodeReservations:
    """Compute a node's holds for its eligible daemons, which must be given in rank order.

    The pods in `without` are treated as already gone.
    """
    load = cluster.node_info(node.name)
    gone = {pod.key: pod for pod in without if pod.key in load.pods}
    free = minus(node.allocatable, load.used)
    if gone:
        free = total((free, *(pod.requirements.requests for pod in gone.values())))
    wanted = [hold for daemon in eligible if (hold := _hold_for(cluster, node, daemon, gone))]
    if not wanted:
        return NodeReservations(node, free, (), ())

    # A pod that a hold replaces is already subtracted from that hold's delta.
    replaced = {pod.key for hold in wanted for pod in hold.replaces}
    leaving = [pod for key, pod in load.terminating.items() if key not in gone and key not in replaced]
    budget = total((free, *(pod.requirements.requests for pod in leaving)))
    ports = list(load.ports)
    for pod in (*gone.values(), *leaving, *(pod for hold in wanted for pod in hold.replaces)):
        for port in pod.requirements.ports:
            ports.remove(port)
    holds, unfit = [], []
    for hold in wanted:
        if shortfall(hold.delta, budget) or clashing_ports(hold.requirements.ports, ports):
            unfit.append(hold)
        else:
            holds.append(hold)
            budget = minus(budget, hold.delta)
            ports += hold.requirements.ports
    return NodeReservations(node, free, tuple(holds), tuple(unfit))


def _hold_for(cluster: Store, node: Node, daemon: Daemon, gone: Collection[str]) -> Hold | None:
    """Return the hold that a daemon needs on a node, or None.

    It needs none if an up-to-date pod is already there, or if its next pod cannot arrive because the create
    is refused or the pod has scheduling gates.
    """
    pods_on_node = cluster.node_info(node.name).pods
    placed: list[Pod] = []
    waiting: Pod | None = None
    for pod in cluster.daemon_pods(daemon.daemonset, node.name):
        if pod.key in gone or pod.terminal:
            continue
        if pod.key in pods_on_node:
            if pod.deleted is None and daemon.update_revision.covers(pod):
                return None
            placed.append(pod)
        elif pod.deleted is None and (waiting is None or daemon.update_revision.covers(pod)):
            waiting = pod

    if waiting is None:
        if daemon.refused or daemon.daemonset.template.requirements.gates:
            return None
        # The guard can admit a daemon's pod before the watch shows it. The ledger then counts that pod.
        unseen = (pod for key, pod in pods_on_node.items() if key not in cluster.pods and key not in gone)
        if cluster.ledger and any(pod.owner and pod.owner.uid == daemon.daemonset.uid for pod in unseen):
            return None
        own = next((pod.requirements for pod in placed if daemon.update_revision.covers(pod)), None)
        return _hold(daemon, own or daemon.requirements, placed, None)
    if waiting.requirements.gates:
        return None
    # A new pod beside a live one is a surge: the node needs room for both.
    return _hold(daemon, waiting.requirements, [pod for pod in placed if pod.deleted is not None], waiting)


def _hold(daemon: Daemon, requirements: PodRequirements, old: list[Pod], pod: Pod | None) -> Hold:
    """Return a hold for a pod with these requirements, which takes over the resources of the `old` pods."""
    requirements = without_resources(requirements, daemon.dra_resources)
    delta = (
        shortfall(requirements.requests, total(each.requirements.requests for each in old))
        if old
        else requirements.requests
    )
    return Hold(daemon, requirements, delta, tuple(old), pod)
