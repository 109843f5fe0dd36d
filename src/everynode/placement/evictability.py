"""Decides whether a pod may be evicted, from its annotations, its owner and its PodDisruptionBudgets."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum

from everynode.cache.store import Store
from everynode.model.pods import Pod
from everynode.model.policies import DISRUPTION_BUDGET, DisruptionBudget
from everynode.model.records import Key, Object
from everynode.model.rightsize import mark_of
from everynode.model.times import Instant, parse_duration
from everynode.placement.unsupported import unsupported_feature

DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"


class EvictionBlocker(Enum):
    """A reason not to evict a pod. The value follows the pod's name in a message."""

    DAEMON = "belongs to a DaemonSet"
    STATIC = "is static"
    DO_NOT_DISRUPT = f"is marked {DO_NOT_DISRUPT}"
    NOT_SAFE_TO_EVICT = f"is marked {SAFE_TO_EVICT}=false"
    OWNERLESS = "has no controller to replace it"
    UNSUPPORTED = "uses a scheduling feature that everynode cannot judge"
    JOB = "belongs to a Job, or runs to completion like one"
    LOCAL_STORAGE = "has local storage"


def marked_do_not_disrupt(record: Object) -> bool:
    """Return whether a node or NodeClaim has the do-not-disrupt annotation, with any value but "false".

    It does not count if everynode's own `rightsize` component set it, because that is meant for Karpenter
    alone.
    """
    if (mark := mark_of(record)) is not None and mark.owns_do_not_disrupt:
        return False
    return record.annotations.get(DO_NOT_DISRUPT, "false") != "false"


def is_protected(pod: Pod, now: Instant) -> bool:
    """Return whether the pod's do-not-disrupt annotation is in force.

    The value may be a duration, which counts from the pod's start. Any other value but "false" protects for
    ever, so that a typo does not get the pod evicted.
    """
    value = pod.annotations.get(DO_NOT_DISRUPT, "false")
    if value in ("true", "false"):
        return value == "true"
    try:
        duration = parse_duration(value)
    except ValueError:
        return True
    return duration > 0 and (pod.started is None or now < pod.started + duration)


def eviction_blocker(
    pod: Pod, now: Instant, waived: Collection[EvictionBlocker] = ()
) -> EvictionBlocker | None:
    """Return the first reason not to evict the pod, apart from disruption budgets.

    Only `JOB` and `LOCAL_STORAGE` can be `waived`.
    """
    safe_to_evict = pod.annotations.get(SAFE_TO_EVICT)
    if pod.is_daemon:
        return EvictionBlocker.DAEMON
    if pod.is_static:
        return EvictionBlocker.STATIC
    if is_protected(pod, now):
        return EvictionBlocker.DO_NOT_DISRUPT
    if safe_to_evict == "false":
        return EvictionBlocker.NOT_SAFE_TO_EVICT
    if pod.owner is None:
        return EvictionBlocker.OWNERLESS
    if unsupported_feature(pod.requirements):
        return EvictionBlocker.UNSUPPORTED
    if safe_to_evict == "true":
        return None  # The pod's author accepts the loss of its work and its files.
    # Workflow engines also create pods that run to completion, and most do not replace an evicted one.
    if (pod.owner.kind == "Job" or pod.requirements.runs_to_completion) and EvictionBlocker.JOB not in waived:
        return EvictionBlocker.JOB
    if pod.has_local_storage and EvictionBlocker.LOCAL_STORAGE not in waived:
        return EvictionBlocker.LOCAL_STORAGE
    return None


class Budgets:
    """A snapshot of the PodDisruptionBudgets. Make a new one for each decision."""

    def __init__(self, cluster: Store) -> None:
        self._index: dict[tuple[str, tuple[str, str] | None], list[DisruptionBudget]] = {}
        """The budgets by namespace, and by one label that their selector requires, if there is one."""
        for budget in cluster.table(DISRUPTION_BUDGET).values():
            label = next(iter(budget.selector.match_labels.items()), None) if budget.selector else None
            self._index.setdefault((budget.namespace, label), []).append(budget)

    def charged_for(self, pod: Pod) -> Sequence[DisruptionBudget]:
        """Return the budgets that evicting the pod counts against. The API checks none for a Pending pod."""
        if not pod.active or pod.phase == "Pending":
            return ()
        indexed = (self._index.get((pod.namespace, label), ()) for label in (None, *pod.labels.items()))
        return [budget for budgets in indexed for budget in budgets if budget.covers(pod)]

    def objection(self, pods: Iterable[Pod]) -> str | None:
        """Return why the budgets do not allow evicting all these pods at once, or None if they allow it."""
        for _, budgets, exceeded in self._charges(pod for pod in pods if not self._is_exempt(pod)):
            if len(budgets) > 1:
                names = " and ".join(sorted(budget.key for budget in budgets))
                return f"is covered by the disruption budgets {names}, and Kubernetes evicts no such pod"
            if exceeded:
                return f"is protected by the disruption budget {budgets[0].key}"
        return None

    def violated_by(self, pods: Iterable[Pod]) -> set[Key]:
        """Return the keys of the pods that would exceed a budget if all were deleted in this order."""
        return {pod.key for pod, _, exceeded in self._charges(pods) if exceeded}

    def _is_exempt(self, pod: Pod) -> bool:
        """Return whether the pod is not Ready, and its only budget lets such a pod be evicted at any time."""
        return not pod.ready and [budget.ignores_unready for budget in self.charged_for(pod)] == [True]

    def _charges(self, pods: Iterable[Pod]) -> Iterator[tuple[Pod, Sequence[DisruptionBudget], bool]]:
        """Yield each pod with its budgets, and whether it exceeds one after the pods before it have gone."""
        used: Counter[str] = Counter()
        for pod in pods:
            budgets = self.charged_for(pod)
            # A pod in a budget's `disruptedPods` has already been subtracted from what it allows.
            charged = [budget for budget in budgets if pod.name not in budget.disrupted]
            for budget in charged:
                used[budget.key] += 1
            yield pod, budgets, any(used[budget.key] > budget.allowed for budget in charged)
