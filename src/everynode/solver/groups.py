"""Groups pods that no scheduling rule can tell apart, and finds the groups that cannot share a node.

A "term" is one required pod affinity, anti-affinity or topology spread rule. Its `query` selects pods, and
its `key` is the topology key. An "offering" is a node that a NodePool could launch.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from math import inf
from operator import attrgetter

from everynode.model.affinity_terms import NamespaceLabels, Query, Terms, terms_of
from everynode.model.disks import clashing_disks
from everynode.model.nodes import HOSTNAME, ZONE
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import Pod
from everynode.model.records import Key
from everynode.model.requests import clashing_ports
from everynode.placement.domain_counts import QueryIndex
from everynode.placement.filter_interface import Filter, NodeFilter, PodInfo
from everynode.placement.filters import filters_for, labels_read_by_filters
from everynode.placement.topology_index import SimulatedTopology
from everynode.placement.volumes import Mounts
from everynode.solver.simulated_nodes import OLDER_NAMES, simulated_daemon_pod
from everynode.solver.snapshot import Snapshot

_AGE = attrgetter("created", "namespace", "name")

_TermKey = tuple[Query, str]
"""Identifies an affinity or spread term: the pods that it selects, and its topology key."""


@dataclass(eq=False)
class PodGroup:
    """Pending pods that are interchangeable. The solver only counts them until its last step."""

    pods: Sequence[Pod]
    terms: Terms
    mounts: Mounts | None
    matched_by: frozenset[_TermKey]
    """The affinity and spread terms that select these pods, whether their own or those of other pods."""
    clashes: set["PodGroup"] = field(default_factory=set)
    """The other groups whose pods are never put on the same new node as these."""
    related_daemons: dict[Key, Pod] = field(default_factory=dict)
    """A sample pod of each DaemonSet that these pods' terms select, or whose anti-affinity selects them."""
    beside_daemons: set[Key] = field(default_factory=set)
    """The DaemonSets of which one pod on the node satisfies these pods' affinity."""
    apart_from_daemons: set[Key] = field(default_factory=set)
    """The DaemonSets whose pods cannot share a node with these."""

    @cached_property
    def sample(self) -> Pod:
        return self.pods[0]

    @cached_property
    def info(self) -> PodInfo:
        """The pod as the filters take it. The plan checks spread and pod affinity separately."""
        return PodInfo(self.sample, self.mounts, topology=None)

    @cached_property
    def filters(self) -> list[Filter]:
        return filters_for(self.info)

    @cached_property
    def node_filters(self) -> list[NodeFilter]:
        """The filters that read only the Node, and so can judge an offering."""
        return [each for each in self.filters if isinstance(each, NodeFilter)]

    @cached_property
    def node_rules(self) -> object:
        """A key that is equal for groups to which `node_filters` give the same result on every node."""
        return tuple((each, each.cache_key(self.info)) for each in self.node_filters)

    @cached_property
    def has_topology(self) -> bool:
        """Whether any affinity or spread term concerns these pods."""
        return bool(self.matched_by or _term_keys(self.terms))

    @cached_property
    def domain_terms(self) -> frozenset[_TermKey]:
        """The terms that concern these pods, except those whose topology key is the hostname."""
        return frozenset(each for each in (*self.matched_by, *_term_keys(self.terms)) if each[1] != HOSTNAME)

    @cached_property
    def domain_keys(self) -> list[str]:
        """The topology keys of `domain_terms`."""
        return sorted({key for _, key in self.domain_terms})

    @cached_property
    def needs_colocation(self) -> bool:
        """Whether the pods have a required affinity to other pods on the same node, other than daemons."""
        return not self.beside_daemons and any(term.key == HOSTNAME for term in self.terms.affinity)

    @cached_property
    def one_per_node(self) -> bool:
        """Whether a host port or anti-affinity prevents two of the pods from sharing a node."""
        return bool(self.sample.requirements.ports) or any(
            term.key == HOSTNAME and (term.query, HOSTNAME) in self.matched_by
            for term in self.terms.anti_affinity
        )

    @cached_property
    def most_per_node(self) -> float:
        """How many of the pods one new node may take.

        With a spread over hostnames this is `maxSkew`, because another new node may have none of the pods.
        """
        skews = [
            term.max_skew
            for term in self.terms.spread
            if term.key == HOSTNAME and (term.query, HOSTNAME) in self.matched_by
        ]
        return 1 if self.one_per_node else max(1, min(skews, default=inf))


