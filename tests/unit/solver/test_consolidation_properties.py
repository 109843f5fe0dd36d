"""Consolidation on small random clusters, judged by the validator in `worlds.py`.

Each cluster has a few of the nodes that the solver launches for a random world. Each got any one of its
allowed types, and has lost some pods. The moves are carried out on the test's own model, and the cache is
built anew for each search.
"""

import random
from collections import Counter
from itertools import count
from types import SimpleNamespace as Thing

import pytest

from everynode.files.catalog import parse_catalog
from everynode.placement.reservation_cache import ReservationCache
from everynode.solver.consolidation import consolidate
from everynode.solver.moves import MIN_SAVING
from everynode.solver.snapshot import take_snapshot
from everynode.solver.solve import solve
from tests.support import objects, views
from tests.unit.solver import worlds
from tests.unit.solver.builders import HOSTNAME, ZONE
from tests.unit.solver.consolidating import FOLLOWING, highest_cost, input_for, pool_node

MOST_NODES = 5
ORDERS = 10


class Model:
    """The nodes of one world, each with the names of its pods."""

    def __init__(self, rng):
        self.world = world = worlds.draw(rng, most_replicas=9)
        world.nodes = []
        self.catalog = parse_catalog(worlds.catalog_of(world).encode(), "test")
        manifests = list(worlds.manifests_of(world))
        self.fixed = [each for each in manifests if each["kind"] != "Deployment"]
        self.templates = {
            each["metadata"]["name"]: each for each in manifests if each["kind"] == "Deployment"
        }
        self.workloads = {f"{each.name}-{n}": each for each in world.workloads for n in range(each.replicas)}
        self.nodes, self._serial = {}, count()
        cluster = views.cluster_of(*self.fixed, *map(self._pod, self.workloads))
        snapshot = take_snapshot(ReservationCache(cluster), self.catalog, cluster.unbound_pods(), views.T0)
        launches = solve(snapshot, thorough=False).launches
        for launch in rng.sample(launches, min(len(launches), MOST_NODES)):
            node = self.launch(rng.choice((launch.offering, *launch.alternatives)))
            node.pods += [pod.name for pod in launch.pods if rng.random() < 0.8]

    def _pod(self, name, node=None):
        deployment = self.templates[self.workloads[name].name]
        template = deployment["spec"]["template"]
        spec = {**template["spec"], "nodeName": node or ""}
        pod = objects.manifest("v1", "Pod", name, "default", template["metadata"]["labels"], spec=spec)
        return views.stored(pod, owner=deployment, status=views.running() if node else None)

    def launch(self, offering):
        wanted = offering.pool.name, offering.type.name, offering.zone
        possible = worlds.possible_nodes(self.world)
        node = next(
            each for each in possible if (each.pool.name, each.type.name, each.labels[ZONE]) == wanted
        )
        name = f"n{next(self._serial)}"
        self.nodes[name] = Thing(**vars(node), name=name, pods=[])
        return self.nodes[name]

    def cluster(self):
        manifests = list(self.fixed)
        for name, node in self.nodes.items():
            place = node.type.name, node.labels[ZONE], node.pool.name, self.catalog
            taints = ["special=yes:NoSchedule"] * node.tainted
            manifests += [pool_node(name, *place, labels=node.labels, taints=taints)]
            manifests += [self._pod(pod, name) for pod in node.pods]
        return views.cluster_of(*manifests)

    def cost(self):
        return sum(node.type.price for node in self.nodes.values())

    def admits(self, node, pod):
        """Return whether a scheduler could bind the pod to the node now."""
        workload = self.workloads[pod]
        for key, skew in workload.spread.items():
            counts = Counter()
            for each in self.nodes.values():
                if worlds.selects(workload, each):
                    counts[each.labels.get(key, each.name)] += self._on(each).count(workload)
            if counts[node.labels.get(key, node.name)] + 1 > min(counts.values(), default=0) + skew:
                return False
        in_zone = [each for each in self.nodes.values() if each.labels[ZONE] == node.labels[ZONE]]
        shunned = any(worlds.shun(workload, other, ZONE) for each in in_zone for other in self._on(each))
        return not shunned and worlds.holds(self.world, node, [*self._on(node), workload])

    def _on(self, node):
        return [self.workloads[pod] for pod in node.pods]

    def drain(self, rng, leaving, slots=None):
        """Evict the nodes' pods in random order, and bind each at once to a random node that admits it.

        With `slots`, a pod may only take a place that the plan has for its workload. Returns the first pod
        that finds no node, or None.
        """
        evictions = [(self.nodes[name], pod) for name in leaving for pod in self.nodes[name].pods]
        rng.shuffle(evictions)
        for origin, pod in evictions:
            origin.pods.remove(pod)
            workload = self.workloads[pod].name
            staying = (node for name, node in self.nodes.items() if name not in leaving)
            planned = (node for node in staying if slots is None or slots[node.name, workload])
            if not (fitting := [node for node in planned if self.admits(node, pod)]):
                return pod
            (node := rng.choice(fitting)).pods.append(pod)
            if slots is not None:
                slots[node.name, workload] -= 1
        return None


