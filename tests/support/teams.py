"""An installation with two projects, and the people and programs that use it."""

import copy
from datetime import timedelta

import aiohttp
import pytest

from refloat import Client, Refused
from refloat.bus.access import Access
from refloat.common.model import utc_now
from refloat.protocol.access import NewToken, Person
from tests.support.pipelines import Runner

ROLES = ("viewer", "runner", "approver", "admin")


def roles_of(project):
    """Each role goes to a group of the same name, such as `vision-runner`."""
    return {role: [f"group:{project}-{role}"] for role in ROLES}


CONFIG = {
    # Nothing asks this provider, because a test that needs one replaces it.
    "auth": {
        "oidc": {"issuer": "http://127.0.0.1:1", "client_id": "refloat"},
        "admins": ["group:platform"],
    },
    "projects": {
        "vision": {"roles": roles_of("vision"), "processes": True},
        "audio": {"roles": roles_of("audio")},
    },
}


class Team:
    """`stack` closes the connections that it opens. `runner` is on the bus."""

    def __init__(self, stack, runner):
        self._stack, self._runner = stack, runner
        self.config, self.access = copy.deepcopy(CONFIG), Access(runner.client._bus)
        self.gateway = self.url = None

    def save(self):
        self._runner.configure(**self.config)

    def give_processes_to(self, project):
        """Only one project may run processes. So the two take turns, in tests that need both."""
        for name, each in self.config["projects"].items():
            each["processes"] = name == project
        self.save()

    async def session(self, *groups, name=None):
        """The token of somebody who has signed in. By default they are named after a group."""
        name = name or f"{groups[0]}@example.com"
        claims = {"iss": self.config["auth"]["oidc"]["issuer"], "sub": name}
        person = Person(name=name, uid="same", groups=list(groups), claims=claims)
        await self.access.put_person(person, (await self.access.person(name))[1])
        return await self.access.start_session(person, utc_now() + timedelta(hours=1))

    async def token(self, name, role, project="vision", **more):
        new = NewToken(name=name, role=role, **more)
        return (await self.access.create_token(project, new, "the test")).token

    async def runner(self, token, project=None):
        client = Client(self.url, token=token, project=project)
        return Runner(await self._stack.enter_async_context(client), self._runner.folder)

    async def member(self, *groups, name=None, project=None):
        """A `Runner` for somebody who is in these groups."""
        return await self.runner(await self.session(*groups, name=name), project)

    async def http(self, token):
        """An HTTP session whose paths are relative to /api/v1/."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        session = aiohttp.ClientSession(f"{self.url}/api/v1/", headers=headers)
        return await self._stack.enter_async_context(session)


async def refusal(call):
    """Awaits a call that must be refused, and returns the code and the message."""
    with pytest.raises(Refused) as caught:
        await call
    return caught.value.code, caught.value.message