def _term_keys(terms: Terms) -> list[_TermKey]:
    return [
        (term.query, term.key)
        for each in (terms.spread, terms.anti_affinity, terms.affinity)
        for term in each
    ]


def groups_of(snapshot: Snapshot) -> list[PodGroup]:
    """Group the snapshot's pods. The pods in a group, and the groups themselves, are sorted oldest first."""
    # Replicas share their requirements and labels objects, so only one pod of each needs to be matched.
    replicas = defaultdict[object, list[Pod]](list)
    for pod in snapshot.pods:
        # A pod with volumes is kept apart, because its claims may tie it to other nodes than its siblings.
        own = pod.has_volumes and pod.name
        replicas[pod.requirements, pod.namespace, id(pod.labels), pod.pinned_to, own].append(pod)
    daemon_pods = {daemon.key: simulated_daemon_pod(daemon) for daemon in snapshot.daemons}
    term_keys = _index(snapshot, (pods[0] for pods in replicas.values()), daemon_pods.values())
    labels_of = SimulatedTopology(namespaces=snapshot.namespaces).namespace_labels
    # Then merge the sets of replicas that have the same rules and are selected by the same terms.
    alike = defaultdict[tuple[Terms, Mounts | None, frozenset[_TermKey], object], list[Pod]](list)
    for pods in replicas.values():
        pod = pods[0]
        matching = frozenset(each for each in term_keys.candidates(pod) if each[0].matches(pod, labels_of))
        alike[terms_of(pod), snapshot.mounts.get(pod.key), matching, (pod.requirements, pod.pinned_to)] += (
            pods
        )
    groups = [PodGroup(sorted(pods, key=_AGE), *case[:3]) for case, pods in alike.items()]
    _record_clashes(groups)
    _record_daemons([group for group in groups if group.has_topology], daemon_pods, labels_of)
    return sorted(groups, key=lambda group: _AGE(group.sample))


def _index(snapshot: Snapshot, pods: Iterable[Pod], daemon_pods: Iterable[Pod]) -> QueryIndex[_TermKey]:
    """Index the terms of the pending pods, and the anti-affinity terms of daemons and running pods."""
    term_keys = {term_key for pod in pods for term_key in _term_keys(terms_of(pod))}
    imposing = {
        (pod.requirements, pod.namespace, id(pod.labels)): pod
        for pod in chain(daemon_pods, *(existing.pods for existing in snapshot.nodes))
        if pod.requirements.pod_anti_affinity.required
    }
    for pod in imposing.values():
        term_keys.update((term.query, term.key) for term in terms_of(pod).anti_affinity)
    index: QueryIndex[_TermKey] = QueryIndex()
    for term_key in term_keys:
        index.add(term_key, term_key[0])
    return index


def affects_topology_of(groups: Collection[PodGroup], snapshot: Snapshot) -> Callable[[Pod], bool]:
    """Return a test for whether a running pod can affect the groups' spread, affinity or anti-affinity."""
    labels_of = SimulatedTopology(namespaces=snapshot.namespaces).namespace_labels
    selecting_groups = {term_key for group in groups for term_key in group.matched_by}
    own: QueryIndex[_TermKey] = QueryIndex()
    for term_key in {term_key for group in groups for term_key in _term_keys(group.terms)}:
        own.add(term_key, term_key[0])
    known: dict[object, bool] = {}

    def affects(pod: Pod) -> bool:
        replicas = pod.requirements, pod.namespace, id(pod.labels), pod.deleted
        if (result := known.get(replicas)) is None:
            result = known[replicas] = any(
                query.matches(pod, labels_of) for query, _ in own.candidates(pod)
            ) or any((term.query, term.key) in selecting_groups for term in terms_of(pod).anti_affinity)
        return result

    return affects


