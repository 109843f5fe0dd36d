"""Describes why a node has no room for a daemon. `placement.room_causes` decides the cause.

A `RoomCause` carries that cause and its evidence. Its `shortage` says what the node lacks. There, `hold` is
the room that this daemon's pod needs, and `ahead` is the room of other missing daemons that rank before it.
`filled` is when the node ran out of room for the daemon, and `change` is when the DaemonSet was created, grew
or came to select the node. `order` says whether the daemon or the workloads came first. `claim` is set if the
node's NodeClaim shows that it was launched too small.
"""

from collections.abc import Iterable
from dataclasses import replace

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Problem
from everynode.diagnosis.core.launches import undersized_for_daemon
from everynode.diagnosis.core.shortages import describe_shortages, shortages_of
from everynode.diagnosis.core.timeline import describe_change, describe_growth, timeline
from everynode.diagnosis.core.wording import amounts, listing
from everynode.model.causes import Cause
from everynode.model.pods import Pod
from everynode.model.quantities import shortfall, total
from everynode.model.times import format_duration
from everynode.placement.arrival_order import ArrivalOrder, OrderEvidence
from everynode.placement.node_shortfall import NodeShortfall, requests_of
from everynode.placement.room_causes import RoomCause, fixed_requests

_CRITICAL_CLASS = (
    "Some clusters allow system-node-critical only in a namespace with a ResourceQuota scoped to it."
)
_MAKE_ROOM = "Move workloads off these nodes. A new node alone is no fix."
_READ_NODE_HISTORY = (
    "The node's history would tell: dump it with --show-managed-fields, or read the audit log."
)
_WHAT_WOULD_DECIDE = {
    OrderEvidence.SAME_SECOND: "The API server's audit log has finer times.",
    OrderEvidence.MAY_HAVE_GROWN: "Its ControllerRevisions would tell: include them.",
    OrderEvidence.LABEL_MAY_BE_LATE: _READ_NODE_HISTORY,
    OrderEvidence.TAINT_MAY_BE_LIFTED: _READ_NODE_HISTORY,
}


def no_room(context: DiagnosisContext, room: RoomCause) -> Problem:
    """Return the problem of a daemon that does not fit, with the figures that prove its cause."""
    shortage = room.shortage
    if room.cause is Cause.PORT_CLASH:
        return _port_clash(shortage)
    if room.claim is not None:
        return undersized_for_daemon(context, room.claim, shortage)
    shortages = shortages_of(shortage)
    detail = f"It {describe_shortages(shortages)}."
    if room.cause is Cause.NODE_TOO_SMALL:
        return replace(_too_small(context, shortage), detail=detail, shortages=shortages)
    if room.order is None:
        problem = outranked_by(room.preemptors, shortage.hold.requirements.priority)
    else:
        problem = _by_order(room, room.order)
    evidence = (*problem.evidence, *_other_claims(shortage))
    return replace(problem, detail=detail, evidence=evidence, shortages=shortages, timeline=timeline(room))


def _other_claims(shortage: NodeShortfall) -> list[str]:
    """Describe the room that static pods use, and the room that is reserved for other missing daemons."""
    claims = [
        f"{each.daemon.key} is missing too and ranks first, so {amounts(each.delta, scarce)} counts as taken."
        for each in shortage.ahead
        if (scarce := each.delta.keys() & shortage.short.keys())
    ]
    static = [pod for pod in shortage.static_pods if pod.requirements.requests.keys() & shortage.short.keys()]
    if static:
        used = amounts(requests_of(static), shortage.short)
        claims.append(f"Static pods have {used}: {listing([pod.key for pod in static])}.")
    return claims


def _port_clash(shortage: NodeShortfall) -> Problem:
    holders = [f"Host port {port} is held by {_with_owner(pod)}." for port, pod in shortage.port_holders()]
    holders += [
        f"Host port {port} is due to {hold.daemon.key}, which ranks first."
        for port, hold in shortage.ports_reserved()
    ]
    implied = "It uses hostNetwork, so each of its container ports is a host port."
    return Problem(
        Cause.PORT_CLASH,
        "Another pod holds a host port that the daemon needs.",
        holders[0],
        "Give one of the two another port, or keep them on different nodes.",
        evidence=(*holders[1:], *([implied] if shortage.hold.requirements.host_network else [])),
    )


def _with_owner(pod: Pod) -> str:
    if pod.is_static:
        return f"static pod {pod.key}"
    return f"pod {pod.key}" + (f" of {pod.owner.kind} {pod.owner.name}" if pod.owner else "")


