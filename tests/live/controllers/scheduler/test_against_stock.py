"""On generated clusters, our filters, scores and victims are those of the real kube-scheduler."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from everynode.controllers.scheduler.core.preemption import PreemptionSearch, PreemptionTier
from everynode.controllers.scheduler.core.scores import scores
from everynode.model.requests import clashing_ports
from everynode.model.times import format_instant
from everynode.model.volumes import SELECTED_NODE
from everynode.placement.filters import Filters
from everynode.placement.node_arrays import NodeArrays
from everynode.placement.reservation_cache import ReservationCache
from tests.live.controllers.scheduler.steps import add_storage, start_controllers
from tests.live.controllers.scheduler.stock import listening, logged_scores, start_stock
from tests.support.objects import IMAGE, replicaset
from tests.support.plane import ALL, condition, eventually
from tests.support.views import T0, cluster_of, put, record
from tests.unit.controllers.scheduler.generated import APPS, Generator, claims_in
from tests.unit.placement.builders import DRIVER, budget, priority_class

MEEK = ("meek", "less-meek")
"""Priority classes that never preempt, so stock leaves their nominations alone."""
ROUNDING = 12
"""The sum of the weights. Stock's scores run to 100, and lose their fractions before they are weighed."""
STORAGE = ("PersistentVolume", "PersistentVolumeClaim")
KINDS = (
    "Namespace",
    "Node",
    "Pod",
    "StorageClass",
    "CSINode",
    "CSIDriver",
    "VolumeAttachment",
    "CSIStorageCapacity",
    *STORAGE,
    "PodDisruptionBudget",
)


@pytest.fixture(scope="module")
def extender():
    with listening() as server:
        yield server


@pytest.fixture(scope="module")
def module_plane(start_plane):
    """With no kubelets, pods stay as they are put: overfull, terminating or ended."""
    flags = ["--disable-admission-plugins=TaintNodesByCondition"]
    plane = start_plane(controllers=(), kubelets=False, audit=False, api_server_flags=flags)
    start_controllers(plane, ["persistentvolume-binder"])
    return plane


def generator_for(plane, seed, nodes):
    namespaces = plane.namespace, plane.new_namespace(labels={"tier": "other"})
    return Generator(seed, nodes, namespaces, dated=plane.minor_version < 34)


def view_of(plane):
    return cluster_of(*(each for kind in KINDS for each in plane.list(kind, ALL)))


def populate(plane, generator):
    plane.create_all(map(generator.node, generator.node_names))
    plane.create_all(priority_class(name, value, preemptionPolicy="Never") for value, name in enumerate(MEEK))
    plane.delete("CSIDriver", DRIVER)
    add_storage(plane, generator.storage())
    for resident in [generator.resident() for _ in generator.node_names]:
        name, namespace = address(plane.create(resident))
        if generator.chance(0.15):
            plane.delete("Pod", name, namespace, grace=3600)
        elif generator.chance(0.15):
            plane.patch("Pod", name, {"status": {"phase": "Succeeded"}}, namespace, "status")
    for node_name in generator.random.sample(generator.node_names, 3):
        nominee = generator.pod(priorityClassName=generator.pick(*MEEK))
        nominee["spec"].pop("volumes", None)
        # Stock overlooks a nominee's anti-affinity unless some other term concerns the pod. We never do.
        nominee["spec"]["affinity"].pop("podAntiAffinity", None)
        name, namespace = address(plane.create(nominee))
        plane.patch("Pod", name, {"status": {"nominatedNodeName": node_name}}, namespace, "status")


def address(pod):
    return pod["metadata"]["name"], pod["metadata"]["namespace"]


def show_to_stock(plane, manifest):
    """The pod as it was created. It is gone again once stock has judged it."""
    pod = plane.create(manifest)
    eventually(lambda: condition(plane.get("Pod", *address(pod)), "PodScheduled"))
    plane.delete("Pod", *address(pod), grace=0)
    return pod


