"""Writes a plan's notes: everything in the input that could change the answer and is not applied.

A "plan" is the output of `everynode plan`. In its input, `written` names the objects that came from
manifests, and `replaced` has the objects of the cluster's dump that those took the place of.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from everynode.cache.owners import top_owner
from everynode.cache.store import Store
from everynode.diagnosis.core.wording import count, listing
from everynode.forecast.core.demand import REPLICATED_KINDS, Demand
from everynode.forecast.core.inputs import PlanInput
from everynode.forecast.core.other_kinds import other_kind_notes
from everynode.forecast.core.pools import LaunchOptions
from everynode.model.catalog import Catalog
from everynode.model.daemonsets import DAEMONSET, EXPECT_NODES, DaemonSet
from everynode.model.karpenter import CAPACITY_TYPE, NODE_POOL, NodePool
from everynode.model.node_classes import AUTO_MODE_NODE_CLASS, EC2_NODE_CLASS, NodeClass
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import NODE, ZONE
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import POD
from everynode.model.policies import PRIORITY_CLASS, RUNTIME_CLASS
from everynode.model.records import Key, Object
from everynode.model.replicated import CRONJOB
from everynode.placement.admission import ADMISSION_KINDS, BUILT_IN_PRIORITIES
from everynode.placement.daemon_coverage import keeps_its_pod
from everynode.placement.eligibility import Eligibility, eligibility
from everynode.placement.unsupported import unsupported_feature
from everynode.solver.snapshot import zones_of
from everynode.solver.solution import PoolSummary, Solution

_MOST_NAMED = 10
_OTHER_SCHEDULER = "These workloads name another scheduler, but are planned by the default one's rules"


def _named(keys: Iterable[str]) -> str:
    return listing(sorted(set(keys)), _MOST_NAMED)


def missing_input(given: PlanInput) -> list[str]:
    """Return a note if the dump lacks all its nodes or all its pods. Call this before planning."""
    cluster = given.cluster
    dumped = [each for key, each in cluster.daemonsets.items() if (DAEMONSET, key) not in given.written]
    dumped += [old for old in given.replaced.values() if isinstance(old, DaemonSet)]
    daemons_run = any(each.counts.current_number_scheduled for each in dumped)
    pods_run = any(pod.node and (POD, key) not in given.written for key, pod in cluster.pods.items())
    if not cluster.nodes and (pods_run or daemons_run):
        return ["The dump has running workloads but no nodes, so nothing can be judged. Add nodes to it."]
    if not cluster.pods and daemons_run:
        return ["The dump has running DaemonSets but no pods, so every node looks empty. Add pods to it."]
    return []


def input_notes(given: PlanInput) -> Iterator[str]:
    """Yield notes on the objects that the input lacks or that are not read. Call this before planning."""
    cluster = given.cluster
    yield from given.warnings
    if absent := {pod.node for pod in cluster.pods.values() if pod.node and pod.active} - {*cluster.nodes}:
        yield f"Pods run on {count(len(absent), 'node')} that the input lacks: {_named(absent)}."
    if not cluster.pods and any((NODE, name) not in given.written for name in cluster.nodes):
        yield "The input has nodes but no pods, so the nodes are taken to be empty."
    elif without_pods := [
        key
        for key, each in cluster.daemonsets.items()
        if each.counts.current_number_scheduled and not cluster.owned_by(POD, each)
    ]:
        yield f"The input lacks the pods of {_named(without_pods)}, so it may lack others too."
    yield from _replaced_daemon_notes(given)
    yield from _manifest_notes(given)
    yield from other_kind_notes(given.others)
    for name, pool in sorted(cluster.table(NODE_POOL).items()):
        for fault in filter(None, (budget.fault for budget in pool.budgets)):
            yield f"The budgets of NodePool {name} let no node be disrupted, because {fault}."
    if cronjobs := cluster.table(CRONJOB):
        yield f"CronJobs count only by the Jobs that they have started: {_named(cronjobs)}."


def same_name_notes(given: PlanInput) -> Iterator[str]:
    """Yield a note for each manifest that has a dumped object's name, but is in another namespace."""
    for kind in (DAEMONSET, *REPLICATED_KINDS):
        objects = sorted(given.cluster.table(kind).items())
        dumped = {each.name: key for key, each in objects if (kind, key) not in given.written}
        for key, each in objects:
            if each.name in dumped and (kind, key) in given.written and (kind, key) not in given.replaced:
                advice = "give it a namespace" if each.namespace == "default" else "use that namespace"
                yield f"{kind.name} {key} counts beside {dumped[each.name]}. To replace that, {advice}."


