"""Checks each NodeClaim that Karpenter creates, and swaps one that is too small for a larger one.

A "miscount" is a daemon that needs more of a node than Karpenter counts for it. That, or a static pod, which
Karpenter never counts, is what makes a claim too small.

A "mark" is `karpenter.sh/do-not-disrupt` together with `everynode.io/rightsize`, an annotation that records
why it is there. It keeps Karpenter from consolidating a node to a size that is too small. The larger claim is
created with a mark, and a node gets one when this module stops its consolidation.

The "launch log" is the NodePool's annotation `everynode.io/rightsize-launches`, which lists rightsize's
recent attempts to create a claim. Each attempt is written there first, so the hourly cap survives a crash.
"""

from collections.abc import Iterator, Mapping, Sequence

from everynode.controllers.rightsize.core.karpenter_state import KarpenterState, allowed_types
from everynode.controllers.rightsize.core.launches import (
    LaunchLog,
    claim_manifest,
    custom_labels,
    name_for,
)
from everynode.controllers.rightsize.core.marks import delete_with_event, mark_annotations
from everynode.controllers.rightsize.core.miscounts import Miscounts
from everynode.controllers.rightsize.core.sizing import ClaimSizing, TypeFit
from everynode.model.catalog import InstanceType
from everynode.model.karpenter import (
    KARPENTER_POOL_HASH,
    NODE_CLAIM,
    NODE_POOL,
    NodeClaim,
    NodePool,
    usage_of,
)
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import INSTANCE_TYPE, NODE, Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, describe_resources, larger, shortfall, total
from everynode.model.records import find_condition
from everynode.model.rightsize import MarkPurpose, logged_launches
from everynode.model.selectors import Requirement
from everynode.model.taints import untolerated
from everynode.model.times import Instant
from everynode.placement.daemon_disruption import active_workloads
from everynode.placement.evictability import DO_NOT_DISRUPT
from everynode.placement.node_shortfall import requests_of
from everynode.placement.undersized_launch import claim_of
from everynode.reconcile.actions import Create, Delete, EventSpec, Patch, Plan

RECHECK_AFTER = 2.0
"""How often to recheck a claim with a miscounted daemon. Pods and limits can change while it does not."""
_SAME_COMMAND = 5.0
"""Karpenter creates a replacement within this many seconds of choosing the nodes to consolidate."""


