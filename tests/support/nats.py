"""Real NATS servers for tests, on the loopback interface."""

import json
import signal
import socket
import subprocess
from collections import deque

from refloat_cli.embedded.server_program import find_server
from tests.support.waiting import wait_until

_recent_ports = deque(maxlen=100)


def free_port():
    """The system may offer a port again until it is in use, and one server may need several."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _recent_ports:
            _recent_ports.append(port)
            return port


class Nats:
    """A server that can be killed, and started again with its state and on the same port.

    By default it does not sync its writes to disk.
    """

    token = "test-token-5f1c"

    def __init__(self, folder, config=None, program=None, store=None):
        """A `config` replaces the default configuration, which asks for `token`.

        The streams are kept in `store`, or else in `folder` with the configuration and the log.
        """
        self.store = store or folder
        self.folder, self.port, self._config, self._program = folder, None, config, program

    @property
    def url(self):
        return f"nats://{'' if self._config else f'{self.token}@'}127.0.0.1:{self.port}"

    def start(self):
        program = self._program or find_server()
        self.folder.mkdir(exist_ok=True)
        # The server picks the first port itself, so that tests side by side never share one.
        storage = [] if "store_dir" in (self._config or "") else ["-js", "-sd", self.store]
        argv = [program, *storage, "-a", "127.0.0.1", "-p", str(self.port or -1)]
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
        wait_until(
            lambda: (ports.exists() and ports.read_text()) or self.process.poll() is not None
        )
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        listed = json.loads(ports.read_text())
        self.ports = {kind: int(urls[0].rpartition(":")[2]) for kind, urls in listed.items()}
        self.port = self.ports["nats"]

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
