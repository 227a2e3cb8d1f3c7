"""Gives a test's namespace the rules that platform teams set."""

import base64
import json
import sys
from contextlib import asynccontextmanager, suppress

from tests.support import webhook
from tests.support.install import call
from tests.support.kubernetes import NODE_IP, manifest
from tests.support.nats import free_port
from tests.support.waiting import eventually


def node_certificate(folder):
    """Makes a self-signed certificate for the lab's cluster node. Returns it and its key, as paths."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    request = ("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=node")
    names = ("-addext", f"subjectAltName=IP:{NODE_IP}")
    call(*request, *names, "-keyout", key, "-out", certificate)
    return certificate, key


async def limit_range(cluster, **limits):
    spec = {"limits": [{"type": "Container", **limits}]}
    await cluster.apply(manifest("v1", "LimitRange", "limits", spec=spec))


@asynccontextmanager
async def assigned_users(cluster, folder, *, mesh):
    """Puts the namespace under the webhook of webhook.py. With `mesh` it adds its sidecar too."""
    certificate, key = node_certificate(folder)
    port = free_port()
    cluster.on_node(sys.executable, "-I", webhook.__file__, NODE_IP, port, certificate, key)
    selector, rules = cluster.admission_scope()
    hook = {
        "name": "platform.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        "rules": rules,
        "namespaceSelector": selector,
        "clientConfig": {
            "url": f"https://{NODE_IP}:{port}/{'mesh' if mesh else ''}",
            "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
        },
    }
    kind = "MutatingWebhookConfiguration"
    version = "admissionregistration.k8s.io/v1"
    await cluster.apply(manifest(version, kind, cluster.namespace, webhooks=[hook]))

    async def is_in_force():
        with suppress(AssertionError):
            pod = await cluster.do("run", "p", "--image=i", "--dry-run=server", "-o", "json")
            return "fsGroup" in json.loads(pod)["spec"]["securityContext"]

    try:
        await eventually(is_in_force)
        yield
    finally:
        await cluster.do("delete", kind, cluster.namespace)
