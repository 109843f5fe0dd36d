"""A small stand-in for Karpenter 1.13, so that `make test` can play the scenarios without the real one.

It makes Karpenter's mistakes: it sizes a DaemonSet by its newest pod, looks for that pod only once a minute,
and ignores a pod whose binding was refused. `make test-autoscalers` compares its results with Karpenter's.

It differs on purpose in one way. It disrupts nodes only when a test calls `disrupt`, so that no result
depends on a timer. It knows one NodePool, and no limits, budgets, taints, affinity or volumes.
"""

import threading
import time
from contextlib import ExitStack, contextmanager

from everynode.model.karpenter import DISRUPTED
from everynode.model.quantities import larger, total
from everynode.placement.evictability import DO_NOT_DISRUPT
from tests.support import objects
from tests.support.autoscalers.background import repeating
from tests.support.autoscalers.karpenter import RECOUNT_EVERY, taint_keys
from tests.support.autoscalers.pools import TYPES
from tests.support.autoscalers.stand_in_claims import (
    POOL_HASH,
    ClaimLifecycle,
    allowed_types,
    claim_for,
    hash_annotations,
    pool_hash,
    pool_labels,
    set_taint,
)
from tests.support.autoscalers.stand_in_sizing import Bin, is_daemon, overhead, pack, requests_of
from tests.support.plane import ALL, Refused, condition, eventually, is_ready

_BATCH_IDLE = 0.5


@contextmanager
def stand_in(plane, boot=1, types=TYPES, boot_by_type=None):
    """Run the stand-in during the block. A Node appears `boot` seconds after its launch, unless by type."""
    boots = {each.name: boot for each in types} | (boot_by_type or {})
    with ExitStack() as stack:
        watches = [
            stack.enter_context(plane.record(kind, ALL))
            for kind in ("Pod", "DaemonSet", "NodeClaim", "NodePool")
        ]
        autoscaler = StandIn(plane, boots, types, *watches)
        stack.enter_context(repeating(autoscaler.step))
        yield autoscaler


