"""`Trial` plays one scenario beside an autoscaler, and measures it from watches of the API server."""

import json
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from everynode.model.karpenter import UNREGISTERED
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.quantities import parse_resources, shortfall, total
from everynode.model.rightsize import RIGHTSIZE_ANNOTATION, MarkPurpose
from everynode.sandbox.cluster import has_joined
from tests.support.autoscalers.karpenter import DISRUPTION_DELAY, taint_keys
from tests.support.autoscalers.pools import TYPES, write_catalog
from tests.support.autoscalers.stand_in_sizing import is_daemon, requests_of
from tests.support.chart import install
from tests.support.plane import ALL, condition, eventually, is_ready

# The chart's values for each way of running everynode.
GUARD = {"guard": {"markHeldNodes": True, "timeoutSeconds": 10}}
REPAIR = {**GUARD, "repair": {"mode": "evict", "assumeAutoscaler": True}}
RIGHTSIZE = {**GUARD, "components": ["guard", "status", "rightsize"], "repair": {"mode": "evict"}}
RIGHTSIZE_ONLY = {"components": ["rightsize"]}

_MOST_DISRUPTIONS = 15
_TIMEOUT = 400
_PRICES = {each.name: each.price for each in TYPES}


@dataclass(frozen=True)
class Outcome:
    """What happened from `Trial.begin` to the end of a scenario."""

    starved: int
    """How many nodes lack a daemon at the end."""
    causes: frozenset
    """The causes that `everynode check` gave for nodes that lacked a daemon."""
    nodes: int
    cost: float
    launches: int
    """How many NodeClaims were created, or how many Nodes if the autoscaler makes no claims."""
    first_type: str
    """The cheapest instance type that the first NodeClaim allowed."""
    boots: int
    """How many nodes joined."""
    survivors: int
    """How many of the nodes that were there at the beginning are left."""
    evicted: int
    """How many workload pods were deleted after they had been bound."""
    waited_for_boot: int
    """How many workload pods were created before the node that they ran on had joined."""
    ahead_of_daemons: int
    """How many workload pods were bound to a node on which no daemon had been Ready."""
    bound_after: float
    """The seconds until the last workload pod was bound."""


@contextmanager
def trial(plane, autoscaler, boot, values=None, full_size=False):
    """Yield a `Trial`. With chart `values`, everynode runs too, with the chart's arguments and rights."""
    with ExitStack() as stack:
        yield Trial(plane, partial(autoscaler, plane, boot), values, full_size, stack)


