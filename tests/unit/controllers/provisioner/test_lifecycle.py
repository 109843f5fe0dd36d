import pytest

from everynode.controllers.provisioner.core.draining import DETACH_TIMEOUT, EXCLUDE_FROM_LOAD_BALANCERS
from everynode.controllers.provisioner.core.garbage_collection import collect_garbage
from everynode.controllers.provisioner.core.lifecycle import Lifecycle
from everynode.model.karpenter import LIFECYCLE_LABELS, REGISTERED_LABEL
from everynode.model.machines import Machine
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.reconcile.actions import Outcome, Result
from tests.support import objects
from tests.support.views import T0, record, remove, stored
from tests.unit.controllers.provisioner.scenes import (
    TIMEOUT,
    Scene,
    claim,
    member,
    node,
    pool,
    protected_for,
    summary,
    waiting,
    workload,
)
from tests.unit.controllers.provisioner.test_disruption import disruption_budget
from tests.unit.placement.builders import attachment, bound_pair, mounts

DISRUPTED_TAINT = ["karpenter.sh/disrupted:NoSchedule"]
STARTUP = {"startupTaints": [objects.taint("cni:NoSchedule")]}
GPU = {"resources": {"requests": {"nvidia.com/gpu": "1"}}}
KEPT = {"karpenter.sh/do-not-disrupt": "true"}
EXCLUDED = {EXCLUDE_FROM_LOAD_BALANCERS: "true"}
DELETED, TAINTED = claim(deleted=T0), node(taints=DISRUPTED_TAINT, labels=EXCLUDED)
DEAD = node(ready=False, taints=DISRUPTED_TAINT, labels=EXCLUDED)
TEN_MINUTES = claim(deleted=T0, spec={"terminationGracePeriod": "10m"})
STUBBORN = workload(annotations=KEPT, terminationGracePeriodSeconds=100)
LOGS = objects.daemonset("logs")
ATTACHED = [*bound_pair("data"), attachment("data", "n")]
ANYWHERE = {"tolerations": [{"operator": "Exists"}]}
STILL_STARTING, GIVE_UP = ["Patch NodeClaim n"], ["Delete NodeClaim n TimedOut"]

