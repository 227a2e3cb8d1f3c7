"""An image registry that serves a folder. Run it as `registry.py FOLDER PORT`."""

import hashlib
import json
import platform
import sys
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

OCI = "application/vnd.oci.image"


def push(folder, repository, tag, version):
    """Points a tag at an empty image, and returns its digest, which depends on `version`."""

    def store(kind, media_type, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        (folder / "v2" / repository / kind).mkdir(parents=True, exist_ok=True)
        for name in (digest, tag):
            (folder / "v2" / repository / kind / name).write_bytes(data)
        return {"mediaType": f"{OCI}.{media_type}", "digest": digest, "size": len(data)}

    layer = store("blobs", "layer.v1.tar", bytes(1024))
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "author": version,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    described = store("blobs", "config.v1+json", json.dumps(config).encode())
    image = {"schemaVersion": 2, "config": described, "layers": [layer]}
    return store("manifests", "manifest.v1+json", json.dumps(image).encode())["digest"]


class Handler(SimpleHTTPRequestHandler):
    def guess_type(self, path):
        return f"{OCI}.manifest.v1+json"


if __name__ == "__main__":
    handler = partial(Handler, directory=sys.argv[1])
    HTTPServer(("127.0.0.1", int(sys.argv[2])), handler).serve_forever()