class SwapPlanner:
    """Plans for one claim at a time. `MarkedClaims` deletes the original once its successor is launched."""

    def __init__(self, karpenter: KarpenterState, miscounts: Miscounts, log: LaunchLog) -> None:
        self._karpenter = karpenter
        self._cluster = karpenter.cluster
        self._miscounts = miscounts
        self._log = log
        self._leaving = self._cluster.index(NODE, lambda node: is_being_removed(node) or None)
        self._reported: set[str] = set()
        """The claims that have had their `RightsizeBlocked` Event."""
        self._stopped: dict[str, NodeClaim] = {}
        """By pool, the replacement of the last consolidation that was stopped."""
        self._cluster.subscribe(NODE_CLAIM, self._on_claim)

    def plan(self, claim: NodeClaim, now: Instant) -> Plan:
        """Return the writes that swap the claim, if it is new and too small."""
        pool = self._karpenter.pools.get(claim.pool)
        if pool is None or not self._may_swap(claim, pool, now):
            return Plan()
        if self._repeats_stopped_replacement(claim):
            why = "Karpenter launched it for a consolidation that has been stopped"
            return Plan([[delete_with_event(claim, why)]])
        if not self._miscounts.possible(pool, claim.created):
            return Plan()
        wait = Plan(wake_at=now + RECHECK_AFTER)
        name = name_for(pool, [claim.uid])
        if name in self._karpenter.claims:
            return wait
        sizing = ClaimSizing(self._karpenter, self._miscounts, claim, pool, self._waiting_pods())
        launched = sizing.launched()
        fits = [launched] if launched else list(sizing.listed().values())
        small = next((fit for fit in fits if fit.short), None)
        if small is None:
            ignored = next((why for fit in fits for why in fit.ignored), None)
            return self._blocked(claim, f"Not sizing {claim.name} for {ignored}", now) if ignored else wait
        if not self._karpenter.scope.covers_node(small.node):
            return Plan()
        if self._log.awaits_watch(pool, now):
            return Plan(wake_at=now + 0.2)

        listed = sizing.listed()
        enough = {each: fit for each, fit in listed.items() if not fit.short}
        if launched:
            enough = {
                each: fit for each, fit in enough.items() if each.name != claim.labels.get(INSTANCE_TYPE)
            }
        objection = self._log.objection(pool, name, now)
        if not objection:
            # If the limits have no room for both claims, the original must go first.
            for without in (None, claim):
                types = self._within_limits(pool, enough, without)
                if types and _meets_min_values(claim, types):
                    return self._swap(claim, pool, small, types, now, delete_first=without is not None)
        if not self._may_be_for_pending_pods(claim, small) and (consolidated := self._consolidated_by(claim)):
            self._stopped[pool.name] = claim
            return self._stop_consolidation(claim, small, consolidated)
        why = objection or self._why_no_type(claim, pool, bool(listed), enough)
        return self._blocked(claim, f"{_too_small(claim, small)}, but {why}", now, small)

    def _may_swap(self, claim: NodeClaim, pool: NodePool, now: Instant) -> bool:
        """Return whether Karpenter has just made the claim, from the pool's present template."""
        return (
            pool.grows
            and not claim.ours
            and self._karpenter.is_new(claim, now)
            and claim.annotations.get(KARPENTER_POOL_HASH)
            in (None, pool.annotations.get(KARPENTER_POOL_HASH))
            and all(each.claim != claim.name for each in logged_launches(pool))
        )

    def _waiting_pods(self) -> Iterator[Pod]:
        """Yield the pods that Karpenter launches for: pending ones, and those on nodes that it removes."""
        yield from (pod for pod in self._cluster.unbound_pods() if pod.is_workload)
        for node in self._leaving[True]:
            yield from active_workloads(self._cluster, node)

    def _pending_for(self, claim: NodeClaim) -> Iterator[Pod]:
        """Yield the unschedulable workloads that are small enough to be among the claim's pods."""
        for pod in self._cluster.unbound_pods():
            fits = not shortfall(pod.requirements.requests, claim.requests)
            if pod.is_workload and pod.unschedulable and fits:
                yield pod

    def _may_be_for_pending_pods(self, claim: NodeClaim, fit: TypeFit) -> bool:
        """Return whether the pending pods that could run on the claim's node request as much as it is for."""
        pending = [
            pod
            for pod in self._pending_for(claim)
            if pod.requirements.selects(fit.node.name, fit.node.labels)
            and not untolerated(fit.node.taints, pod.requirements.tolerations)
        ]
        return bool(pending) and not shortfall(fit.workloads, requests_of(pending))

    def _within_limits(
        self, pool: NodePool, types: Mapping[InstanceType, TypeFit], without: NodeClaim | None
    ) -> Mapping[InstanceType, TypeFit]:
        usage = self._karpenter.usage(pool, without) if pool.limits else {}
        return {
            each: fit
            for each, fit in types.items()
            if min(pool.headroom(total((usage, usage_of([each.capacity])))).values(), default=0) >= 0
        }

    def _swap(
        self,
        claim: NodeClaim,
        pool: NodePool,
        small: TypeFit,
        types: Mapping[InstanceType, TypeFit],
        now: Instant,
        *,
        delete_first: bool,
    ) -> Plan:
        names, name = tuple(each.name for each in types), name_for(pool, [claim.uid])
        requirements = [
            Requirement(each.key, "In", names, each.min_values) if each.key == INSTANCE_TYPE else each
            for each in claim.requirements
        ]
        manifest = claim_manifest(
            pool,
            name,
            custom_labels(claim.labels, claim.requirements, self._karpenter.catalog),
            requirements,
            larger(claim.requests, next(iter(types.values())).need),
            purpose=MarkPurpose.SWAP,
            replaces=(claim.name,),
            smaller_node_holds=_less_shortfall(small.workloads, small.short),
        )
        message = f"{_too_small(claim, small)}. Created {name} in its place, for {names[0]} or larger"
        events = (
            EventSpec(NODE_CLAIM, claim, "Rightsized", message),
            EventSpec(NODE_POOL, pool, "Rightsized", message),
            *_cures(small),
        )
        delete = Delete(NODE_CLAIM, claim, unchanged=True, why=f"leave room in the pool's limits for {name}")
        create = Create(NODE_CLAIM, manifest, why=f"replace {claim.name}, which is too small", events=events)
        logged = self._log.record(pool, [name], now)
        return Plan([[logged], [delete] if delete_first else [], [create]], wake_at=now + RECHECK_AFTER)

    def _consolidated_by(self, replacement: NodeClaim) -> list[Node]:
        """Return the nodes that Karpenter is consolidating onto this claim, if that is what it is for."""
        nodes = []
        for node in self._leaving[True]:
            claim = claim_of(self._cluster, node)
            conditions = claim.conditions if claim and claim.deleted is None else ()
            chosen = find_condition(conditions, "DisruptionReason")
            consolidated = chosen.since if chosen and chosen.reason == "Underutilized" else None
            if consolidated is not None and abs(replacement.created - consolidated) <= _SAME_COMMAND:
                nodes.append(node)
        return nodes

    def _repeats_stopped_replacement(self, claim: NodeClaim) -> bool:
        """Return whether the claim is for the same pods as a replacement that was deleted a moment ago.

        Until Karpenter notices that deletion, it launches again for the pods on the nodes that it tainted.
        If a pending pod would fit on the claim, it may be for that pod, and is left alone.
        """
        stopped = self._stopped.get(claim.pool)
        return (
            stopped is not None
            and claim.uid != stopped.uid
            and claim.requests == stopped.requests
            and 0 <= claim.created - stopped.created <= _SAME_COMMAND
            and not any(self._pending_for(claim))
        )

    def _stop_consolidation(self, replacement: NodeClaim, small: TypeFit, nodes: Sequence[Node]) -> Plan:
        """Mark one of the nodes and delete their replacement, upon which Karpenter abandons the command.

        One mark keeps it from choosing the same nodes again, and leaves the others free to be consolidated.
        """
        message = f"Stopped a consolidation: {_too_small(replacement, small)}"
        used = {node.name: requests_of(active_workloads(self._cluster, node)) for node in nodes}
        fullest = max(nodes, key=lambda node: [used[node.name].get(name, 0) for name in small.short])
        marks = []
        if DO_NOT_DISRUPT not in fullest.annotations:
            holds = _less_shortfall(used[fullest.name], small.short)
            annotations = mark_annotations(fullest.annotations, MarkPurpose.KEEP, (), holds)
            event = EventSpec(NODE, fullest, "ConsolidationBlocked", message)
            body = {"metadata": {"annotations": annotations}}
            marks.append(Patch(NODE, fullest, body, why="keep it from being consolidated", events=(event,)))
        events = (EventSpec(NODE_CLAIM, replacement, "RightsizeRemoved", message), *_cures(small))
        delete = Delete(NODE_CLAIM, replacement, unchanged=True, why="stop a consolidation", events=events)
        return Plan([marks, [delete]])

    def _why_no_type(
        self, claim: NodeClaim, pool: NodePool, any_known: bool, enough: Mapping[InstanceType, TypeFit]
    ) -> str:
        if not any_known:
            return f"{self._karpenter.catalog.source} has none of its instance types; give one with --catalog"
        if not enough:
            return f"none of its {len(allowed_types(claim))} instance types is known to be large enough"
        if not _meets_min_values(claim, enough):
            return "too few of its instance types are large enough for its minValues"
        return f"the limits of the NodePool {pool.name} leave no room for a larger one"

    def _blocked(self, claim: NodeClaim, message: str, now: Instant, small: TypeFit | None = None) -> Plan:
        """Say once why the claim stays as it is, and keep checking it while it is new."""
        events: tuple[EventSpec, ...] = ()
        if claim.name not in self._reported:
            self._reported.add(claim.name)
            event = EventSpec(NODE_CLAIM, claim, "RightsizeBlocked", message, warning=True)
            events = (event, *(_cures(small) if small else ()))
        return Plan(events=events, wake_at=now + RECHECK_AFTER)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old is not None and new is None:
            self._reported.discard(old.name)


def _meets_min_values(claim: NodeClaim, types: Mapping[InstanceType, TypeFit]) -> bool:
    """Return whether these instance types have enough distinct label values for the claim's `minValues`."""
    for requirement in claim.requirements:
        values = {{**each.labels, INSTANCE_TYPE: each.name}.get(requirement.key) for each in types} - {None}
        if 0 < len(values) < (requirement.min_values or 0):
            return False
    return True


def _less_shortfall(workloads: Resources, short: Resources) -> dict[str, int]:
    return {name: max(0, workloads.get(name, 0) - amount) for name, amount in short.items()}


def _too_small(claim: NodeClaim, small: TypeFit) -> str:
    causes = [each.daemon.key for each in small.miscounts] + (["static pods"] if small.static_pods else [])
    instance_type = small.node.labels.get(INSTANCE_TYPE, "its type")
    return (
        f"NodeClaim {claim.name} is short of {describe_resources(small.short)} as {instance_type}, "
        f"because Karpenter miscounted {', '.join(causes)}"
    )


def _cures(small: TypeFit) -> Iterator[EventSpec]:
    return (event for miscount in small.miscounts for event in miscount.events())
