"""What must hold at every binding and eviction. The sums are done afresh here, from the true cluster."""

import time
from collections import Counter
from dataclasses import dataclass

from everynode.controllers.repair.core.cordon import REPAIR_ANNOTATION
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.model.policies import DISRUPTION_BUDGET
from everynode.model.workloads import REPLICA_FAILURE
from everynode.placement.evictability import DO_NOT_DISRUPT
from tests.simulation.surroundings import overflows, pods_on


def cpu(requirements):
    return requirements.requests.get("cpu", 0)


def wants(daemonset, node):
    return daemonset.template.requirements.node_selector.items() <= node.labels.items()


def is_current(truth, pod):
    """Return True if a daemon's pod has the image and the size of its DaemonSet's template."""
    daemonset = truth.daemonsets.get(f"{pod.namespace}/{pod.owner.name}")
    if daemonset is None:
        return False
    wanted = daemonset.template.requirements
    return (pod.requirements.images, pod.requirements.requests) == (wanted.images, wanted.requests)


@dataclass(frozen=True)
class Knowledge:
    """What everynode's cache showed as it decided on a binding."""

    node: object
    occupants: list
    daemonsets: dict

    @classmethod
    def of(cls, life, node):
        cache = life.cluster
        return cls(cache.nodes.get(node), list(cache.node_info(node).pods.values()), dict(cache.daemonsets))


class RoomInvariants:
    """No binding by our own scheduler over-commits a node, or gives a daemon's room away."""

    def __init__(self, world, process):
        self._truth = world.truth
        self._known = {}
        """What was known as the scheduler placed a pod, by its UID and the node."""
        self._decided_at = {}
        self.counts = Counter()
        world.truth.subscribe(POD, self._on_pod)
        process.on_start.append(self._follow_the_ledger)

    def _follow_the_ledger(self, life):
        def on_occupant(node, old, new):
            if old is None and new and not new.node:
                self._known[new.uid, node] = Knowledge.of(life, node)
                self._decided_at[new.uid] = time.monotonic()

        life.cluster.occupancy.subscribe(on_occupant)

    def _on_pod(self, old, new):
        if old is None or old.node or new is None or (node := self._truth.nodes.get(new.node)) is None:
            return
        self.counts["bindings"] += 1
        pods = pods_on(self._truth, node.name)
        fits = not overflows(node, [pod.requirements for pod in pods])
        assert fits, f"over-commit: {new.name} does not fit on {node.name}"
        if not new.is_daemon:
            self._check_room(new, node, pods, self._known[new.uid, node.name])

    def _check_room(self, pod, node, pods, known):
        """Room that the daemons had, even counting pods that only our cache still showed, is still theirs."""
        owed = known_daemonsets(self._truth, known, node)
        if any(has_no_claim_against(pod, each) for each in owed):
            return
        claims = [(each, cpu(each.template.requirements)) for each in owed]
        before = {each.uid: each for each in (*known.occupants, *pods) if each.uid != pod.uid}.values()
        # A binding that overtook this one answers for itself.
        staying = [
            each for each in pods if each.active and self._decided_at[each.uid] <= self._decided_at[pod.uid]
        ]
        fitted = needed(claims, before, together=sum) <= node.allocatable["cpu"]
        if owed and fitted and needed(claims, staying, together=max) > node.allocatable["cpu"]:
            raise AssertionError(f"room: {pod.name} took what the daemons need on {node.name}")


def known_daemonsets(truth, known, node):
    """Return the node's DaemonSets as the cache showed them, or none if it had missed an edit of one."""
    believed = [each for each in known.daemonsets.values() if wants(each, known.node or node)]
    for each in believed:
        latest = truth.daemonsets.get(each.key)
        if not latest or (latest.uid, latest.generation) != (each.uid, each.generation):
            return []
    return believed if all(wants(each, node) for each in believed) else []


def has_no_claim_against(pod, daemonset):
    return pod.requirements.outranks(daemonset.template.requirements) or daemonset.condition(REPLICA_FAILURE)


def pods_of(daemonset, pods):
    return [pod for pod in pods if pod.owner and pod.owner.uid == daemonset.uid]


def needed(claims, pods, together):
    """Return the millicores of these pods, with each daemon counted at the larger of its pods and its claim.

    `claims` has pairs of a DaemonSet and millicores. `together` combines the pods of one that surges.
    """
    total = sum(cpu(pod.requirements) for pod in pods)
    for daemonset, size in claims:
        own = [cpu(pod.requirements) for pod in pods_of(daemonset, pods)]
        total += (together([size, *own]) if daemonset.surges else max(size, sum(own))) - sum(own)
    return total


class DisruptionInvariants:
    """Neither repair nor a drain breaks a budget or moves a protected pod, and a user's cordon stays."""

    def __init__(self, world, user, settings):
        self._world, self._user, self._settings = world, user, settings
        self.evictions = self.cordons = 0
        world.truth.subscribe(POD, self._on_pod)
        world.truth.subscribe(NODE, self._on_node)

    def _on_pod(self, old, new):
        if self._world.author not in ("repair", "provisioner") or not old.active or (new and new.active):
            return
        self.evictions += 1
        waits = self._world.author == "repair" and self._settings.repair == "wait"
        assert not waits, "eviction: repair was told only to wait"
        # Like `kubectl drain --force`, deleting a NodeClaim ends even the pods that have no owner.
        replaced = old.owner or self._world.author == "provisioner"
        assert replaced, f"eviction: nothing will replace {old.name} elsewhere"
        if old.is_daemon:
            assert self._world.author == "provisioner", f"eviction: {old.name} is a daemon's pod"
        assert DO_NOT_DISRUPT not in old.annotations, f"eviction: {old.name} is not to be disrupted"
        for budget in self._world.truth.table(DISRUPTION_BUDGET).values():
            broken = old.ready and budget.covers(old) and self._world.spare_pods(budget) < 0
            assert not broken, f"budget: {budget.name} could not spare {old.name}"

    def _on_node(self, old, new):
        if self._world.author != "repair":
            return
        assert new.cordoned or new.name not in self._user.cordoned, (
            f"cordon: {new.name}'s was not ours to lift"
        )
        if new.cordoned and not old.cordoned:
            self.cordons += 1
            nodes = self._world.truth.nodes.values()
            ours = [node.name for node in nodes if node.cordoned and REPAIR_ANNOTATION in node.annotations]
            ours = [name for name in ours if name not in self._user.cordoned]
            assert len(ours) <= self._settings.repair_max_nodes, f"cordon: {ours} are all under repair"