def compare_filters(plane, extender, view, manifest):
    """Return our filter results by node, once kube-scheduler agrees. Its caches may lag for a while."""

    def agreed():
        pod = show_to_stock(plane, manifest)
        if "volumes" in manifest["spec"]:
            put(view, *(each for kind in STORAGE for each in plane.list(kind)))
        fit = Filters(view, record(pod))
        verdicts = {name: fit.run(node) for name, node in view.nodes.items()}
        stock = extender.allowed.get(pod["metadata"]["uid"], set())
        disputed = {name for name in verdicts if bool(verdicts[name]) == (name in stock)}
        if any(not each["labelSelector"] for each in manifest["spec"].get("topologySpreadConstraints", ())):
            # An empty selector counts no pod, except that stock lets it count nominees.
            disputed -= set(view.nominated_nodes())
        assert not disputed, ({name: verdicts[name] for name in disputed}, manifest)
        return verdicts

    return eventually(agreed, timeout=30)


def place(plane, view, manifest, expect_node):
    """The node that our scheduler chooses, or None if it finds none."""
    name, namespace = address(plane.create(manifest | {"spec": manifest["spec"] | {"schedulerName": "ours"}}))
    claims = claims_in(manifest["spec"].get("volumes", ()))

    def decision():
        pod = plane.get("Pod", name, namespace)
        if "nodeName" in pod["spec"]:
            put(view, {**pod, "kind": "Pod"})
            return [pod["spec"]["nodeName"]]
        if not expect_node:
            return condition(pod, "PodScheduled").get("reason") == "Unschedulable" and [None]
        # Nothing here makes volumes, so for such a pod the node on its claims is the decision.
        found = [plane.get("PersistentVolumeClaim", each) for each in claims]
        to_make = [each for each in found if each["spec"]["storageClassName"] == "made"]
        nodes = {each["metadata"]["annotations"][SELECTED_NODE] for each in to_make}
        bound = all(each["status"]["phase"] == "Bound" for each in found if each not in to_make)
        return bound and list(nodes)

    (chosen,) = eventually(decision, what=f"our decision on {manifest}")
    if f"{namespace}/{name}" not in view.pods:
        plane.delete("Pod", name, namespace, grace=0)
    return chosen


def play(plane, extender, seed, nodes, pods):
    """Our running scheduler gets each pod after stock, and what it places stays for the pods that follow."""
    generator = generator_for(plane, seed, nodes)
    populate(plane, generator)
    start_stock(plane, extender)
    plane.everynode("--components", "scheduler", "--scheduler-name", "ours", "--qps", "0")
    view = view_of(plane)
    placed, reasons = Counter(), set()
    for _ in range(pods):
        manifest = generator.pod(priorityClassName=generator.pick(*MEEK))
        verdicts = compare_filters(plane, extender, view, manifest)
        allowed = {name for name in verdicts if not verdicts[name]}
        reasons.update(*verdicts.values())
        chosen = place(plane, view, manifest, bool(allowed))
        assert chosen in (allowed or {None}), manifest
        placed[bool(chosen)] += 1
    plane.control.stop("kube-scheduler")
    assert min(placed[True], placed[False]) >= pods // 20, f"this cluster proves little: {placed}"
    assert len(reasons) >= 12, f"this cluster proves little: {reasons}"


@pytest.mark.parametrize("seed", range(2))
def test_we_allow_what_stock_allows(plane, extender, seed):
    play(plane, extender, seed, nodes=10, pods=60)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 12))
def test_we_allow_what_stock_allows_on_more_and_larger_clusters(plane, extender, seed):
    play(plane, extender, seed, nodes=(8, 16, 24)[seed % 3], pods=100)


def seeds(long):
    return [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, long))]


