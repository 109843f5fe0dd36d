"""Chooses the pods that one pass creates and deletes, within `maxUnavailable` and `maxSurge`.

A pass is one reconcile of a DaemonSet by everynode's own DaemonSet controller, and `NodeStates` has already
worked out what each node needs. The "budget" is those two limits. To release a pod is to remove its owner
reference, because its labels no longer match.
"""

from collections.abc import Iterator
from itertools import chain, islice

from everynode.controllers.daemonset.core.node_states import NodeStates
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.pods import POD, Pod
from everynode.reconcile.actions import Delete, EventSpec, Patch
from everynode.reconcile.controller_ref import release
from everynode.reconcile.pod_control import delete_pod

MOST_PER_PASS = 250
"""The most creates, or deletes, in one pass. The stock controller calls this `BurstReplicas`."""


def nodes_to_fill(daemonset: DaemonSet, states: NodeStates) -> list[str]:
    """Return the nodes to create a pod on: those without one, then as many as `maxSurge` allows."""
    surge, _ = daemonset.update_budgets(states.counts.desired_number_scheduled)
    surging = islice(states.to_update, max(0, surge - states.spent))
    return list(islice(chain(states.to_create, surging), MOST_PER_PASS))


def removals(daemonset: DaemonSet, states: NodeStates) -> list[tuple[str, Delete | Patch]]:
    """Return the deletes and releases to send, each with the name of its node."""
    return list(
        islice(chain(_cleanups(daemonset, states), _update_deletions(daemonset, states)), MOST_PER_PASS)
    )


def _cleanups(daemonset: DaemonSet, states: NodeStates) -> Iterator[tuple[str, Delete | Patch]]:
    """Yield the deletes and releases that do not count against the update's budget."""
    for node in states.to_clean_up:
        needs = states.needs[node]
        for pod in needs.to_release:
            yield node, release(daemonset, POD, pod)
        for pod, why in needs.removals:
            yield node, delete_pod(DAEMONSET, daemonset, pod, why)
        for pod in needs.finished:
            yield (
                node,
                delete_pod(
                    DAEMONSET, daemonset, pod, f"it has {pod.phase}", _replacement_event(daemonset, pod)
                ),
            )


def _replacement_event(daemonset: DaemonSet, pod: Pod) -> EventSpec:
    cause = f" ({pod.reason})" if pod.reason else ""
    message = f"Replacing pod {pod.name} on node {pod.target}: it has {pod.phase}{cause}"
    return EventSpec(DAEMONSET, daemonset, f"{pod.phase}DaemonPod", message, warning=pod.phase == "Failed")


def _update_deletions(daemonset: DaemonSet, states: NodeStates) -> Iterator[tuple[str, Delete]]:
    """Yield the deletes of outdated pods that the update's budget allows."""
    desired = states.counts.desired_number_scheduled
    nodes: Iterator[str]
    if daemonset.surges:
        nodes = islice(states.to_retire, max(0, states.serving - desired))
    else:
        _, unavailable = daemonset.update_budgets(desired)
        left = unavailable - states.spent
        # An old pod that is Ready but not yet available may be serving, so delete such pods no faster than
        # available ones. Their nodes already count as unavailable, so add them back to the budget.
        nodes = chain(
            islice(states.to_update_first, max(0, left + len(states.to_update_first))),
            islice(chain(states.to_update, states.to_retire), max(0, left)),
        )
    for node in nodes:
        if (pod := states.needs[node].outdated) is not None:
            yield node, delete_pod(DAEMONSET, daemonset, pod, "it is outdated")
