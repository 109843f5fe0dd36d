"""Works out which pods some manifests would remove from a cluster, and which pods would need a node.

This is the first step of `everynode plan`. The `cluster` is a dump of objects with the manifests laid over
it. An `Address` is an object's kind and key. Pods stay where they are unless a manifest lowers the replicas
or changes something that affects scheduling. Each replica that is then lacking becomes a made-up pending pod.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from everynode.cache.owners import top_owner
from everynode.cache.store import Store
from everynode.errors import CannotRun
from everynode.model.daemonsets import DAEMONSET, EXPECT_NODES, DaemonSet
from everynode.model.deployments import DEPLOYMENT, REPLICASET, TEMPLATE_HASH
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import POD, Pod
from everynode.model.quantities import shortfall
from everynode.model.records import Key, Kind, Object, Owner
from everynode.model.replicated import ARGO_ROLLOUT, JOB, STATEFULSET, WRITTEN_POD, Replicated, WrittenPod
from everynode.model.templates import Template
from everynode.model.volumes import VOLUME, VOLUME_CLAIM
from everynode.model.workloads import Workload
from everynode.placement.admission import admitted_requirements
from everynode.placement.volumes import Mounts

MOST_PODS = 500_000
REPLICATED_KINDS: tuple[Kind[Any], ...] = (DEPLOYMENT, REPLICASET, STATEFULSET, JOB, ARGO_ROLLOUT)

Address = tuple[Kind[Object], Key]


@dataclass(slots=True)
class Demand:
    """The pods to place once the manifests are applied, and the workloads whose plan is uncertain."""

    pods: list[Pod] = field(default_factory=list)
    """The pods that need a node."""
    surging: dict[Key, list[Pod]] = field(default_factory=dict)
    """For each DaemonSet that would update with `maxSurge`, the old pods that its new pods start beside."""
    ownerless: list[Key] = field(default_factory=list)
    """The DaemonSets that have pods in the input, but are not in the input themselves."""
    without_template: list[Key] = field(default_factory=list)
    """The workloads that have no containers of their own, such as a Rollout with a `workloadRef`."""
    unknown_volumes: list[Key] = field(default_factory=list)
    """The workloads whose pods are planned without their claims, because the input lacks those."""
    enlarged_by_admission: list[Key] = field(default_factory=list)
    """The workloads whose replaced pods requested more than their template, as when a webhook adds to it."""
    relabelled: list[Key] = field(default_factory=list)
    """The workloads whose new pod labels change what some pod's affinity or spread rules select."""


def pods_by_workload(cluster: Store, pods: Iterable[Pod]) -> dict[Key, int]:
    """Count the pods of each workload."""
    return dict(sorted(Counter(top_owner(cluster, pod)[1] for pod in pods).items()))


def apply(cluster: Store, written: Collection[Address], replaced: Mapping[Address, Object]) -> Demand:
    """Remove from the cluster the pods that the manifests would replace, and return the pods to place.

    The cluster already holds the manifests, whose addresses are in `written`. `replaced` has the objects that
    they took the place of.
    """
    demand = Demand(relabelled=_relabelled(cluster, written, replaced))
    pods = defaultdict[tuple[str, Key], list[Pod]](list)
    # Bound and older pods come first, so that a scale-down keeps them.
    for pod in sorted(cluster.pods.values(), key=lambda pod: (not pod.node, pod.created, pod.name)):
        if pod.active:
            pods[top_owner(cluster, pod)].append(pod)
    demand.ownerless = sorted(
        key for kind, key in pods if kind == DAEMONSET.name and key not in cluster.daemonsets
    )
    for key, daemonset in list(cluster.daemonsets.items()):
        if (DAEMONSET, key) in written:
            _apply_daemonset(
                cluster, daemonset, replaced.get((DAEMONSET, key)), pods[DAEMONSET.name, key], demand
            )
    for kind in REPLICATED_KINDS:
        for key, workload in sorted(cluster.table(kind).items()):
            if workload.deleted is not None or (kind is REPLICASET and workload.owner is not None):
                continue
            if not 0 <= workload.replicas <= MOST_PODS - len(demand.pods):
                raise CannotRun(
                    f"{kind.name} {key}: has {workload.replicas:,} pods; a plan takes 0 to {MOST_PODS:,}"
                )
            own = pods[kind.name, key]
            if kind is ARGO_ROLLOUT and not workload.template.requirements.images:
                demand.without_template.append(key)
            elif (kind, key) in written:
                _apply_replicated(cluster, kind, workload, replaced.get((kind, key)), own, demand)
            else:
                demand.pods += _missing_pods(cluster, kind, workload, own, own, demand)
    demand.pods += [
        _as_admitted(cluster, pod, written, demand) for pod in cluster.unbound_pods() if not pod.is_daemon
    ]
    return demand


