"""Creates NodeClaims for Karpenter to launch, within a cap for each NodePool.

Each attempt is first written to the pool's launch log, with the pool's resourceVersion as a precondition. So
neither a crash, nor a stale cache, nor a former leader can exceed the cap. A claim's name is derived from
what it is for, so a second attempt cannot add a second claim.

rightsize creates a claim to replace one that is too small for its DaemonSet pods, or to take pods that repair
will evict. The launch log is an annotation on the NodePool, and the cap is `--rightsize-max-launches` an
hour. Each claim is "marked": it has `karpenter.sh/do-not-disrupt`, and an annotation that says what it is
for.
"""

from collections.abc import Iterable, Sequence

import msgspec

from everynode.controllers.rightsize.core.karpenter_state import KarpenterState
from everynode.controllers.rightsize.core.marks import mark_annotations
from everynode.model.catalog import Catalog
from everynode.model.fingerprints import digest
from everynode.model.karpenter import KARPENTER_POOL_HASH, NODE_POOL, POOL_LABEL, NodePool
from everynode.model.quantities import Resources, format_resources
from everynode.model.records import Json, Labels
from everynode.model.rightsize import (
    LAUNCH_LOG,
    LoggedLaunch,
    MarkPurpose,
    encode_annotation,
    logged_launches,
)
from everynode.model.selectors import Requirement
from everynode.model.times import Instant
from everynode.reconcile.actions import Patch, Plan

CAP_WINDOW = 3600.0
MOST_ATTEMPTS = 3
"""How often the same claim is created within `CAP_WINDOW`. Karpenter deletes one that it cannot launch."""
CLAIM_SHOWS_WITHIN = 10.0
"""How many seconds to wait for the watch to show a claim that is in the log."""
_LONGEST_PREFIX = 49
"""A provider may use a claim's name as a label's value, which holds 63 characters."""
_PROVIDER_LABELS = (
    "karpenter.",
    "kubernetes.io/",
    "beta.kubernetes.io/",
    "node.kubernetes.io/",
    "topology.",
    "failure-domain.",
    "eks.amazonaws.com/",
    "kubernetes.azure.com/",
)
"""The prefixes of the labels that Karpenter's cloud provider sets when it launches a claim."""


def name_for(pool: NodePool, subject: Iterable[str]) -> str:
    """Return a claim name that is derived from `subject`, the UIDs of what the claim is launched for."""
    return f"{pool.name[:_LONGEST_PREFIX].rstrip('.-')}-rs-{digest(*subject)}"


def custom_labels(labels: Labels, requirements: Iterable[Requirement], catalog: Catalog) -> dict[str, str]:
    """Return those of a node's labels that come from a requirement, and that no cloud provider would set."""
    keys = {each.key for each in requirements if not each.key.startswith(_PROVIDER_LABELS)}
    return {key: labels[key] for key in sorted(keys - catalog.label_keys) if key in labels}


def claim_manifest(
    pool: NodePool,
    name: str,
    labels: Labels,
    requirements: Sequence[Requirement],
    requests: Resources,
    *,
    purpose: MarkPurpose,
    replaces: tuple[str, ...],
    smaller_node_holds: dict[str, int],
) -> Json:
    """Return a marked NodeClaim that Karpenter treats as its own, and does not consider drifted."""
    node_class = pool.node_class
    labels = {**labels, **pool.node_labels, POOL_LABEL: pool.name}
    if node_class.keys() >= {"group", "kind", "name"}:
        labels[f"{node_class['group']}/{node_class['kind'].lower()}"] = node_class["name"]
    hashes = {key: value for key, value in pool.annotations.items() if key.startswith(KARPENTER_POOL_HASH)}
    mark = mark_annotations(pool.node_annotations, purpose, replaces, smaller_node_holds)
    owner = {"apiVersion": NODE_POOL.api_version, "kind": NODE_POOL.name, "name": pool.name, "uid": pool.uid}
    return {
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": {**pool.node_annotations, **hashes, **mark},
            "ownerReferences": [owner],
        },
        "spec": {
            **pool.claim_spec,
            "requirements": msgspec.to_builtins(list(requirements)),
            "resources": {"requests": format_resources(requests)},
        },
    }


class LaunchLog:
    """Reads and writes each pool's log of recent launches."""

    def __init__(self, karpenter: KarpenterState, cap: int) -> None:
        self._karpenter, self._cap = karpenter, cap

    def plan_start(self, name: str) -> Plan:
        """Give the pool an empty log if it has none. The log tells `everynode fix` that rightsize runs."""
        pool = self._karpenter.pools.get(name)
        if pool is None or LAUNCH_LOG in pool.annotations:
            return Plan()
        return Plan([[_store(pool, (), "start its log of launches")]])

    def awaits_watch(self, pool: NodePool, now: Instant) -> bool:
        """Return whether a claim may exist that the cache lacks, so that the pool's usage is not known."""
        return any(
            abs(now - each.at) < CLAIM_SHOWS_WITHIN and each.claim not in self._karpenter.claims
            for each in logged_launches(pool)
        )

    def objection(self, pool: NodePool, name: str, now: Instant, beside: int = 0) -> str:
        """Return why the claim may not be created, or an empty string. `beside` counts others in the plan."""
        recent = _recent(pool, now)
        if len(recent) + beside >= self._cap:
            return f"the NodePool {pool.name} has reached --rightsize-max-launches ({self._cap} an hour)"
        if sum(each.claim == name for each in recent) >= MOST_ATTEMPTS:
            return f"the NodeClaim {name} has failed {MOST_ATTEMPTS} times within an hour"
        return ""

    def record(self, pool: NodePool, names: Sequence[str], now: Instant) -> Patch:
        """Return the patch that must succeed before these claims are created."""
        launches = (*_recent(pool, now), *(LoggedLaunch(name, int(now) + 1) for name in names))
        return _store(pool, launches, f"log the launch of {', '.join(names)}")


def _recent(pool: NodePool, now: Instant) -> list[LoggedLaunch]:
    # `abs` also drops an entry whose time is far in the future.
    return [each for each in logged_launches(pool) if abs(now - each.at) < CAP_WINDOW]


def _store(pool: NodePool, launches: Sequence[LoggedLaunch], why: str) -> Patch:
    body = {"metadata": {"annotations": {LAUNCH_LOG: encode_annotation(launches)}}}
    return Patch(NODE_POOL, pool, body, why=why)
