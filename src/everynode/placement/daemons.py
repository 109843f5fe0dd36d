"""Works out which of a DaemonSet's pods are up to date, and the requirements of its next pod.

everynode keeps room free on each node for a DaemonSet's pod before that pod exists, so it must predict the
pod's size. The resulting `Daemon` is what `daemon_reservation.py` reserves room for.
"""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from everynode.cache.store import Store
from everynode.model.daemonsets import (
    CONTROLLER_REVISION,
    REVISION_HASH,
    TEMPLATE_GENERATION,
    ControllerRevision,
    DaemonSet,
)
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import Pod
from everynode.model.quantities import CPU, MEMORY
from everynode.model.records import Key, Labels
from everynode.model.workloads import REPLICA_FAILURE
from everynode.placement.admission import admitted_requirements
from everynode.placement.eligibility import daemon_tolerations
from everynode.placement.unsupported import dra_backed_resources, unsupported_feature


class RevisionLabels(NamedTuple):
    """The two labels that tell which revision a DaemonSet's pod was made from."""

    hash: str | None
    generation: str | None

    @classmethod
    def of(cls, labels: Labels) -> "RevisionLabels":
        return cls(labels.get(REVISION_HASH), labels.get(TEMPLATE_GENERATION))


class UpdateRevision(NamedTuple):
    """The label values that mark a pod as made from the current template. Either one is enough."""

    hashes: frozenset[str]
    generation: str | None

    def accepts(self, labels: RevisionLabels) -> bool:
        """Return whether these label values are those of the current template."""
        return labels.hash in self.hashes or (
            self.generation is not None and labels.generation == self.generation
        )

    def covers(self, pod: Pod) -> bool:
        """Return whether a pod is up to date."""
        return self.accepts(RevisionLabels.of(pod.labels))


def matching_revisions(cluster: Store, daemonset: DaemonSet) -> list[ControllerRevision]:
    """Return the DaemonSet's ControllerRevisions that hold its current template.

    They are compared by content, because another controller may have hashed the same template differently.
    """
    return [
        revision
        for revision in cluster.owned_by(CONTROLLER_REVISION, daemonset)
        if revision.template is not None and revision.template.identity == daemonset.template.identity
    ]


def revision_with_hash(cluster: Store, daemonset: DaemonSet, hash_: str) -> ControllerRevision | None:
    """Return the DaemonSet's ControllerRevision that has this hash label, if it still exists."""
    return next(
        (each for each in cluster.owned_by(CONTROLLER_REVISION, daemonset) if each.hash == hash_), None
    )


def update_revision_of(cluster: Store, daemonset: DaemonSet) -> UpdateRevision:
    """Return the label values by which the DaemonSet's up-to-date pods are recognised."""
    hashes = frozenset(revision.hash for revision in matching_revisions(cluster, daemonset) if revision.hash)
    return UpdateRevision(hashes, daemonset.template_generation)


@dataclass(frozen=True, slots=True)
class Daemon:
    """A DaemonSet, with what is needed to reserve room for it."""

    daemonset: DaemonSet
    requirements: PodRequirements
    """The requests, ports and priority of its next pod after admission. The template selects the nodes."""
    update_revision: UpdateRevision
    refused: bool
    """True while the API server refuses to create its pods."""
    dra_resources: tuple[str, ...] = ()
    """The extended resources that DRA may supply to its pods. `requirements` leaves them out."""
    unsupported: str | None = None
    """Why everynode cannot judge where its pods may run. Room is reserved for their requests all the same."""

    @property
    def key(self) -> Key:
        return self.daemonset.key

    @property
    def rank(self) -> tuple[int, float, Key]:
        """A sort key for the order in which daemons get room: highest priority first, then oldest."""
        return -self.requirements.priority, self.daemonset.created, self.key


def build_daemon(
    cluster: Store, daemonset: DaemonSet, pod_samples: Iterable[tuple[RevisionLabels, PodRequirements]]
) -> Daemon:
    """Build the `Daemon` for a DaemonSet from the distinct revision labels and requirements of its pods.

    The largest up-to-date pod gives the requirements, because it shows what admission really adds. Without
    such a pod, they are predicted from the template.
    """
    current = update_revision_of(cluster, daemonset)
    requirements = max(
        (requirements for labels, requirements in pod_samples if current.accepts(labels)),
        key=_size,
        default=None,
    )
    if requirements is None:
        requirements = admitted_requirements(
            cluster, daemonset.namespace, daemonset.template, daemon_tolerations(daemonset)
        )
    failure = daemonset.condition(REPLICA_FAILURE)
    refused = failure is not None and failure.holds and failure.reason == "FailedCreate"
    backed, unsupported = (
        dra_backed_resources(requirements, cluster),
        unsupported_feature(requirements, cluster),
    )
    return Daemon(daemonset, without_resources(requirements, backed), current, refused, backed, unsupported)


def without_resources(requirements: PodRequirements, names: tuple[str, ...]) -> PodRequirements:
    """Return the requirements without their requests for these resources.

    A node does not list a resource that DRA supplies, so a daemon that requests one would never seem to fit.
    """
    return _without_resources(requirements, names) if names else requirements


@lru_cache(maxsize=256)
def _without_resources(requirements: PodRequirements, names: tuple[str, ...]) -> PodRequirements:
    requests = {name: amount for name, amount in requirements.requests.items() if name not in names}
    return replace(requirements, requests=requests)


def _size(requirements: PodRequirements) -> tuple[object, ...]:
    requests = requirements.requests
    return (
        requests.get(CPU, 0),
        requests.get(MEMORY, 0),
        sorted(requests.items()),
        requirements.ports,
        requirements.priority,
        requirements.claimed_resources,
    )


def rollback_command(daemonset: DaemonSet, revision: int) -> str:
    """Return the command that rolls the DaemonSet back. It names the revision, so it is safe to repeat."""
    target, namespace = f"daemonset/{daemonset.name}", daemonset.namespace
    return shlex.join(("kubectl", "rollout", "undo", target, "-n", namespace, f"--to-revision={revision}"))
