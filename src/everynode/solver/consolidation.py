"""Finds the nodes whose removal makes a cluster cheaper, and where their pods go.

1. The pods that already wait for a node get the free room first.
2. Empty nodes are removed.
3. The other candidates are sorted by their wasted price, divided by the number of pods that would move
   (`waste.py`), and are examined a batch at a time.
4. For a batch, the solver that plans launches places the pods of several sets of its nodes, on the nodes that
   stay and on new ones. The set that saves the most, less a charge for the disruption, becomes a move.

Every move saves a share of the removed nodes' price, even if each replacement gets the dearest type that it
may launch. The cost of the cluster therefore falls with every move, and with fixed pods and prices the moves
end. The search reads only its input, and counts its effort instead of reading a clock, so the same input
always gives the same moves.

A "move" is some nodes to remove, with their replacements and the places for their pods. An "allowance" is how
many more nodes a NodePool's disruption budgets let go now. "Effort" is an estimate of the solver's work.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from everynode.solver.consolidation_input import (
    ConsolidationInput,
    RemovalRules,
    instance_type_of,
    pool_name,
)
from everynode.solver.move_planner import MovePlanner, Removable
from everynode.solver.moves import ConsolidationResult, Move
from everynode.solver.snapshot import Snapshot
from everynode.solver.snapshot_changes import bound, closing, completed, draining, launched, workloads_on
from everynode.solver.solve import solve
from everynode.solver.waste import wasted_shares

MOST_NODES_IN_A_MOVE = 20
"""One failed launch cancels a whole move, so a large consolidation is made of several."""
_EVICTION_CHARGE = 0.05
"""When moves are compared, each eviction counts as this share of an average pod's hourly cost."""
_SET_SIZES = (12, 8, 6, 4, 3, 2, 1)
"""The search tries removing this many of a batch's first nodes, for each size in turn."""
_MOST_EFFORT = 1150
"""The limit on `MovePlanner.effort`. A batch is not begun if one like the last would exceed it."""
_EFFORT_FOR_A_BATCH = 600
"""The effort after which no further set of one batch's nodes is tried."""


def consolidate(given: ConsolidationInput) -> ConsolidationResult:
    """Return the moves that may start now, within the allowances of their NodePools."""
    snapshot, needed = _with_waiting_pods_placed(given.snapshot)
    rules, blocked, removable = RemovalRules(given), {}, []
    for existing in snapshot.nodes:
        node = existing.node
        if node.name not in given.candidates or node.name in needed:
            continue
        if objection := rules.objection(existing):
            blocked[node.name] = objection
        else:
            listed = instance_type_of(snapshot, node)
            removable.append(
                Removable(node.name, pool_name(node), listed.price if listed else 0, workloads_on(existing))
            )
    empty = sorted((each for each in removable if not each.pods), key=lambda each: -each.price)
    going = _within(empty, Counter({pool: each.empty for pool, each in given.allowances.items()}))
    allowed = Counter({pool: each.underutilized for pool, each in given.allowances.items()})
    allowed.subtract(each.pool for each in going)
    moves = tuple(Move((each.name,), (), {}, each.price) for each in going)
    in_use = [
        each
        for each in removable
        if each.pods and each.name not in given.only_if_empty and allowed[each.pool] > 0
    ]
    if not in_use:
        return ConsolidationResult(moves, blocked, frozenset())
    search = _MoveSearch(given, closing(snapshot, {each.name for each in going}), in_use, allowed)
    return ConsolidationResult((*moves, *search.moves()), blocked, search.unexamined())


def after_moves(given: ConsolidationInput, moves: Sequence[Move]) -> ConsolidationInput:
    """Return the input of the next search, once these moves have been carried out as planned."""
    snapshot, needed = _with_waiting_pods_placed(given.snapshot)
    for move in moves:
        snapshot = bound(launched(draining(snapshot, move.nodes), move.on_existing, move.launches))
    gone = {name for move in moves for name in move.nodes}
    return replace(
        given,
        snapshot=completed(snapshot, gone),
        candidates=given.candidates.difference(gone, needed),
        only_if_empty=given.only_if_empty.union(*(move.on_existing for move in moves)),
    )


def _with_waiting_pods_placed(snapshot: Snapshot) -> tuple[Snapshot, Collection[str]]:
    """Return the snapshot with its pods where provisioning will put them, and the nodes that they get."""
    solution = solve(snapshot) if snapshot.pods else None
    on_existing = solution.on_existing if solution else {}
    return bound(launched(snapshot, on_existing, solution.launches if solution else ())), on_existing.keys()


def _within(nodes: Iterable[Removable], allowed: Counter[str]) -> list[Removable]:
    """Return the first nodes of each pool, as many as `allowed` has for it."""
    taken, chosen = Counter[str](), []
    for each in nodes:
        if taken[each.pool] < allowed[each.pool]:
            taken[each.pool] += 1
            chosen.append(each)
    return chosen


