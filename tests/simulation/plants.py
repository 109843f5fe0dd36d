"""Bugs to plant in the real code. An invariant that no bug can break proves nothing."""

from dataclasses import replace

from everynode.cache.assumed_pods import AssumedPods
from everynode.controllers.daemonset.core import node_states
from everynode.controllers.daemonset.core import planner as daemonset_planner
from everynode.controllers.provisioner.core import draining, solver_input
from everynode.controllers.provisioner.core.disruption.candidates import CandidateRules
from everynode.controllers.repair.core import cordon, planner
from everynode.controllers.replicaset.core import planner as replicaset
from everynode.controllers.scheduler.core.scheduler import Scheduler
from everynode.controllers.status.core import verdicts
from everynode.model.pods import POD
from everynode.placement import daemon_reservation, evictability
from everynode.reconcile import daemon_nodes
from everynode.reconcile.actions import Delete
from everynode.reconcile.expectations import Expectations
from tests.simulation.schedules import Focus, Way

_STARVING = ("add_daemon",)
PLANTED = {}
"""For each bug: the way to run in which it shows, the start of the complaint, and the `Focus`."""


def planted(way, complaint, *habits, **focus):
    def register(plant):
        PLANTED[plant] = way, complaint, Focus(habits, **focus)
        return plant

    return register


@planted(Way.IN_PLACE, "over-commit")
def expire_reservations_at_once(patch):
    assume = AssumedPods.assume
    patch.setattr(AssumedPods, "assume", lambda ledger, pod, node, expires: assume(ledger, pod, node, 0))
    patch.setattr(
        AssumedPods, "confirm", lambda ledger, key, old, new: [ledger._drop(k) for k in [*ledger._entries]]
    )


def hold_only_for_pods_that_exist(patch):
    hold_for = daemon_reservation._hold_for
    patch.setattr(
        daemon_reservation, "_hold_for", lambda *of: hold if (hold := hold_for(*of)) and hold.pod else None
    )


@planted(Way.IN_PLACE, "room")
def schedule_around_existing_daemon_pods_only(patch):
    hold_only_for_pods_that_exist(patch)


@planted(Way.IN_PLACE, "daemon availability", "update_daemon")
def forget_the_nodes_already_down(patch):
    assess = node_states.assess
    patch.setattr(node_states, "assess", lambda *of: assess(*of)._replace(spends=False))


@planted(Way.IN_PLACE, "daemon surge", "update_daemon")
def surge_everywhere(patch):
    def fill(daemonset, nodes):
        return [*nodes.to_create, *(nodes.to_update if daemonset.surges else ())]

    patch.setattr(daemonset_planner, "nodes_to_fill", fill)


@planted(Way.IN_PLACE, "duplicate", "add_daemon", "add_node", "update_daemon")
def take_a_timeout_for_a_failure(patch):
    settle = Expectations._record_result

    def hasty(expected, pending, result, now):
        expected._end(pending, seen=False) if result.name == "UNKNOWN" else settle(
            expected, pending, result, now
        )

    patch.setattr(Expectations, "_record_result", hasty)


@planted(Way.IN_PLACE, "false daemon success", "update_daemon")
def count_old_pods_as_updated(patch):
    counts = daemon_nodes._counts

    def flattering(*of):
        true = counts(*of)
        return true._replace(updated_number_scheduled=true.current_number_scheduled)

    patch.setattr(daemon_nodes, "_counts", flattering)


@planted(Way.BESIDE, "false success", "edit_web", faults=(), backlog=0)
def leave_stale_verdicts(patch):
    patch.setattr(verdicts, "names_another_set", lambda rollout: False)


@planted(Way.IN_PLACE, "budget", *_STARVING)
def delete_instead_of_evicting(patch):
    class Deletion:
        def __new__(cls, pod, **told):
            return Delete(POD, pod, **told)

    patch.setattr(evictability.Budgets, "charged_for", lambda *_: ())
    patch.setattr(planner, "Evict", Deletion)


@planted(Way.IN_PLACE, "eviction", *_STARVING, faults=())
def overlook_do_not_disrupt(patch):
    patch.setattr(evictability, "is_protected", lambda pod, now: False)


@planted(Way.IN_PLACE, "cordon", *_STARVING)
def repair_every_node_at_once(patch):
    patch.setattr(planner.RepairPlanner, "_has_free_slot", lambda *_: True)


@planted(Way.IN_PLACE, "left held", *_STARVING)
def never_uncordon(patch):
    release = cordon.release
    patch.setattr(planner, "release", lambda *what, keep_cordon: release(*what, keep_cordon=True))


@planted(Way.IN_PLACE, "left waiting", "lose_pod", "add_node")
def miss_that_room_came_free(patch):
    patch.setattr(Scheduler, "_on_room", lambda *_: None)


@planted(Way.IN_PLACE, "coverage", "add_node")
def miss_new_nodes(patch):
    patch.setattr(
        node_states.NodeStates, "touch", lambda self, node: node in self.needs and self._changed.add(node)
    )


@planted(Way.IN_PLACE, "settling")
def write_an_unchanged_status(patch):
    changes = replicaset.condition_changes
    absent = {"type": "Absent", "$patch": "delete"}
    patch.setattr(replicaset, "condition_changes", lambda *of: changes(*of) or [absent])


@planted(Way.PROVISIONING, "limit", "scale_batch", "preempt")
def launch_as_if_the_pool_were_empty(patch):
    take = solver_input.take_snapshot
    patch.setattr(solver_input, "take_snapshot", lambda *of, **more: replace(take(*of, **more), usage={}))


@planted(Way.PROVISIONING, "drain", "remove_node")
def terminate_without_draining(patch):
    patch.setattr(draining, "_must_leave", lambda *_: False)


@planted(Way.PROVISIONING, "leak", "scale_batch")
def keep_empty_nodes(patch):
    patch.setattr(CandidateRules, "_empty", lambda *_: "")
