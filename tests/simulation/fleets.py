"""Schedules in which the provisioner owns every node, and has reasons of every kind to remove them.

Each has four parts: edits under faults, one edit without faults, hours in which nothing changes, and the
deletion of all workloads.
"""

import asyncio
import time
from functools import partial

from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import REPLICASET
from everynode.model.disruption_commands import COMMAND
from everynode.model.karpenter import NODE_CLAIM, NODE_POOL
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.model.times import format_instant
from everynode.runtime.manager import import_components
from tests.simulation.faults import Faults
from tests.simulation.node_disruption import NodeDisruptionInvariants
from tests.simulation.process import Process
from tests.simulation.schedules import Way, arranged_for, disturb, run, settings_for, until
from tests.simulation.surroundings import Surroundings
from tests.support import objects

HOUR = 3600
QUIET_HOURS = 3
"""Longer than the hour after which a node may be consolidated, or replaced as too small, once more."""
MOVES_END_WITHIN, MOST_LAUNCHES = 4 * HOUR, 20
"""Once nothing changes. That many launches would replace the largest fleet here several times."""
APPS = ("batch", "web", "ingress")
HABITS = (
    *3 * ("scale",),
    *("relabel_pool", "shorten_lifetimes", "add_daemon", "add_exporter"),
    *("break_node", "delete_claim", "force_delete_claim"),
)


class FleetUser:
    """The pool has room for every pod, so that none is Pending for long."""

    def __init__(self, world, rng, habits):
        self._world, self._rng, self._truth = world, rng, world.truth
        self._habits = habits or (*HABITS, *3 * rng.sample(HABITS, 2))
        self._team = 0

    def populate(self):
        rng, world = self._rng, self._world
        disruption = {
            "consolidateAfter": rng.choice(("0s", "20s")),
            "budgets": [{"nodes": rng.choice("112")}],
        }
        template = {"metadata": {"labels": {"team": "0"}}, "spec": {"requirements": []}}
        spec = {"disruption": disruption, "template": template}
        world.create(objects.manifest("v1", "Namespace", "default"))
        world.create(objects.manifest("karpenter.sh/v1", "NodePool", "general", spec=spec))
        world.create(
            objects.replicaset("batch", replicas=rng.choice((3, 6)), cpu=rng.choice(("600m", "950m")))
        )
        world.create(objects.replicaset("web", replicas=rng.choice((1, 4)), cpu="450m"))
        world.create(objects.replicaset("ingress", replicas=rng.choice((0, 2)), cpu="100m", host_port=80))
        spec = {"selector": {"matchLabels": {"app": "batch"}}, "minAvailable": 1}
        world.create(objects.manifest("policy/v1", "PodDisruptionBudget", "batch", "default", spec=spec))

    def act(self):
        getattr(self, self._rng.choice(self._habits))()

    def scale(self):
        app = self._rng.choice(APPS)
        self.set_replicas(
            app, self._rng.choice({"batch": (2, 3, 7), "web": (0, 1, 5), "ingress": (0, 1, 3)}[app])
        )

    def set_replicas(self, app, replicas):
        self._world.patch(REPLICASET, f"default/{app}", {"spec": {"replicas": replicas}})

    def relabel_pool(self):
        self._team += 1
        self._edit_template({"metadata": {"labels": {"team": str(self._team)}}})

    def shorten_lifetimes(self):
        self._edit_template({"spec": {"expireAfter": "45s"}})

    def _edit_template(self, template):
        self._world.patch(NODE_POOL, "general", {"spec": {"template": template}})

    def add_daemon(self):
        self._add_daemonset(("logs",), cpu="400m")

    def add_exporter(self):
        """The second exporter can never run, because the first has its host port on every node."""
        self._add_daemonset(("exporter", "second-exporter"), cpu="50m", host_port=9100)

    def _add_daemonset(self, names, **spec):
        for name in [name for name in names if f"default/{name}" not in self._truth.table(DAEMONSET)][:1]:
            self._world.create(objects.daemonset(name, **spec))

    def break_node(self):
        for node in self._one_of(node for node in self._truth.nodes.values() if node.ready):
            self._set_readiness(node, "Unknown")

    def _set_readiness(self, node, status):
        unreachable = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
        taints = self._world.manifest(NODE, node.key)["spec"].get("taints", ())
        taints = [each for each in taints if each != unreachable] + [unreachable] * (status != "True")
        ready = {"type": "Ready", "status": status, "lastTransitionTime": format_instant(self._world.now)}
        self._world.patch(NODE, node.key, {"spec": {"taints": taints}, "status": {"conditions": [ready]}})

    def delete_claim(self):
        for name in self._one_of(self._truth.table(NODE_CLAIM)):
            self._world.delete(NODE_CLAIM, name)

    def force_delete_claim(self):
        """Remove a claim despite its finalizer, which leaves its machine running."""
        for name in self._one_of(self._truth.table(NODE_CLAIM)):
            self._world.remove(NODE_CLAIM, name)

    def _one_of(self, choices):
        choices = list(choices)
        return self._rng.sample(choices, min(1, len(choices)))

    def make_peace(self):
        """End what would rightly keep nodes changing, or keep them from being replaced."""
        self._edit_template({"spec": {"expireAfter": None}})
        for node in [node for node in self._truth.nodes.values() if node.readiness and not node.ready]:
            self._set_readiness(node, "True")
        # A node that lost its claim in mid-drain keeps the taint, and so counts against the budget.
        claimed = {claim.provider_id for claim in self._truth.table(NODE_CLAIM).values()}
        for node in [node for node in self._truth.nodes.values() if node.provider_id not in claimed]:
            self._world.patch(NODE, node.key, {"spec": {"taints": None}})


