"""Explains why the API server refuses to create a workload's pods, and how to satisfy the rule."""

import re

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Problem
from everynode.diagnosis.core.pod_security import host_access
from everynode.diagnosis.core.redaction import redact_env
from everynode.diagnosis.core.wording import count, kubectl, listing
from everynode.model.causes import Cause
from everynode.model.policies import NAMESPACE, PRIORITY_CLASS, RESOURCE_QUOTA, SERVICE_ACCOUNT
from everynode.model.records import key_of
from everynode.model.templates import Template
from everynode.model.workloads import REPLICA_FAILURE, Workload
from everynode.placement.admission import BUILT_IN_PRIORITIES
from everynode.reconcile.pod_control import FAILED_CREATE

_ENFORCED_LEVEL = "pod-security.kubernetes.io/enforce"

_QUOTA_EXCEEDED = r"exceeded quota: (?P<name>[^,\s]+)"
_NO_ACCOUNT = r'serviceaccount "(?P<name>[^"]+)" not found'
_NO_CLASS = r"no PriorityClass with name (?P<name>\S+) was found"

_ABSENT_ACCOUNT = (
    "ServiceAccount {name} does not exist.",
    "Create the ServiceAccount, or correct serviceAccountName in the template.",
)
_ABSENT_CLASS = (
    "PriorityClass {name} does not exist.",
    "Create the PriorityClass, or correct priorityClassName in the template.",
)
_ABSENT_RUNTIME = (
    "RuntimeClass {name} does not exist.",
    "Create the RuntimeClass, or correct runtimeClassName in the template.",
)
_FULL_QUOTA = (
    "ResourceQuota {name} is exceeded.",
    "Raise the quota, or free some of it. An update that surges needs quota for its extra pods.",
)
_INSECURE = (
    "Pod Security level {name} forbids {fields}.",
    f"Remove those fields, or use a namespace whose label {_ENFORCED_LEVEL} allows them.",
)
_RULES = {
    r"insufficient quota to match these scopes: (?P<name>.*)": (
        "Quota absent: this cluster allows the pod's priority class only in a namespace with a "
        "ResourceQuota scoped to {name}.",
        "Create a ResourceQuota with that scopeSelector there, or use a PriorityClass of your own.",
    ),
    _QUOTA_EXCEEDED: _FULL_QUOTA,
    r"failed quota: (?P<name>[^:\s]+): must specify": (
        "ResourceQuota {name} demands requests or limits that the template does not give.",
        "Set them in every container, or add a LimitRange with defaults.",
    ),
    r'violates PodSecurity "(?P<name>[^"]+)": (?P<fields>.*)': _INSECURE,
    _NO_ACCOUNT: _ABSENT_ACCOUNT,
    _NO_CLASS: _ABSENT_CLASS,
    r'RuntimeClass "(?P<name>[^"]+)" not found': _ABSENT_RUNTIME,
    r'failed calling webhook "(?P<name>[^"]+)"': (
        "Admission webhook {name} does not answer, and fails closed.",
        "Bring the webhook's server back, or exempt this namespace from it.",
    ),
    r'admission webhook "(?P<name>[^"]+)" denied': (
        "Admission webhook {name} denies it.",
        "Change the template to satisfy the webhook, or exempt this workload from it.",
    ),
    r"ValidatingAdmissionPolicy '(?P<name>[^']+)'": (
        "ValidatingAdmissionPolicy {name} denies it.",
        "Change the template to satisfy the policy, or exempt this workload from it.",
    ),
}
"""For each pattern in the API server's message: the finding's detail and its advice."""
_SUMMARY = "The API server refuses to create the {}."


def refused(workload: Workload, message: str, source: str, what: str = "pod") -> Problem:
    """Return the problem for a refusal message of the API server. `source` says where it was found."""
    message = redact_env(message, workload)
    detail, advice = "", "Change the template, or the rule that the server's message names."
    for pattern, wording in _RULES.items():
        if match := re.search(pattern, message):
            detail, advice = wording[0].format_map(match.groupdict()), wording[1]
            break
    return Problem(
        Cause.CREATE_REFUSED,
        _SUMMARY.format(what),
        detail or message,
        advice,
        evidence=(f"{source}: {message}",),
    )


def advice_on_changed_fields(before: Template, after: Template) -> set[str]:
    """Return the kinds of refusal that the change between these templates can have caused.

    Each kind is given as its `Problem.advice`, because that is the same for every refusal of the kind.
    """
    old, new = before.requirements, after.requirements
    changed = {
        _ABSENT_ACCOUNT: old.service_account != new.service_account,
        _ABSENT_CLASS: old.priority_class != new.priority_class,
        _ABSENT_RUNTIME: before.spec().runtime_class_name != after.spec().runtime_class_name,
        _INSECURE: bool(host_access(after)) and not host_access(before),
    }
    return {advice for (_, advice), differs in changed.items() if differs}


