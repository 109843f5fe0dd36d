"""Finds machines that have no NodeClaim, and NodeClaims whose machine has gone."""

from collections.abc import Collection
from typing import NamedTuple

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.removals import RemovalReason, delete_claim
from everynode.model.karpenter import LAUNCHED
from everynode.model.machines import Machine
from everynode.model.nodes import NODE
from everynode.model.times import Instant
from everynode.placement.evictability import DO_NOT_DISRUPT, marked_do_not_disrupt
from everynode.reconcile.actions import Action, Delete, EventSpec


class GarbageCollection(NamedTuple):
    """The machines to terminate, the objects to delete, and the Events to publish."""

    leaked: list[Machine]
    actions: list[Action]
    events: list[EventSpec]


def collect_garbage(
    state: ClusterState,
    machines: Collection[Machine],
    scheme: str,
    before: Instant,
    terminated: Collection[str] = (),
) -> GarbageCollection:
    """Compare the launcher's machines with the NodeClaims, and return what to clean up.

    Only what was launched `before` that time is considered, because both the cloud's lists and our watches
    lag. `scheme` is the prefix of the launcher's provider IDs. `terminated` holds the provider IDs of leaked
    machines that were shutting down. Their Nodes are deleted only now, so that no pod runs twice.
    """
    found = GarbageCollection([], [], [])
    claims = {claim.uid: claim for claim in state.claims.values()}
    for machine in machines:
        claim = claims.get(machine.claim_uid)
        is_claimed = claim is not None and claim.provider_id in ("", machine.provider_id)
        if is_claimed or machine.shutting_down or machine.launched >= before:
            continue
        node = state.node_with(machine.provider_id)
        # A pod on a dead node is terminating for ever, so one that should have stopped long ago is ignored.
        pods = state.workloads_on(node) if node else []
        if node is not None and any(pod.deleted is None or pod.deleted >= before for pod in pods):
            message = "Its machine has no NodeClaim, and will be terminated once the node is drained."
            found.events.append(EventSpec(NODE, node, "Leaked", message, warning=True))
        elif node is not None and marked_do_not_disrupt(node):
            message = f"Its machine has no NodeClaim, and will be terminated once {DO_NOT_DISRUPT} is off."
            found.events.append(EventSpec(NODE, node, "Leaked", message, warning=True))
        else:
            found.leaked.append(machine)

    live = {machine.provider_id for machine in machines}
    for provider_id in sorted(set(terminated) - live):
        if node := state.node_with(provider_id):
            found.actions.append(Delete(NODE, node, why="its machine had no NodeClaim"))
    for claim in claims.values():
        launched, node = claim.reached(LAUNCHED), state.node_with(claim.provider_id)
        listable = claim.ours and claim.provider_id.startswith(scheme) and launched and launched < before
        # If the node is Ready, the launcher's list must be wrong. It may be of another region or account.
        if listable and claim.provider_id not in live and not (node and node.ready):
            why = f"Its machine {claim.provider_id} no longer exists."
            found.actions.extend([Delete(NODE, node, why=why)] if node else [])
            found.actions.extend([] if claim.deleted else [delete_claim(claim, RemovalReason.GONE, why)])
    return found
