"""Describes the nodes that ought to run a daemon, but that its template or their taints rule out.

A DaemonSet "covers" the nodes that its template admits. A "fall" is a change to the template after which it
covers fewer of today's nodes. A "near miss" is a toleration that was probably meant for a taint, but differs
in its value, its effect, or its key's prefix or letter case. The `everynode.io/expect-nodes` annotation is a
label selector for the nodes that must run the daemon.
"""

import json
from collections.abc import Collection, Iterable

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.eligibility_reasons import taint_miss, why_not_eligible
from everynode.diagnosis.core.findings import Problem
from everynode.diagnosis.core.wording import count, listing, natural_order, quoted
from everynode.model.causes import Cause
from everynode.model.daemonsets import EXPECT_NODES, DaemonSet
from everynode.model.node_removal import REMOVAL_TAINTS
from everynode.model.nodes import Node
from everynode.model.taints import Taint
from everynode.placement.daemon_coverage import CoverageFall, near_miss, permanent_barring_taints
from everynode.placement.daemons import rollback_command

_MOST_TAINTS = 3


def toleration_for(taint: Taint) -> str:
    """Return a toleration of the taint, as YAML to paste into a template."""
    plain = taint.key.replace("/", "").replace(".", "").replace("-", "").replace("_", "").isalnum()
    key = taint.key if plain and taint.key[0].isalpha() else json.dumps(taint.key)
    return f"{{key: {key}, operator: Exists, effect: {taint.effect}}}"


def _suggest_tolerations(taints: Collection[Taint]) -> str:
    """Return a sentence with the tolerations for these taints, ready to paste into a template."""
    verb = "This toleration matches" if len(taints) == 1 else "These tolerations match"
    return f"{verb}: {', '.join(map(toleration_for, taints))}."


def _reasons(context: DiagnosisContext, daemonset: DaemonSet, node: Node) -> str:
    """Return why the template rules the node out. A real node is judged as if it had finished starting."""
    return "; and ".join(
        why_not_eligible(daemonset, node if node.virtual else context.reservations.as_initialized(node))
    )


def barred_by_taint(context: DiagnosisContext, daemonset: DaemonSet, node: Node) -> Problem:
    """Return the problem of a node that a taint keeps the daemon off, probably by mistake.

    Either a toleration nearly matches the taint, or it is a drain's taint and the node still runs workloads.
    """
    taints = permanent_barring_taints(context.reservations, daemonset, node)
    evidence = ["The DaemonSet selects the node, but does not count it, so its status shows nothing."]
    if all(taint.key in REMOVAL_TAINTS for taint in taints):
        workloads = sum(pod.is_workload for pod in context.cluster.node_info(node.name).pods.values())
        summary = "A node that is being drained still runs workloads, and its taint keeps the daemon off."
        advice = "Tolerate the taint, so that the daemon runs until the node is gone."
        evidence.append(f"The node is Ready, and runs {count(workloads, 'workload pod')}.")
    else:
        summary = "A taint keeps the daemon off the node, and one of its tolerations nearly matches it."
        advice = "Correct the toleration, or exclude the node with node affinity if that is the intent."
    misses = "; and ".join(taint_miss(daemonset, taint) for taint in taints)
    detail = f"On {node.name}, {misses}."
    return Problem(
        Cause.BARRED_BY_TAINT,
        summary,
        detail,
        advice,
        _suggest_tolerations(taints),
        tuple(evidence),
        fatal=False,
    )


def expected_but_excluded(
    context: DiagnosisContext, daemonset: DaemonSet, node: Node, fall: CoverageFall | None
) -> Problem:
    """Return the problem of a node that the expect-nodes annotation demands and the template rules out."""
    taints = permanent_barring_taints(context.reservations, daemonset, node)
    step, commands = _suggest_tolerations(taints) if taints else "", []
    if fall is not None and node.name in fall.before:
        step = f"Revision {fall.previous.number} covered this node. {step}".strip()
        commands.append(rollback_command(daemonset, fall.previous.number))
    return Problem(
        Cause.EXPECTED_BUT_EXCLUDED,
        f"The DaemonSet's template rules out a node that its {EXPECT_NODES} annotation demands.",
        f"On {node.name}, {_reasons(context, daemonset, node)}.",
        "Change the template so that it admits the node, or narrow the annotation.",
        step,
        evidence=(f'The node matches "{quoted(daemonset.annotations[EXPECT_NODES])}".',),
        commands=tuple(commands),
    )


