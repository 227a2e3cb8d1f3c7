"""Tells a blob that has lost data from one that only cannot be read just now.

nats-py does not. It waits for ever if all the chunks of an object are gone, and otherwise raises an
error of the same family as those of an outage.
"""

from contextlib import suppress

from nats.js import JetStreamContext
from nats.js.errors import NotFoundError
from pydantic_core import from_json

from refloat.bus.blobs import metadata_subject


async def has_lost_chunks(js: JetStreamContext, bucket: str, name: str) -> bool:
    """Whether the object store has fewer chunks of an object than the object's metadata says."""
    stream = f"OBJ_{bucket}"
    about = metadata_subject(bucket, name)
    # Reading the object reports it if the metadata is absent or makes no sense.
    with suppress(NotFoundError, ValueError, KeyError, TypeError):
        stored = await js.get_last_msg(stream, about)
        metadata = from_json(stored.data or b"")
        state = (await js.stream_info(stream, f"$O.{bucket}.C.{metadata['nuid']}")).state
        # Chunks also seem to be missing if a replica that lags has answered, or if a second writer
        # has just replaced the object.
        return (
            sum((state.subjects or {}).values()) < metadata["chunks"]
            and state.last_seq >= (stored.seq or 0)
            and (await js.get_last_msg(stream, about)).seq == stored.seq
        )
    return False
