"""`check`, the DaemonsMissing condition and the metrics name the same cause, after any history of changes."""

import random
import re
from collections import Counter

import pytest

from everynode.cache.store import Store
from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.daemonsets import assess_daemonset
from everynode.model.causes import Cause
from everynode.model.quantities import CPU, parse_resources
from everynode.placement.missing_counts import MissingDaemonCounts
from everynode.placement.missing_tracker import MissingDaemonTracker
from everynode.placement.reservation_cache import ReservationCache
from everynode.reconcile.daemonset_conditions import DaemonHealth
from tests.support.views import T0, copy_of, daemon_pod, put, remove
from tests.unit.diagnosis.clusters import NOW, bound, claim, daemon, job, node, pending, revision
from tests.unit.diagnosis.histories import annotated, ended, restarted, static_pod

KEY, NODES = "default/logs", ("n1", "n2", "n3")
"""Three nodes are as many as a condition names for one cause."""
SEEDS = range(60)
POOL = {"pool": "a"}
REFUSED = {"type": "ReplicaFailure", "status": "True", "reason": "FailedCreate", "message": "denied"}
TAINTS = (
    "gpu=true:NoSchedule",
    "team:NoExecute",
    "karpenter.sh/disrupted:NoSchedule",
    "x/agent-not-ready:NoSchedule",
)
CRITICAL = daemon("critical", cpu="100m", priority=1000)


def random_daemonset(rng, created, generation):
    """Return a DaemonSet and its revisions. It uses OnDelete, so that no dead node blocks an update."""
    options = {
        "strategy": {"type": "OnDelete"},
        "host_port": 80,
        "tolerations": [{"key": "gpu", "value": "yes"}],
    }
    options["nodeSelector"] = rng.choice(({}, {}, POOL, POOL, {"pool": "typo"}))
    logs = daemon(
        created=created, generation=generation, conditions=[REFUSED] * (rng.random() < 0.1), **options
    )
    if rng.random() < 0.2:
        logs = annotated(logs, "everynode.io/expect-nodes", "kubernetes.io/os")
    before = options | rng.choice(({"image": "old"}, {"cpu": "100m"}, {"nodeSelector": {}, "image": "old"}))
    return logs, revision(logs, 1, -10, **before), revision(logs, 2, rng.choice((0, 60)), **options)


def random_object(rng, logs):
    name, at = rng.choice(NODES), rng.choice((11, 12, 70, 300))
    return rng.choice(
        (
            lambda: node(name, labels=POOL, cpu=rng.choice(("2", "2", "250m"))),
            lambda: node(name, labels=rng.choice(({}, POOL)), taints=[rng.choice(TAINTS)]),
            lambda: node(
                name, ready=rng.choice(("False", "Unknown")), since=500, taints=rng.choice(((), TAINTS[2:3]))
            ),
            lambda: pending(logs, name, at),
            lambda: pending(logs, name, at),
            lambda: bound(logs, name, at, ready=rng.random() < 0.5, deleted=rng.choice((None, None, 400))),
            lambda: restarted(logs, NOW - 5, 3, 10, on=name),
            lambda: daemon_pod(logs, name, status=ended("OutOfcpu")),
            lambda: job(
                f"large-{name}", name, at, rng.choice(("1700m", "1900m")), priority=rng.choice((0, 0, 10))
            ),
            lambda: job(f"large-{name}", name, at, "1850m"),
            lambda: job(f"small-{name}", name, at, "50m", host_port=rng.choice((None, 80))),
            lambda: static_pod(f"static-{name}", name, at, "200m"),
            lambda: bound(CRITICAL, name, at),
            lambda: claim("1900m", pods=1),
        )
    )()


def by_check(cluster, now):
    """Return the cause for each node, from a fresh diagnosis of a copy of the cluster."""
    context = DiagnosisContext(ReservationCache(copy_of(cluster)), now)
    logs = assess_daemonset(context, context.cluster.daemonsets[KEY])
    causes = {}
    for name, coverage in logs.coverage_by_node.items():
        # Only `check` reports a node that is down or starting, if the DaemonSet does not count it.
        if coverage.problem and (coverage.desired or coverage.problem.cause is not Cause.NODE_UNUSABLE):
            causes[name] = coverage.problem.cause
            assert_proof_fits_cause(coverage.problem)
    for finding in logs.findings:
        if finding.cause in (Cause.COVERAGE_LOST, Cause.MATCHES_NO_NODE):
            proof = " ".join(finding.evidence)
            causes = {name: finding.cause for name in NODES if name in proof} | causes
    return causes


