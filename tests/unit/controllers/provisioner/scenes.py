"""An in-memory cluster with the provisioner's planners on it."""

import copy

import msgspec

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.disruption.context import DisruptionRules
from everynode.controllers.provisioner.core.disruption.queue import DisruptionQueue
from everynode.controllers.provisioner.core.lifecycle import Lifecycle
from everynode.controllers.provisioner.core.provisioning import Provisioning, build_input, solve_input
from everynode.controllers.provisioner.core.solver_input import CloudState
from everynode.controllers.provisioner.core.unavailable_offerings import UnavailableOfferings
from everynode.files.catalog import load_catalog
from everynode.model.karpenter import LAUNCH_PLAN, MACHINE_FINALIZER, POOL_LABEL
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.times import format_instant
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope
from everynode.reconcile.actions import Create, Delete, Outcome, Plan, Result
from tests.live.controllers.provisioner.steps import CATALOG, pool
from tests.simulation.world import merged
from tests.support import objects
from tests.support.views import T0, cluster_of, put, remove, running, stored

__all__ = ["Scene", "claim", "member", "node", "pool", "summary", "waiting", "workload"]

TIMEOUT, REPLACE_AFTER, UNHEALTHY_AFTER = 900, 30, 1800
STAGES = ("Launched", "Registered", "Initialized")
WEB = objects.replicaset("web")
_CATALOG = load_catalog(CATALOG)


def claim(
    name="n", stages=3, types=("small",), ours=True, plan=None, annotations=None, spec=None, **stored_as
):
    """It has reached the first so many `stages`, long ago."""
    written = msgspec.json.encode({"version": 1, "types": types, **(plan or {})}).decode()
    labels = {POOL_LABEL: "general", INSTANCE_TYPE: types[0]}
    annotations = {LAUNCH_PLAN: written, **(annotations or {})}
    body = objects.manifest("karpenter.sh/v1", "NodeClaim", name, None, labels, annotations, spec=spec or {})
    body["metadata"]["finalizers"] = [MACHINE_FINALIZER] if ours else []
    since = format_instant(T0 - 100)
    status = {
        "conditions": [
            {"type": each, "status": "True", "lastTransitionTime": since} for each in STAGES[:stages]
        ]
    }
    status |= dict([("providerID", f"test:///{name}"), ("nodeName", name)][:stages])
    return stored(body, status=status, **stored_as)


def node(name="n", kind="small", ready=True, labels=None, created=None, since=T0, checks=None, **fields):
    labels = {POOL_LABEL: "general", INSTANCE_TYPE: kind, **(labels or {})}
    body = objects.node(name, labels=labels, providerID=f"test:///{name}", **fields)
    conditions = [
        {"type": each, "status": str(status), "lastTransitionTime": format_instant(since)}
        for each, status in {"Ready": ready, **(checks or {})}.items()
    ]
    return stored(body, created, status={"conditions": conditions})


def member(name="n", **fields):
    return claim(name), node(name, **fields)


def workload(name="web", on="n", owner=WEB, created=None, deleted=None, **spec):
    pod = objects.pod(name, labels={"app": "web"}, nodeName=on, **spec)
    return stored(pod, created, deleted, owner, running())


def protected_for(duration, name="web", **spec):
    """A workload that started at T0, with a duration as its do-not-disrupt annotation."""
    pod = workload(name, annotations={"karpenter.sh/do-not-disrupt": duration}, **spec)
    return merged(pod, {"status": {"startTime": format_instant(T0)}})


def unscheduled(reason="Unschedulable"):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]}


def waiting(name="web", reason="Unschedulable", **spec):
    return stored(objects.pod(name, **spec), owner=WEB, status=unscheduled(reason))


def summary(step):
    """A plan's actions, each with the reasons of its events, and then the plan's own events."""
    if not isinstance(step, Plan):
        return [type(step).__name__]
    words = []
    for action in step.actions:
        subject = getattr(action, "target", None) or action.pod
        kind = action.kind.name if hasattr(action, "kind") else "Pod"
        words.append(
            " ".join((type(action).__name__, kind, subject.name, *(each.reason for each in action.events)))
        )
    return words + [event.reason for event in step.events]


