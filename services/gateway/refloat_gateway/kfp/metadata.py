"""What KFP knows of runs and Refloat does not: their names, their experiments, and what is
archived.
"""

from contextlib import suppress

from nats.js.errors import KeyNotFoundError
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus, read_json
from refloat.bus.publisher import SequenceConflict
from refloat.common.model import Json


class Notes:
    """Under `run.<uid>`, which goes when its run is deleted, and `experiment.<id>`."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._name = bus, bus.topology.notes_bucket

    async def get(self, key: str) -> dict[str, Json]:
        with suppress(KeyNotFoundError):
            return dict(
                read_json((await (await self._bus.bucket(self._name)).get(key)).value or b"")
            )
        return {}

    async def create(self, key: str, note: dict[str, Json]) -> dict[str, Json]:
        """Gives the note that is there, which is another's if that came first."""
        with suppress(SequenceConflict):
            await self._bus.put(self._name, key, to_json(note), 0)
        return await self.get(key)

    async def change(self, key: str, **fields: Json) -> None:
        await self._bus.put(self._name, key, to_json(await self.get(key) | fields))

    async def remove(self, key: str) -> None:
        await self._bus.js.purge_stream(f"KV_{self._name}", subject=f"$KV.{self._name}.{key}")

    async def all(self, kind: str) -> dict[str, dict[str, Json]]:
        watcher, found = await (await self._bus.bucket(self._name)).watch(f"{kind}.*"), {}
        try:
            while entry := await watcher.updates(timeout=10):
                found[entry.key] = read_json(entry.value or b"{}")
        finally:
            with suppress(*BUS_ERRORS):
                await watcher.stop()
        return found