CASES = {
    "new": ([claim(stages=0)], 0, ["LaunchMachine"]),
    "not ours": ([claim(stages=0, ours=False)], TIMEOUT, []),
    "never launched": ([claim(stages=0)], TIMEOUT, GIVE_UP),
    "booting": ([claim(stages=1)], TIMEOUT - 1, []),
    "never registers": ([claim(stages=1)], TIMEOUT, GIVE_UP),
    "joined, however late": (
        [claim(stages=1), node()],
        TIMEOUT,
        ["Patch Node n", "Patch NodeClaim n Registered"],
    ),
    "another's node": ([claim(stages=1), node("other")], 0, []),
    "not Ready": ([claim(stages=2), node(ready=False)], 0, STILL_STARTING),
    "a startup taint": ([claim(stages=2, spec=STARTUP), node(taints=["cni:NoSchedule"])], 0, STILL_STARTING),
    "a known temporary taint": (
        [claim(stages=2), node(taints=["a/agent-not-ready:NoSchedule"])],
        0,
        STILL_STARTING,
    ),
    "a device is missing": ([claim(stages=2, spec=GPU), node()], 0, STILL_STARTING),
    "a lasting taint": (
        [claim(stages=2), node(taints=["team=a:NoSchedule"])],
        0,
        ["Patch Node n", "Patch NodeClaim n Initialized"],
    ),
    "labelled before a restart": (
        [claim(stages=2), node(labels=LIFECYCLE_LABELS)],
        0,
        ["Patch NodeClaim n Initialized"],
    ),
    "never initializes": ([claim(stages=2), node(ready=False)], TIMEOUT, GIVE_UP),
    "never initializes, but is in use": (
        [claim(stages=2), node(ready=False), workload()],
        TIMEOUT,
        STILL_STARTING,
    ),
    "never initializes, and its pod never stops": (
        [claim(stages=2), node(ready=False), workload(deleted=T0)],
        TIMEOUT,
        GIVE_UP,
    ),
    "working": (member(), TIMEOUT, []),
    "deleted": ([DELETED, node(), workload()], 0, ["Patch Node n"]),
    "tainted, but still behind load balancers": (
        [DELETED, node(taints=DISRUPTED_TAINT), workload()],
        0,
        ["Patch Node n"],
    ),
    "a marked pod, with time left": ([TEN_MINUTES, TAINTED, STUBBORN], 499, ["DrainBlocked"]),
    "a marked pod, with only its grace period left": (
        [TEN_MINUTES, TAINTED, STUBBORN],
        500,
        ["Delete Pod web DrainTimedOut"],
    ),
    "a critical pod does not lose its grace period to the order": (
        [
            TEN_MINUTES,
            TAINTED,
            STUBBORN,
            workload("dns", priority=2 * 10**9, terminationGracePeriodSeconds=200),
        ],
        400,
        ["Delete Pod dns DrainTimedOut"],
    ),
    "a daemon outlasts the workloads even when time is short": (
        [TEN_MINUTES, TAINTED, workload(deleted=T0 + 600), workload("logs", owner=LOGS)],
        599,
        [],
    ),
    "the terminationGracePeriod has ended": (
        [TEN_MINUTES, TAINTED, workload(deleted=T0 + 9999), attachment("data", "n")],
        600,
        ["TerminateMachine"],
    ),
    "closed": ([DELETED, TAINTED, workload()], 0, ["Evict Pod web"]),
    "a marked pod": ([DELETED, TAINTED, workload(annotations=KEPT)], 9999, ["DrainBlocked"]),
    "a pod is marked for a while": ([DELETED, TAINTED, protected_for("5m")], 299, ["DrainBlocked"]),
    "its mark has run out": ([DELETED, TAINTED, protected_for("5m")], 300, ["Evict Pod web"]),
    "a pod is stopping": ([DELETED, TAINTED, workload(deleted=T0 + 30)], 89, []),
    "a pod never stops": ([DELETED, TAINTED, workload(deleted=T0 + 30)], 90, ["TerminateMachine"]),
    "a tolerant pod": ([DELETED, TAINTED, workload(created=T0 - 1, **ANYWHERE)], 0, ["Evict Pod web"]),
    "a tolerant pod came back": (
        [DELETED, TAINTED, workload(created=T0 + 1, **ANYWHERE)],
        2,
        ["TerminateMachine"],
    ),
    "only a daemon is left": (
        [DELETED, TAINTED, workload(owner=objects.daemonset("logs"))],
        0,
        ["Evict Pod web"],
    ),
    "a daemon tolerates the taint": (
        [DELETED, TAINTED, workload(owner=LOGS, **ANYWHERE)],
        0,
        ["TerminateMachine"],
    ),
    "a daemon on a dead node": ([DELETED, DEAD, workload(owner=LOGS)], 0, ["TerminateMachine"]),
    "a static pod": ([DELETED, TAINTED, workload(owner=node())], 0, ["TerminateMachine"]),
    "a volume is attached": ([DELETED, TAINTED, attachment("data", "n")], 0, ["AwaitingDetach"]),
    "a volume is attached elsewhere": (
        [DELETED, TAINTED, attachment("data", "other")],
        0,
        ["TerminateMachine"],
    ),
    "a volume of a dead node": ([DELETED, DEAD, attachment("data", "n")], 0, ["TerminateMachine"]),
    "a volume of a pod that stays": (
        [DELETED, TAINTED, *ATTACHED, workload(owner=LOGS, volumes=mounts("data"), **ANYWHERE)],
        0,
        ["TerminateMachine"],
    ),
    "deleted before its launch was recorded": ([claim(stages=0, deleted=T0)], 0, ["TerminateMachine"]),
}


@pytest.mark.parametrize(("manifests", "age", "want"), CASES.values(), ids=CASES)
def test_next_step(manifests, age, want):
    assert summary(Scene(pool(), *manifests).lifecycle.plan("n", T0 + age)) == want


@pytest.mark.parametrize(
    ("joins_with", "labels", "want"),
    [
        (["karpenter.sh/unregistered:NoExecute"], {}, ["team", "cni"]),
        (["own:NoSchedule"], {}, ["own", "team"]),
        (["karpenter.sh/unregistered:NoExecute"], {"karpenter.sh/do-not-sync-taints": "true"}, ["team"]),
    ],
    ids=[
        "nothing has run yet",
        "the startup taint's owner may have run",
        "it has removed the kubelet's taint",
    ],
)
def test_a_node_gets_its_claims_labels_annotations_and_taints(joins_with, labels, want):
    spec = {"taints": [objects.taint("team=a:NoSchedule")], **STARTUP}
    joined = objects.node("ip-1", labels=labels, taints=joins_with, providerID="test:///n")
    scene = Scene(claim(stages=1, spec=spec, annotations={"a": "b"}), joined)
    [[to_node], [to_claim]] = scene.lifecycle.plan("n", T0).steps
    assert [taint["key"] for taint in to_node.body["spec"]["taints"]] == want
    labels = {**claim()["metadata"]["labels"], REGISTERED_LABEL: "true"}
    assert to_node.body["metadata"] == {"labels": labels, "annotations": {"a": "b"}}
    assert to_claim.body["status"]["nodeName"] == "ip-1"


