"""Checks all that Refloat's code does on NATS, in the test's own process, against two documents.

Each message on a public subject must fit docs/asyncapi.json, and each subject must be among the
permissions that docs/permissions.conf gives to the connection's role.
"""

import json
import re
import sys
from functools import cache

import jsonschema_rs
from nats.aio.client import Client

from refloat.bus.permissions import Permission, includes, needs
from tests.support.cli import REPOSITORY

_PLUMBING = ("/lib/python", "/refloat/bus/", "/refloat/common/", "/support/contracts.py")
_OPTIONAL = re.compile(r"\$JS\.API\.STREAM\.PURGE\.(OBJ_\w+|KV_\w+_CLAIMS)")
"""A client tidies up after a large check or forecast if it may, and does without that if not."""


@cache
def _validators():
    document = json.loads((REPOSITORY / "docs/asyncapi.json").read_text())
    return {
        channel["address"].split(".")[1]: jsonschema_rs.Draft7Validator(
            {"anyOf": [each["payload"] for each in channel["messages"].values()]}
            | {"components": document["components"]}
        )
        for channel in document["channels"].values()
        if ".read." not in channel["address"]
    }


def fits(subject, data):
    prefix, _, rest = subject.partition(".")
    validator = prefix == "refloat" and _validators().get(rest.partition(".")[0])
    try:
        return not validator or validator.is_valid(json.loads(data))
    except (ValueError, RecursionError):
        return False


@cache
def _is_listed(name, verb, subject):
    role = name.removeprefix("refloat-") if name else "user"
    if "refloat" not in re.split(r"[._]", subject.lower()) or (
        not name and _OPTIONAL.fullmatch(subject)
    ):
        return True  # It is an inbox, or of another installation.
    return any(includes(each, Permission(verb, subject)) for each in needs("refloat", role))


def _caller():
    """The file of Refloat's that has made this call, or None for a test's own or for provisioning."""
    frame, found = sys._getframe(1), None
    while frame:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "provision":
            return None
        if not found and not any(part in file for part in _PLUMBING):
            found = file
        frame = frame.f_back
    return found if found and "/tests/" not in found else None


def watch(monkeypatch):
    """Returns a set that gets each breach."""
    breaches, publish, subscribe = set(), Client._send_publish, Client.subscribe

    def check(nc, verb, subject, data=None):
        name = nc.options.get("name")
        if (
            not subject.startswith("_INBOX")
            and not _is_listed(name, verb, subject)
            and (file := _caller())
        ):
            breaches.add(f"{name or 'a client'} has no permission to {verb} to {subject}: {file}")
        if data is not None and not fits(subject, data) and (file := _caller()):
            breaches.add(f"{subject} does not fit the schema: {data[:1500]}: {file}")

    async def checked_publish(nc, subject, reply, payload, *rest):
        check(nc, "publish", subject, payload)
        await publish(nc, subject, reply, payload, *rest)

    async def checked_subscribe(nc, subject, *rest, **options):
        check(nc, "subscribe", subject)
        return await subscribe(nc, subject, *rest, **options)

    monkeypatch.setattr(Client, "_send_publish", checked_publish)
    monkeypatch.setattr(Client, "subscribe", checked_subscribe)
    return breaches
