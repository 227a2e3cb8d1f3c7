"""A real nginx with TLS in front of a gateway, set up as the manual shows."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager

from tests.support.cli import REPOSITORY
from tests.support.credentials import certificate
from tests.support.waiting import wait_until

FRAME = """
daemon off; master_process off; pid nginx.pid;
events {}
http {
    access_log access.log;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    %s
}
"""


@contextmanager
def nginx(folder, port, gateway_url):
    """Yields the path of its certificate, once it listens on the port."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "nginx is not installed; scripts/test --slow installs it"
    folder.mkdir()
    cert, key = certificate(folder, "proxy")
    manual = (REPOSITORY / "docs/guides/teams.md").read_text()
    server = re.search(r"(?s)```nginx\n(.*?)```", manual)[1]
    for shown, own in {
        "443": f"127.0.0.1:{port}",
        "/etc/ssl/refloat.pem": cert,
        "/etc/ssl/refloat.key": key,
        "http://127.0.0.1:8642": gateway_url,
    }.items():
        assert shown in server
        server = server.replace(shown, str(own), 1)
    (folder / "nginx.conf").write_text(FRAME % server)
    argv = [program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(argv) as process:
        try:
            wait_until(lambda: process.poll() is not None or _listens(port))
            assert process.poll() is None, (folder / "error.log").read_text()
            yield cert
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
