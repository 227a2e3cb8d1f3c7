"""An installation that a team shares."""

from contextlib import AsyncExitStack

import pytest

from tests.support.teams import Team


@pytest.fixture
async def team(request, start, runner):
    """A `Team` with every service running. A parameter gives the project vision more fields."""
    async with AsyncExitStack() as stack:
        team = Team(stack, runner)
        team.config["projects"]["vision"] |= getattr(request, "param", {})
        team.save()
        await start()
        team.gateway = await start("gateway")
        team.url = team.gateway.url
        yield team
