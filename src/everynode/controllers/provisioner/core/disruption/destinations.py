"""Decides whether a node is ready to receive moved pods: it is initialized and healthy, with Ready daemons.

Before the provisioner drains a node, it waits until the nodes that are to take its pods pass this check.
Otherwise those pods could start where a DaemonSet that they rely on, such as a log agent, is not running yet.
A pass is one round of planning such removals.
"""

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.model.nodes import Node
from everynode.model.pods import POD
from everynode.model.requests import clashing_ports
from everynode.model.times import Instant
from everynode.placement.daemons import Daemon
from everynode.placement.node_health import NODE_START
from everynode.placement.scope import Scope


class DestinationRules:
    """Judges nodes as destinations, for one pass."""

    def __init__(self, state: ClusterState, scope: Scope, now: Instant) -> None:
        self._state, self._scope, self._now = state, scope, now
        self._ready_somewhere: dict[str, bool] = {}

    def why_not_ready(self, name: str) -> str:
        """Return why the Node or NodeClaim of this name cannot receive pods yet, or an empty string."""
        node = self._state.node_named(name)
        if node is None or not self._state.is_initialized(node):
            return f"{name} is not initialized"
        if node.failed_checks:
            return f"{node.name} has {node.failed_checks[0].type}=False"
        daemon = self.awaited_daemon(node)
        return f"DaemonSet {daemon.key} has no Ready pod on {node.name}" if daemon else ""

    def unusable(self) -> set[str]:
        """Return the initialized nodes that are unhealthy, or on which a daemon is not Ready."""
        nodes = filter(self._state.is_initialized, self._state.cluster.nodes.values())
        return {node.name for node in nodes if node.failed_checks or self.awaited_daemon(node)}

    def awaited_daemon(self, node: Node) -> Daemon | None:
        """Return a trusted daemon that should be Ready on the node and is not, if there is one."""
        cluster = self._state.cluster
        for daemon in self._state.reservations.eligible(node):
            if not self._scope.trusts(daemon.daemonset.namespace):
                continue
            pods = cluster.daemon_pods(daemon.daemonset, node.name)
            if not any(pod.ready and pod.active for pod in pods) and not self._is_hopeless(daemon, node):
                return daemon
        return None

    def _is_hopeless(self, daemon: Daemon, node: Node) -> bool:
        """Return whether the daemon will never be Ready on the node, so that waiting for it is pointless.

        Otherwise one broken DaemonSet would stop all disruption.
        """
        cluster = self._state.cluster
        unfit = any(hold.daemon.key == daemon.key for hold in self._state.reservations.of(node).unfit)
        if unfit and clashing_ports(daemon.requirements.ports, cluster.node_info(node.name).ports):
            return True
        pods = cluster.owned_by(POD, daemon.daemonset)
        if daemon.key not in self._ready_somewhere:
            self._ready_somewhere[daemon.key] = any(pod.ready for pod in pods)
        if self._ready_somewhere[daemon.key]:
            return False
        failing = (pod.container_failure or self._now > pod.arrived + NODE_START for pod in pods if pod.node)
        return unfit or daemon.refused or bool(daemon.requirements.gates) or any(failing)
