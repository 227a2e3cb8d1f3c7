"""The environment variables under which a test runs."""

import os
import sys
from pathlib import Path


def stay_off_the_cloud():
    """Keeps the buckets' libraries from asking a cloud's metadata server, or reporting their use.

    It must run before any test module is imported, because google-auth reads its variable then.
    """
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "DO_NOT_TRACK", "AZURE_STORAGE_ANON"):
        os.environ[name] = "true"


def isolate(monkeypatch, folder):
    """Removes the user's settings, and points Refloat's home and `$SCRATCH` at `folder`.

    Tasks inherit `$SCRATCH`, and exchange files with the test through it.
    """
    for name in list(os.environ):
        is_setting = name.startswith("REFLOAT_") and not name.startswith("REFLOAT_TEST_")
        is_tracing = name.startswith(("OTEL_", "TRACEPARENT"))
        if is_setting or is_tracing or name in ("KUBERNETES_SERVICE_HOST", "FORCE_COLOR"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("REFLOAT_HOME", str(folder / "home"))
    monkeypatch.setenv("KUBECONFIG", str(folder / "no-kubeconfig"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("REFLOAT_HTTP_PORT", "0")
    monkeypatch.setenv("SCRATCH", str(folder))
    # Tasks that were written for a container signal through $SCRATCH too.
    monkeypatch.setenv("REFLOAT_WRITABLE", str(folder))