def _replaced_daemon_notes(given: PlanInput) -> Iterator[str]:
    """Yield notes on a DaemonSet manifest that drops expect-nodes, or whose pods a taint would keep out."""
    cluster = given.cluster
    for (_, key), old in given.replaced.items():
        if not isinstance(old, DaemonSet):
            continue
        new = cluster.daemonsets[key]
        if EXPECT_NODES in old.annotations and EXPECT_NODES not in new.annotations:
            yield f"The manifest of {key} lacks its {EXPECT_NODES} annotation, which is taken to be removed."
        if tainted := [
            name
            for name, node in cluster.nodes.items()
            if keeps_its_pod(cluster, old, node) and eligibility(new, node) is not Eligibility.RUN
            if not is_being_removed(node)
        ]:
            yield (
                f"{key} runs on {_named(tainted)} in spite of a taint that it does not tolerate. "
                "If an update deletes its pods there, they do not come back while the taint stays."
            )


def _manifest_notes(given: PlanInput) -> Iterator[str]:
    """Yield notes on manifests whose effect reaches existing nodes and pods only later."""
    cluster = given.cluster
    for (kind, key), old in given.replaced.items():
        is_node_setting = kind in (NODE_POOL, EC2_NODE_CLASS, AUTO_MODE_NODE_CLASS)
        if is_node_setting and _node_settings(old) != _node_settings(cluster.table(kind)[key]):
            yield (
                f"{kind.name} {key} changes. The plan applies that to new nodes only, "
                "but Karpenter may also replace the existing ones."
            )
    policies = [f"{kind.name} {key}" for kind, key in given.written if kind in ADMISSION_KINDS]
    if policies and any(pod.node for pod in cluster.pods.values()):
        yield f"Running pods are taken to keep their size and priority, in spite of {_named(policies)}."


def _node_settings(record: Object) -> tuple[object, ...]:
    if isinstance(record, NodeClass):
        return record.sizing, record.unhonoured
    assert isinstance(record, NodePool)
    return record.requirements, record.node_labels, record.taints, record.startup_taints, record.node_class


def workload_notes(given: PlanInput, demand: Demand) -> Iterator[str]:
    """Yield notes on the parts of the pods to be placed, and of the daemons, that are not applied."""
    cluster, keys = given.cluster, defaultdict[str, list[Key]](list)
    samples = {(pod.requirements, pod.namespace, pod.owner): pod for pod in demand.pods}
    for pod in samples.values():
        for what in _unapplied_for_pods(pod.requirements):
            keys[what].append(top_owner(cluster, pod)[1])
    for key, daemonset in cluster.daemonsets.items():
        for what in _unapplied_for_daemons(cluster, daemonset.template.requirements):
            keys[what].append(key)
    for kind, key in given.written:
        if template := getattr(cluster.table(kind).get(key), "template", None):
            spec = template.spec()
            for what in _missing_classes(cluster, spec.runtime_class_name, spec.priority_class_name):
                keys[what].append(key)
    keys["These Rollouts take their template from another workload, and are not counted"] = (
        demand.without_template
    )
    keys["The input does not show where these workloads' volumes can be used"] = demand.unknown_volumes
    keys[
        "These workloads' running pods ask for more than their templates do, as when a webhook adds a "
        "container. Their new pods are sized from the templates alone"
    ] = demand.enlarged_by_admission
    keys[
        "The new labels of these workloads' pods change what the affinity or spread rules of running pods "
        "select. Whether every pod still has a node is not checked"
    ] = demand.relabelled
    for what, named in sorted(keys.items()):
        if named:
            yield f"{what}: {_named(named)}."
    if demand.ownerless:
        yield (
            f"The input has pods of {_named(demand.ownerless)}, but not their DaemonSets, "
            "so new nodes are sized without them."
        )
    if cluster.daemonsets and (virtual := [node.name for node in cluster.nodes.values() if node.virtual]):
        nodes = _named(virtual)
        yield f"Fargate and virtual nodes can run no daemon, so nothing is held or launched for {nodes}."