def assert_proof_fits_cause(problem):
    if problem.cause in (Cause.ROOM_TAKEN, Cause.NODE_TOO_SMALL):
        first, second = (
            parse_resources({CPU: each})[CPU] for each in re.findall(r"cpu (\w+)", problem.evidence[0])
        )
        # The first says what is left for workloads and what they have. The second, what is needed and there.
        assert first < second if problem.cause is Cause.ROOM_TAKEN else first > second, problem


def by_condition(health, cluster, now):
    condition = health.conditions(cluster.daemonsets[KEY], None, now)[0]["DaemonsMissing"]
    groups = re.findall(r"([a-z-]+) on ((?:n\d(?:, )?)+)", condition.message) if condition else ()
    return {name: cause for cause, names in groups for name in names.split(", ")}


def play(seed):
    """Make random changes, compare the three after each, and return the causes that came up."""
    rng, cluster, now, seen = random.Random(seed), Store(), T0 + NOW, set()
    reservations = ReservationCache(cluster)
    health, counts = DaemonHealth(reservations, 0, False, lambda key: None), MissingDaemonCounts(reservations)
    created = rng.choice((0, 0, 11, 50))
    logs, *revisions = random_daemonset(rng, created, 2)
    put(cluster, logs, *revisions, CRITICAL, *(node(name, labels=POOL) for name in NODES))
    node_seconds = 0
    for step in range(30):
        if rng.random() < 0.05:
            logs, *revisions = random_daemonset(rng, created, step + 3)
            put(cluster, logs, *revisions)
        else:
            rng.choice((put, put, put, put, remove))(cluster, random_object(rng, logs))
        passed = rng.choice((1, 1, 1, 200, 1000)) if step else 0
        now += passed
        expected = by_check(cluster, now)
        assert by_condition(health, cluster, now) == expected, (
            f"seed {seed}, step {step}: the condition differs"
        )
        while counts.recount(KEY, now, limit=2):
            pass
        counts.accrue(now)
        node_seconds += len(expected) * passed
        measured = counts.nodes[KEY], counts.node_seconds[KEY]
        assert measured == (Counter(expected.values()), node_seconds), f"seed {seed}: the metrics differ"
        seen.update(expected.values())
    return seen


def test_check_the_condition_and_the_metrics_agree_on_every_cause():
    seen = set().union(*map(play, SEEDS))
    assert set(Cause) - seen == {Cause.DEADLINE_EXCEEDED, Cause.STALE_STATUS, Cause.ROLLOUT_HALTED}


def test_the_condition_follows_a_revision_that_arrives_after_its_daemonset():
    first, second = (
        annotated(
            daemon(generation=number, image=f"v{number}"), "everynode.io/expect-nodes", "kubernetes.io/os"
        )
        for number in (1, 2)
    )
    cluster, now = Store(), T0 + NOW
    health = DaemonHealth(ReservationCache(cluster), 0, False, lambda key: None)
    put(cluster, first, revision(first, 1, 0, image="v1"), node(taints=TAINTS[:1]), bound(first), node("n2"))
    for change in (second, revision(second, 2, NOW, image="v2")):
        by_condition(health, cluster, now)
        put(cluster, change)
    assert by_condition(health, cluster, now)["n1"] == by_check(cluster, now)["n1"] == "expected-but-excluded"


@pytest.mark.parametrize("listener", ["_on_room", "_on_node", "_on_daemonset", "_on_claim"])
def test_a_missed_change_is_caught(monkeypatch, listener):
    monkeypatch.setattr(MissingDaemonTracker, listener, lambda *_: None)
    with pytest.raises((AssertionError, KeyError)):
        for seed in SEEDS:
            play(seed)
