"""An S3 server, and emulators of GCS and Azure Blob Storage, on loopback with the bucket `runs`."""

import base64
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import fsspec

from tests.support.nats import free_port
from tests.support.waiting import wait_until

AZURITE = os.environ.get("REFLOAT_TEST_AZURITE")
"""The program `azurite-blob`. Without it, the tests of buckets run only against GCS."""
WEED = os.environ.get("REFLOAT_TEST_WEED")
"""The program of SeaweedFS, an S3 server."""
S3_KEYS = {"key": "test", "secret": "test-secret"}
_AZURE_KEY = base64.b64encode(b"test").decode()


@contextmanager
def gcs(monkeypatch):
    """Points gcsfs at an emulator, and gives the bucket's URL."""
    port = free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    # Without this, gcsfs would send the developer's own credentials.
    monkeypatch.setenv("FSSPEC_GCS", '{"token": "anon"}')
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
    options = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=runs"]
    with _serving(port, "gs", sys.executable, "-m", "gcp_storage_emulator", "start", *options):
        yield "gs://runs"


def use_azure(monkeypatch, url):
    """Points adlfs at the account `lab` of the server at `url`."""
    connection = f"AccountName=lab;AccountKey={_AZURE_KEY};BlobEndpoint={url}/lab"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)


@contextmanager
def azure(monkeypatch):
    """Points adlfs at Azurite, and gives the container's URL."""
    port = free_port()
    use_azure(monkeypatch, f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AZURITE_ACCOUNTS", f"lab:{_AZURE_KEY}")
    options = ["--disableTelemetry", "--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]
    with _serving(port, "az", AZURITE, "--blobPort", str(port), *options):
        fsspec.filesystem("az").mkdir("runs")
        yield "az://runs"


@contextmanager
def _serving(port, protocol, *argv):
    def is_listening():
        assert server.poll() is None, f"{argv} has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_listening)
            yield
        finally:
            # fsspec would give the next test a client of this server.
            fsspec.get_filesystem_class(protocol).clear_instance_cache()
            server.kill()


@contextmanager
def s3(monkeypatch, folder):
    """Starts SeaweedFS, which asks for `S3_KEYS`. Gives its address, and a file system on it."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    parts = ("s3", "master", "volume", "filer")
    ports = {f"-{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    options = [f"{name}={port}" for name, port in ports.items()]
    options += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
    ]
    options += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=100MiB"]
    keys = [f"AWS_ACCESS_KEY_ID={S3_KEYS['key']}", f"AWS_SECRET_ACCESS_KEY={S3_KEYS['secret']}"]
    address = f"127.0.0.1:{ports['-s3.port']}"
    with _serving(
        ports["-s3.port"], "s3", "env", *keys, WEED, "server", "-s3", f"-dir={folder}", *options
    ):
        files = fsspec.filesystem(
            "s3", endpoint_url=f"http://{address}", use_listings_cache=False, **S3_KEYS
        )

        def takes_writes():
            with suppress(OSError):
                files.makedirs("runs", exist_ok=True)
                for name in ("first", "second"):  # After one write it refuses others for a while.
                    files.pipe_file(f"runs/{name}", b"x")
                return True

        wait_until(takes_writes)
        yield address, files
