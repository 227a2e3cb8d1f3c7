"""Imports a program's libraries once, and then forks a child for each attempt. Linux only.

A client connects to the socket `forks` in the server's folder, and sends the length of its request
with the descriptor that the attempt prints to, and then the request, as `marshal` writes it. The
server answers with the child's pid and then its exit code, each on a line. So a client that got no
pid knows that nothing has started. A child is killed if its client goes.
"""

from __future__ import annotations

import array
import contextlib
import fcntl
import gc
import importlib.util
import json
import marshal
import os
import select
import signal
import socket
import stat
import struct
import sys
import sysconfig
import tempfile
import threading
from typing import Any

from refloat.steps.workers import forked
from refloat.steps.workers.prepared import WHILE_IMPORTING, Prepared

SOCKET = "forks"
_OBSTACLE = "obstacle"
OWN_FILES = (SOCKET, _OBSTACLE, WHILE_IMPORTING)


def main(preloads: str) -> int:
    """It starts in its own folder. In a child, it goes on to run the attempt."""
    listener = socket.socket(socket.AF_UNIX)
    # A client looks for the name, which must appear only once a connection would be queued.
    listener.bind("new")
    listener.listen(1024)
    os.rename("new", SOCKET)
    prepared = _preload(json.loads(preloads))
    gc.collect()
    gc.freeze()  # Otherwise each child's exit would touch, and so copy, every page.
    return forked.run(prepared, *_serve(listener))


def note_of(folder: str) -> str:
    """What to tell the user if the server in that folder does not fork."""
    with (
        contextlib.suppress(OSError),
        open(os.path.join(folder, _OBSTACLE), encoding="utf-8") as stream,
    ):
        if obstacle := stream.read():
            return f"Despite `reuse`, a task starts a new Python each time, as an import {obstacle}"
    return ""


def _preload(names: list[str]) -> Prepared:
    prepared, before = Prepared(os.getcwd()), dict(os.environ)
    tempfile.tempdir = prepared.folder
    os.makedirs(prepared.cwd, exist_ok=True)
    os.chdir(prepared.cwd)
    with tempfile.TemporaryFile() as printed, prepared.noting():
        os.dup2(printed.fileno(), 1)
        os.dup2(printed.fileno(), 2)
        try:
            for module, _, name in (each.partition(":") for each in names):
                if not _is_library(module.partition(".")[0]):
                    break
                __import__(module, fromlist=[name] if name else [])
        except BaseException as error:  # A new Python meets it too, and reports it properly.
            prepared.obstacle = f"raises {type(error).__name__}"
        printed.seek(0)
        prepared.printed = printed.read()
    # A child would lack any thread that a library has started, and share any file that it keeps
    # open.
    if threading.active_count() > 1:
        prepared.obstacle = "starts a thread"
    elif _writes_to_a_file():
        prepared.obstacle = "keeps a file open"
    with open(os.path.join(prepared.folder, _OBSTACLE), "w", encoding="utf-8") as stream:
        stream.write(prepared.obstacle)
    prepared.variables = {k: v for k, v in os.environ.items() if before.get(k) != v}
    return prepared


def _writes_to_a_file() -> bool:
    for descriptor in (int(name) for name in os.listdir("/proc/self/fd") if int(name) > 2):
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            is_written = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if is_written and stat.S_ISREG(os.fstat(descriptor).st_mode):
                return True
    return False


def _is_library(name: str) -> bool:
    """Whether a module is installed, and not the user's own code that is only on the path."""
    if name in sys.modules:
        return True
    if (spec := importlib.util.find_spec(name)) is None:
        return False
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    is_standard = place.startswith(sysconfig.get_path("stdlib")) or not spec.has_location
    return (bool(spec.origin) and is_standard) or "-packages/" in place


def _serve(listener: socket.socket) -> tuple[dict[str, Any], int, int]:
    """Returns only in a child, with its request, its log's descriptor, and its client's pid."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
    clients: dict[int, socket.socket] = {}
    while True:
        poller = select.poll()
        for watched in (listener.fileno(), woken, *(each.fileno() for each in clients.values())):
            poller.register(watched, select.POLLIN)
        ready = dict(poller.poll())
        if woken in ready:
            os.read(woken, 4096)
        for pid in [pid for pid, each in clients.items() if each.fileno() in ready]:
            os.kill(pid, signal.SIGKILL)
            clients.pop(pid).close()
        _reap(clients)
        if listener.fileno() not in ready:
            continue
        client = listener.accept()[0]
        try:
            request, log, peer = _receive(client)
        except (OSError, EOFError, IndexError):  # It was stopped while it waited.
            client.close()
            continue
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, on_child)
            if not request["joins"]:
                os.setpgid(0, 0)
            # The pid comes from the child, so that it is sent before anything has run.
            client.sendall(b"%d\n" % os.getpid())
            for connection in (listener, client, *clients.values()):
                connection.close()
            os.close(woken)
            os.close(wake)
            return request, log, peer
        os.close(log)
        clients[pid] = client


def _receive(client: socket.socket) -> tuple[dict[str, Any], int, int]:
    peer = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    length, passed, _, _ = client.recvmsg(8, socket.CMSG_SPACE(4))
    data = client.recv(int.from_bytes(length, "big"), socket.MSG_WAITALL)
    return marshal.loads(data), array.array("i", passed[0][2])[0], peer


def _reap(clients: dict[int, socket.socket]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if client := clients.pop(ended[0], None):
                with client, contextlib.suppress(OSError):
                    client.sendall(b"%d\n" % forked.exit_code(ended[1]))