class StandIn:
    name = "the stand-in"

    def __init__(self, plane, boots, types, pods, daemonsets, claims, pools):
        self._plane, self._types = plane, types
        self._pods, self._daemonsets, self._claims, self._pools = pods, daemonsets, claims, pools
        self._lifecycle = ClaimLifecycle(plane, types, boots)
        self._lock = threading.Lock()
        self._daemon_specs = {}
        """By the UID of a DaemonSet: when its pods were last looked at, and the spec of the newest."""
        self._batch = (set(), 0.0)
        """The UIDs of the unschedulable pods, and when the last of them was first seen."""

    def step(self):
        """Advance every NodeClaim, and launch nodes for the unschedulable pods."""
        with self._lock:
            self._recount_daemons()
            for pool in self._pools.current():
                if _hash_of(pool) != pool_hash(pool):
                    self._plane.annotate("NodePool", pool["metadata"]["name"], hash_annotations(pool))
            if not all(map(_is_settled, self._claims.current())):
                for claim, node in self._machines():
                    self._lifecycle.advance(claim, node)
            pending = [pod for pod in self._pods.current() if _is_provisionable(pod)]
            uids = {pod["metadata"]["uid"] for pod in pending}
            if uids - self._batch[0]:
                self._batch = (uids, time.monotonic())
            elif pending and time.monotonic() >= self._batch[1] + _BATCH_IDLE:
                for pool in self._plane.list("NodePool")[:1]:
                    self._launch(pool, self._plan(pool, self._machines()) or ())

    def disrupt(self, patience=None):
        """Remove or replace one node if Karpenter would, and return whether it tried to."""
        eventually(lambda: all(map(_is_settled, self._plane.list("NodeClaim"))), what="the claims to settle")
        self._pods.catch_up()
        with self._lock:
            (pool,) = self._plane.list("NodePool")
            name, launches = next(self._commands(pool), (None, None))
            if name is None:
                return False
            self._taint(name, "NoSchedule")
            replacements = self._launch(pool, launches)

        def outcomes():
            claims = [self._plane.find("NodeClaim", each) for each in replacements]
            return {each and is_ready(each, "Initialized") for each in claims}

        eventually(lambda: False not in outcomes(), what="the replacements to be initialized")
        if None in outcomes():
            # Karpenter gives up a command whose replacement someone has deleted.
            self._taint(name, None)
        else:
            self._plane.delete("NodeClaim", name)
            eventually(lambda: self._plane.find("NodeClaim", name), None)
        return True

    def await_recount(self):
        """Look for each DaemonSet's newest pod now, and not again for a minute."""
        self._pods.catch_up()
        with self._lock:
            self._recount_daemons(at_once=True)

    def _commands(self, pool):
        """Yield each node that may be disrupted with its replacements: empty, drifted, then underutilized."""
        machines = self._machines()
        consolidates = pool["spec"]["disruption"]["consolidateAfter"] != "Never"
        candidates = {
            claim["metadata"]["name"]: claim
            for claim, node in machines
            if is_ready(claim, "Initialized") and not any(map(_is_marked, (node, *self._pods_on(claim))))
        }
        loads = {name: sum(not is_daemon(pod) for pod in self._pods_on(c)) for name, c in candidates.items()}
        by_load = sorted(candidates, key=loads.get)
        yield from ((name, []) for name in by_load if consolidates and not loads[name])
        plans = {name: self._plan(pool, machines, leaving=name) for name in by_load}
        plans = {name: launches for name, launches in plans.items() if launches is not None}
        for name, launches in plans.items():
            if _hash_of(candidates[name]) not in (None, pool_hash(pool)):
                yield name, launches
        for name, launches in plans.items() if consolidates else ():
            price = self._type_of(candidates[name]).price
            for launch in launches:
                launch.types = [each for each in launch.types if each.price < price]
            if len(launches) <= 1 and all(launch.types for launch in launches):
                yield name, launches

    def _plan(self, pool, machines, leaving=None):
        """Return the launches for the unschedulable pods, and for the workloads of nodes that are leaving."""
        pods = self._pods.current()
        specs = [
            self._daemon_specs.get(each["metadata"]["uid"], (0, None))[1] or each["spec"]["template"]["spec"]
            for each in self._daemonsets.current()
        ]
        waiting, bins = [pod for pod in pods if _is_provisionable(pod)], []
        for claim, node in machines:
            bound = self._pods_on(claim, pods)
            workloads = [pod for pod in bound if not is_daemon(pod)]
            if claim["metadata"]["name"] == leaving or _is_leaving(claim, node):
                waiting += workloads
            elif not (node and node["spec"].get("unschedulable")):
                labels = (node or claim)["metadata"]["labels"]
                running = total(requests_of(pod["spec"]) for pod in bound if is_daemon(pod))
                used = [
                    larger(running, overhead(specs, labels)),
                    *(requests_of(p["spec"]) for p in workloads),
                ]
                bins.append(Bin(labels, [self._type_of(claim)], total(used)))
        labels, types = pool_labels(pool), allowed_types(pool["spec"]["template"]["spec"], self._types)
        return pack(waiting, bins, lambda: Bin(labels, types, overhead(specs, labels)))

    def _launch(self, pool, launches):
        """Create a NodeClaim for each launch, tell its pods as Karpenter does, and return the names."""
        names = []
        for launch in launches:
            names.append(self._plane.create(claim_for(pool, launch))["metadata"]["name"])
            for pod in launch.pods:
                self._plane.create(_nomination(pod["metadata"], names[-1]))
        return names

    def _recount_daemons(self, at_once=False):
        for uid in (each["metadata"]["uid"] for each in self._daemonsets.current()):
            looked, spec = self._daemon_specs.get(uid, (None, None))
            if at_once or looked is None or time.monotonic() >= looked + RECOUNT_EVERY:
                pods = [
                    pod
                    for pod in self._pods.current()
                    if is_daemon(pod) and pod["metadata"]["ownerReferences"][0]["uid"] == uid
                ]
                newest = max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)
                self._daemon_specs[uid] = time.monotonic(), newest["spec"] if newest else spec

    def _machines(self):
        """Return each NodeClaim with its Node, or with None if it has none yet."""
        claims = self._plane.list("NodeClaim")
        nodes = {node["metadata"]["name"]: node for node in self._plane.list("Node")} if claims else {}
        return [(claim, nodes.get(claim["metadata"]["name"])) for claim in claims]

    def _pods_on(self, claim, pods=None):
        return [
            pod
            for pod in (self._pods.current() if pods is None else pods)
            if pod["spec"].get("nodeName") == claim["metadata"]["name"] and _is_active(pod)
        ]

    def _type_of(self, claim):
        return allowed_types(claim["spec"], self._types)[0]

    def _taint(self, name, effect):
        def attempt():
            try:
                set_taint(self._plane, self._plane.get("Node", name), DISRUPTED, effect)
            except Refused as refusal:
                assert refusal.status != 409
                raise

        eventually(attempt, None)


def _is_active(pod):
    return "deletionTimestamp" not in pod["metadata"] and pod["status"]["phase"] in ("Pending", "Running")


def _is_provisionable(pod):
    unschedulable = condition(pod, "PodScheduled").get("reason") == "Unschedulable"
    return unschedulable and _is_active(pod) and not pod["spec"].get("nodeName") and not is_daemon(pod)


def _is_settled(claim):
    return is_ready(claim, "Initialized") and "deletionTimestamp" not in claim["metadata"]


def _is_leaving(claim, node):
    return "deletionTimestamp" in claim["metadata"] or (node is not None and DISRUPTED in taint_keys(node))


def _hash_of(item):
    return item["metadata"].get("annotations", {}).get(POOL_HASH)


def _is_marked(item):
    return item["metadata"].get("annotations", {}).get(DO_NOT_DISRUPT) == "true"


def _nomination(pod, claim):
    about = {"apiVersion": "v1", "kind": "Pod", **{key: pod[key] for key in ("name", "namespace", "uid")}}
    return objects.manifest(
        "v1",
        "Event",
        f"{pod['name']}.{claim}",
        pod["namespace"],
        involvedObject=about,
        reason="Nominated",
        message=f"Pod should schedule on: nodeclaim/{claim}",
        source={"component": "karpenter"},
        type="Normal",
    )
