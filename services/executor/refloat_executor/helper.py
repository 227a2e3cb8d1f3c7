"""The program that a pod's helper containers run on the direct route.

On that route the helpers move files between the pod and the bucket themselves. The executor runs
`python3 -m refloat_executor.helper` in them with `exec`, so this module must keep its name. It
reads one JSON request from standard input. It writes one JSON answer to standard output, with
either a `result` or the `facts` of a failure. The other side is
backends/kubernetes/transfer/direct.py.
"""

import fcntl
import os
import resource
import sys
import threading
from pathlib import Path
from typing import Final

from pydantic_core import from_json, to_json

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.plan.model import Task
from refloat.protocol.events import Stage
from refloat_executor.attempts.outputs import OutputCollector
from refloat_executor.failures import Failed, facts
from refloat_executor.storage.content import ContentStore, fetch_artifact
from refloat_executor.storage.stable_copy import save_stable_copy
from refloat_executor.storage.store import RemoteStore

_HEARTBEAT_INTERVAL: Final = 20
"""Seconds between the empty lines that show the executor that the helper is still working."""


def handle(request: Json) -> Json:
    """Carry out a request, whose `verb` is `fetch`, `collect`, `salvage` or `checkpoint`.

    `salvage` stores what a failed task wrote. It and `collect` return a pair: the outputs, and the
    files that are kept although they are no result.
    """
    root, store = Path(request["root"]), RemoteStore(request["store"])
    if request["verb"] in ("collect", "salvage"):
        task, content = Task.model_validate(request["task"]), ContentStore(store)
        collector = OutputCollector(
            task, root, str(root), request["seen_at"], content, request["owner"], in_pod=True
        )
        if request["verb"] == "salvage":
            return {}, collector.collect_partial()
        return collector.collect(), collector.undeclared
    if request["verb"] == "checkpoint":
        folder, scratch = root / "checkpoint", root / "scratch/checkpoint"
        # Each large file is held open while it is stored.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        key, last = request["key"], request["last"]
        return save_stable_copy(folder, scratch, store, key, last, in_place=True)
    for place, uri in request["inputs"].items():
        fetch_artifact(ContentStore(store), uri, root / place)
    return None


def main() -> None:
    request = from_json(sys.stdin.buffer.readline())
    os.umask(0)  # The task may run as another user.
    stage: Stage = "prepare" if request["verb"] == "fetch" else "collect"
    done = threading.Event()
    heartbeat = threading.Thread(target=_send_heartbeats, args=[done])
    heartbeat.start()
    try:
        # The helper of an earlier request may still be running after its connection broke. Wait for
        # it.
        fcntl.flock(os.open(request["root"], os.O_RDONLY), fcntl.LOCK_EX)
        answer = {"result": handle(request)}
    except Failed as failure:
        answer = {"facts": failure.facts}
    except Refused as error:
        fix = "Check that REFLOAT_DIRECT_IMAGE has the extra, and the settings, for the store."
        answer = {"facts": facts(stage, "HelperFailed", error.message, fix=fix)}
    except Exception as error:  # Each fsspec driver raises its own error types.
        fix = "Check that pods can reach the store, with the settings in REFLOAT_DIRECT_SECRET."
        answer = {"facts": facts(stage, "StorageError", str(error), fix=fix)}
    finally:
        done.set()
        heartbeat.join()
    sys.stdout.buffer.write(to_json(answer))


def _send_heartbeats(done: threading.Event) -> None:
    """Print empty lines, because the executor takes a long silence for a dead connection."""
    while not done.wait(_HEARTBEAT_INTERVAL):
        print(flush=True)


if __name__ == "__main__":
    main()
