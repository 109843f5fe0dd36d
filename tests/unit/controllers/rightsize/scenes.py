"""A Karpenter cluster in memory, and rightsize's planners looking at it."""

import copy
from itertools import count

from everynode.controllers.rightsize.core.planner import RightsizePlanner
from everynode.model.catalog import Catalog, InstanceType
from everynode.model.karpenter import LATE_LABELS, POOL_LABEL
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.quantities import format_resources
from everynode.model.times import format_instant
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope
from everynode.reconcile.actions import Create, Delete, Evict, Outcome, Result
from tests.support import objects, views
from tests.support.views import T0
from tests.unit.controllers.repair.scenes import OWNER, UNSCHEDULABLE

NOW = T0 + 10_000
CATALOG = Catalog(
    InstanceType(f"m.{cpus}", cpus / 20, {"cpu": cpus * 1000 - 100, "memory": cpus * 2**32, "pods": 110}, {})
    for cpus in (2, 4, 8, 16, 32, 64)
)
NODE_CLASS = {"group": "cloud.test", "kind": "NodeClass", "name": "default"}
LOGS = objects.daemonset("logs", "obs")
LIMIT_RANGE = objects.manifest(
    "v1",
    "LimitRange",
    "defaults",
    "obs",
    spec={"limits": [{"type": "Container", "defaultRequest": {"cpu": "1"}}]},
)
LATE = {LATE_LABELS: "network=ready"}
NETWORK = objects.daemonset("network", "obs", cpu="1", nodeSelector={"network": "ready"})


def pool(annotations=None, template=None, budget="100%", after="0s", requirements=(), **spec):
    claim_spec = {"nodeClassRef": NODE_CLASS, "requirements": list(requirements), "expireAfter": "100h"}
    spec |= {
        "template": {"metadata": template or {}, "spec": claim_spec},
        "disruption": {"consolidateAfter": after, "budgets": [{"nodes": budget}]},
    }
    annotations = {"karpenter.sh/nodepool-hash": "1", **(annotations or {})}
    return objects.manifest("karpenter.sh/v1", "NodePool", "general", annotations=annotations, spec=spec)


def claim(
    name="small", cpu="15", pods=2, types=("m.16", "m.32", "m.64"), created=NOW, min_values=None, **meta
):
    """Return a claim as Karpenter makes it. `pods` counts the daemons that it knows of too."""
    listed = {"key": INSTANCE_TYPE, "operator": "In", "values": list(types), "minValues": min_values}
    spec = {"requirements": [listed], "resources": {"requests": {"cpu": cpu, "pods": str(pods)}}}
    made = objects.manifest("karpenter.sh/v1", "NodeClaim", name, None, {POOL_LABEL: "general"}, spec=spec)
    made["metadata"] |= meta
    return views.stored(made, created=created)


def waiting(name="large", cpu="15", **spec):
    return views.stored(objects.pod(name, cpu=cpu, **spec), owner=OWNER, status=UNSCHEDULABLE)