@pytest.mark.parametrize("seed", seeds(long=12))
def test_we_score_as_stock_does(plane, seed):
    generator = generator_for(plane, seed, nodes=10)
    for made in map(generator.node, generator.node_names):
        made["status"]["images"] = [{"names": [IMAGE], "sizeBytes": 2**29}] if generator.chance(0.5) else []
        plane.create(made)
    owner = plane.create(replicaset("web", plane.namespace))["metadata"]
    reference = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": owner["uid"]}
    start_stock(plane)
    view, compared = view_of(plane), 0
    columns = NodeArrays(ReservationCache(view))
    for manifest in [generator.pod() for _ in range(50)]:
        meta, spec = manifest["metadata"], manifest["spec"]
        # Stock's least-allocated score overlooks the pod-level requests of the pod in hand. Ours does not.
        spec.pop("resources", None)
        if (meta["namespace"], meta["labels"]["app"]) == (plane.namespace, "web"):
            meta["ownerReferences"] = [reference | {"controller": True}]
            # The replicas of one owner may all use the same nodes.
            spec.pop("nodeSelector", None)
            spec["affinity"].pop("nodeAffinity", None)
        pod = plane.create(manifest)
        eventually(lambda pod=pod: condition(plane.get("Pod", *address(pod)), "PodScheduled"))
        if stock := logged_scores(plane, "/".join(reversed(address(pod)))):
            columns.refresh(len(view.nodes))
            ours = 100 * scores(columns, record(pod), np.array([columns.rows.row_of[name] for name in stock]))
            # We leave out a score on which all nodes are alike.
            gaps = ours - list(stock.values())
            assert np.ptp(gaps) <= ROUNDING, (dict(zip(stock, gaps.round(), strict=True)), manifest)
            compared += 1
        if "nodeName" in (pod := plane.get("Pod", *address(pod)))["spec"]:
            put(view, pod)
        else:
            plane.delete("Pod", *address(pod), grace=0)
    plane.control.stop("kube-scheduler")
    assert compared >= 10, "this cluster proves little"


def crowd(plane, generator):
    """Running pods of three priorities, no two started at once, and budgets over two of their apps."""
    plane.create_all(map(generator.node, generator.node_names))
    plane.create_all(priority_class(f"rank-{value}", value) for value in range(4))
    taken = defaultdict(list)
    for serial, node_name in enumerate(generator.node_names * 4):
        resident = generator.pod(nodeName=node_name, priorityClassName=f"rank-{generator.pick(0, 1, 2)}")
        # No kubelet runs two pods on one port, and stock takes that port for free once either has gone.
        if clashing_ports(ports := record(resident).requirements.ports, taken[node_name]):
            continue
        taken[node_name] += ports
        name, namespace = address(plane.create(resident))
        status = {"phase": "Running", "startTime": format_instant(T0 + serial * 37 % 101)}
        plane.patch("Pod", name, {"status": status}, namespace, "status")
    for allowed, app in enumerate(APPS[:2]):
        plane.create(budget(app))
        status = {"observedGeneration": 1, "disruptionsAllowed": allowed}
        plane.patch("PodDisruptionBudget", app, {"status": status}, subresource="status")


@pytest.mark.parametrize("seed", seeds(long=6))
def test_we_take_the_victims_that_stock_takes(plane, extender, seed):
    generator = generator_for(plane, seed, nodes=6)
    crowd(plane, generator)
    start_stock(plane, extender)
    view, compared = view_of(plane), 0
    reservations = ReservationCache(view)
    for manifest in [generator.pod(priorityClassName=f"rank-{generator.pick(1, 2, 3)}") for _ in range(150)]:
        fit = Filters(view, record(manifest))
        if not all(map(fit.run, view.nodes.values())):
            continue
        pod = show_to_stock(plane, manifest)
        search = PreemptionSearch(reservations, Filters(view, record(pod)), T0)
        found = filter(None, (search.on(node, PreemptionTier.WORKLOADS) for node in view.nodes.values()))
        ours = {each.node.name: {victim.uid for victim in each.victims} for each in found}
        stock = extender.victims.get(pod["metadata"]["uid"], {})
        if fit.pod.requirements.pod_affinity.required:
            # Stock gives up on a node where the pod outranks the pod that its affinity needs.
            ours = {name: ours.get(name) for name in stock}
        assert ours == stock, manifest
        compared += len(stock)
    plane.control.stop("kube-scheduler")
    assert compared >= 15, "this cluster proves little"
