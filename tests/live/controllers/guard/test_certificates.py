"""The webhook's certificate, as the real API server judges it."""

import base64
import ssl
import time

from cryptography import x509

from everynode.controllers.guard.webhook.certificates import certificates_in, make_pair
from tests.live.controllers.guard.steps import (
    CONFIGURATION,
    ca_bundle,
    hold_room,
    is_held_back,
    reviews_state,
    two_replicas,
    waiting,
)
from tests.support.chart import NAME
from tests.support.plane import eventually
from tests.support.processes import metric

SECRET = "everynode-webhook"
HOST = "127.0.0.1"


def served(guard):
    host, port = guard.webhook_address.split(":")
    return ssl.get_server_certificate((host, int(port)), timeout=30).encode()


def stored(plane, namespace):
    return base64.b64decode(plane.get("Secret", SECRET, namespace)["data"]["tls.crt"])


def store(plane, namespace, pair):
    data = {"tls.crt": base64.b64encode(pair.chain).decode(), "tls.key": base64.b64encode(pair.key).decode()}
    plane.patch("Secret", SECRET, {"data": data}, namespace)


def set_bundle(plane, bundle):
    client = {"caBundle": bundle and base64.b64encode(bundle).decode()}
    webhook = {"name": "guard.everynode.io", "clientConfig": client}
    plane.patch(CONFIGURATION, NAME, {"webhooks": [webhook]}, how="strategic")


def test_replicas_share_a_certificate_renew_it_and_restore_the_bundle(plane, release):
    replicas = two_replicas(release)
    first = stored(plane, release.namespace)
    assert [*map(served, replicas), ca_bundle(plane)] == [first] * 3
    hold_room(plane)
    web = waiting(plane, "web", "2")

    set_bundle(plane, None)
    eventually(lambda: ca_bundle(plane), first)

    # Any change of the configuration makes the replicas look at the Secret, as they do once a minute.
    old = make_pair(HOST, time.time(), lifetime=86400)
    store(plane, release.namespace, old)
    plane.annotate(CONFIGURATION, NAME, {"example.test/touched": "yes"})
    eventually(lambda: stored(plane, release.namespace) != old.chain)
    renewed = stored(plane, release.namespace)
    eventually(lambda: list(map(served, replicas)), [renewed] * 2)
    assert certificates_in(ca_bundle(plane)) == [renewed, first]
    eventually(lambda: is_held_back(plane, web))
    expiry = metric(replicas[0], "everynode_guard_certificate_expiry_timestamp_seconds")
    assert expiry > time.time() + 300 * 86400


def test_a_given_certificate_is_served_published_and_reloaded(plane, tmp_path):
    def give(pair):
        for name, content in (("tls.crt", pair.chain), ("tls.key", pair.key), ("ca.crt", pair.authority)):
            (tmp_path / name).write_bytes(content)
        return pair.chain

    first = give(make_pair(HOST, time.time()))
    guard = plane.everynode("--webhook-cert-dir", str(tmp_path))
    assert (served(guard), ca_bundle(plane), reviews_state(plane)) == (first, first, "arriving")
    assert plane.get(CONFIGURATION, NAME)["webhooks"][0]["failurePolicy"] == "Ignore"

    second = give(make_pair(HOST, time.time()))
    plane.annotate(CONFIGURATION, NAME, {"example.test/touched": "yes"})
    eventually(lambda: served(guard), second)
    assert certificates_in(ca_bundle(plane)) == [second, first]
    assert [write for write in plane.writes() if write.resource == "secrets"] == []


def test_somebody_elses_certificate_is_never_overwritten(plane, release, monkeypatch):
    issuer = x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "somebody else")
    monkeypatch.setattr("everynode.controllers.guard.webhook.certificates._ORGANIZATION", issuer)
    foreign = make_pair(HOST, time.time())
    store(plane, release.namespace, foreign)
    guard = release.run(wait=False)
    assert guard.wait() == 2
    assert "a certificate that everynode did not make" in guard.logs()
    assert stored(plane, release.namespace) == foreign.chain