class Trial:
    """A scenario calls `start` first, and `outcome` last."""

    def __init__(self, plane, autoscaler_for, values, full_size, stack):
        self.plane, self.full_size = plane, full_size
        self.with_everynode = values is not None
        self.rightsizes = "rightsize" in (values or {}).get("components", ())
        self._repairs = "repair" in (values or {})
        self._autoscaler_for, self._values, self._stack = autoscaler_for, values, stack
        self._starved, self._causes = set(), set()

    def start(self, pool, types):
        """Start the autoscaler and everynode with these instance types. Only Karpenter reads the NodePool."""
        enter, types = self._stack.enter_context, [each for each in TYPES if each.name in types]
        self.autoscaler = enter(self._autoscaler_for(types))
        self._watches = [enter(self.plane.record(kind, ALL)) for kind in ("Pod", "Node", "NodeClaim")]
        self.pods, self.nodes, self.claims = self._watches
        self.plane.create(pool)
        if self.with_everynode:
            catalog = write_catalog(self.plane.group.folder, types)
            self.run_everynode = partial(install(self.plane, self._values).run, f"--catalog={catalog}")
            self.everynode = self.run_everynode()
        self.begin()

    def begin(self):
        """Measure from now on. What came before only set the scene."""
        for watch in self._watches:
            watch.catch_up()
        self._began = time.monotonic()
        self._earlier = {_uid(change.object) for watch in self._watches for change in watch.changes}
        self._first_nodes = {_uid(node) for node in self.nodes.current()}

    def wait_until_steady(self):
        """Wait until all workloads run, and each daemon is Ready or is starved with no repair to come."""
        wanted = sum(each["spec"]["replicas"] for each in self.plane.list("Deployment"))
        daemonsets = self.plane.list("DaemonSet", ALL)

        def starved_nodes():
            workloads = [pod for pod in self.pods.current() if not is_daemon(pod)]
            assert len(workloads) == sum(map(_is_running, workloads)) == wanted, "a workload is not running"
            starved = set()
            for node, daemonset, pods in self._daemon_pods(daemonsets):
                assert has_joined(node) and not taint_keys(node), f"{_name(node)} is tainted or not Ready"
                assert len(pods) == 1, f"{_name(node)} has {len(pods)} pods of {_name(daemonset)}"
                (pod,) = pods
                if not self._repairs and self._has_no_room(pod, node):
                    starved.add(_name(node))
                else:
                    assert _is_running(pod), f"{_name(pod)} is not running"
                    assert _is_current(pod, daemonset) or not self._repairs, f"{_name(pod)} is not updated"
            return starved

        def steady():
            self.plane.group.check()
            # The first look is free. Only the second has watches that are known to be current.
            starved_nodes()
            self.pods.catch_up()
            self.nodes.catch_up()
            self._starved = starved_nodes()

        eventually(steady, None, timeout=_TIMEOUT)

    def diagnose(self):
        """Assert that `everynode check` reports each node that lacks a daemon, and note its causes."""
        if self._starved:
            findings = json.loads(self.plane.cli("check", "-o", "json").stdout)["findings"]
            findings = [each for each in findings if each["node"] in self._starved]
            # A real autoscaler may have begun to remove a node meanwhile.
            staying = {_name(node) for node in self.plane.list("Node") if not taint_keys(node)}
            assert self._starved & staying <= {each["node"] for each in findings}, findings
            self._causes |= {each["cause"] for each in findings}

    def settle(self, patience=DISRUPTION_DELAY):
        """Let the autoscaler disrupt nodes until it finds nothing more to do. Fail if it never does."""
        for _ in range(_MOST_DISRUPTIONS):
            self.wait_until_steady()
            self.diagnose()
            eventually(lambda: any(map(_is_marked_for_repair, self.plane.list("Node"))), False)
            if not self.autoscaler.disrupt(patience):
                return
        raise AssertionError(f"{self.autoscaler.name} loops: it has disrupted {_MOST_DISRUPTIONS} times")

    def outcome(self):
        for watch in self._watches:
            watch.catch_up()
        nodes, claims = self.nodes.current(), self._first_changes(self.claims)
        joined = {_name(each.object): _version(each) for each in self._first_changes(self.nodes, _is_usable)}
        created = {_uid(each.object): _version(each) for each in self._first_changes(self.pods)}
        bound = self._first_changes(self.pods, lambda pod: _node(pod) and not is_daemon(pod))
        daemon_ready = {}
        for each in self.pods.changes:
            if is_daemon(each.object) and is_ready(each.object):
                daemon_ready.setdefault(_node(each.object), _version(each))
        deleted = [each for each in self.pods.changes if each.type == "DELETED" and each.at >= self._began]
        return Outcome(
            starved=len(self._starved),
            causes=frozenset(self._causes),
            nodes=len(nodes),
            cost=round(sum(_PRICES[node["metadata"]["labels"][INSTANCE_TYPE]] for node in nodes), 2),
            launches=len(claims or joined),
            first_type=_cheapest_type(claims[0].object) if claims else "",
            boots=len(joined),
            survivors=len(self._first_nodes & set(map(_uid, nodes))),
            evicted=sum(bool(_node(each.object)) and not is_daemon(each.object) for each in deleted),
            waited_for_boot=sum(created[_uid(b.object)] < joined.get(_node(b.object), 0) for b in bound),
            ahead_of_daemons=sum(
                _version(b) < daemon_ready.get(_node(b.object), float("inf")) for b in bound
            ),
            bound_after=round(max((each.at for each in bound), default=self._began) - self._began, 1),
        )

    def _has_no_room(self, pod, node):
        """Count the room too, because the scheduler's verdict includes pods that the guard then refuses."""
        if "Insufficient" not in condition(pod, "PodScheduled").get("message", ""):
            return False
        # The scheduler can write that verdict on a pod that the guard has bound, which must count only once.
        bound = (each for each in self.pods.current() if _node(each) == _name(node))
        need = total(requests_of(each["spec"]) for each in {_uid(p): p for p in (pod, *bound)}.values())
        return bool(shortfall(need, parse_resources(node["status"]["allocatable"])))

    def _first_changes(self, watch, holds=bool):
        """Return the first change at which `holds` is true, for each object that is newer than `begin`."""
        first = {}
        for change in watch.changes:
            if _uid(change.object) not in self._earlier and holds(change.object):
                first.setdefault(_uid(change.object), change)
        return list(first.values())

    def _daemon_pods(self, daemonsets):
        """Yield each node, each DaemonSet and its pods for that node. Every daemon here is for all nodes."""
        pods = [pod for pod in self.pods.current() if is_daemon(pod)]
        for daemonset in daemonsets:
            own = [pod for pod in pods if pod["metadata"]["ownerReferences"][0]["uid"] == _uid(daemonset)]
            for node in self.nodes.current():
                yield node, daemonset, [pod for pod in own if _pinned_node(pod) == _name(node)]


def _is_marked_for_repair(node):
    """rightsize takes this mark off a moment after the last repair, and until then it prevents disruption."""
    mark = node["metadata"].get("annotations", {}).get(RIGHTSIZE_ANNOTATION, "{}")
    return json.loads(mark).get("purpose") == MarkPurpose.REPAIR


def _uid(item):
    return item["metadata"]["uid"]


def _name(item):
    return item["metadata"]["name"]


def _node(pod):
    return pod["spec"].get("nodeName")


def _version(change):
    """Return the revision of a change. All kinds share one etcd, so this orders changes across kinds."""
    return int(change.object["metadata"]["resourceVersion"])


def _pinned_node(pod):
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0]


def _is_usable(node):
    return has_joined(node) and UNREGISTERED not in taint_keys(node)


def _is_running(pod):
    return is_ready(pod) and "deletionTimestamp" not in pod["metadata"]


def _is_current(pod, daemonset):
    return pod["metadata"]["labels"]["pod-template-generation"] == str(daemonset["metadata"]["generation"])


def _cheapest_type(claim):
    (allowed,) = (each["values"] for each in claim["spec"]["requirements"] if each["key"] == INSTANCE_TYPE)
    return min(allowed, key=_PRICES.get)