def check_at_rest(world):
    """Every workload runs, no node is held, and each node that has a claim matches the pool."""
    truth = world.truth
    team = truth.table(NODE_POOL)["general"].node_labels["team"]
    for app in APPS:
        replicaset = truth.table(REPLICASET)[f"default/{app}"]
        ready = [pod.ready and pod.active for pod in truth.owned_by(POD, replicaset)]
        assert ready == [True] * replicaset.replicas, f"left waiting: {app} has the pods {ready}"
    for claim in truth.table(NODE_CLAIM).values():
        node = truth.nodes.get(claim.node)
        assert node and not claim.deleted, f"leaked machine: the claim {claim.name} has no working node"
        assert COMMAND not in claim.annotations and not node.taints, f"left held: {node.name}"
        assert node.labels["team"] == team and claim.expire_after > HOUR, f"drift: {node.name} remains"


def check_nothing_is_left(world):
    left = [*world.truth.nodes, *world.truth.table(NODE_CLAIM)]
    assert not left, f"leaked machine: {left} outlive all workloads"


async def until_moves_end(invariants, quiet_for):
    began, launches = time.monotonic(), invariants.counts["launches"]
    while (wait := max(began, invariants.last_change) + quiet_for - time.monotonic()) > 0:
        few = invariants.counts["launches"] <= launches + MOST_LAUNCHES
        assert few and invariants.last_change < began + MOVES_END_WITHIN, "endless moves: nodes keep changing"
        await asyncio.sleep(min(wait, 60))


async def _whole_life(world, rng, habits):
    Surroundings(world, rng)
    user = FleetUser(world, rng, habits)
    settings = settings_for({"daemonset", "replicaset", "scheduler", "provisioner"})
    process = Process(world, rng, settings, import_components(settings))
    invariants, faults = NodeDisruptionInvariants(world, process), Faults(rng, process)
    user.populate()
    process.start()
    await asyncio.sleep(30)
    await disturb(rng, faults, user.act)
    await asyncio.sleep(rng.choice((0, 150)))
    user.make_peace()
    await until(partial(check_at_rest, world), HOUR)
    await until_moves_end(invariants, 120)

    # With no fault and no new pod, every pod that is created replaces an evicted one, and must find room.
    def on_pod(old, new):
        stuck = new and not new.is_daemon and new.unschedulable
        assert not stuck, f"nowhere to go: {new.name} replaces an evicted pod, and is unschedulable"

    world.truth.subscribe(POD, on_pod)
    rng.choice((user.relabel_pool, partial(user.set_replicas, "batch", 2)))()
    await until_moves_end(invariants, QUIET_HOURS * HOUR)
    check_at_rest(world)

    for app in APPS:
        user.set_replicas(app, 0)
    await until(partial(check_nothing_is_left, world), HOUR / 4)
    return process.fired + invariants.counts


def play(seed, habits=()):
    """Return counts of the faults that struck, and of the nodes that were removed."""
    with arranged_for(Way.PROVISIONING):
        return run(seed, partial(_whole_life, habits=habits))
