"""Builds the output of `explain node/NAME`: the node, each daemon's state on it, and what uses its room."""

from collections.abc import Iterable, Iterator

from everynode.controllers.repair.core.cordon import cordon_is_ours
from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.explanation import (
    Explanation,
    Section,
    describe_coverage,
    describe_node,
    pod_state,
    room_section,
)
from everynode.diagnosis.core.faulty_nodes import NodeOrigin
from everynode.diagnosis.core.findings import Report, Verdict
from everynode.diagnosis.core.selection import Selection, check_selection, on_node
from everynode.diagnosis.core.targets import find_node
from everynode.diagnosis.core.wording import quoted
from everynode.model.daemonsets import DAEMONSET
from everynode.model.nodes import Node
from everynode.model.pods import POD
from everynode.placement.unsupported import unsupported_feature

_MAX_PODS = 20


def explain_node(
    context: DiagnosisContext, name: str, namespace: str = "", warnings: Iterable[str] = ()
) -> Explanation:
    """Explain the node with this whole or partial name. A namespace limits which workloads are judged."""
    node = find_node(context.cluster, name)
    report = check_selection(context, Selection(namespaces=(namespace,) if namespace else ()), warnings)
    sections = [Section("The node", list(_facts(context, node))), _daemons(context, report, node)]
    if not context.lacks(POD):
        sections += _pods_and_room(context, node)
    return Explanation(on_node(context, report, node), sections, is_of_node=True)


def _facts(context: DiagnosisContext, node: Node) -> Iterator[str]:
    yield describe_node(node)
    if node.readiness and not node.ready and node.readiness.message:
        yield f"Its Ready condition says: {quoted(node.readiness.message)}"
    if any(origin := NodeOrigin.of(node.labels)):
        yield f"Its labels give {origin}."
    if node.cordoned:
        yield "everynode has cordoned it for a repair." if cordon_is_ours(node) else "It is cordoned."
    if node.deleted is not None:
        yield f"It has been terminating for {context.age(node.deleted)}."


def _daemons(context: DiagnosisContext, report: Report, node: Node) -> Section:
    """Return a table of every DaemonSet's state on the node, with those that are not eligible last."""
    daemons = [each for each in report.workloads if each.kind == DAEMONSET.name]
    rows = [["DAEMONSET", "STATE"]]
    for each in sorted(daemons, key=lambda each: (node.name not in each.coverage_by_node, each.key)):
        daemonset = context.cluster.daemonsets.get(each.key)
        if daemonset is None or each.verdict is Verdict.UNKNOWN:
            rows.append([each.key, "unknown"])
        else:
            rows.append([each.key, describe_coverage(daemonset, each, node)])
    return Section("Its daemons", table=rows, wraps=True) if daemons else Section("Its daemons", ["None."])


def _pods_and_room(context: DiagnosisContext, node: Node) -> Iterator[Section]:
    pods = sorted(context.cluster.node_info(node.name).pods.values(), key=lambda pod: pod.key)
    if unready := [[pod.key, context.age(pod.created), pod_state(pod)] for pod in pods if not pod.ready]:
        rest = [[f"and {len(unready) - _MAX_PODS} more", "", ""]] if len(unready) > _MAX_PODS else []
        rows = [["POD", "AGE", "STATE"], *unready[:_MAX_PODS], *rest]
        yield Section("Its pods that are not Ready", table=rows, wraps=True)
    reasons = ((pod.key, unsupported_feature(pod.requirements, context.cluster, node)) for pod in pods)
    if unsupported := [[key, why] for key, why in reasons if why]:
        yield Section(
            "Its pods that everynode cannot judge", table=[["POD", "WHY"], *unsupported], wraps=True
        )
    if not node.virtual:
        room = context.reservations.of(node)
        yield room_section(
            context, node, (name for hold in (*room.holds, *room.unfit) for name in hold.delta)
        )