def carry_out(model, rng, move, following):
    """Launch, drain and remove as the provisioner would. Returns the nodes that were planned to get pods."""
    destinations = {
        **move.on_existing,
        **{model.launch(each.offering).name: each.pods for each in move.launches},
    }
    slots = Counter((name, pod.labels["app"]) for name, pods in destinations.items() for pod in pods)
    before = {name: list(node.pods) for name, node in model.nodes.items()}
    for _ in range(ORDERS):
        for name, pods in before.items():
            model.nodes[name].pods = list(pods)
        assert model.drain(rng, move.nodes, slots.copy() if following else None) is None
    for name in move.nodes:
        del model.nodes[name]
    return destinations.keys()


def run_to_the_end(seed, following, *, remember):
    """Consolidate one world until no move is left, check each move, and return the moves."""
    rng = random.Random(seed)
    model, budget = Model(rng), rng.choice((1, 2, 100))
    received, done = set(), []
    options = {"allowed": (budget, budget), "following_schedulers": following}
    for _ in range(100):
        given = input_for(model.cluster(), model.catalog, only_if_empty=received, **options)
        if not (moves := consolidate(given).moves):
            return done
        removed = Counter(model.nodes[name].pool.name for move in moves for name in move.nodes)
        assert max(removed.values()) <= budget
        for move in moves:
            cost, price = model.cost(), sum(model.nodes[name].type.price for name in move.nodes)
            assert highest_cost(move) <= price * (1 - MIN_SAVING) + 1e-9
            assert not received & {name for name in move.nodes if model.nodes[name].pods}
            destinations = carry_out(model, rng, move, following)
            assert model.cost() <= cost - price * MIN_SAVING + 1e-9
            received |= destinations if remember else set()
        done += moves
    pytest.fail(f"the moves of seed {seed} do not end")


@pytest.mark.parametrize(
    ("following", "remember"),
    [(FOLLOWING, True), ([], False)],
    ids=["our scheduler", "any scheduler, with no memory of earlier moves"],
)
@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 300), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_the_moves_fit_in_every_order_of_eviction_and_end(following, remember, seeds):
    moves = []
    for seed in seeds:
        try:
            moves += run_to_the_end(seed, following, remember=remember)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    # The worlds must be varied enough to show something.
    assert sum(bool(move.on_existing) for move in moves) >= 10
    assert sum(bool(move.launches) for move in moves) >= 10
    assert any(len(move.nodes) > 1 and len(move.launches) > bool(following) for move in moves)
    keys = {each.topology_key for move in moves for pod in move.pods for each in pod.requirements.spread}
    assert keys == {ZONE, HOSTNAME}
