"""The writes that store a disruption command and launch its replacements, and those that cancel it.

As in Karpenter, a command is one decision to remove some nodes and launch their replacements, if any. It is
stored in an annotation on each NodeClaim that it removes, so that it survives a restart. Its "moves", stored
beside it, say where the evicted pods should go. `selection.py` makes the proposals, and `progress.py` carries
stored commands on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from everynode.controllers.provisioner.core.claims import claim_name, create_claim
from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.disruption.candidates import Candidate, replacement_streak
from everynode.controllers.provisioner.core.disruption.context import PassContext
from everynode.controllers.provisioner.core.removals import RemovalReason
from everynode.model.backoff import exponential_backoff
from everynode.model.disruption_commands import (
    BACKOFF,
    COMMAND,
    VERSION,
    DisruptionBackoff,
    DisruptionCommand,
    backoff_of,
    encode,
)
from everynode.model.fingerprints import digest
from everynode.model.karpenter import NODE_CLAIM, NodeClaim, NodePool
from everynode.model.planned_moves import MOVES, encode_moves
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.placement.daemon_disruption import active_workloads
from everynode.reconcile.actions import Create, EventSpec, Patch
from everynode.solver.solution import Launch

CANCELLED = "DisruptionCancelled"
FIRST_PAUSE, LONGEST_PAUSE = 60.0, 6 * 3600.0


@dataclass(frozen=True, slots=True)
class Proposal:
    """A removal that the simulation has found possible."""

    reason: RemovalReason
    nodes: Sequence[tuple[Candidate, str]]
    """The nodes to remove, each with a phrase that says why."""
    launches: Sequence[Launch] = ()
    on_existing: Mapping[str, Sequence[Pod]] = field(default_factory=dict)
    """The pods that go to nodes which exist or are starting, by the name of the Node or NodeClaim."""


@dataclass(frozen=True, slots=True)
class NewCommand:
    """The writes that start a command, with the facts that must still hold when they are sent."""

    marks: Sequence[Patch]
    """The patches that store the command on the NodeClaims that it removes."""
    creates: Sequence[Create]
    """The NodeClaims of the replacements."""
    workloads: Mapping[str, frozenset[str]]
    """The UIDs of the workloads on each node that is to be removed."""
    pools: Sequence[NodePool]

    def is_current(self, state: ClusterState) -> bool:
        """Return whether the pools and the nodes' workloads are as they were when the command was planned."""
        return all(map(state.is_unedited, self.pools)) and all(
            _workload_uids(state, node) == uids for node, uids in self.workloads.items()
        )


def new_command(state: ClusterState, proposal: Proposal, now: Instant) -> NewCommand:
    """Return the writes that store the proposal on its NodeClaims, and then create its replacements."""
    claims = [candidate.claim for candidate, _ in proposal.nodes]
    command_id = digest([(claim.uid, claim.version) for claim in claims])
    too_small = proposal.reason is RemovalReason.TOO_SMALL
    streak = max(replacement_streak(claim, now) for claim in claims) if too_small else 0
    launches = [(state.pools[launch.offering.pool.name], launch) for launch in proposal.launches]
    replacements = {claim_name(pool, launch, command_id): launch.pods for pool, launch in launches}

    def staying(destination: str) -> list[Pod]:
        node = state.node_named(destination)
        return active_workloads(state.cluster, node) if node else []

    moved = {**proposal.on_existing, **replacements}
    moves = encode_moves(moved, staying) if moved else None
    names, marks = tuple(claim.name for claim in claims), []
    for (_, claim, node), why in proposal.nodes:
        message = f"Node {node.name} {why}."
        command = DisruptionCommand(
            VERSION, command_id, proposal.reason.value, message, int(now), names, tuple(replacements)
        )
        if replacements:
            message += f" It waits for {', '.join(replacements)}."
        body = {"metadata": {"annotations": {COMMAND: encode(command), MOVES: moves}}}
        event = EventSpec(NODE_CLAIM, claim, "DisruptionStarted", message)
        marks.append(Patch(NODE_CLAIM, claim, body, why=message, events=(event,)))
    return NewCommand(
        marks,
        [create_claim(pool, launch, streak, command_id) for pool, launch in launches],
        {each.node.name: _workload_uids(state, each.node.name) for each, _ in proposal.nodes},
        [*(each.pool for each, _ in proposal.nodes), *(pool for pool, _ in launches)],
    )


def cancel_command(context: PassContext, claim: NodeClaim, command: DisruptionCommand, why: str) -> Patch:
    """Return the patch that removes the command from a claim, and delays the next command for it."""
    annotations: dict[str, str | None] = {COMMAND: None, MOVES: None}
    pool, now = context.state.pools.get(claim.pool), context.now
    if pool is not None and _needs_backoff(context, command):
        earlier = current_backoff(pool, claim)
        failures = earlier.failures if earlier else 0
        until = int(now + exponential_backoff(failures, first=FIRST_PAUSE, longest=LONGEST_PAUSE))
        annotations[BACKOFF] = encode(DisruptionBackoff(VERSION, failures + 1, until, pool.generation))
    message = f"The node is not removed as {command.reason} after all: {why}."
    event = EventSpec(NODE_CLAIM, claim, CANCELLED, message, warning=True)
    return Patch(NODE_CLAIM, claim, {"metadata": {"annotations": annotations}}, why=message, events=(event,))


def _needs_backoff(context: PassContext, command: DisruptionCommand) -> bool:
    """Return whether the nodes of a cancelled command are left alone for a while."""
    if command.reason == RemovalReason.EMPTY.value:
        return False  # It launches and evicts nothing, so trying again costs nothing.
    # A node that has to go is planned again while the offerings without capacity are still left out. A later
    # plan would ask for the same spot capacity again, and never fall back to on-demand.
    shortage = not context.cloud.claims_without_capacity.isdisjoint(command.replacements)
    return not shortage or command.reason == RemovalReason.UNDERUTILIZED.value


def current_backoff(pool: NodePool, claim: NodeClaim) -> DisruptionBackoff | None:
    """Return the claim's back-off, unless the pool was edited since."""
    backoff = backoff_of(claim)
    return backoff if backoff is not None and backoff.generation == pool.generation else None


def _workload_uids(state: ClusterState, node: str) -> frozenset[str]:
    return frozenset(pod.uid for pod in state.cluster.node_info(node).pods.values() if pod.is_workload)