class Scene:
    def __init__(self, *manifests, scope=None, following=(), node_classes=False):
        self.cluster, self.manifests, self.now = cluster_of(), {}, T0
        self.state = ClusterState(ReservationCache(self.cluster), _CATALOG, TIMEOUT, node_classes)
        self.zones = ()
        self.unavailable = UnavailableOfferings()
        self.lifecycle = Lifecycle(self.state, self.unavailable)
        self.provisioning = Provisioning(self.state)
        rules = DisruptionRules(scope or Scope(), REPLACE_AFTER, UNHEALTHY_AFTER, frozenset(following))
        self.disruption = DisruptionQueue(self.state, rules, self.provisioning.creates, lambda: self.now)
        self.events, self.created = [], []
        self.put(*manifests)

    def put(self, *manifests):
        for each in manifests:
            self.manifests[each["kind"], each["metadata"]["name"]] = stored(each)
        put(self.cluster, *manifests)

    def remove(self, kind, name):
        remove(self.cluster, self.manifests.pop((kind, name)))

    def patch(self, kind, name, body):
        old = self.manifests[kind, name]
        version = {"metadata": {"resourceVersion": old["metadata"]["resourceVersion"] + "1"}}
        self.put(merged(merged(old, body), version))

    def cloud(self, now):
        return CloudState(
            self.zones,
            frozenset(self.unavailable.at(now)),
            frozenset(self.unavailable.claims_without_capacity),
        )

    def decide(self, now=T0):
        """The plans of one provisioning pass."""
        assert self.provisioning.creates.resends(now) is None
        solver_input = build_input(self.state, self.cloud(now), now)
        if solver_input is None:
            self.provisioning.record_idle()
            return []
        return self.provisioning.apply_solution(solver_input, solve_input(solver_input), now)

    def round(self, now=T0):
        """Run a provisioning pass, store what it writes, and return the new claims."""
        before = len(self.created)
        self.carry_out(self.decide(now), now)
        return self.created[before:]

    def plan_disruption(self, now=T0, during_search=lambda: None):
        """The plans of one disruption pass. If it asks for a search, those of the pass after the search."""
        self.now = now
        assert self.disruption.pending_writes(now) is None
        self.last_pass = self.disruption.planner(self.cloud(now), now)(self.state)
        plans = self.disruption.apply(self.last_pass, now)
        if search := self.last_pass.search:
            self.carry_out(plans, now)
            during_search()
            self.disruption.record_search(search.run(), now)
            return self.plan_disruption(now)
        return plans

    def disrupt(self, now=T0):
        """Run disruption passes until one writes nothing. Return `REASON NAME` for each Event."""
        before = len(self.events)
        while True:
            plans = self.plan_disruption(now)
            self.carry_out(plans, now)
            if not any(plan.actions for plan in plans):
                return [f"{event.reason} {event.about.name}" for event in self.events[before:]]

    def carry_out(self, plans, now=T0):
        for plan in plans:
            self.events += plan.events
            for action in plan.actions:
                self.events += action.events
                if isinstance(action, Create):
                    self.created.append(stored({"kind": "NodeClaim", **action.body}, created=now))
                    self.put(self.created[-1])
                else:
                    deletion = {"metadata": {"deletionTimestamp": format_instant(now)}}
                    body = deletion if isinstance(action, Delete) else action.body
                    self.patch(action.kind.name, action.target.name, body)
            outcomes = [Outcome(action, Result.DONE) for action in plan.actions]
            self.provisioning.record_outcomes(outcomes, now)
            self.disruption.record_outcomes(outcomes, now)

    def boot(self, new_claim, now=T0, **fields):
        """Give a claim from `round` a working node of the same name."""
        name, kind = new_claim["metadata"]["name"], new_claim["metadata"]["labels"][INSTANCE_TYPE]
        status = copy.deepcopy(claim(name)["status"])
        for condition in status["conditions"]:
            condition["lastTransitionTime"] = format_instant(now)
        listed = _CATALOG.find(kind, {}).allocatable
        size = {"cpu": f"{listed['cpu']}m", "memory": str(listed["memory"])}
        self.put(stored(new_claim, status=status), node(name, kind, created=now, **size | fields))
        return name
