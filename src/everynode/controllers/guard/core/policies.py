"""Builds the objects that make the guard's decisions, all on one cache.

The guard is the webhook that refuses a pod's binding if it would take room that a DaemonSet's pod needs.
`holds` says which room is kept free, and `readiness` which new nodes wait for a daemon to be Ready.
`reviewer` and `preemptions` judge the API server's requests, `binder` plans the guard's own bindings, `marks`
keeps Karpenter from removing a waiting node, and `starved` counts the nodes where a daemon lost its room.
"""

from collections.abc import Callable, Collection

from everynode.controllers.guard.core.bind import DaemonBinder
from everynode.controllers.guard.core.daemon_history import DaemonHistory
from everynode.controllers.guard.core.holds import HoldPolicy
from everynode.controllers.guard.core.local_volumes import LocalVolumes
from everynode.controllers.guard.core.node_marks import NodeMarks
from everynode.controllers.guard.core.preemption import PreemptionReviewer
from everynode.controllers.guard.core.readiness import ReadinessPolicy
from everynode.controllers.guard.core.review import Reviewer
from everynode.controllers.guard.core.starved_nodes import StarvedNodes
from everynode.controllers.guard.core.state import GuardState
from everynode.model.times import Instant
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope


class GuardPolicies:
    """The guard's state and the rules that read it.

    Construct it before the first list, since its parts follow the cache through subscriptions.
    """

    def __init__(
        self,
        reservations: ReservationCache,
        scope: Scope,
        now: Callable[[], Instant],
        *,
        max_hold: float,
        max_ready_hold: float,
        unreviewed_namespaces: Callable[[], Collection[str]] = frozenset,
    ) -> None:
        volumes = LocalVolumes(reservations.cluster)
        self.state = GuardState(reservations.cluster, max_hold, scope)
        self.history = DaemonHistory(reservations, now)
        self.holds = HoldPolicy(reservations, scope, self.state, self.history)
        self.readiness = ReadinessPolicy(self.holds, max_ready_hold)
        self.marks = NodeMarks(reservations.cluster, self.readiness)
        self.reviewer = Reviewer(self.holds, self.readiness, volumes)
        self.preemptions = PreemptionReviewer(self.holds, self.reviewer.overcommit)
        self.binder = DaemonBinder(self.holds, volumes, unreviewed_namespaces)
        self.starved = StarvedNodes(self.holds)

    def sweep(self, now: Instant) -> None:
        """Forget whatever is too old to matter. Call it about once a minute."""
        self.state.sweep(now)
        self.history.sweep()
        self.readiness.sweep(now)
        self.starved.sweep()