def _record_daemons(groups: Sequence[PodGroup], pods: Mapping[Key, Pod], labels_of: NamespaceLabels) -> None:
    """Fill in each group's relations to DaemonSets. `pods` has a sample pod of each DaemonSet."""
    for key, pod in pods.items():
        # `imposed` has the daemon's anti-affinity terms, and `selecting` the group's terms that select it.
        imposed = {(term.query, term.key) for term in terms_of(pod).anti_affinity}
        for group in groups:
            selecting = {each for each in _term_keys(group.terms) if each[0].matches(pod, labels_of)}
            if not (selecting or imposed & group.matched_by):
                continue
            group.related_daemons[key] = pod
            own = {(term.query, term.key) for term in group.terms.anti_affinity}
            if any(topology == HOSTNAME for _, topology in (own & selecting) | (imposed & group.matched_by)):
                group.apart_from_daemons.add(key)
            # As in kube-scheduler, one pod must match all the affinity terms.
            affinity = {(term.query, term.key) for term in group.terms.affinity}
            if affinity <= selecting and any(topology == HOSTNAME for _, topology in affinity):
                group.beside_daemons.add(key)


def _record_clashes(groups: Sequence[PodGroup]) -> None:
    """Fill in `clashes`, from host ports, exclusive disks, and anti-affinity or spread over hostnames."""
    matching, by_port = defaultdict[_TermKey, list[PodGroup]](list), defaultdict[int, list[PodGroup]](list)
    by_disk = defaultdict[str, list[PodGroup]](list)
    for group in groups:
        for disk in group.sample.requirements.disks:
            by_disk[disk.name].append(group)
        for term_key in group.matched_by:
            matching[term_key].append(group)
        for port in group.sample.requirements.ports:
            by_port[port.port].append(group)
    for group in groups:
        ports = group.sample.requirements.ports
        conflicting = [
            other
            for port in ports
            for other in by_port[port.port]
            if clashing_ports(ports, other.sample.requirements.ports)
        ]
        for disk in (disk for disk in group.sample.requirements.disks if disk.exclusive):
            conflicting += [
                other
                for other in by_disk[disk.name]
                if clashing_disks((disk,), other.sample.requirements.disks)
            ]
        for terms in (group.terms.anti_affinity, group.terms.spread):
            conflicting += [
                other for term in terms if term.key == HOSTNAME for other in matching[term.query, HOSTNAME]
            ]
        for other in conflicting:
            if other is not group:
                group.clashes.add(other)
                other.clashes.add(group)


def label_values(pod_requirements: Iterable[PodRequirements]) -> dict[str, set[str]]:
    """Return the node labels that these pods select, each with the values that they ask for."""
    asked = defaultdict[str, set[str]](set)
    for requirements in pod_requirements:
        for key, value in requirements.node_selector.items():
            asked[OLDER_NAMES.get(key, key)].add(value)
        for term in requirements.node_affinity.node_selector_terms if requirements.node_affinity else ():
            for each in term.match_expressions:
                values = each.values if each.operator == "In" else ()
                asked[OLDER_NAMES.get(each.key, each.key)].update(values)
    return dict(asked)


def labels_that_matter(groups: Sequence[PodGroup]) -> dict[str, set[str]]:
    """Return the node labels that can affect where these groups go, with the values that they ask for."""
    asked = label_values(group.sample.requirements for group in groups)
    for group in groups:
        for key in (*group.domain_keys, *([ZONE] if group.mounts else [])):
            asked.setdefault(OLDER_NAMES.get(key, key), set())
    for key in labels_read_by_filters():
        asked.setdefault(OLDER_NAMES.get(key, key), set())
    return asked
