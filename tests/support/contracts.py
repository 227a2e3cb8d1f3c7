"""Checks all that Refloat's code does on NATS, in the test's own process, against two documents.

Each message on a public subject must fit docs/asyncapi.json, and each subject must be among the
permissions that docs/permissions.conf gives to the connection's role.
"""

import json
import re
import traceback
from functools import cache

import jsonschema_rs
from nats.aio.client import Client

from refloat.bus.permissions import ROLES, Permission, includes, needs
from tests.support.cli import REPOSITORY

_NOT_ITS_OWN = re.compile(r"/(streams|migration|doctor)\.py:|:every_replica")
"""Any service provisions if it may, and only the scheduler must."""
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
        if channel["address"].split(".")[1] not in ("read", "pipelines")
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
    if (
        role not in ROLES
        or "refloat" not in re.split(r"[._]", subject.lower())
        or (not name and _OPTIONAL.fullmatch(subject))
    ):
        return True  # It is an inbox, or of another installation.
    return any(includes(each, Permission(verb, subject)) for each in needs("refloat", role))


def _callers():
    """The files of the repository that this call comes through, the innermost first."""
    frames = (each.f_code for each, _ in traceback.walk_stack(None))
    files = (f"{each.co_filename}:{each.co_name}" for each in frames)
    return [
        f
        for f in files
        if f.startswith(str(REPOSITORY)) and "/.venv/" not in f and __file__ not in f
    ]


def _is_refloats(callers):
    """Whether Refloat makes the call, and not a test, which may use the bus's helpers for it."""
    outer = [
        each for each in callers if "/refloat/bus/" not in each and "/refloat/common/" not in each
    ]
    return bool(callers) and not (outer and "/tests/" in outer[0])


def _needs_permission(name, callers):
    """Tests also drive a service's parts over a client's connection, and the other way round."""
    if not name:
        return any("/refloat/client/" in each for each in callers) and _is_refloats(callers)
    return _is_refloats(callers) and not any(map(_NOT_ITS_OWN.search, callers))


def watch(monkeypatch):
    """Returns a set that gets each breach."""
    breaches, publish, subscribe = set(), Client._send_publish, Client.subscribe

    def check(nc, verb, subject, data=None):
        name = nc.options.get("name")
        is_listed = subject.startswith("_INBOX") or _is_listed(name, verb, subject)
        if not is_listed and _needs_permission(name, callers := _callers()):
            breaches.add(
                f"{name or 'a client'} has no permission to {verb} to {subject}: {callers}"
            )
        if data is not None and not fits(subject, data) and _is_refloats(callers := _callers()):
            breaches.add(f"{subject} does not fit the schema: {data[:1500]}: {callers}")

    async def checked_publish(nc, subject, reply, payload, *rest):
        check(nc, "publish", subject, payload)
        await publish(nc, subject, reply, payload, *rest)

    async def checked_subscribe(nc, subject, *rest, **options):
        check(nc, "subscribe", subject)
        return await subscribe(nc, subject, *rest, **options)

    monkeypatch.setattr(Client, "_send_publish", checked_publish)
    monkeypatch.setattr(Client, "subscribe", checked_subscribe)
    return breaches