def has_passed(context: DiagnosisContext, workload: Workload, message: str) -> bool:
    """Return whether the quota, ServiceAccount or PriorityClass that a refusal names has since been fixed.

    The controller may back off for minutes afterwards, so an old refusal can outlive its cause.
    """
    cluster, namespace = context.cluster, workload.namespace
    if quota := re.search(_QUOTA_EXCEEDED, message):
        known = not context.lacks(RESOURCE_QUOTA)
        return known and key_of(namespace, quota["name"]) not in cluster.table(RESOURCE_QUOTA)
    if account := re.search(_NO_ACCOUNT, message):
        return key_of(namespace, account["name"]) in cluster.table(SERVICE_ACCOUNT)
    priority = re.search(_NO_CLASS, message)
    return priority is not None and priority["name"] in cluster.table(PRIORITY_CLASS)


def reported_refusal(context: DiagnosisContext, workload: Workload, kind: str) -> Problem | None:
    """Return the problem that the workload's ReplicaFailure condition reports, if it still applies."""
    failure = workload.condition(REPLICA_FAILURE)
    if failure is None or not failure.holds or failure.reason != FAILED_CREATE:
        return None
    if has_passed(context, workload, failure.message):
        return None
    return refused(workload, failure.message, f"Condition {REPLICA_FAILURE} of {kind} {workload.name}")


def certain_refusal(context: DiagnosisContext, workload: Workload) -> Problem | None:
    """Return a problem if the ServiceAccount or PriorityClass is absent, or a quota allows no pods.

    This needs no event. A dump may hold only some objects of a kind, so an object counts as absent only if
    the input has the ones that every cluster has: the default ServiceAccount, or the built-in classes.
    """
    requirements, namespace = workload.template.requirements, workload.namespace
    accounts, classes = context.cluster.table(SERVICE_ACCOUNT), context.cluster.table(PRIORITY_CLASS)
    if (
        key_of(namespace, "default") in accounts
        and key_of(namespace, requirements.service_account) not in accounts
    ):
        name, wording = key_of(namespace, requirements.service_account), _ABSENT_ACCOUNT
    elif (
        requirements.priority_class
        and requirements.priority_class not in classes
        and BUILT_IN_PRIORITIES.keys() <= classes.keys()
    ):
        name, wording = requirements.priority_class, _ABSENT_CLASS
    else:
        return _full_quota(context, workload, only_zero=True)
    return _deduced(wording, f"The template names {name}, and the cluster has no such object.", name=name)


def likely_refusal(context: DiagnosisContext, workload: Workload) -> Problem | None:
    """Return a problem if Pod Security or a full quota would refuse the pod.

    Call it only when the pod is overdue, because a quota's usage lags and Pod Security has exemptions.
    """
    level = _enforced_level(context, workload)
    if level and (fields := host_access(workload.template)):
        proof = f"Namespace {workload.namespace} enforces that level, and the template has those fields."
        return _deduced(_INSECURE, proof, name=level, fields=listing(fields, len(fields)))
    return _full_quota(context, workload, only_zero=False)


def _full_quota(context: DiagnosisContext, workload: Workload, only_zero: bool) -> Problem | None:
    """Return a problem if a quota of pods is used up or, with `only_zero`, allows none at all."""
    for quota in context.cluster.table(RESOURCE_QUOTA).values():
        for used, allowed in quota.pod_limits if quota.namespace == workload.namespace else ():
            if allowed <= (0 if only_zero else used):
                proof = f"The quota allows {count(allowed, 'pod')}, and counts {used:,}."
                return _deduced(_FULL_QUOTA, proof, name=quota.name)
    return None


def _enforced_level(context: DiagnosisContext, workload: Workload) -> str:
    """Return the Pod Security level of the workload's namespace, or nothing if it forbids nothing."""
    namespace = context.cluster.table(NAMESPACE).get(workload.namespace)
    level = namespace.labels.get(_ENFORCED_LEVEL, "") if namespace else ""
    return "" if level == "privileged" else level


def _deduced(wording: tuple[str, str], proof: str, **names: str) -> Problem:
    """Return a refusal that was deduced from the cluster's objects, with no message from the API server."""
    detail, advice = wording
    return Problem(
        Cause.CREATE_REFUSED, _SUMMARY.format("pod"), detail.format_map(names), advice, evidence=(proof,)
    )


def never_created(
    context: DiagnosisContext, workload: Workload, kind: str, since: float, *more: str
) -> Problem:
    """Return the problem of a workload whose pod is overdue, when no event or condition says why."""
    if problem := likely_refusal(context, workload):
        return problem
    evidence = [*more]
    if level := _enforced_level(context, workload):
        evidence.append(f"Namespace {workload.namespace} enforces Pod Security level {level}.")
    quotas = [
        q.name for q in context.cluster.table(RESOURCE_QUOTA).values() if q.namespace == workload.namespace
    ]
    if quotas:
        evidence.append(f"The namespace has ResourceQuota {listing(quotas)}.")
    return Problem(
        Cause.UNKNOWN,
        "The pod was never created, and nothing at hand says why.",
        f"Its controller has created none for {context.age(since)}.",
        "A FailedCreate event would tell, but events expire after an hour. If none comes, check that the "
        "controller manager runs. In a dump, include events and the pods of this namespace.",
        evidence=tuple(evidence),
        commands=(kubectl("describe", kind.lower(), about=workload),),
        fatal=False,
    )
