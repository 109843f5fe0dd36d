"""Consolidation on a cluster in memory, and builders of the nodes and pods that it works on."""

from everynode.files.catalog import parse_catalog
from everynode.model.quantities import format_resources
from everynode.placement.reservation_cache import ReservationCache
from everynode.solver.consolidation import consolidate
from everynode.solver.consolidation_input import PoolAllowance, consolidation_input
from everynode.solver.snapshot import take_snapshot
from tests.support import objects, views
from tests.unit.solver.builders import CATALOG, ZONE

TYPES = parse_catalog(CATALOG.encode(), "test")
FOLLOWING = ["default-scheduler"]


def pool_node(name, instance_type, zone="a", pool="general", catalog=TYPES, **node):
    """Return a Node of a NodePool, with the allocatable and the labels of its instance type."""
    listed = catalog.find(instance_type, {})
    own = {"karpenter.sh/nodepool": pool, "node.kubernetes.io/instance-type": instance_type, ZONE: zone}
    node = objects.node(name, labels={**listed.labels, **own, **node.pop("labels", {})}, **node)
    return views.stored(node | {"status": {"allocatable": format_resources(listed.allocatable)}})


def replicas(app, node, count=1, cpu="1", annotations=None, owner=objects.replicaset, **spec):
    """Return running pods of a workload on one node."""
    spec["nodeName"] = node
    return [
        views.stored(
            objects.pod(f"{app}-{node}-{number}", "default", {"app": app}, annotations, cpu=cpu, **spec),
            owner=owner and owner(app),
            status=views.running(),
        )
        for number in range(count)
    ]


def input_for(cluster, catalog=TYPES, allowed=(100, 100), candidates=None, leaving=(), **options):
    """Return the input for a cluster. The pods of the `leaving` nodes are already being moved."""
    reservations = ReservationCache(cluster)
    pods = [pod for pod in cluster.pods.values() if not pod.node or pod.node in leaving]
    snapshot = take_snapshot(reservations, catalog, pods, views.T0, leaving=leaving)
    allowances = {pool.name: PoolAllowance(*allowed) for pool in snapshot.pools}
    names = cluster.nodes.keys() - set(leaving) if candidates is None else candidates
    options.setdefault("following_schedulers", FOLLOWING)
    return consolidation_input(reservations, snapshot, names, allowances, views.T0, **options)


def consolidated(*given, **options):
    return consolidate(input_for(views.cluster_of(*given), **options))


def highest_cost(move):
    """Return the hourly price of a move's replacements, if each gets its most expensive instance type."""
    return sum(max(each.type.price for each in (one.offering, *one.alternatives)) for one in move.launches)


def summary(result):
    """Return, for each move, the nodes that it removes and the types that it launches."""
    return [
        (sorted(move.nodes), sorted(each.offering.type.name for each in move.launches))
        for move in result.moves
    ]
