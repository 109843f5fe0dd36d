"""Answers repair's capacity requests: it launches nodes for the pods that repair is about to evict.

Repair evicts pods from a starved node, which is one too full for a DaemonSet's pod. If they fit nowhere else,
it lists them in an annotation on that node, the capacity request. This module creates Karpenter NodeClaims
for them, of the types that the solver (everynode's bin packer) chooses. It also "marks" nodes with
`karpenter.sh/do-not-disrupt`, so that Karpenter does not consolidate them in the middle of a repair.

A round has three steps, so that the solver can run on another thread: `start_round` checks the requests and
takes a snapshot, `CapacityRound.solve` solves that, and `finish_round` returns the writes. Repair evicts when
it sees room for the pods, so the answer only tells it whether to wait.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from everynode.controllers.rightsize.core.karpenter_state import KarpenterState
from everynode.controllers.rightsize.core.launches import LaunchLog, claim_manifest, custom_labels, name_for
from everynode.controllers.rightsize.core.marks import mark_annotations
from everynode.model.catalog import Catalog
from everynode.model.karpenter import (
    CAPACITY_TYPE,
    INITIALIZED,
    NODE_CLAIM,
    NODE_POOL,
    UNREGISTERED,
    NodeClaim,
    NodePool,
)
from everynode.model.node_startup import STARTUP_TIMEOUT, claim_is_starting
from everynode.model.nodes import INSTANCE_TYPE, NODE, ZONE, Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, minus, shortfall, total
from everynode.model.records import find_condition
from everynode.model.rightsize import (
    CAPACITY_ANSWER,
    CapacityAnswer,
    CapacityRequest,
    MarkPurpose,
    capacity_answer_of,
    capacity_request_of,
    encode_annotation,
    mark_of,
    without_capacity_request,
)
from everynode.model.selectors import Requirement
from everynode.model.times import Instant
from everynode.placement.daemon_disruption import (
    active_workloads,
    disruption_objection,
    starved_daemons,
    trusted_reservations,
)
from everynode.placement.evictability import DO_NOT_DISRUPT
from everynode.placement.node_shortfall import requests_of
from everynode.placement.pool_budgets import remaining_budget
from everynode.placement.undersized_launch import claim_of
from everynode.reconcile.actions import Create, EventSpec, Patch, Plan
from everynode.solver.groups import groups_of, label_values, labels_that_matter
from everynode.solver.snapshot import Snapshot, take_snapshot
from everynode.solver.solution import Launch, Solution
from everynode.solver.solve import solve

BATCH_IDLE, BATCH_MAX = 2.0, 10.0
"""A round starts once no request has come for `BATCH_IDLE` seconds, or one has waited for `BATCH_MAX`."""
RECHECK_AFTER = 5.0
"""Requests that have an answer are checked again this often."""
_REMOVED_AFTER = 30.0
"""The seconds after its deadline at which we remove a request that its author has left behind."""


@dataclass(slots=True)
class CapacityRound:
    """The requests that one round answers. The mappings are by the name of the requesting node."""

    nodes: list[Node] = field(default_factory=list)
    pods: dict[str, list[Pod]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    replacing: dict[str, tuple[NodeClaim, Resources]] = field(default_factory=dict)
    """The nodes that can never hold their pods and daemons, each with its claim and what it is short of."""
    expired: list[Node] = field(default_factory=list)
    snapshot: Snapshot | None = None
    """What to solve, or None if nothing is to be launched in this round."""
    proven_types: dict[str, Catalog] = field(default_factory=dict)
    """By pool, the instance types that appear in claims that Karpenter has launched, and so surely exist."""

    def solve(self) -> Solution | None:
        """Run the solver. This reads only the round, so it can run on any thread.

        It tries the proven types first, because the catalog may list types that the region or the node class
        lacks.
        """
        if self.snapshot is None:
            return None
        proven = solve(dataclasses.replace(self.snapshot, catalogs=self.proven_types))
        return solve(self.snapshot) if proven.unplaced else proven


class CapacityPlanner:
    """Plans the launches for all requests together, so that the pods of many nodes can share a new one."""

    def __init__(self, karpenter: KarpenterState, log: LaunchLog) -> None:
        self._karpenter, self._cluster, self._log = karpenter, karpenter.cluster, log
        self._unanswered_since: dict[str, Instant] = {}
        self._last_round = 0.0

    def start_round(self, now: Instant) -> CapacityRound | None:
        """Check the requests, and take a snapshot if nodes may be needed. Return None if no round is due."""
        nodes = self._karpenter.requesting_nodes()
        if not self._is_due(nodes, now):
            return None
        self._last_round, batch = now, CapacityRound()
        # Requests that were accepted earlier go first, so that they keep their share of the pool's budget.
        for node in sorted(nodes, key=lambda node: capacity_answer_of(node) is None or _is_refused(node)):
            request = capacity_request_of(node)
            assert request is not None
            if now >= request.deadline + _REMOVED_AFTER:
                batch.expired.append(node)
            elif now < request.deadline:
                self._admit(batch, node, request, now)
        if any(batch.pods.values()) and not self._is_launching(now):
            batch.snapshot = self._snapshot(batch, now)
            batch.proven_types = {
                pool.name: self._karpenter.proven_types(pool) for pool in batch.snapshot.pools
            }
        return batch

    def finish_round(self, batch: CapacityRound, solution: Solution | None, now: Instant) -> list[Plan]:
        """Return the launches of each pool, and then each node's answer. The plans are independent."""
        plans = []
        if batch.snapshot is not None and solution is not None:
            for pod, message in solution.unplaced:
                batch.refusals[pod.node] = (
                    f"no new node can take {pod.key}: {self._explained(batch, message)}"
                )
            by_pool = defaultdict[str, list[Launch]](list)
            for launch in solution.launches:
                by_pool[launch.offering.pool.name].append(launch)
            plans += [self._launch(batch, batch.snapshot, launches, now) for launches in by_pool.values()]
        for node in batch.nodes:
            request, before = capacity_request_of(node), capacity_answer_of(node)
            assert request is not None
            answer = CapacityAnswer(request.since, batch.refusals.get(node.name, ""))
            # Withdraw an earlier refusal only if the solver has run again.
            if answer != before and (solution or answer.refusal or before is None):
                plans.append(Plan([[self._answer(node, answer)]]))
        for node in batch.expired:
            removal = {"metadata": {"annotations": without_capacity_request(node)}}
            plans.append(Plan([[Patch(NODE, node, removal, why="remove an expired capacity request")]]))
        return plans

    def _answer(self, node: Node, answer: CapacityAnswer) -> Patch:
        """Return the patch that answers the node's request, and marks the node if the request is accepted."""
        annotations, claim = {CAPACITY_ANSWER: encode_annotation(answer)}, claim_of(self._cluster, node)
        disruptable = claim and claim.reached(INITIALIZED) and DO_NOT_DISRUPT not in node.annotations
        if disruptable and not answer.refusal:
            annotations |= mark_annotations(node.annotations, MarkPurpose.REPAIR, (), {})
        return Patch(NODE, node, {"metadata": {"annotations": annotations}}, why="answer its request")

    def _is_due(self, nodes: Sequence[Node], now: Instant) -> bool:
        waiting = self._unanswered_since = {
            node.name: self._unanswered_since.get(node.name, now)
            for node in nodes
            if capacity_answer_of(node) is None
        }
        if waiting:
            closes = min(max(waiting.values()) + BATCH_IDLE, min(waiting.values()) + BATCH_MAX)
            return now >= max(closes, self._last_round + BATCH_IDLE)
        return bool(nodes) and now >= self._last_round + RECHECK_AFTER

    def _admit(self, batch: CapacityRound, node: Node, request: CapacityRequest, now: Instant) -> None:
        """Add the request's pods to the round, or record why they get no node."""
        workloads = active_workloads(self._cluster, node)
        pods = [pod for pod in workloads if pod.uid in request.pods]
        if not pods:
            return  # Repair has evicted them, and removes its request when the daemon is bound.
        batch.nodes.append(node)
        if objection := self._objection(node, request):
            batch.refusals[node.name] = objection
            return
        daemons = (daemon.requirements.requests for daemon in self._karpenter.reservations.eligible(node))
        short = shortfall(total((requests_of(pods), *daemons)), node.allocatable)
        claim = claim_of(self._cluster, node)
        pool = self._karpenter.pools.get(claim.pool) if claim else None
        if claim and pool and short and len(pods) == len(workloads):
            others = sum(other.pool == pool.name for other, _ in batch.replacing.values())
            if others >= remaining_budget(self._cluster, pool, "Drifted", now):
                batch.refusals[node.name] = (
                    f"the budgets of the NodePool {pool.name} do not allow replacing the node now"
                )
                return
            batch.replacing[node.name] = claim, short
        batch.pods[node.name] = pods

    def _objection(self, node: Node, request: CapacityRequest) -> str:
        """Return why rightsize may act for none of the request's daemons, or an empty string."""
        reservations, scope = self._karpenter.reservations, self._karpenter.scope
        if not scope.covers_node(node):
            return "the node does not match rightsize's --node-selector"
        objections = [
            disruption_objection(reservations, scope, node, hold, allow_growth=request.allow_growth) or ""
            for hold in starved_daemons(trusted_reservations(reservations, scope, node))
            if hold.daemon.key in request.daemons and scope.covers_daemonset(hold.daemon.daemonset)
        ]
        if not objections:
            return "no DaemonSet that rightsize trusts and selects is waiting for room on the node"
        return objections[0] if all(objections) else ""

    def _is_launching(self, now: Instant) -> bool:
        """Return whether a claim from an earlier round is still starting.

        New requests wait, and are batched.
        """
        starting = (
            mark_of(claim)
            for claim in self._karpenter.claims.values()
            if claim.deleted is None and claim_is_starting(claim, now, STARTUP_TIMEOUT)
        )
        return any(mark is not None and mark.purpose is MarkPurpose.CAPACITY for mark in starting) or any(
            self._log.awaits_watch(pool, now) for pool in self._karpenter.pools.values()
        )

    def _snapshot(self, batch: CapacityRound, now: Instant) -> Snapshot:
        karpenter = self._karpenter
        pools = [
            karpenter.with_observed_sizes(pool)
            for pool in karpenter.pools.values()
            if _is_ready(pool) and karpenter.catalog_describes(pool)
        ]
        closed = {node.name for node in self._cluster.nodes.values() if self._takes_no_pods(node)}
        pods = [pod for pods in batch.pods.values() for pod in pods]
        leaving = closed.union(batch.pods)
        snapshot = take_snapshot(
            karpenter.reservations, karpenter.catalog, pods, now, pools=pools, leaving=leaving
        )
        return dataclasses.replace(snapshot, usage={pool.name: karpenter.usage(pool) for pool in pools})

    def _takes_no_pods(self, node: Node) -> bool:
        """Return whether the node is starved itself, or is unregistered and has no NodeClaim."""
        unregistered = any(taint.key == UNREGISTERED for taint in node.taints)
        return bool(starved_daemons(self._karpenter.reservations.of(node))) or (
            unregistered and claim_of(self._cluster, node) is None
        )

    def _explained(self, batch: CapacityRound, message: str) -> str:
        """Return the solver's reason, unless it was given no pool to launch in."""
        if batch.snapshot is None or batch.snapshot.pools:
            return message
        source = self._karpenter.catalog.source
        return f"no NodePool is Ready and has its instance types in {source} (see --catalog)"

    def _launch(
        self, batch: CapacityRound, snapshot: Snapshot, launches: Sequence[Launch], now: Instant
    ) -> Plan:
        """Return the writes that create one pool's claims, as far as its cap allows."""
        pool, creates = launches[0].offering.pool, dict[str, Create]()
        for launch in launches:
            uids = sorted(pod.uid for pod in launch.pods)
            # Take an unused name. A claim for the same pods may exist already, and have been filled by other
            # pods.
            names = (name_for(pool, [*uids, str(number)]) for number in count())
            name = next(name for name in names if name not in self._karpenter.claims)
            if objection := self._log.objection(pool, name, now, beside=len(creates)):
                batch.refusals |= {pod.node: objection for pod in launch.pods}
            else:
                creates[name] = self._create(batch, snapshot, launch, name)
        return Plan([[self._log.record(pool, list(creates), now)], list(creates.values())] if creates else ())

    def _create(self, batch: CapacityRound, snapshot: Snapshot, launch: Launch, name: str) -> Create:
        pool, sources = launch.offering.pool, sorted({pod.node for pod in launch.pods})
        replaced = [batch.replacing[node] for node in sources if node in batch.replacing]
        short = replaced[0][1] if replaced else {}
        left = minus(requests_of(launch.pods), short)
        labels = custom_labels(launch.offering.labels, pool.requirements, self._karpenter.catalog)
        manifest = claim_manifest(
            pool,
            name,
            labels,
            list(_requirements(snapshot, launch)),
            launch.requests,
            purpose=MarkPurpose.CAPACITY,
            replaces=tuple(claim.name for claim, _ in replaced),
            smaller_node_holds={resource: max(0, left[resource]) for resource in short},
        )
        message = (
            f"Created NodeClaim {name}, for {launch.offering.type.name} or larger, "
            f"to take {len(launch.pods)} pod(s) that repair will evict from {len(sources)} node(s)"
        )
        events = (
            EventSpec(NODE_POOL, pool, "CapacityLaunched", message),
            *(
                EventSpec(NODE, node, "CapacityLaunched", message)
                for node in batch.nodes
                if node.name in sources
            ),
        )
        return Create(NODE_CLAIM, manifest, why="take the pods that repair will evict", events=events)


