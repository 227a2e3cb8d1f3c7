"""Real NATS servers for tests, on the loopback interface."""

import signal
import socket
import subprocess

from refloat_cli.embedded.server_program import find_server
from tests.support.cli import REPOSITORY
from tests.support.waiting import wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Nats:
    """A server that can be killed, and started again with its state and on the same port.

    It does not sync its writes to disk.
    """

    token = "test-token-5f1c"

    def __init__(self, folder, config=None, program=None):
        """A `config` replaces the default configuration, which asks for `token`."""
        self.folder, self.port, self._config, self._program = folder, None, config, program

    @property
    def url(self):
        return f"nats://{'' if self._config else f'{self.token}@'}127.0.0.1:{self.port}"

    def start(self):
        program = self._program or find_server()
        self.folder.mkdir(exist_ok=True)
        # The server picks the first port itself, so that tests side by side never share one.
        argv = [program, "-js", "-sd", self.folder, "-a", "127.0.0.1", "-p", str(self.port or -1)]
        (self.folder / "conf").write_text(
            self._config or f'authorization {{ token: "{self.token}" }}'
        )
        argv += [
            "-c",
            self.folder / "conf",
            "--ports_file_dir",
            self.folder,
            "-l",
            self.folder / "log",
        ]
        self.process = subprocess.Popen(argv)
        ports = self.folder / f"nats-server_{self.process.pid}.ports"
        text = wait_until(lambda: ports.exists() and ports.read_text())
        self.port = int(text.split("127.0.0.1:")[1].split('"')[0])

    def reload(self, config):
        """Gives the running server another configuration."""
        (self.folder / "conf").write_text(config)
        self.process.send_signal(signal.SIGHUP)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()


def three_nodes(folder):
    """Returns three servers, not yet started, that form a cluster and can replicate streams."""
    program = subprocess.check_output([REPOSITORY / "scripts/lab/nats"], text=True).strip()
    ports = [free_port() for _ in range(3)]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    cluster = 'server_name: n{0}\ncluster {{ name: test, listen: "127.0.0.1:{0}", no_advertise: true, routes: [{1}] }}'
    return [Nats(folder / f"nats-{port}", cluster.format(port, routes), program) for port in ports]