def _unapplied_for_pods(pod: PodRequirements) -> Iterator[str]:
    soft_spread = any(each.when_unsatisfiable == "ScheduleAnyway" for each in pod.spread)
    if soft_spread or pod.preferred_nodes or pod.pod_affinity.preferred or pod.pod_anti_affinity.preferred:
        yield "Preferred affinity and ScheduleAnyway spread are ignored, but Karpenter may add nodes for them"
    if pod.gates:
        yield "Scheduling gates are taken to be removed"
    if pod.scheduler_name != "default-scheduler":
        yield _OTHER_SCHEDULER


def _unapplied_for_daemons(cluster: Store, daemon: PodRequirements) -> Iterator[str]:
    if why := unsupported_feature(daemon, cluster):
        yield f"Room is reserved for these daemons, but they may still be unable to run, because {why}"
    if daemon.scheduler_name != "default-scheduler":
        yield _OTHER_SCHEDULER
    if daemon.gates:
        yield "No room is reserved for daemons that have scheduling gates"
    if daemon.pod_affinity.required or daemon.pod_anti_affinity.required or daemon.spread:
        yield "These daemons are counted on every node that they select, whatever their affinity or spread"


def _missing_classes(cluster: Store, runtime: str, priority: str) -> Iterator[str]:
    refused = "Unless the cluster has it, these workloads can make no pods"
    if runtime and runtime not in cluster.table(RUNTIME_CLASS):
        yield f"RuntimeClass {runtime} is not in the input, so it is not applied. {refused}"
    if priority and priority not in (*BUILT_IN_PRIORITIES, *cluster.table(PRIORITY_CLASS)):
        yield f"PriorityClass {priority} is not in the input, so it is taken as priority 0. {refused}"


def coverage_notes(
    given: PlanInput, nodes: Mapping[Key, Sequence[str]], pools: Mapping[str, PoolSummary], solution: Solution
) -> Iterator[str]:
    """Yield notes on pools that can launch nothing, and on daemons that select nothing.

    `nodes` has the existing nodes that each daemon selects.
    """
    for name, pool in pools.items():
        # An assumed pool that has no offerings at all is no fault of the input.
        if pool.problem and (pool.daemons or name in given.cluster.table(NODE_POOL)):
            yield f"NodePool {name} can launch no node: {pool.problem}."
    on_new_nodes = {key for pool in pools.values() for key in pool.daemons}
    if nowhere := [key for key, selected in nodes.items() if not selected and key not in on_new_nodes]:
        yield f"These DaemonSets match no node, existing or new, so they are not counted: {_named(nowhere)}."
    not_on_new = [key for key, selected in nodes.items() if selected and key not in on_new_nodes]
    if not_on_new and solution.launches:
        yield f"These DaemonSets match no new node, so none reserves room for them: {_named(not_on_new)}."


def catalog_notes(catalog: Catalog, options: LaunchOptions) -> list[str]:
    """Return where the prices come from, and what was assumed about each pool's instance types."""
    return [f"Instance types and prices are from {catalog.source}.", *options.notes]


def launch_notes(
    cluster: Store, catalog: Catalog, options: LaunchOptions, solution: Solution
) -> Iterator[str]:
    """Yield what was assumed about the nodes to launch. There is nothing to say if none is needed."""
    offerings = [launch.offering for launch in solution.launches]
    if not offerings and not solution.unplaced:
        return
    yield from catalog_notes(catalog, options)
    if unpriced := {each.type.name for each in offerings if not each.type.priced}:
        yield f"The costs leave out {_named(unpriced)}, for lack of a price. Give prices with --prices."
    if corrected := {each.type.name for each in offerings if each.allocatable != each.type.allocatable}:
        yield f"The allocatable of {listing(sorted(corrected))} follows the pools' nodes, not the catalog."
    guessing = {
        each.pool.name
        for each in offerings
        if each.zone in options.zones
        and ZONE not in (*each.type.labels, *each.pool.node_labels)
        and all((rule.key, rule.operator) != (ZONE, "In") for rule in each.pool.requirements)
    }
    if guessing and not zones_of(cluster.nodes.values()):
        zones = ", ".join(options.zones)
        yield f"Nothing names the zones of NodePool {_named(guessing)}, so these are assumed: {zones}."
    spot = [each for each in offerings if each.labels.get(CAPACITY_TYPE) == "spot"]
    if any(CAPACITY_TYPE not in each.type.labels for each in spot):
        yield "The catalog has no spot prices, so spot nodes are priced like any other."
    if offerings and not cluster.daemonsets:
        yield "The input has no DaemonSet, so new nodes are sized without daemons."
