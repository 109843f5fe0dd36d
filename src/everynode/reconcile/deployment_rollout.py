"""Groups a Deployment with its ReplicaSets, finds the current one, and adds up their counters."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import msgspec

from everynode.cache.store import Store
from everynode.model.deployments import REPLICASET, TEMPLATE_HASH, Deployment, DeploymentCounts, ReplicaSet
from everynode.model.quantities import parse_quantity
from everynode.model.records import Json
from everynode.model.templates import Template, canonical_json
from everynode.model.workloads import Workload
from everynode.reconcile.pod_control import short_hash

# The keys of these maps are chosen by users, so a key such as "limits" means nothing special.
_TEXT_MAPS = {"labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes", "options"}
_QUANTITY_MAPS = {"requests", "limits", "overhead"}
_QUANTITIES = {"sizeLimit", "divisor"}
# Other empty objects have a meaning: `emptyDir: {}` is a volume, and `labelSelector: {}` selects everything.
_SAME_AS_ABSENT_IF_EMPTY = _TEXT_MAPS | _QUANTITY_MAPS | {"metadata", "resources"}

_comparison_hashes: WeakKeyDictionary[Template, str] = WeakKeyDictionary()
_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def comparison_hash(template: Template) -> str:
    """Return a hash that is equal for two templates if the stock controller considers them equal.

    The `pod-template-hash` label is ignored, so it does not matter which controller created a ReplicaSet.
    """
    known = _comparison_hashes.get(template)
    if known is None:
        known = _comparison_hashes[template] = short_hash(
            canonical_json(_normalized(_unhashed(template.content()))), 40
        )
    return known


def _is_same(one: Template, other: Template) -> bool:
    """Return whether two templates have the same comparison hash.

    A comparison hash is slow to compute, so two cheaper tests come first. An old ReplicaSet usually has a
    different image, and the current one usually has an exact copy of the template.
    """
    if one.requirements.images != other.requirements.images:
        return False
    return _as_written(one) == _as_written(other) or comparison_hash(one) == comparison_hash(other)


def _as_written(template: Template) -> Json:
    """Return the template without the hash label. Only its metadata is decoded, and its spec stays JSON."""
    fields = _split_fields(template.raw)
    return _unhashed({**fields, "metadata": msgspec.json.decode(fields.get("metadata", b"null"))})


def _unhashed(content: Json) -> Json:
    """Remove the `pod-template-hash` label from a template's content, and return that content."""
    ((content.get("metadata") or {}).get("labels") or {}).pop(TEMPLATE_HASH, None)
    return content


def _normalized(value: object, field: str = "") -> object:
    """Return JSON without its empty fields, and with each quantity in one form."""
    if field in _TEXT_MAPS:
        return value
    if isinstance(value, list):
        return [_normalized(item) for item in value]
    if not isinstance(value, dict):
        return _normalized_quantity(value) if field in _QUANTITIES and value is not None else value
    if field in _QUANTITY_MAPS:
        return {resource: _normalized_quantity(quantity) for resource, quantity in value.items()}
    fields: dict[str, object] = {}
    for key, item in value.items():
        normal = _normalized(item, key)
        if normal not in (None, []) and (normal != {} or key not in _SAME_AS_ABSENT_IF_EMPTY):
            fields[key] = normal
    return fields


def _normalized_quantity(quantity: object) -> str:
    try:
        return str(parse_quantity(str(quantity)))
    except ValueError:
        return str(quantity)


def is_emptied(replicaset: ReplicaSet) -> bool:
    """Return whether a ReplicaSet is scaled to zero and reports no pods. Terminating pods may remain."""
    return not replicaset.replicas and not replicaset.counts.replicas and is_observed(replicaset)


def is_observed(workload: Workload) -> bool:
    """Return whether a workload's status describes its current generation."""
    return workload.observed_generation >= workload.generation


def available_in(replicaset: ReplicaSet) -> int:
    """Return a ReplicaSet's available pods, not counting those that a recent scale-down will delete."""
    available = replicaset.counts.available_replicas
    return available if is_observed(replicaset) else min(available, replicaset.replicas)


@dataclass(frozen=True, slots=True)
class Rollout:
    """A Deployment and its ReplicaSets."""

    deployment: Deployment
    sets: tuple[ReplicaSet, ...]
    """All ReplicaSets that the Deployment owns, oldest first."""
    current: ReplicaSet | None
    """The oldest ReplicaSet that has the Deployment's template, if there is one."""

    @classmethod
    def among(cls, deployment: Deployment, owned: Iterable[ReplicaSet]) -> "Rollout":
        """Build the rollout from ReplicaSets that the caller has already collected."""
        sets = tuple(sorted(owned, key=lambda each: (each.created, each.name)))
        current = next((each for each in sets if _is_same(each.template, deployment.template)), None)
        return cls(deployment, sets, current)

    @classmethod
    def of(cls, cluster: Store, deployment: Deployment) -> "Rollout":
        return cls.among(deployment, cluster.owned_by(REPLICASET, deployment))

    @property
    def old(self) -> list[ReplicaSet]:
        """All ReplicaSets except the current one."""
        return [each for each in self.sets if each is not self.current]

    @property
    def active(self) -> list[ReplicaSet]:
        """The ReplicaSets that are not scaled to zero."""
        return [each for each in self.sets if each.replicas]

    @property
    def revision(self) -> int:
        """The revision number that the current ReplicaSet has, or should be given."""
        after_the_others = max((each.revision for each in self.old), default=0) + 1
        return max(after_the_others, self.current.revision if self.current else 0)

    @property
    def counts(self) -> DeploymentCounts:
        """The counters that the Deployment's status should have."""
        available = sum(map(available_in, self.sets))
        return DeploymentCounts(
            replicas=sum(each.counts.replicas for each in self.sets),
            updated_replicas=self.current.counts.replicas if self.current else 0,
            ready_replicas=sum(each.counts.ready_replicas for each in self.sets),
            available_replicas=available,
            unavailable_replicas=max(0, sum(each.replicas for each in self.sets) - available),
        )

    @property
    def complete(self) -> bool:
        """True if all pods are updated and available, and every ReplicaSet's status is up to date."""
        current, wanted = self.current, self.deployment.replicas
        return (
            current is not None
            and current.replicas == current.counts.replicas == current.counts.available_replicas == wanted
            and all(map(is_observed, self.sets))
            and not any(each.replicas or each.counts.replicas for each in self.old)
        )