def static_pod(cpu, pool="general"):
    """Return another node of a pool, and its static pod."""
    mirror = objects.pod("proxy", "kube-system", cpu=cpu, nodeName="other")
    mirror["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "1"}
    return objects.node("other", labels={POOL_LABEL: pool}), mirror


def true_since(when, *types, reason=""):
    since = format_instant(when)
    return [{"type": each, "status": "True", "lastTransitionTime": since, "reason": reason} for each in types]


def events(*plans):
    """Return the message of each reason among the plans' Events."""
    found = [e for plan in plans for e in (*plan.events, *(e for a in plan.actions for e in a.events))]
    return {event.reason: event.message for event in found}


def _merge(target, patch):
    for key, value in patch.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(value, dict):
            _merge(target.setdefault(key, {}), value)
        else:
            target[key] = value


class Scene:
    """Keeps manifests, and applies plans to them. With `lagging`, the cache changes only in `catch_up`."""

    def __init__(self, *manifests, scope=None, cap=20, catalog=CATALOG):
        self.now, self.lagging, self.writes = NOW, False, []
        self.stored, self._unseen, self._versions = {}, [], count(2)
        self.scope, self._cap, self._catalog = scope or Scope(), cap, catalog
        self.restart()
        self.put(*manifests)

    def restart(self):
        """Start a new process, which lists everything and remembers nothing."""
        self.cluster, self._unseen = views.cluster_of(*self.stored.values()), []
        self.reservations = ReservationCache(self.cluster)
        self.planner = RightsizePlanner(self.reservations, self._catalog, self.scope, self._cap)

    def put(self, *manifests):
        for manifest in map(views.stored, manifests):
            manifest["metadata"]["resourceVersion"] = str(next(self._versions))
            self.stored[manifest["kind"], manifest["metadata"]["name"]] = manifest
            self._notify(views.put, manifest)

    def edit(self, kind, name, patch):
        manifest = copy.deepcopy(self.stored[kind, name])
        _merge(manifest, patch)
        self.put(manifest)

    def remove(self, kind, name):
        self._notify(views.remove, self.stored.pop((kind, name)))

    def _notify(self, change, manifest):
        self._unseen.append((change, manifest))
        if not self.lagging:
            self.catch_up()

    def catch_up(self, kind=None):
        """Show the cache what has changed, or what has in one kind, since each kind has its own watch."""
        due = [each for each in self._unseen if kind in (None, each[1]["kind"])]
        self._unseen = [each for each in self._unseen if kind not in (None, each[1]["kind"])]
        for change, manifest in due:
            change(self.cluster, manifest)

    def names(self, kind):
        return sorted(name for each, name in self.stored if each == kind)

    def ours(self):
        return [name for name in self.names("NodeClaim") if "-rs-" in name]

    def annotations(self, kind, name):
        return self.stored[kind, name]["metadata"].get("annotations", {})

    def types_of(self, name):
        requirements = self.stored["NodeClaim", name]["spec"]["requirements"]
        return next(list(each["values"]) for each in requirements if each["key"] == INSTANCE_TYPE)

    def launch(self, name, instance_type=None):
        """Do as Karpenter's cloud provider does: pick the cheapest type that the claim allows."""
        listed = CATALOG.find(instance_type or self.types_of(name)[0], {})
        status = {
            "providerID": f"test://{name}",
            "allocatable": format_resources(listed.allocatable),
            "conditions": true_since(self.now, "Launched"),
        }
        self.edit("NodeClaim", name, {"metadata": {"labels": {INSTANCE_TYPE: listed.name}}, "status": status})

    def boot(self, name):
        """Launch the claim if need be, and give it a Ready node of the same name, labels and annotations."""
        if "status" not in self.stored["NodeClaim", name]:
            self.launch(name)
        launched = self.stored["NodeClaim", name]
        meta, has = launched["metadata"], launched["status"]["allocatable"]
        node = objects.node(
            name, has["cpu"], has["memory"], labels=meta["labels"], annotations=meta.get("annotations")
        )
        self.put(views.stored(node, created=self.now, status={"conditions": true_since(self.now, "Ready")}))
        conditions = true_since(self.now, "Launched", "Registered", "Initialized")
        self.edit("NodeClaim", name, {"status": {"nodeName": name, "conditions": conditions}})

    def bind(self, pod, node):
        self.edit("Pod", pod, {"spec": {"nodeName": node}, "status": views.running()})

    def apply(self, action):
        """Carry out one write as the API server would, with its preconditions."""
        if isinstance(action, Evict):
            self.remove("Pod", action.pod.name)
        elif isinstance(action, Create):
            if ("NodeClaim", action.body["metadata"]["name"]) in self.stored:
                return Result.EXISTS
            self.put(
                views.stored({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", **action.body}, self.now)
            )
        else:
            key = action.kind.name, action.target.name
            if self.stored.get(key, {}).get("metadata", {}).get("resourceVersion") != action.target.version:
                return Result.STALE
            self.remove(*key) if isinstance(action, Delete) else self.edit(*key, action.body)
        self.writes.append((self.now, action))
        return Result.DONE

    def run(self, plan):
        """Apply a plan's steps until one fails, and return the outcomes."""
        outcomes = []
        for step in plan.steps:
            failed = any(each.result is not Result.DONE for each in outcomes)
            outcomes += [Outcome(each, Result.SKIPPED if failed else self.apply(each)) for each in step]
        return outcomes

    def step(self, name):
        """Plan for one claim, and apply the plan."""
        plan = self.planner.plan(name, self.now)
        self.planner.record_outcomes(self.run(plan), self.now)
        return plan

    def capacity_plans(self):
        batch = self.planner.capacity.start_round(self.now)
        return self.planner.capacity.finish_round(batch, batch.solve(), self.now) if batch else []

    def answer_requests(self):
        """Let a batch of capacity requests close, and apply the round's plans."""
        plans = self.capacity_plans()
        self.now += 5
        plans = plans or self.capacity_plans()
        for plan in plans:
            self.run(plan)
        return plans
