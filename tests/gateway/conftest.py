import aiohttp
import pytest


@pytest.fixture
async def gateway(refloat, start):
    return await start("gateway")


@pytest.fixture
async def http(gateway):
    headers = {"Authorization": f"Bearer {gateway.token}"}
    async with aiohttp.ClientSession(f"{gateway.url}/api/v1/", headers=headers) as session:
        yield session
