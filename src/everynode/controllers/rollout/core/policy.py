"""The ValidatingAdmissionPolicy that takes the deletion of running pods away from the stock controller.

The API server enforces it, so a halt lasts while everynode is down. A ConfigMap lists the UIDs of the
DaemonSets that it applies to.

This is what lets everynode stage a rollout: it deletes the old pods itself, one wave of nodes at a time, and
halts if the new revision does harm. The stock controller is Kubernetes' own DaemonSet controller, which still
creates the pods. `gate.py` keeps the policy and its list in place.
"""

from everynode.model.records import Json

CONTROLLER_NAMESPACE, CONTROLLER_ACCOUNT = "kube-system", "daemon-set-controller"
ADMISSION_API = "admissionregistration.k8s.io/v1"
POLICY_LABELS = {"app.kubernetes.io/name": "everynode", "app.kubernetes.io/component": "rollout"}
PROBE_GRACE_PERIOD = 86399
"""The policy also denies a dry-run deletion with this grace period, which shows that it is enforced."""
DENIAL = "everynode replaces this DaemonSet's pods in waves; see everynode rollout status"

_BY_THE_CONTROLLER = (
    f"request.userInfo.username == 'system:serviceaccount:{CONTROLLER_NAMESPACE}:{CONTROLLER_ACCOUNT}' || "
    "(request.dryRun && has(request.options.gracePeriodSeconds) && "
    f"request.options.gracePeriodSeconds == {PROBE_GRACE_PERIOD})"
)
# Denies the deletion of a Running pod of a listed DaemonSet.
_MAY_BE_DELETED = (
    "request.operation != 'DELETE' || "
    "oldObject.status.phase != 'Running' || has(oldObject.metadata.deletionTimestamp) || "
    "!has(params.data) || !has(oldObject.metadata.ownerReferences) || "
    "!oldObject.metadata.ownerReferences.exists(owner, owner.uid in params.data)"
)
# Denies a status that reports a new generation with 0 desired pods while misscheduled pods remain. kubectl
# and Helm would take that for a finished rollout.
_MAY_BE_REPORTED = (
    "request.operation != 'UPDATE' || "
    "object.status.desiredNumberScheduled > 0 || object.status.numberMisscheduled == 0 || "
    "object.status.observedGeneration == oldObject.status.observedGeneration || "
    "!has(params.data) || !(object.metadata.uid in params.data)"
)


def policy(name: str) -> Json:
    rules = [
        {"apiGroups": [group], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}
        for group, operation, resource in (("", "DELETE", "pods"), ("apps", "UPDATE", "daemonsets/status"))
    ]
    spec = {
        "failurePolicy": "Ignore",
        "paramKind": {"apiVersion": "v1", "kind": "ConfigMap"},
        "matchConstraints": {"resourceRules": rules},
        "matchConditions": [{"name": "by-the-daemonset-controller", "expression": _BY_THE_CONTROLLER}],
        "validations": [
            {"expression": expression, "message": DENIAL, "reason": "Forbidden"}
            for expression in (_MAY_BE_DELETED, _MAY_BE_REPORTED)
        ],
    }
    return _manifest("ValidatingAdmissionPolicy", name, spec)


def policy_binding(name: str, namespace: str) -> Json:
    """Return the binding. Without its ConfigMap, the policy allows everything."""
    parameters = {"name": name, "namespace": namespace, "parameterNotFoundAction": "Allow"}
    spec = {"policyName": name, "validationActions": ["Deny"], "paramRef": parameters}
    return _manifest("ValidatingAdmissionPolicyBinding", name, spec)


def _manifest(kind: str, name: str, spec: Json) -> Json:
    metadata = {"name": name, "labels": POLICY_LABELS}
    return {"apiVersion": ADMISSION_API, "kind": kind, "metadata": metadata, "spec": spec}
