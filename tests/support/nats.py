import os
import shutil
import socket
import subprocess

from tests.support.waiting import wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Nats:
    """A real server that can be killed and started again with its state."""

    token = "test-token-5f1c"

    def __init__(self, folder):
        self.folder, self.port = folder, None

    @property
    def url(self):
        return f"nats://{self.token}@127.0.0.1:{self.port}"

    def start(self):
        program = shutil.which("nats-server", path=os.environ["PATH"] + ":/usr/sbin")
        assert program, "nats-server is not installed; scripts/test installs it"
        self.folder.mkdir(exist_ok=True)
        # The server picks the first port itself, so that tests side by side never share one.
        argv = [program, "-js", "-sd", self.folder, "-a", "127.0.0.1", "-p", str(self.port or -1)]
        argv += ["--auth", self.token, "--ports_file_dir", self.folder, "-l", self.folder / "log"]
        self.process = subprocess.Popen(argv)
        ports = self.folder / f"nats-server_{self.process.pid}.ports"
        text = wait_until(lambda: ports.exists() and ports.read_text())
        self.port = int(text.split("127.0.0.1:")[1].split('"')[0])

    def kill(self):
        self.process.kill()
        self.process.wait()
