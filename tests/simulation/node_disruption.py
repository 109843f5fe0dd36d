"""What must hold whenever the provisioner chooses to remove a node."""

import json
import math
import time
from collections import Counter

from everynode.model.disruption_commands import COMMAND
from everynode.model.karpenter import NODE_CLAIM, NODE_POOL
from everynode.reconcile.actions import Delete
from tests.simulation.surroundings import overflows

CHOSEN_REASONS = ("Empty", "Underutilized", "Drifted", "Expired", "TooSmall", "Unhealthy")


def chosen_reason(action):
    """Return the reason if the action deletes a NodeClaim whose node the provisioner could have kept."""
    reasons = [event.reason for event in action.events] if isinstance(action, Delete) else ()
    return next((reason for reason in reasons if reason in CHOSEN_REASONS), None)


def can_all_fit(pods, rooms):
    """Try every assignment. `rooms` has pairs of a node and the requirements of the pods on it."""
    if not pods:
        return True
    for node, present in rooms:
        present.append(pods[0].requirements)
        fits = not overflows(node, present) and can_all_fit(pods[1:], rooms)
        present.pop()
        if fits:
            return True
    return False


class NodeDisruptionInvariants:
    """The pool's budget is kept, and a drain starts only if the node's pods have room on working nodes."""

    def __init__(self, world, process):
        self._world, self._truth = world, world.truth
        self._disrupted = set()
        """The nodes that the provisioner has chosen to remove, unless it has changed its mind."""
        self._judged = set()
        self.counts = Counter()
        self.last_change = 0.0
        """When a NodeClaim was last created, or chosen for removal."""
        process.on_send.append(self._on_send)
        world.truth.subscribe(NODE_CLAIM, self._on_claim)

    def _on_claim(self, old, new):
        if old is None:
            self.last_change = time.monotonic()
            self.counts["launches"] += 1
        elif new is None:
            self._disrupted.discard(old.node)
        elif self._world.author != "provisioner":
            return
        elif reason := chosen_reason(self._world.action):
            self.counts[f"nodes removed as {reason}"] += 1
            self._count_against_budget(new)
        elif COMMAND in new.annotations and COMMAND not in old.annotations:
            self._count_against_budget(new)
        elif COMMAND in old.annotations and COMMAND not in new.annotations:
            self.counts["commands cancelled"] += 1
            self._disrupted.discard(new.node)

    def _count_against_budget(self, claim):
        self.last_change = time.monotonic()
        self._disrupted = {claim.node, *self._disrupted} & self._truth.nodes.keys()
        disruption = self._world.manifest(NODE_POOL, claim.pool)["spec"]["disruption"]
        tenth = math.ceil(len(self._truth.table(NODE_CLAIM)) / 10)
        allowed = int(disruption["budgets"][0]["nodes"]) if "budgets" in disruption else tenth
        assert len(self._disrupted) <= allowed, f"node budget: {len(self._disrupted)} nodes are disrupted"

    def _on_send(self, life, author, action):
        """Judge a deletion by the cache that it was planned from. A resend was judged the first time."""
        if not chosen_reason(action) or (action.target.uid, action.target.version) in self._judged:
            return
        self._judged.add((action.target.uid, action.target.version))
        known = life.components[author]._disruption_loop._passes._copy.cluster
        claims = known.table(NODE_CLAIM).values()
        command = action.target.annotations[COMMAND]
        together = {each.node for each in claims if _is_in(each, command)}
        leaving = together | {each.node for each in claims if each.deleted}
        pods = [
            pod
            for pod in known.pods.values()
            if pod.node in together and pod.active and pod.owner and not pod.is_daemon
        ]
        rooms = [
            (node, [pod.requirements for pod in known.pods.values() if pod.node == name and pod.active])
            for name, node in known.nodes.items()
            if node.ready and not node.taints and not node.cordoned and name not in leaving
        ]
        assert can_all_fit(pods, rooms), (
            f"nowhere to go: the pods of {sorted(together)} fit on no working node"
        )


def _is_in(claim, command):
    stored = claim.annotations.get(COMMAND)
    return claim.deleted is None and stored and json.loads(stored)["id"] == json.loads(command)["id"]