def _relabelled(
    cluster: Store, written: Collection[Address], replaced: Mapping[Address, Object]
) -> list[Key]:
    """Return the workloads whose new pod labels change what a required affinity or spread rule selects.

    The plan cannot tell what follows from that: it leaves running pods in place when only their labels
    change, and it plans daemons without such rules.
    """
    changes = []
    for kind, key in written:
        new, old = cluster.table(kind).get(key), replaced.get((kind, key))
        if isinstance(new, Workload) and (isinstance(old, Workload) or kind is DAEMONSET):
            before = old.template.labels if isinstance(old, Workload) else {}
            if before != new.template.labels:
                changes.append((key, before, new.template.labels))
    selectors = set()
    for each in {pod.requirements for pod in (cluster.pods.values() if changes else ())}:
        terms = (*each.pod_affinity.required, *each.pod_anti_affinity.required)
        spread = (rule for rule in each.spread if rule.when_unsatisfiable != "ScheduleAnyway")
        selectors |= {term.label_selector for term in terms if term.label_selector}
        selectors |= {rule.label_selector for rule in spread if rule.label_selector}
    return sorted(
        key for key, old, new in changes if any(each.matches(old) != each.matches(new) for each in selectors)
    )


def _apply_replicated(
    cluster: Store, kind: Kind[Any], new: Any, old: Object | None, pods: list[Pod], demand: Demand
) -> None:
    """Remove the pods that a Deployment's or similar manifest replaces, and add those that it lacks."""
    same = _pods_can_stay(cluster, new, old, pods)
    if same and kind is JOB and isinstance(old, Replicated) and not old.replicas and old.conditions:
        return  # Applying a finished Job again does not restart it.
    # A rollout that is under way has extra pods. They stay unless the manifest lowers the replicas.
    scales_down = new.replicas < getattr(old, "replicas", len(pods))
    kept = (pods[: new.replicas] if scales_down else pods) if same else []
    if not same:
        _note_admission(cluster, old, pods, demand)
    for pod in pods[len(kept) :]:
        cluster.remove(POD, pod.key)
    demand.pods += _missing_pods(cluster, kind, new, kept, pods, demand)


def _note_admission(cluster: Store, old: Object | None, pods: list[Pod], demand: Demand) -> None:
    """Record a workload whose newest pod requests more than the template that it was made from."""
    if isinstance(old, Workload) and pods:
        expected = admitted_requirements(cluster, old.namespace, old.template).requests
        if shortfall(max(pods, key=lambda pod: pod.created).requirements.requests, expected):
            demand.enlarged_by_admission.append(old.key)


def _apply_daemonset(
    cluster: Store, new: DaemonSet, old: Object | None, pods: list[Pod], demand: Demand
) -> None:
    """Remove the DaemonSet's pods if its manifest changes their placement, and record a surge."""
    same = _pods_can_stay(cluster, new, old, pods)
    if isinstance(old, DaemonSet):
        if new.surges and not (same and new.template.requirements.images == old.template.requirements.images):
            demand.surging[new.key] = [pod for pod in pods if pod.node]
        if same:
            # Keep the old object, so that its pods still count as current. They show what admission adds to
            # the template.
            annotations = {key: value for key, value in old.annotations.items() if key != EXPECT_NODES}
            annotations |= {key: value for key, value in new.annotations.items() if key == EXPECT_NODES}
            cluster.put(DAEMONSET, replace(old, annotations=annotations))
        else:
            _note_admission(cluster, old, pods, demand)
    for pod in pods:
        if not same or cluster.owner_of(pod, DAEMONSET) is None:
            cluster.remove(POD, pod.key)


def _pods_can_stay(cluster: Store, new: Workload, old: Object | None, pods: list[Pod]) -> bool:
    """Return whether the manifest changes nothing that affects scheduling. A new image, say, does not."""
    if isinstance(old, Workload):
        return _template_placement(new.template) == _template_placement(old.template)
    requirements = admitted_requirements(cluster, new.namespace, new.template)
    return all(pod.is_daemon or _placement(pod.requirements) == _placement(requirements) for pod in pods)


