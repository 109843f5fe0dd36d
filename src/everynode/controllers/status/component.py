"""The `status` component, which sets accurate conditions on workloads that the stock controllers run."""

from everynode.controllers.status.core.daemons import DaemonConditionPlanner
from everynode.controllers.status.core.verdicts import VerdictPlanner
from everynode.kube.tasks import run_together
from everynode.model.deployments import DEPLOYMENT, REPLICASET
from everynode.model.events import DAEMONSET_EVENT
from everynode.model.records import Key
from everynode.placement.reservation_cache import OPTIONAL_ROOM_KINDS, ROOM_KINDS
from everynode.runtime.component import Component, Context
from everynode.runtime.reconcile import Reconciler

_WORKERS = 4


class Status(Component):
    """Resets stale `Progressing` conditions on Deployments, and sets the conditions of DaemonSets."""

    kinds = (DEPLOYMENT, REPLICASET, DAEMONSET_EVENT, *ROOM_KINDS)
    optional_kinds = OPTIONAL_ROOM_KINDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        reservations, common = context.reservations, context.settings.common
        self._reconcilers: list[Reconciler[Key]] = []

        verdicts = VerdictPlanner(context.cluster, lambda key: self._wake(deployments, key))
        deployments = self._deployments = Reconciler(
            context, verdicts.plan, verdicts.record_outcomes, workers=_WORKERS
        )
        self._reconcilers.append(deployments)

        self._conditions: DaemonConditionPlanner | None = None
        # If our own DaemonSet controller runs, it sets these conditions itself.
        if "daemonset" not in common.components:
            conditions = self._conditions = DaemonConditionPlanner(
                reservations,
                lambda key: self._wake(daemonsets, key),
                common.missing_after,
                common.set_stalled,
            )
            daemonsets = Reconciler(context, conditions.plan, workers=_WORKERS)
            self._reconcilers.append(daemonsets)

    def _wake(self, reconciler: Reconciler[Key], key: Key) -> None:
        """Queue the key on the leader. A follower would keep the key of every workload that ever existed."""
        if self.context.leadership.leading:
            reconciler.add(key)

    async def lead(self) -> None:
        for key in self.context.cluster.table(DEPLOYMENT):
            self._deployments.add(key)
        if self._conditions is not None:
            self._conditions.start_over()
        await run_together(*(reconciler.run() for reconciler in self._reconcilers))


COMPONENT = Status
