"""What Azure Blob Storage needs beyond fsspec's interface. `files` is a file system of adlfs."""

import asyncio
import re
from typing import Any, Final

from refloat.common.problems import Invalid

SETTINGS_FIX: Final = "Set AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_ACCOUNT_NAME."
"""adlfs names only its own arguments when it has no account."""
_PAUSE: Final = 1
"""Seconds between two looks at a copy that is pending."""
_WITH_ACCOUNT: Final = re.compile(r"([^/@]+)@([^/.]+)[^/]*(.*)", re.DOTALL)


def wait_for_copy(files: Any, path: str) -> None:
    """Return when the copy to `path` is whole. Raises OSError if it has failed.

    adlfs only starts a copy. Azure may finish it later, and needs the source until then.
    """

    async def wait() -> None:
        container, name, _ = files.split_path(path)
        async with files.service_client.get_blob_client(container, name) as blob:
            while (copy := (await blob.get_blob_properties()).copy).status == "pending":
                await asyncio.sleep(_PAUSE)
        if copy.status != "success":
            raise OSError(f"Azure could not copy to {path}: {copy.status_description}")

    asyncio.run_coroutine_threadsafe(wait(), files.loop).result()


def without_account(files: Any, place: str) -> str:
    """Turn `CONTAINER@ACCOUNT.dfs.core.windows.net/PATH` into `CONTAINER/PATH`.

    Raises Invalid for another account than that of `files`. Otherwise a pipeline would read a
    container of the same name in the wrong account, or choose where the credentials are sent.
    """
    if not (match := _WITH_ACCOUNT.fullmatch(place)):
        return place
    container, account, path = match.groups()
    if account != (own := files.service_client.account_name):
        fix = f"Copy the data to {own}, or give the executor the settings of {account}."
        raise Invalid(f"the executor reads only the storage account {own}", fix)
    return container + path