def _template_placement(template: Template) -> tuple[object, ...]:
    """Return `_placement`, with the further fields that can be compared between two templates."""
    requirements, spec = template.requirements, template.spec()
    # An empty operator means Equal, and manifests differ in whether they spell it out.
    tolerations = {replace(each, operator=each.operator or "Equal") for each in requirements.tolerations}
    more = requirements.gates, requirements.host_network, requirements.resource_claims
    features = requirements.in_scheduling_group, requirements.node_features
    claims = {
        each.persistent_volume_claim.claim_name for each in spec.volumes if each.persistent_volume_claim
    }
    names = template.node_name, spec.runtime_class_name, requirements.scheduler_name
    return *_placement(requirements), tolerations, names, claims, more, features


def _placement(requirements: PodRequirements) -> tuple[object, ...]:
    """Return the parts of a pod's spec that decide which nodes it fits on."""
    return (
        requirements.requests,
        requirements.ports,
        requirements.node_selector,
        requirements.node_affinity,
        requirements.pod_affinity.required,
        requirements.pod_anti_affinity.required,
        requirements.spread,
        requirements.priority_class,
    )


def _missing_pods(
    cluster: Store, kind: Kind[Any], workload: Any, kept: list[Pod], before: list[Pod], demand: Demand
) -> Iterator[Pod]:
    """Yield the pods that the workload needs beyond those in `kept`. `before` has all its earlier pods."""
    if len(kept) >= workload.replicas:
        return
    model = _from_template(cluster, workload.namespace, workload.template)
    if kept:
        # A real pod shows what admission adds, such as a service mesh's proxy.
        newest = max(kept, key=lambda pod: pod.created)
        model = replace(model, requirements=newest.requirements, labels=newest.labels)
    model = replace(model, owner=Owner(kind.name, workload.name, workload.uid, controller=True))
    has_ephemeral = any(volume.ephemeral is not None for volume in workload.template.spec().volumes)
    if has_ephemeral or (
        kind is STATEFULSET and workload.has_claim_templates and workload.replicas > len(before)
    ):
        demand.unknown_volumes.append(workload.key)  # These claims do not exist until the pods do.
    for number in range(len(kept), workload.replicas):
        # A StatefulSet's pod returns to the volumes of the one that it replaces.
        earlier = before[number].claims if kind is STATEFULSET and number < len(before) else ()
        # If some pods are kept, the template's volumes have not changed, so the earlier claims are complete.
        claims = earlier if earlier and kept else tuple(dict.fromkeys((*earlier, *model.claims)))
        name = f"{workload.name} ({kind.name} {number})"
        pod = replace(model, name=name, uid=name, claims=claims)
        if claims and Mounts(cluster, pod).obstacle:
            demand.unknown_volumes.append(workload.key)
            pod = replace(pod, claims=())
        yield pod


def _from_template(cluster: Store, namespace: str, template: Template) -> Pod:
    """Return a pod as the API server would admit it from this template."""
    labels = {TEMPLATE_HASH: "planned", **template.labels}
    content = {
        "metadata": {"namespace": namespace, "labels": labels},
        "spec": template.content().get("spec", {}),
    }
    pod = POD.decode(msgspec.json.encode(content))
    requirements = admitted_requirements(cluster, namespace, template)
    claims = tuple(name for name in pod.claims if name not in pod.ephemeral_claims)
    return replace(
        pod, requirements=requirements, node="", pinned_to=pod.target, claims=claims, ephemeral_claims=()
    )


def _as_admitted(cluster: Store, pod: Pod, written: Collection[Address], demand: Demand) -> Pod:
    """Apply admission defaults to a Pod manifest, and drop claims that the input says too little about."""
    manifest = cluster.table(WRITTEN_POD).get(pod.key) if (POD, pod.key) in written else None
    if isinstance(manifest, WrittenPod):
        pod = replace(pod, requirements=admitted_requirements(cluster, pod.namespace, manifest.template))
    unsure = manifest is not None or VOLUME in cluster.unavailable or VOLUME_CLAIM in cluster.unavailable
    if pod.claims and unsure and Mounts(cluster, pod).obstacle:
        demand.unknown_volumes.append(top_owner(cluster, pod)[1])
        return replace(pod, claims=())
    return pod
