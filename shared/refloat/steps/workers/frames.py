"""What an executor and the agent of a worker pod say to each other.

A frame is a line of JSON, which has its `kind` and the `size` of the bytes that follow it.

    run      Start the attempt `id`. The bytes are its files as a tar archive, unless they are in
             place already.
    follow   Send the frames of the attempt `id` again, with its log from `offset`. This is for a
             second connection.
    stop     Send SIGTERM, and SIGKILL after `grace` seconds.
    done     The outcome has been reported, so the attempt may be forgotten.

    started  The attempt is running, and has been for `seconds`.
    log      The bytes at `offset` of its log.
    ended    Its `code`, and `refusal`, `declared`, `note`, `out_of_memory`, `is_terminating` and
             `seconds`. The bytes are its outputs as a tar archive, unless those are large.
    absent   The attempt is not here. Either it `has_run` and is done, or it never will start here.
    ready    The pod is clean again. Unless `changed` is null, it must not be used any more.
    beat     Nothing. Each is answered, which shows both sides that the stream is alive.
"""

from __future__ import annotations

import json
from typing import Any

SMALL = 1 << 20
"""Files up to this many bytes travel in a frame. Larger ones pass through the pod's helper."""
BEAT_INTERVAL = 15


def pack(kind: str, data: bytes = b"", **fields: Any) -> bytes:
    return json.dumps({"kind": kind, "size": len(data), **fields}).encode() + b"\n" + data


def unpack(buffer: bytearray) -> list[dict[str, Any]]:
    """Remove the complete frames from `buffer`, and return each with its bytes as `data`."""
    frames = []
    while start := buffer.find(b"\n") + 1:
        frame = json.loads(buffer[:start])
        if len(buffer) < (end := start + frame["size"]):
            break
        frames.append({**frame, "data": bytes(buffer[start:end])})
        del buffer[:end]
    return frames