def _is_refused(node: Node) -> bool:
    answer = capacity_answer_of(node)
    return answer is not None and bool(answer.refusal)


def _is_ready(pool: NodePool) -> bool:
    readiness = find_condition(pool.conditions, "Ready")
    return readiness is None or readiness.holds


def _requirements(snapshot: Snapshot, launch: Launch) -> Iterator[Requirement]:
    """Yield the pool's requirements, narrowed to the launch's types.

    Karpenter is left to choose the zone and the capacity type, unless a pod or a daemon depends on them.
    """
    offering, pool = launch.offering, launch.offering.pool
    types = tuple(dict.fromkeys(each.type.name for each in (offering, *launch.alternatives)))
    least = max((each.min_values or 0 for each in pool.requirements if each.key == INSTANCE_TYPE), default=0)
    asked = {
        *labels_that_matter(groups_of(dataclasses.replace(snapshot, pods=launch.pods))),
        *label_values(daemon.daemonset.template.requirements for daemon in snapshot.daemons),
    }
    fixed = [key for key in (ZONE, CAPACITY_TYPE) if key in asked and key in offering.labels]
    yield from (each for each in pool.requirements if each.key not in (INSTANCE_TYPE, *fixed))
    yield from (Requirement(key, "In", (offering.labels[key],)) for key in fixed)
    yield Requirement(INSTANCE_TYPE, "In", types, least or None)