def test_short_types_are_skipped_and_the_one_launched_is_recorded():
    scene = Scene(pool(), claim(stages=0, types=("small", "medium")))
    first = scene.lifecycle.plan("n", T0)
    scene.unavailable.add(first.choices[0], T0)
    assert [each[INSTANCE_TYPE] for each in scene.lifecycle.plan("n", T0).choices] == ["medium"]
    assert len(scene.lifecycle.plan("n", T0 + 180).choices) == 2
    scene.unavailable.add(first.choices[1], T0)
    assert summary(scene.lifecycle.plan("n", T0)) == ["Delete NodeClaim n NoCapacity"]

    scene.lifecycle.launched(first.claim, Machine("test:///n", "", {INSTANCE_TYPE: "medium", ZONE: "a"}, T0))
    [patch] = scene.lifecycle.plan("n", T0).actions
    assert patch.body["metadata"]["labels"].items() >= {ZONE: "a", "example.test/size": "4"}.items()


def test_failed_launches_back_off():
    scene, waits = Scene(claim(stages=0)), []
    start = scene.lifecycle.plan("n", T0)
    for _ in range(8):
        scene.lifecycle.failed(start.claim, "no", T0)
        waits.append(scene.lifecycle.plan("n", T0).wake_at - T0)
    assert waits == [1, 2, 4, 8, 16, 32, 60, 60]
    assert summary(scene.lifecycle.plan("n", T0 + 60)) == ["LaunchMachine"]


def test_a_vanished_node_ends_its_claim_after_a_moment():
    lifecycle = Scene(claim()).lifecycle
    assert [summary(lifecycle.plan("n", T0 + t)) for t in (0, 4, 5)] == [[], [], ["Delete NodeClaim n Gone"]]


def test_a_refused_eviction_is_reported_and_tried_again():
    lifecycle = Scene(DELETED, TAINTED, workload()).lifecycle
    [eviction] = lifecycle.plan("n", T0).actions
    lifecycle.record_outcomes("n", [Outcome(eviction, Result.REFUSED, "a budget")], T0)
    assert [summary(lifecycle.plan("n", T0 + t)) for t in (1, 5)] == [["DrainBlocked"], ["Evict Pod web"]]


def test_a_budget_holds_a_pod_only_until_it_needs_its_grace_period():
    lifecycle = Scene(TEN_MINUTES, TAINTED, workload(terminationGracePeriodSeconds=100)).lifecycle
    [eviction] = lifecycle.plan("n", T0 + 498).actions
    lifecycle.record_outcomes("n", [Outcome(eviction, Result.REFUSED, "a budget")], T0 + 498)
    assert lifecycle.plan("n", T0 + 499).wake_at == T0 + 500
    assert summary(lifecycle.plan("n", T0 + 500)) == ["Delete Pod web DrainTimedOut"]


@pytest.mark.parametrize(("allowed", "want"), [(1, ["DrainBlocked"]), (2, ["TerminateMachine"])])
def test_pods_that_came_back_are_lost_with_the_machine_only_within_their_budget(allowed, want):
    returned = (workload(name, created=T0 + 1, **ANYWHERE) for name in ("first", "second"))
    lifecycle = Scene(DELETED, TAINTED, *returned, disruption_budget(allowed)).lifecycle
    assert summary(lifecycle.plan("n", T0 + 2)) == want


def test_a_claim_gets_its_pools_termination_grace_period():
    scene = Scene(pool(template={"spec": {"terminationGracePeriod": "1h30m"}}), waiting(cpu="1"))
    [created] = scene.round()
    assert record(created).termination_grace == 5400
    assert not scene.state.pools["general"].unhonoured


def test_a_node_leaves_the_load_balancers_before_its_daemons_stop():
    scene = Scene(DELETED, node(), workload(), workload("proxy", owner=LOGS))
    lifecycle = Lifecycle(scene.state, scene.unavailable, deregistration_delay=5)
    [patch] = lifecycle.plan("n", T0).actions
    assert patch.body["metadata"]["labels"] == EXCLUDED
    assert [taint["key"] for taint in patch.body["spec"]["taints"]] == ["karpenter.sh/disrupted"]
    scene.put(TAINTED)
    assert summary(lifecycle.plan("n", T0)) == ["Evict Pod web"]
    remove(scene.cluster, workload())
    assert [summary(lifecycle.plan("n", T0 + t)) for t in (4, 5)] == [[], ["Evict Pod proxy"]]


