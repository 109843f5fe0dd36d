"""Keeps a node that has received moved pods from being consolidated, so that they do not move twice.

Consolidation is the provisioner's removal of under-used nodes, whose pods are evicted and so "moved". The
cool-down is an annotation on the receiving node's NodeClaim, and lasts an hour unless the node loses pods. A
moved pod is recognised by its fingerprint, a hash of what it needs from a node, and a candidate is a node
that the provisioner could remove.
"""

from collections.abc import Sequence

from everynode.controllers.provisioner.core.disruption.candidates import Candidate
from everynode.controllers.provisioner.core.disruption.context import PassContext
from everynode.model.disruption_commands import COOL_DOWN, VERSION, CoolDown, cool_down_of, encode
from everynode.model.fingerprints import fingerprint
from everynode.model.karpenter import NODE_CLAIM
from everynode.model.pods import Pod
from everynode.reconcile.actions import Patch

COOL_DOWN_FOR = 3600


class CoolDowns:
    """The cool-down of each candidate: the stored one, or a newer one if moved pods have just arrived."""

    def __init__(self, context: PassContext, candidates: Sequence[Candidate]) -> None:
        self._context = context
        self.unstored: dict[str, Patch] = {}
        """The patches that store new cool-downs, by the name of the NodeClaim."""
        for candidate in candidates if context.activity.drains else ():
            if cool_down := self._new_cool_down(candidate):
                body = {"metadata": {"annotations": {COOL_DOWN: encode(cool_down)}}}
                self.unstored[candidate.claim.name] = Patch(
                    NODE_CLAIM, candidate.claim, body, why="its node has received moved pods"
                )

    def protects(self, candidate: Candidate) -> bool:
        """Return whether the node received moved pods within the hour, and has as many workloads as then."""
        if candidate.claim.name in self.unstored:
            return True
        stored = cool_down_of(candidate.claim)
        return (
            stored is not None
            and len(self._workloads(candidate)) >= stored.workloads
            and not self._context.has_come(stored.until)
        )

    def _new_cool_down(self, candidate: Candidate) -> CoolDown | None:
        """Return the cool-down that the node's pods call for, unless its claim already has it.

        This looks at where pods arrive, because kube-scheduler does not send them where a command planned.
        """
        workloads = self._workloads(candidate)
        moved = [
            pod.created
            for drain in self._context.activity.drains
            for pod in workloads
            if pod.created >= drain.began and fingerprint(pod) in drain.fingerprints
        ]
        if not moved:
            return None
        new, stored = (
            CoolDown(VERSION, max(moved) + COOL_DOWN_FOR, len(workloads)),
            cool_down_of(candidate.claim),
        )
        is_newer = stored is None or (new.until, new.workloads) > (stored.until, stored.workloads)
        return new if is_newer else None

    def _workloads(self, candidate: Candidate) -> list[Pod]:
        return [pod for pod in self._context.state.workloads_on(candidate.node) if pod.node and pod.active]
