"""Starts the real Karpenter, with its kwok provider, on a `Plane`."""

import json
import time
from contextlib import ExitStack, contextmanager

from everynode.model.karpenter import CAPACITY_TYPE, DISRUPTED, UNREGISTERED
from everynode.sandbox.processes import Process
from tests.support import objects
from tests.support.autoscalers import network, paths
from tests.support.autoscalers.background import repeating
from tests.support.autoscalers.pools import NODE_CLASS, TYPES, node_pool
from tests.support.plane import eventually, free_port

DISRUPTION_DELAY = 55
"""Karpenter spares a new node for 20 s, looks every 10 s, and checks again after 15 s. This adds 10 s."""
RECOUNT_EVERY = 60
"""Karpenter looks for each DaemonSet's newest pod this often."""


def taint_keys(node):
    """Return the keys of the taints that keep pods off the node. PreferNoSchedule does not."""
    return {taint["key"] for taint in node["spec"].get("taints", ()) if taint["effect"] != "PreferNoSchedule"}


class Karpenter:
    """A running Karpenter. `process` has its logs."""

    def __init__(self, plane, process, version):
        self.name = f"Karpenter {version}"
        self.process = process
        self._plane, self._started = plane, time.monotonic()

    def disrupt(self, patience=DISRUPTION_DELAY):
        """Give Karpenter `patience` seconds to remove or replace a node, and return whether it did."""
        before, end = self._claims(), time.monotonic() + patience
        while self._claims() == before and not self._is_disrupting():
            self.process.check()
            if time.monotonic() > end:
                return False
            time.sleep(1)
        eventually(self._is_disrupting, False, timeout=300, what="whether Karpenter is disrupting a node")
        return True

    def await_recount(self):
        """Return soon after Karpenter has looked at the pods of the DaemonSets that it started with."""
        eventually(lambda: 5 < (time.monotonic() - self._started) % RECOUNT_EVERY < 25)

    def _claims(self):
        return {claim["metadata"]["name"] for claim in self._plane.list("NodeClaim")}

    def _is_disrupting(self):
        return any(DISRUPTED in taint_keys(node) for node in self._plane.list("Node"))


@contextmanager
def real_karpenter(plane, boot=2, types=TYPES, flags=()):
    """Run Karpenter during the block. A Node appears `boot` seconds after its launch.

    It replaces the sandbox's definitions of NodePool and NodeClaim with Karpenter's, and creates no NodePool.
    """
    program, definitions, version = paths.karpenter()
    network.require_private()
    _install(plane, definitions)
    kind, name = NODE_CLASS["kind"], NODE_CLASS["name"]
    plane.delete(kind, name)
    spec = {"nodeRegistrationDelay": f"{boot}s"}
    plane.create(objects.manifest("karpenter.kwok.sh/v1alpha1", kind, name, spec=spec))
    types_file = plane.group.folder / "instance-types.json"
    types_file.write_text(json.dumps([_kwok_type(each) for each in types]))
    command = [
        program,
        "--disable-leader-election",
        f"--instance-types-file-path={types_file}",
        f"--metrics-port={free_port()}",
        f"--health-probe-port={free_port()}",
        *flags,
    ]
    process = Process(plane.group, "karpenter", command, {"KUBECONFIG": str(plane.kubeconfig)})
    with ExitStack() as stack:
        stack.callback(process.kill)
        process.wait_until(lambda: "Starting workers" in process.logs(), "Karpenter to start")
        stack.enter_context(repeating(lambda: _delete_nodes_without_claims(plane), every=1))
        yield Karpenter(plane, process, version)
        process.check()


def _install(plane, definitions):
    for definition in definitions:
        name = definition["metadata"]["name"]
        if plane.find("CustomResourceDefinition", name):
            patch = [{"op": "replace", "path": "/spec", "value": definition["spec"]}]
            plane.patch("CustomResourceDefinition", name, patch, how="json")
        else:
            plane.create(definition)
    eventually(lambda: all(plane.serves(each["spec"]["names"]["kind"]) for each in definitions))
    # Only Karpenter's definition refuses a NodePool without a node class.
    classless = node_pool()
    del classless["spec"]["template"]["spec"]["nodeClassRef"]
    eventually(lambda: "nodeClassRef" in plane.refusal_of(classless))


def _kwok_type(instance_type):
    def offering(zone):
        labels = {CAPACITY_TYPE: "on-demand", "topology.kubernetes.io/zone": zone}
        requirements = [{"key": key, "operator": "In", "values": [value]} for key, value in labels.items()]
        return {"Price": instance_type.price, "Available": True, "Requirements": requirements}

    return {
        "name": instance_type.name,
        "architecture": instance_type.architecture,
        "operatingSystems": ["linux"],
        "resources": instance_type.capacity,
        "offerings": [offering(zone) for zone in instance_type.zones],
    }


def _delete_nodes_without_claims(plane):
    """Delete each Node whose NodeClaim was deleted while it booted.

    A cloud terminates such a machine, but the kwok provider still creates its Node and never removes it.
    """
    unregistered = [node for node in plane.list("Node") if UNREGISTERED in taint_keys(node)]
    for node in unregistered:
        if not plane.find("NodeClaim", node["metadata"]["labels"]["kubernetes.io/hostname"]):
            plane.delete("Node", node["metadata"]["name"])
