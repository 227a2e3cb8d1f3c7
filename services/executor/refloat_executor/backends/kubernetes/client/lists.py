"""Lists a collection page by page, so that no reply is large."""

from typing import Final

from refloat.common.model import Json
from refloat_executor.backends.kubernetes.client.api import Api, Params

PAGE_SIZE: Final = 500


async def list_all(api: Api, path: str, params: Params = ()) -> tuple[list[Json], str]:
    """Return the objects, and the resourceVersion at which all the pages were read."""
    items: list[Json] = []
    position: Params = ()
    while True:
        page = await api.call("GET", path, [*params, ("limit", str(PAGE_SIZE)), *position])
        items += page["items"]
        if not (token := page["metadata"].get("continue")):
            return items, str(page["metadata"]["resourceVersion"])
        position = [("continue", token)]