def unreadable_expectation(error: ValueError) -> Problem:
    """Return the problem of an expect-nodes annotation that is not a label selector."""
    return Problem(
        Cause.UNKNOWN,
        f"The DaemonSet's coverage cannot be judged, because its {EXPECT_NODES} annotation is invalid.",
        f"{quoted(str(error))}.",
        "Correct the annotation. It has the syntax of `kubectl get nodes -l`.",
    )


def coverage_lost(context: DiagnosisContext, daemonset: DaemonSet, fall: CoverageFall) -> Problem:
    """Return the problem of a DaemonSet that a recent change has taken off every node."""
    names = sorted(fall.before, key=natural_order)
    when = "just now" if fall.at is None else f"{context.age(fall.at)} ago"
    return Problem(
        Cause.COVERAGE_LOST,
        "A change to the DaemonSet's template took it off every node.",
        f"It covered {count(len(names), 'node')} before, and covers none now. "
        f"On {names[0]}, {_reasons(context, daemonset, context.cluster.nodes[names[0]])}.",
        "Roll the change back. If you meant to switch the daemon off, this becomes a note after an hour.",
        evidence=(f"The template changed {when}. Revision {fall.previous.number} covers {listing(names)}.",),
        commands=(rollback_command(daemonset, fall.previous.number),),
    )


def coverage_fall_note(context: DiagnosisContext, daemonset: DaemonSet, fall: CoverageFall) -> str:
    """Return the note for a DaemonSet that covers fewer nodes than an earlier revision would."""
    lost = sorted(fall.before - fall.after, key=natural_order)
    return (
        f"DaemonSet {daemonset.key} covers {count(len(fall.after), 'node')}, where its revision "
        f"{fall.previous.number} covered {len(fall.before):,}. It lost {listing(lost)}. "
        f"On {lost[0]}, {_reasons(context, daemonset, context.cluster.nodes[lost[0]])}."
    )


def _nodes_by_taint(
    context: DiagnosisContext, daemonset: DaemonSet, names: Iterable[str]
) -> list[tuple[Taint, list[str]]]:
    """Return each barring taint with its nodes: near misses first, and then the most common."""
    barred: dict[Taint, list[str]] = {}
    for name in sorted(names, key=natural_order):
        for taint in permanent_barring_taints(context.reservations, daemonset, context.cluster.nodes[name]):
            barred.setdefault(Taint(taint.key, taint.value, taint.effect), []).append(name)
    return sorted(barred.items(), key=lambda item: (not near_miss(daemonset, item[0]), -len(item[1])))


def barred_note(context: DiagnosisContext, daemonset: DaemonSet, names: Collection[str]) -> str:
    """Return the note that names the selected nodes that taints keep the DaemonSet off."""
    by_taint = _nodes_by_taint(context, daemonset, names)
    places = listing([f"{taint} ({listing(nodes, 2)})" for taint, nodes in by_taint], _MOST_TAINTS)
    return (
        f"Taints keep DaemonSet {daemonset.key} off {count(len(names), 'node')} that it selects: {places}. "
        f"To run it there, add {toleration_for(by_taint[0][0])} to its tolerations."
    )


def tainted_out(context: DiagnosisContext, daemonset: DaemonSet, names: Collection[str]) -> Problem:
    """Return the problem of a DaemonSet that taints keep off every node that it selects."""
    (first, nodes), *others = _nodes_by_taint(context, daemonset, names)[:_MOST_TAINTS]
    return Problem(
        Cause.MATCHES_NO_NODE,
        "The DaemonSet runs nowhere: taints keep it off every node that it selects.",
        f"It selects {count(len(names), 'node')}, and {taint_miss(daemonset, first)}.",
        "Tolerate the taint, or delete the DaemonSet if it is not meant to run.",
        _suggest_tolerations([first]),
        (
            f"That taint is on {listing(nodes)}.",
            *(f"On {listing(more)}, {taint_miss(daemonset, taint)}." for taint, more in others),
        ),
    )
