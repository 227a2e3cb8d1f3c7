"""An admission webhook that treats pods as OpenShift and a service mesh do.

Like OpenShift's `restricted-v2` constraint, it assigns a user, refuses any other, and confines each
container. Like a mesh, it adds a sidecar that never exits, before all other containers. For a pod
with the label `mesh: new`, it also obeys Istio's annotation that asks for a native sidecar.

It runs as a program on the network of the lab's cluster node, so it imports nothing from the tests.
"""

import base64
import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER = 1000680000
SIDECAR = {
    "name": "mesh-proxy",
    "image": "busybox",
    "imagePullPolicy": "IfNotPresent",
    "command": ["sh", "-c", "trap 'exit 0' TERM; sleep 2147483647 & wait"],
}


def admit(pod, with_sidecar):
    """Returns the fields of the answer to an AdmissionReview."""
    spec, metadata = pod["spec"], pod["metadata"]
    is_asked = metadata.get("annotations", {}).get("sidecar.istio.io/nativeSidecar") == "true"
    if with_sidecar and is_asked and metadata.get("labels", {}).get("mesh") == "new":
        spec.setdefault("initContainers", []).insert(0, SIDECAR | {"restartPolicy": "Always"})
    elif with_sidecar:
        spec["containers"].insert(0, dict(SIDECAR))
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    contexts = [each.setdefault("securityContext", {}) for each in (spec, *containers)]
    for context in contexts:
        for key in ("runAsUser", "fsGroup"):
            if context.get(key, USER) != USER:
                message = f"{key}: Invalid value: {context[key]}: must be in the ranges: [{USER}]"
                return {"allowed": False, "status": {"code": 403, "message": message}}
    contexts[0] |= {"fsGroup": USER, "seccompProfile": {"type": "RuntimeDefault"}}
    for context in contexts[1:]:
        context |= {"runAsUser": USER, "runAsNonRoot": True, "allowPrivilegeEscalation": False}
        context["capabilities"] = {"drop": ["ALL"]}
    patch = json.dumps([{"op": "replace", "path": "/spec", "value": spec}]).encode()
    return {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        answer = admit(request["object"], self.path.startswith("/mesh"))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps(review | {"response": answer | {"uid": request["uid"]}}).encode()
        )


if __name__ == "__main__":
    host, port, certificate, key = sys.argv[1:]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = ThreadingHTTPServer((host, int(port)), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
