"""Decides how many replicas each of a Deployment's ReplicaSets should have next.

A `Rollout` is a Deployment together with its ReplicaSets: `current` has the present template, `old` are the
others, and `active` are those with replicas. The Deployment's `ceiling` is its replicas plus `maxSurge`, and
its `floor` is its replicas minus `maxUnavailable`.
"""

from dataclasses import dataclass, field

from everynode.cache.store import Store
from everynode.model.deployments import DESIRED_REPLICAS, MAX_REPLICAS, ReplicaSet, number_in
from everynode.model.pods import POD
from everynode.reconcile.deployment_rollout import Rollout, available_in, is_emptied, is_observed


@dataclass(frozen=True, slots=True)
class Sizes:
    """The next step of a rollout or of a scaling."""

    resized: dict[str, int] = field(default_factory=dict)
    """The new sizes, by ReplicaSet name. An unchanged size means that only its size annotations change."""
    new: int | None = None
    """The size with which to create the current ReplicaSet, or None if it is not to be created now."""


def next_sizes(cluster: Store, rollout: Rollout) -> Sizes:
    """Return the next step: scaling if the Deployment is paused or was resized, or else its strategy's."""
    deployment = rollout.deployment
    # Recreate cannot divide replicas among several ReplicaSets, which it has only after a change of strategy.
    can_scale = not deployment.recreate or len(rollout.active) <= 1
    if deployment.paused or (can_scale and _was_scaled(rollout)):
        return _scale(cluster, rollout) if can_scale else Sizes()
    return _recreate(cluster, rollout) if deployment.recreate else _roll(rollout)


def _was_scaled(rollout: Rollout) -> bool:
    """Return whether the Deployment's replicas have changed since an active ReplicaSet was last scaled."""
    return any(
        number_in(each, DESIRED_REPLICAS) not in (None, rollout.deployment.replicas)
        for each in rollout.active
    )


def _roll(rollout: Rollout) -> Sizes:
    """Return the next step of a rolling update, within `maxSurge` and `maxUnavailable`."""
    deployment, current, old = rollout.deployment, rollout.current, rollout.old
    if not all(map(is_observed, rollout.sets)):
        # The budgets are computed from these statuses, so wait until they reflect the present sizes.
        return Sizes()
    size = current.replicas if current else 0
    spare = deployment.ceiling - size - sum(max(each.replicas, each.counts.replicas) for each in old)
    size = min(deployment.replicas, size + max(0, spare))
    if current is None:
        return Sizes(new=size)

    sizes = {each.name: each.replicas for each in old}
    available = {each.name: min(available_in(each), each.replicas) for each in old}
    # Pods beyond a set's present size are being deleted, even if it is about to grow again.
    removable = sum(sizes.values()) + min(available_in(current), current.replicas, size) - deployment.floor
    # Remove unavailable pods first, and then available ones.
    for keep in (available, {}):
        for name in sizes:
            removed = max(0, min(removable, sizes[name] - keep.get(name, 0)))
            sizes[name] -= removed
            removable -= removed
    return _changes(rollout, {**sizes, current.name: size})


def _recreate(cluster: Store, rollout: Rollout) -> Sizes:
    """Return the next step of a Recreate: scale old ReplicaSets to zero, and start once their pods end."""
    if any(has_pods(cluster, each) for each in rollout.old):
        return _changes(rollout, {each.name: 0 for each in rollout.old})
    if rollout.current is None:
        return Sizes(new=rollout.deployment.replicas)
    return _changes(rollout, {rollout.current.name: rollout.deployment.replicas})


def has_pods(cluster: Store, replicaset: ReplicaSet) -> bool:
    """Return whether a ReplicaSet has a pod that has not ended, even a terminating one, or may create one."""
    return not is_emptied(replicaset) or any(not pod.terminal for pod in cluster.owned_by(POD, replicaset))


def _changes(rollout: Rollout, sizes: dict[str, int]) -> Sizes:
    """Return those of the sizes that differ from the present ones."""
    present = {each.name: each.replicas for each in rollout.sets}
    return Sizes({name: size for name, size in sizes.items() if size != present[name]})


def _scale(cluster: Store, rollout: Rollout) -> Sizes:
    """Return sizes that follow the Deployment's replicas without advancing the rollout."""
    deployment, current, active = rollout.deployment, rollout.current, rollout.active
    if len(active) == 1:
        return Sizes({active[0].name: deployment.replicas})
    if not active:
        chosen = current or max(rollout.sets, key=lambda each: (each.revision, each.created), default=None)
        if chosen is None or (
            deployment.recreate
            and any(has_pods(cluster, each) for each in rollout.sets if each is not chosen)
        ):
            return Sizes()
        return _changes(rollout, {chosen.name: deployment.replicas})
    if (
        current is not None
        and is_observed(current)
        and current.replicas
        == available_in(current)
        == number_in(current, DESIRED_REPLICAS)
        == deployment.replicas
    ):
        return _changes(rollout, {each.name: 0 for each in rollout.old})
    return Sizes(_in_proportion(rollout))


def _in_proportion(rollout: Rollout) -> dict[str, int]:
    """Divide a change in replicas among the active ReplicaSets, in proportion to their sizes."""
    ceiling, active = rollout.deployment.ceiling, rollout.active
    total = sum(each.replicas for each in active)
    left = ceiling - total
    # Of two ReplicaSets of equal size, the newer one grows first and the older one shrinks first.
    largest_first = sorted(reversed(active) if left > 0 else active, key=lambda each: -each.replicas)
    sizes = {}
    for each in largest_first:
        former_ceiling = max(0, number_in(each, MAX_REPLICAS) or 0) or total
        share = (2 * each.replicas * ceiling + former_ceiling) // (2 * former_ceiling) - each.replicas
        change = min(share, left) if left > 0 else max(share, left) if left else 0
        sizes[each.name] = each.replicas + change
        left -= change
    for name in sizes:
        change = max(left, -sizes[name])
        sizes[name] += change
        left -= change
    return sizes
