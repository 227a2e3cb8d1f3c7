"""The first process in a sandbox, or of a forked attempt. It writes how the task ended to a file.

Bubblewrap alone has two faults. It exits on SIGTERM, which would kill the task before its grace
period is over. And its exit code does not distinguish a signal or a missing program from the task's
own code. So bubblewrap and this program run with the stop signals blocked, and only the task
receives them.

Its arguments are the file to write, a request for a fork server or else "", and the task's command.
It imports nothing of Refloat's, so that it starts quickly.
"""

# ruff: noqa: PTH108, PTH109, PTH123
import _signal  # type: ignore[import-not-found]  # Importing `signal` would double its start.
import os
import sys

_SOCKET = "../forks"


def run(request: str, argv: list[str]) -> str:
    """Run the task. Returns its exit code, or minus its signal, or why it could not start."""
    # Python may have added a locale to `os.environ`, so read the original variables.
    with open("/proc/self/environ", "rb") as stream:
        pairs = [os.fsdecode(pair).partition("=") for pair in stream.read().split(b"\0") if pair]
    env = {name: value for name, _, value in pairs}
    # The task was stopped before it could start.
    if _signal.SIGTERM in _signal.sigpending():
        return str(-_signal.SIGTERM)
    if request and (ending := fork(request, argv, env)):
        return ending
    try:
        task = os.posix_spawnp(
            argv[0], argv, env, setsigmask=(), setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ)
        )
    except OSError as error:
        return str(error.strerror)
    while (ended := os.wait())[0] != task:  # As pid 1, this process also reaps every orphan.
        pass
    return str(os.waitstatus_to_exitcode(ended[1]))


def fork(request: str, argv: list[str], env: dict[str, str]) -> str:
    """Have refloat/steps/workers/fork_server.py run it. Returns "" if nothing has started."""
    import _socket
    import marshal
    import select

    fields = marshal.loads(bytes.fromhex(request)) | {"argv": argv, "env": env, "cwd": os.getcwd()}
    data, connection = marshal.dumps(fields, 2), _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(_SOCKET)
        os.unlink(_SOCKET)
        log = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, (1).to_bytes(4, sys.byteorder))
        connection.sendmsg([len(data).to_bytes(8)], [log])
        connection.sendall(data)
        # The server may be in its imports, and the signal is blocked here.
        while not select.select([connection], [], [], 0.1)[0]:
            if _signal.SIGTERM in _signal.sigpending():
                return str(-_signal.SIGTERM)
        answers = open(connection.fileno(), "rb", closefd=False)  # noqa: SIM115
        if not answers.readline():
            return ""
    except OSError:
        return ""
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # As pid 1, it must leave no zombies.
    return answers.readline().decode().strip() or str(-_signal.SIGKILL)


if __name__ == "__main__":
    with open(sys.argv[1], "w") as exit_file:
        exit_file.write(run(sys.argv[2], sys.argv[3:]))