def _too_small(context: DiagnosisContext, shortage: NodeShortfall) -> Problem:
    """Return the problem of a node that cannot hold its daemons even without workloads."""
    sizes = fixed_requests(context.reservations, shortage)
    need, allocatable = total(sizes.values()), shortage.node.allocatable
    scarce = sorted(shortfall(need, allocatable).keys() & shortage.short.keys())
    largest = sorted(
        (key for key in sizes if sizes[key].keys() & set(scarce)),
        key=lambda key: (-sizes[key].get(scarce[0], 0), key),
    )
    shares = listing([f"{key} ({amounts(sizes[key], scarce)})" for key in largest], 5)
    return Problem(
        Cause.NODE_TOO_SMALL,
        "The node is too small for its daemons, even with no workload on it.",
        "",
        "Use larger nodes, lower the daemons' requests, or keep a daemon off these nodes with node affinity.",
        evidence=(
            f"Its daemons and static pods need {amounts(need, scarce)}; "
            f"its allocatable is {amounts(allocatable, scarce)}.",
            f"They are {shares}.",
        ),
    )


def outranked_by(pods: Iterable[Pod], priority: int) -> Problem:
    """Return the problem of a daemon of the given priority whose room went to pods that may preempt it."""
    names = [
        f"{pod.key} ({pod.requirements.priority_class or 'priority'} {pod.requirements.priority})"
        for pod in sorted(pods, key=lambda pod: -pod.requirements.priority)
    ]
    return Problem(
        Cause.OUTRANKED,
        "Pods of higher priority have the daemon's room.",
        "",
        "Give the daemon a PriorityClass at least as high as theirs: no guard can hold room against a pod "
        f"that may preempt it. {_CRITICAL_CLASS}",
        evidence=(f"Its priority is {priority}, below that of {listing(names)}.",),
    )


def _by_order(room: RoomCause, order: ArrivalOrder) -> Problem:
    """Return the problem for a cause that depends on what came to the node first."""
    advice = _MAKE_ROOM
    if order.cause is Cause.ROOM_TAKEN:
        summary = "Workloads were bound after the daemon was due on the node, and took its room."
        advice = (
            "Move workloads off these nodes, and run everynode's guard so that the room is held next time."
        )
    elif order.evidence is OrderEvidence.DAEMONS_CAME_LATER:
        summary = "Other daemons or static pods were added to the node, and took the last of its room."
    elif order.cause is Cause.ADDED_LATER:
        summary = "The node was already full when the daemon appeared, grew or became eligible."
    else:
        summary = "The node has no room for the daemon, and the evidence does not say who came first."
        advice = f"{_MAKE_ROOM} {_WHAT_WOULD_DECIDE[order.evidence]}"
    return Problem(order.cause, summary, "", advice, evidence=(_proof_of_order(room, order),))


def _proof_of_order(room: RoomCause, order: ArrivalOrder) -> str:
    """Return a sentence with the evidence for whether the daemon or the workloads came first."""
    shortage, pod = room.shortage, room.shortage.hold.pod
    lag = format_duration(pod.created - room.filled) if pod else ""
    late = f"Its pod was created {lag} after the node had filled"
    replaced = "or when a pending pod is replaced"
    match order.evidence:
        case OrderEvidence.FILLED_FIRST:
            lead = format_duration(room.change.at - room.filled)
            return f"The node had been full for {lead} when the DaemonSet {describe_change(room)}."
        case OrderEvidence.SAME_SECOND:
            return f"The node filled in the very second in which the DaemonSet {describe_change(room)}."
        case OrderEvidence.LABEL_WRITTEN_LATE:
            return f"{late}, just after the node's label {order.labels[0]} was written."
        case OrderEvidence.LABEL_MAY_BE_LATE:
            return f"{late}, as happens when a node gets the label {listing(order.labels)} late, {replaced}."
        case OrderEvidence.TAINT_MAY_BE_LIFTED:
            return (
                f"{late}, as happens when a node loses a taint that did not stop its workloads, {replaced}."
            )
        case OrderEvidence.GREW:
            growth = describe_growth(order.old_requests or {}, shortage.hold.requirements.requests, shortage)
            return f"{late}, by an update in which it {growth}."
        case OrderEvidence.MAY_HAVE_GROWN:
            return f"{late}, and its template has changed, perhaps to a larger one."
        case OrderEvidence.DAEMONS_CAME_LATER:
            later = [p.key for p in shortage.occupants if not p.is_workload and p.arrived >= room.filled]
            return f"There was room for it until {listing(later) or 'they'} arrived."
        case OrderEvidence.WORKLOADS_CAME_LATER:
            left = {each.resource: each.workloads - each.short_by for each in shortages_of(shortage)}
            fixed = "daemons and static pods" if shortage.static_pods else "daemons"
            return (
                f"Its {fixed} leave {amounts(left, left)} "
                f"for workloads, which have {amounts(requests_of(shortage.workloads), left)}."
            )