def test_a_drain_takes_workloads_then_critical_pods_then_daemons_and_then_waits_for_volumes():
    critical = {"priority": 2_000_000_000}
    in_order = [
        workload("app", volumes=mounts("data")),
        workload("dns", **critical),
        workload("logs", owner=LOGS),
        workload("cni", owner=objects.daemonset("cni"), **critical),
    ]
    scene = Scene(DELETED, TAINTED, *ATTACHED, *reversed(in_order))
    for pod in in_order:
        assert summary(scene.lifecycle.plan("n", T0)) == [f"Evict Pod {pod['metadata']['name']}"]
        scene.put(stored(pod, deleted=T0 + 30))
        assert summary(scene.lifecycle.plan("n", T0)) == [], "the next group waits until this one has gone"
        remove(scene.cluster, pod)
    assert summary(scene.lifecycle.plan("n", T0)) == ["AwaitingDetach"]
    remove(scene.cluster, attachment("data", "n"))
    assert summary(scene.lifecycle.plan("n", T0)) == ["TerminateMachine"]


def test_a_volume_that_never_detaches_does_not_keep_the_machine():
    lifecycle = Scene(DELETED, TAINTED, *ATTACHED).lifecycle
    steps = [summary(lifecycle.plan("n", T0 + t)) for t in (0, DETACH_TIMEOUT - 1, DETACH_TIMEOUT)]
    assert steps == [["AwaitingDetach"], ["AwaitingDetach"], ["TerminateMachine"]]


def test_the_node_and_then_the_claim_go_only_after_the_machine():
    scene = Scene(DELETED, TAINTED)
    step = scene.lifecycle.plan("n", T0)
    scene.lifecycle.failed(step.claim, "no", T0)
    assert summary(scene.lifecycle.plan("n", T0)) == ["TerminationFailed"]
    scene.lifecycle.shutting_down(step.claim, T0)
    scene.put(workload(annotations=KEPT))
    assert [summary(scene.lifecycle.plan("n", T0 + t)) for t in (0, 1)] == [[], ["TerminateMachine"]]
    scene.lifecycle.terminated(step.claim)
    assert summary(scene.lifecycle.plan("n", T0)) == ["Delete Node n", "Patch NodeClaim n"]


def machine(name="n", launched=T0 - 200, **more):
    return Machine(f"test:///{name}", claim()["metadata"]["uid"], {}, launched, **more)


SWEEPS = {
    "claimed": (member(), [machine()], [], []),
    "its launch is not recorded yet": ([claim(stages=0)], [machine()], [], []),
    "no claim": ([], [machine()], ["test:///n"], []),
    "no claim in the cache yet": ([], [machine(launched=T0)], [], []),
    "no claim, but in use": ([node(), workload()], [machine()], [], ["Leaked"]),
    "no claim, and its pod is stopping": ([node(), workload(deleted=T0)], [machine()], [], ["Leaked"]),
    "no claim, and its pod never stops": (
        [node(), workload(deleted=T0 - 51)],
        [machine()],
        ["test:///n"],
        [],
    ),
    "no claim, and already shutting down": ([], [machine(shutting_down=True)], [], []),
    "still shutting down": ([DELETED, DEAD], [machine(shutting_down=True)], [], []),
    "no claim, but not to be disrupted": ([node(annotations=KEPT)], [machine()], [], ["Leaked"]),
    "a second machine for one claim": (member(), [machine(), machine("twin")], ["test:///twin"], []),
    "the machine is gone": (member(ready=False), [], [], ["Node", "NodeClaim"]),
    "unlisted, but its node is Ready": (member(), [], [], []),
    "unlisted, and not ours": ([claim(ours=False)], [], [], []),
}


@pytest.mark.parametrize(("manifests", "machines", "leaked", "rest"), SWEEPS.values(), ids=SWEEPS)
def test_sweep(manifests, machines, leaked, rest):
    found = collect_garbage(Scene(*manifests).state, machines, "test:///", before=T0 - 50)
    assert [each.provider_id for each in found.leaked] == leaked
    assert [each.kind.name for each in found.actions] + [each.reason for each in found.events] == rest


@pytest.mark.parametrize(("scheme", "before"), [("other:///", T0), ("test:///", T0 - 200)])
def test_a_claim_of_another_launcher_or_just_launched_is_not_missed(scheme, before):
    assert collect_garbage(Scene(claim(stages=1)).state, [], scheme, before).actions == []


@pytest.mark.parametrize("listed", [True, False])
def test_the_node_of_a_leaked_machine_is_deleted_only_once_the_machine_has_gone(listed):
    state = Scene(node(ready=False)).state
    machines = [machine(shutting_down=True)] if listed else []
    found = collect_garbage(state, machines, "test:///", T0, terminated=["test:///n"])
    assert [each.kind.name for each in found.actions] == ([] if listed else ["Node"])
