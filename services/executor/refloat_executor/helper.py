"""What a pod's helpers run on the direct route: one order from standard input, one answer out."""

import fcntl
import os
import sys
import threading
from pathlib import Path
from typing import Final

from pydantic_core import from_json, to_json

from refloat.common.model import Json
from refloat.plan.model import Task
from refloat.protocol.events import Stage
from refloat_executor.attempts.outputs import OutputCollector
from refloat_executor.failures import Failed, facts
from refloat_executor.storage.content import ContentStore, fetch_artifact
from refloat_executor.storage.stable_copy import save_snapshot
from refloat_executor.storage.store import RemoteStore

_BEAT_EVERY: Final = 20


def obey(order: Json) -> Json:
    root, store = Path(order["root"]), RemoteStore(order["store"])
    if order["verb"] in ("collect", "salvage"):
        task, content = Task.model_validate(order["task"]), ContentStore(store)
        collector = OutputCollector(
            task, root, str(root), order["seen_at"], content, order["owner"], in_pod=True
        )
        if order["verb"] == "salvage":
            return {}, collector.salvage()
        return collector.collect(), collector.undeclared
    if order["verb"] == "checkpoint":
        folder, scratch = root / "checkpoint", root / "scratch/checkpoint"
        return save_snapshot(folder, scratch, store, order["key"], order["last"])
    for place, uri in order["inputs"].items():
        fetch_artifact(ContentStore(store), uri, root / place)
    return None


def main() -> None:
    order = from_json(sys.stdin.buffer.readline())
    os.umask(0)  # The task may run as another user.
    done = threading.Event()
    beat = threading.Thread(target=_beat, args=[done])
    beat.start()
    try:
        # An order whose connection was cut may still be at work.
        fcntl.flock(os.open(order["root"], os.O_RDONLY), fcntl.LOCK_EX)
        answer = {"result": obey(order)}
    except Failed as failure:
        answer = {"facts": failure.facts}
    except Exception as error:  # Each fsspec store has errors of its own.
        stage: Stage = "prepare" if order["verb"] == "fetch" else "collect"
        fix = "Check that pods can reach the store, with the settings in REFLOAT_DIRECT_SECRET."
        answer = {"facts": facts(stage, "StorageError", str(error), fix=fix)}
    finally:
        done.set()
        beat.join()
    sys.stdout.buffer.write(to_json(answer))


def _beat(done: threading.Event) -> None:
    """The executor takes a long silence for a dead connection."""
    while not done.wait(_BEAT_EVERY):
        print(flush=True)


if __name__ == "__main__":
    main()