class _MoveSearch:
    """Finds the moves for under-used nodes. Each move is planned on a snapshot that has the earlier ones."""

    def __init__(
        self, given: ConsolidationInput, snapshot: Snapshot, nodes: Sequence[Removable], allowed: Counter[str]
    ) -> None:
        schedulers = {pod.requirements.scheduler_name for each in nodes for pod in each.pods}
        self._any_order = not schedulers <= given.following_schedulers
        """Whether some pod's scheduler ignores our plans, so that a move must fit in any order of binding."""
        self._allowed, self._first = allowed, given.first
        wasted = wasted_shares(snapshot)

        def gain_for_each_pod(each: Removable) -> float:
            return (wasted[each.name] - given.min_saving) * each.price / len(each.pods)

        self._queue = sorted(nodes, key=lambda each: (each.name not in given.first, -gain_for_each_pod(each)))
        """The candidates that have not been examined, the most promising first."""
        if self._any_order and any(pod.node for pod in given.snapshot.pods):
            # The pods that are being moved now could take any room that a new move counts on.
            self._queue = []
        # The solver fills nodes in order, so the nodes that are most likely to stay come first.
        order = {each.name: (1, wasted[each.name]) for each in nodes}
        in_order = sorted(snapshot.nodes, key=lambda each: order.get(each.node.name, (0, 0)))
        self._planner = MovePlanner(
            replace(snapshot, nodes=tuple(in_order)), given.min_saving, any_order=self._any_order
        )
        price_of_a_pod = sum(each.price for each in nodes) / sum(len(each.pods) for each in nodes)
        self._pod_charge = _EVICTION_CHARGE * price_of_a_pod

    def moves(self) -> Iterator[Move]:
        before = 0.0
        # `effort - before` is what the last batch took. Go on only if one more like it is within the limit.
        while self._queue and 2 * self._planner.effort - before < _MOST_EFFORT:
            batch, before = self._queue[:MOST_NODES_IN_A_MOVE], self._planner.effort
            if (move := self._move_from(batch)) is None:
                del self._queue[: len(batch)]
                continue
            yield move
            self._planner.apply(move)
            self._allowed.subtract(each.pool for each in batch if each.name in move.nodes)
            used = {*move.nodes, *move.on_existing}
            # If the scheduler does not follow plans, this move's pods could take the room that a second move
            # counts on. So stop after one.
            left = [] if self._any_order else self._queue
            self._queue = [each for each in left if each.name not in used and self._allowed[each.pool] > 0]

    def unexamined(self) -> frozenset[str]:
        """Return the candidates that neither this search nor the ones that it continues have examined."""
        left = frozenset(each.name for each in self._queue)
        return left & self._first if self._first else left

    def _move_from(self, batch: Sequence[Removable]) -> Move | None:
        """Return the best move among these nodes that the allowances permit, or None if none saves enough."""
        # Look ahead, as if the budgets allowed removing the whole batch.
        best = self._best(batch, Counter(each.pool for each in batch), ())
        chosen = [each for each in batch if best and each.name in best.nodes]
        if len(_within(chosen, self._allowed)) == len(chosen):
            return best
        # The budgets allow only some of these nodes to go now. Send no pods to the others, so that they can
        # go later without any pod moving twice.
        closed = {each.name for each in chosen}
        return self._best(chosen, self._allowed, closed) or self._best(batch, self._allowed, ())

    def _best(
        self, nodes: Sequence[Removable], allowed: Counter[str], closed: Collection[str]
    ) -> Move | None:
        """Try sets of these nodes, and return the move with the highest score. `closed` nodes get no pods.

        It tries all the nodes, then ever fewer of the first ones, and then the best set so far with each node
        added or taken out. If the best move launches nodes, it is planned once more with a thorough packing.
        """
        planner, best = self._planner, None
        # The (nodes, thorough, evenly) already attempted. The empty set is listed so that it is skipped.
        tried = {(frozenset[str](), False, False)}
        enough = planner.effort + _EFFORT_FOR_A_BATCH

        def attempt(names: Collection[str], *, thorough: bool = False, evenly: bool = False) -> None:
            nonlocal best
            chosen = [each for each in nodes if each.name in names]
            if (case := (frozenset(names), thorough, evenly)) in tried or len(_within(chosen, allowed)) < len(
                chosen
            ):
                return
            tried.add(case)
            for move in planner.proposals(chosen, closed, thorough=thorough, evenly=evenly):
                if (best is None or self._score(move) > self._score(best)) and planner.is_safe(move):
                    best = move
                    return

        def first(size: int) -> list[str]:
            movable = (each for each in nodes if each.name not in planner.stuck)
            return [each.name for each in _within(movable, allowed)[:size]]

        # The first attempt finds the nodes whose pods can go nowhere, and the second leaves those out.
        attempt(first(len(nodes)))
        attempt(first(len(nodes)))
        if best and not best.launches:
            return best
        for size in _SET_SIZES:
            if planner.effort < enough:
                attempt(first(size))
        if best is None:
            attempt(first(1))  # In a large cluster, the first attempt can use up all the effort.
        for toggled in nodes:
            if planner.effort < enough:
                attempt(set(best.nodes if best else ()) ^ {toggled.name})
        if best and best.launches and planner.effort < enough + _EFFORT_FOR_A_BATCH / 10:
            attempt(best.nodes, thorough=True)
            if best.launches and best.on_existing:
                attempt(best.nodes, thorough=True, evenly=True)
        return best

    def _score(self, move: Move) -> float:
        return move.cost_before - move.cost_after - self._pod_charge * len(move.pods)
