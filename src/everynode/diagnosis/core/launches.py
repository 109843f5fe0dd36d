"""Describes nodes that an autoscaler launched too small, because it counted less than their daemons need."""

from dataclasses import replace

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Moment, Problem, Shortage
from everynode.diagnosis.core.shortages import describe_shortages, shortages_of
from everynode.diagnosis.core.timeline import joining
from everynode.diagnosis.core.wording import amounts, count
from everynode.model.causes import Cause
from everynode.model.daemonsets import DaemonSet
from everynode.model.karpenter import NodeClaim
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, minus, shortfall, total
from everynode.placement.filters import filter_node
from everynode.placement.node_shortfall import NodeShortfall, requests_of
from everynode.placement.undersized_launch import LaunchOverhead, claim_of, is_within_claim, launch_overhead

_SUMMARY = "The autoscaler launched a node that is too small for its daemons and the pods it was meant for."
_ADVICE = (
    "Let the autoscaler see every daemon at its real size: declare on the NodePool each label that daemons "
    "select on, write injected or defaulted requests into their templates, and correct its estimate of "
    "allocatable. Until then, exclude this instance type."
)


def undersized_for_daemon(context: DiagnosisContext, claim: NodeClaim, shortage: NodeShortfall) -> Problem:
    """Return the problem of a daemon that does not fit on a node whose NodeClaim miscounted."""
    node, shortages = shortage.node, shortages_of(shortage)
    overhead = launch_overhead(context.reservations, claim, node)
    detail = f"It {describe_shortages(shortages)}."
    return _problem(claim, node, overhead, requests_of(shortage.workloads), shortages, detail)


def undersized_for_pod(context: DiagnosisContext, pod: Pod) -> list[tuple[Node, Problem]]:
    """Return the idle nodes that were launched for a pending pod, which would fit but for their daemons."""
    found = []
    wants = pod.requirements.requests
    for claim, node in context.idle_launches:
        if claim.created < pod.created or not claim.requests or not is_within_claim(wants, claim):
            continue
        overhead = launch_overhead(context.reservations, claim, node)
        need = overhead.requests
        short = shortfall(wants, minus(node.allocatable, need))
        if short and not filter_node(pod.requirements, context.reservations.as_initialized(node)):
            shortages = tuple(
                Shortage(name, wants[name], node.allocatable.get(name, 0), need.get(name, 0), 0)
                for name in sorted(short)
            )
            detail = f"Pod {pod.name} {describe_shortages(shortages)}."
            found.append((node, _problem(claim, node, overhead, wants, shortages, detail)))
    return found


def undersized_beside(context: DiagnosisContext, daemonset: DaemonSet) -> dict[str, Problem]:
    """Return, by node, the undersized launches for Job pods and bare pods that this DaemonSet reports.

    Such pods get no assessment of their own, so the finding goes under the node's largest daemon.
    """
    found = {}
    for pod in context.pending_standalone_pods if context.idle_launches else ():
        for node, problem in undersized_for_pod(context, pod):
            claim = claim_of(context.cluster, node)
            assert claim is not None
            sizes = [
                (
                    [daemon.requirements.requests.get(each.resource, 0) for each in problem.shortages],
                    daemon.key,
                )
                for daemon in launch_overhead(context.reservations, claim, node).daemons
            ]
            if node.ready and sizes and max(sizes)[1] == daemonset.key:
                proof = f"Pod {pod.key} waits; this is the largest daemon in its way."
                found[node.name] = replace(problem, evidence=(*problem.evidence, proof), fatal=False)
    return found


def _problem(
    claim: NodeClaim,
    node: Node,
    overhead: LaunchOverhead,
    workloads: Resources,
    shortages: tuple[Shortage, ...],
    detail: str,
) -> Problem:
    """Return a problem that compares the NodeClaim's requests and allocatable with the real ones."""
    scarce, need = [each.resource for each in shortages], overhead.requests
    expected = amounts(claim.allocatable, scarce) if claim.allocatable else "not recorded"
    daemons = count(len(overhead.daemons), "daemon")
    static = f" and {count(len(overhead.static_pods), 'static pod')}" if overhead.static_pods else ""
    evidence = (
        f"NodeClaim {claim.name}: requests {amounts(claim.requests, scarce)}, allocatable {expected}.",
        f"Real figures: requests {amounts(total((need, workloads)), scarce)}, allocatable "
        f"{amounts(node.allocatable, scarce)}.",
        f"Of those requests, {amounts(need, scarce)} is for {daemons}{static}.",
    )
    moments = sorted((Moment(claim.created, "node", f"NodeClaim {claim.name} was created"), joining(node)))
    return Problem(
        Cause.UNDERSIZED_AT_LAUNCH, _SUMMARY, detail, _ADVICE, "", evidence, shortages, tuple(moments)
    )
