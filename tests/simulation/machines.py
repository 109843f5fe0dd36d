"""What must hold while the provisioner launches and removes nodes."""

from everynode.model.karpenter import NODE_CLAIM, POOL_LABEL
from everynode.model.nodes import INSTANCE_TYPE, NODE
from everynode.placement.evictability import DO_NOT_DISRUPT
from tests.simulation.surroundings import pods_on
from tests.support.objects import manifest

CPUS = {"small": 2, "large": 3}
"""As in `catalog.csv`."""
LIMIT = 5

POOL = manifest(
    "karpenter.sh/v1",
    "NodePool",
    "general",
    spec={
        "limits": {"cpu": str(LIMIT)},
        "disruption": {"consolidateAfter": "20s"},
        "template": {"metadata": {"labels": {"tier": "a"}}, "spec": {"requirements": []}},
    },
)


class MachineInvariants:
    """The pool keeps to its limit, and a node goes only when it is drained."""

    def __init__(self, world, process):
        self._world, self._truth = world, world.truth
        self._known = {}
        """For each node that we set out to delete, the pods that our cache showed on it."""
        self.launches = 0
        process.on_send.append(self._on_send)
        world.truth.subscribe(NODE_CLAIM, self._on_claim)
        world.truth.subscribe(NODE, self._on_node)

    def _on_send(self, life, author, action):
        if getattr(action, "kind", None) is NODE and hasattr(action, "target"):
            self._known[action.target.uid] = {pod.uid for pod in pods_on(life.cluster, action.target.name)}

    def _on_claim(self, old, new):
        if old is None:
            self.launches += 1
            claims = [claim for claim in self._truth.table(NODE_CLAIM).values() if claim.deleted is None]
            cpus = sum(CPUS[claim.labels[INSTANCE_TYPE]] for claim in claims)
            assert cpus <= LIMIT, f"limit: the pool has claimed {cpus} CPUs"

    def _on_node(self, old, new):
        if new is not None or self._world.author != "provisioner":
            return
        for pod in pods_on(self._truth, old.name):
            spared = pod.is_daemon and DO_NOT_DISRUPT not in pod.annotations
            known = pod.uid in self._known[old.uid]
            assert spared or not (pod.active and known), f"drain: {old.name} went with {pod.name} on it"


def check_machines(world):
    """Each claim has its node, and no node runs idle. One that lost its claim is left while it has pods."""
    truth = world.truth
    nodes = [node for node in truth.nodes.values() if POOL_LABEL in node.labels]
    for claim in truth.table(NODE_CLAIM).values():
        assert claim.node in truth.nodes, f"leak: the claim {claim.name} has no node"
    for node in nodes:
        assert not node.taints, f"left held: {node.name} is still closed"
        assert not all(pod.is_daemon for pod in pods_on(truth, node.name)), f"leak: {node.name} runs nothing"
