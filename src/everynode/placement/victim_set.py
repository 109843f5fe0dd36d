"""Finds the smallest set of pods whose eviction frees the needed resources, by branch and bound."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from everynode.model.pods import Pod
from everynode.model.quantities import Resources

STEPS = 20_000
"""The most steps that one search may take. The best set found by then is used."""
_STEPS_PER_CHECK = 50
"""One call of `enough` counts as this many steps, because it runs the scheduling filters."""

Cost = tuple[int, float]
"""The sum of the pods' priorities, and then the sum of their `_VictimOption.share`. Lower is better."""


class VictimSet(NamedTuple):
    """The result of a search for victims. `pods` is None if no set was found."""

    pods: tuple[Pod, ...] | None
    exhaustive: bool
    """False if the search ran out of steps."""


def equivalence_key(pod: Pod) -> Hashable:
    """Return a key that is equal for pods that the filters and disruption budgets cannot tell apart."""
    labels = tuple(pod.labels.items())
    return pod.namespace, pod.requirements, labels, pod.claims, pod.pinned_to, pod.phase, pod.ready


def smallest_victim_set(
    need: Resources,
    required: Sequence[Pod],
    candidates: Sequence[Pod],
    most: int,
    allowed: Callable[[Sequence[Pod]], bool],
    enough: Callable[[Sequence[Pod]], bool],
) -> VictimSet:
    """Return the best set of at most `most` pods that frees `need` and includes the `required` pods.

    The best set has the fewest pods, then the lowest priorities, then the smallest requests. Among equivalent
    pods, earlier candidates are chosen first. `allowed` prunes the search: it must be cheap, and must reject
    every superset of a set that it rejects. `enough` is the final check of a set that frees `need`.
    """
    search = _BranchAndBound(need, candidates, allowed, enough)
    left = [
        amount - sum(pod.requirements.requests.get(name, 0) for pod in required)
        for name, amount in need.items()
    ]
    if allowed(required):
        for count in range(min(most - len(required), len(candidates)) + 1):
            search.extend(list(required), left, 0, count, (0, 0.0))
            if search.best is not None or search.steps >= STEPS:
                break
    return VictimSet(search.best, search.steps < STEPS)


class _VictimOption(NamedTuple):
    pod: Pod
    amounts: list[int]
    share: float
    """The pod's requests as multiples of the need, summed over the resources."""
    group: int
    """Equivalent pods have the same number, so that only one of them is tried at each depth."""


class _BranchAndBound:
    """The state of one search for the best set of victims."""

    def __init__(
        self,
        need: Resources,
        candidates: Sequence[Pod],
        allowed: Callable[[Sequence[Pod]], bool],
        enough: Callable[[Sequence[Pod]], bool],
    ) -> None:
        self.best: tuple[Pod, ...] | None = None
        self.steps = 0
        self._best_cost: Cost | None = None
        self._allowed, self._enough = allowed, enough
        groups: dict[Hashable, int] = {}
        options = []
        for pod in candidates:
            amounts = [pod.requirements.requests.get(name, 0) for name in need]
            share = sum(amount / needed for amount, needed in zip(amounts, need.values(), strict=True))
            if share:
                options.append(
                    _VictimOption(pod, amounts, share, groups.setdefault(equivalence_key(pod), len(groups)))
                )
        self._options = sorted(options, key=lambda option: (-option.share, option.group))
        # `_most_freed[i][r][n]` is the most of resource r that n of the options from index i on can free.
        self._most_freed = [[[0] for _ in need]]
        largest: list[list[int]] = [[] for _ in need]
        for option in reversed(self._options):
            largest = [
                sorted([*have, new], reverse=True) for have, new in zip(largest, option.amounts, strict=True)
            ]
            self._most_freed.append([[0, *accumulate(amounts)] for amounts in largest])
        self._most_freed.reverse()

    def extend(self, chosen: list[Pod], left: list[int], start: int, count: int, cost: Cost) -> None:
        """Try each way of adding exactly `count` options from index `start` on.

        `left` has the amount of each needed resource that must still be freed.
        """
        if not count:
            if all(amount <= 0 for amount in left) and (self._best_cost is None or cost < self._best_cost):
                self.steps += _STEPS_PER_CHECK
                if self._enough(chosen):
                    self.best, self._best_cost = tuple(chosen), cost
            return
        tried = None
        for index in range(start, len(self._options) - count + 1):
            option = self._options[index]
            if option.group == tried:
                continue
            tried = option.group
            self.steps += 1
            most_freed = self._most_freed[index]
            if self.steps >= STEPS or any(
                amount > sums[count] for amount, sums in zip(left, most_freed, strict=True)
            ):
                return
            chosen.append(option.pod)
            if self._allowed(chosen):
                rest = [amount - freed for amount, freed in zip(left, option.amounts, strict=True)]
                self.extend(
                    chosen,
                    rest,
                    index + 1,
                    count - 1,
                    (cost[0] + option.pod.requirements.priority, cost[1] + option.share),
                )
            chosen.pop()
