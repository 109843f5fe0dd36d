"""The settings of the guard.

The guard is the admission webhook that refuses a pod's binding if it would take room that a DaemonSet's pod
needs. A review is one AdmissionReview, and a hold is room that is kept free in this way. The selectors and
namespace lists also limit repair, rightsize and the provisioner's replacement of nodes that are too small.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from everynode.model.selectors import Selector, parse_selector
from everynode.model.webhooks import REVIEW_PATH
from everynode.placement.scope import Scope
from everynode.runtime.settings.flags import Address, address, api_name, duration_flag, flag

_HOST = re.compile(r"[A-Za-z0-9:][-A-Za-z0-9_.:]{0,252}")


def _host(text: str) -> str:
    if not _HOST.fullmatch(text):
        raise ValueError(f"{text[:60]!r} is not a host name or an IP address")
    return text


def _webhook_url(text: str) -> str:
    url = urlsplit(text)
    plain = url.username is None and not url.query and not url.fragment and url.port != 0
    if url.scheme != "https" or not plain or not _HOST.fullmatch(url.hostname or ""):
        raise ValueError(f"{text[:60]!r} is not a URL such as https://127.0.0.1:8443")
    return url.geturl() if url.path.strip("/") else url._replace(path=REVIEW_PATH).geturl()


def _selector_flag(help: str) -> Selector | None:
    selector: Selector | None = flag(
        None, help, "SELECTOR", lambda text: parse_selector(text) if text else None
    )
    return selector


@dataclass(frozen=True, slots=True)
class GuardSettings:
    """The flags of the guard, including those that limit everynode's scope."""

    webhook_listen: Address = flag("127.0.0.1:8443", "Where the guard serves reviews.", "HOST:PORT", address)
    webhook_url: str = flag(
        "", "Register the webhook at this URL, for running outside the cluster.", "URL", _webhook_url
    )
    webhook_name: str = flag("everynode", "The guard's ValidatingWebhookConfiguration.", "NAME", api_name)
    webhook_secret: str = flag(
        "everynode-webhook", "The Secret in which replicas share their certificate.", "NAME", api_name
    )
    webhook_cert_dir: Path | None = flag(
        None, "Serve tls.crt and tls.key from this folder, and publish its ca.crt if it has one.", "DIR", Path
    )
    webhook_advertise: str = flag(
        "",
        "The host at which other replicas reach this one. Default: that of --webhook-listen.",
        "HOST",
        _host,
    )
    max_hold: float = duration_flag("60s", "How long room is held on a node after the first refusal.")
    max_ready_hold: float = duration_flag(
        "5m", "How long after its creation a node may wait for a hold-until-ready daemon."
    )
    node_selector: Selector | None = _selector_flag("Act only on nodes that match this label selector.")
    namespace_selector: Selector | None = _selector_flag("Act only on workloads in namespaces that match.")
    daemonset_selector: Selector | None = _selector_flag("Act only for DaemonSets that match.")
    exempt_namespace: tuple[str, ...] = flag(
        ("kube-system",), "Never hold back or move workloads in this namespace. Repeatable.", "NAME", api_name
    )
    trusted_namespace: tuple[str, ...] = flag(
        (),
        "Hold or make room only for DaemonSets in this namespace. Repeatable. Default: every namespace.",
        "NAME",
        api_name,
    )

    def scope(self, own_namespace: str) -> Scope:
        """Return the nodes, DaemonSets and namespaces that these flags let everynode act on."""
        return Scope(
            nodes=self.node_selector,
            namespaces=self.namespace_selector,
            daemonsets=self.daemonset_selector,
            exempt_namespaces=frozenset(self.exempt_namespace),
            trusted_namespaces=frozenset(self.trusted_namespace),
            own_namespace=own_namespace,
        )
