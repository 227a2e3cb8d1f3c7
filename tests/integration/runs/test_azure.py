"""Azure's library against a scripted server, for what Azurite never does or CI does not have."""

import asyncio

import fsspec
import pytest

from refloat.common.errors import Refused
from refloat.common.problems import Invalid
from refloat.protocol.internal import Member
from refloat_executor.storage import azure, external_artifacts
from refloat_executor.storage.store import RemoteStore
from tests.support.api_server import ApiServer
from tests.support.buckets import use_azure


@pytest.fixture
async def server(monkeypatch):
    async with ApiServer() as server:
        use_azure(monkeypatch, server.url)
        yield server
    fsspec.get_filesystem_class("az").clear_instance_cache()


@pytest.mark.parametrize("end", ["success", "failed"])
async def test_a_file_is_published_only_when_its_copy_has_ended(server, monkeypatch, end):
    monkeypatch.setattr(azure, "_PAUSE", 0)
    store, listing = RemoteStore("az://runs"), [Member(name="model", size=1)]
    publishing = asyncio.create_task(asyncio.to_thread(store.publish, "draft", "final", listing))
    for code, status in ((202, "pending"), (200, "pending"), (200, end)):
        request = await server.next_request()
        assert not publishing.done()
        request.response.set_status(code)
        request.response.headers.update(
            {"x-ms-copy-status": status, "x-ms-copy-status-description": "the reason"}
        )
        request.end()
    if end == "success":
        await publishing
    else:
        with pytest.raises(OSError, match="could not copy to runs/final/model: the reason"):
            await publishing


@pytest.mark.parametrize("place", ["runs/a@b.c/d", "runs@lab.dfs.core.windows.net/a@b.c/d"])
async def test_an_import_may_name_the_executors_account(server, place):
    assert azure.without_account(fsspec.filesystem("az"), place) == "runs/a@b.c/d"


async def test_an_import_from_another_account_is_refused(server):
    store = RemoteStore("az://runs")
    with pytest.raises(Invalid, match="only the storage account lab"):
        await asyncio.to_thread(external_artifacts.bucket_version, "abfss://runs@other/data", store)


def test_a_store_without_an_account_names_the_variables(monkeypatch):
    for name in ("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_NAME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(Refused, match=r"REFLOAT_STORE: .* Set AZURE_STORAGE_CONNECTION_STRING"):
        RemoteStore("az://runs")
