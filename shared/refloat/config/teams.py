"""Reads `auth` and `projects` of the operator's file, and works out who has which role."""

import re
from collections.abc import Set
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from typing import Final, cast, get_args
from urllib.parse import urlsplit

from refloat.common import buckets
from refloat.common.durations import parse_duration
from refloat.common.problems import Invalid, quote
from refloat.common.teams import DEFAULT_PROJECT, EVERYONE, PROJECT_PATTERN, Role, read_principal
from refloat.common.values import from_text
from refloat.config.task_settings import POOL_UNITS
from refloat.documents.fields import Place

_PROJECT_FIELDS: Final = (
    "namespace", "roles", "slots", "pools", "buckets", "service_accounts", "processes", "direct",
)  # fmt: skip
_ELSEWHERE_FOR_DEFAULT: Final = {
    "namespace": "Set REFLOAT_NAMESPACE for the executors.",
    "pools": "Write them under `pools`, at the top of the file.",
    "service_accounts": "Write them under `allow`.",
}
_OIDC_FIELDS: Final = (
    "issuer", "client_id", "groups_claim", "user_claim", "scopes", "session", "consent",
)  # fmt: skip


@dataclass(frozen=True)
class Oidc:
    issuer: str
    client_id: str
    groups_claim: str = "groups"
    user_claim: str = "email"
    scopes: tuple[str, ...] | None = None
    """None asks for those of the usual ones that the provider has."""
    session: float = 12 * 3600
    """For how many seconds a sign-in lasts."""
    consent: bool = True
    """Whether to have the provider ask each person's consent to offline access."""


@dataclass
class Auth:
    oidc: Oidc | None = None
    admins: frozenset[str] = frozenset()


@dataclass
class Project:
    namespace: str | None = None
    """None, for the default project, stands for the executor's own."""
    roles: dict[Role, frozenset[str]] = field(default_factory=dict)
    slots: int | None = None
    """How many of an executor's slots its runs may hold at once."""
    pools: dict[str, int] = field(default_factory=dict)
    buckets: list[str] = field(default_factory=list)
    """Where the executor may use its own credentials for this project, each as a URI."""
    service_accounts: list[str] | None = None
    processes: bool = False
    direct: bool = False
    """Whether its pods take the direct route, for which they get keys to the store's bucket."""

    def roles_of(self, principals: Set[str]) -> set[Role]:
        return {role for role, given in self.roles.items() if given & principals}


def read_auth(place: Place) -> Auth:
    fields = place.fields(("oidc", "admins"))
    auth = Auth(oidc=_read_oidc(fields["oidc"]) if "oidc" in fields else None)
    if admins := fields.get("admins"):
        auth.admins = _principals(admins)
        if EVERYONE in auth.admins:
            admins.problem("everyone who can sign in would be an admin", "Name a group.")
    return auth


def read_projects(place: Place) -> dict[str, Project]:
    projects, owners = {DEFAULT_PROJECT: Project()}, dict[str | None, str]()
    for name, each in place.entries().items():
        each.try_compute(partial(_check_name, name))
        project = projects[name] = _read_project(name, each)
        if (owner := owners.setdefault(project.namespace, name)) != name:
            message = f"the project {owner} has the namespace {project.namespace} too"
            each.problem(message, "Give each its own: a pod can read its namespace's Secrets.")
    if len(named := [name for name, each in projects.items() if each.processes]) > 1:
        message = f"{' and '.join(named)} have `processes`, and processes cannot be kept apart"
        place.problem(message, "Leave it to one of them.")
    return projects


def is_safe_for_secrets(url: str) -> bool:
    """Whether what is sent to `url` is encrypted, or does not leave this machine."""
    try:
        parts = urlsplit(url)
        if parts.scheme != "http":
            return parts.scheme == "https" and bool(parts.hostname)
        return parts.hostname == "localhost" or ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def _read_oidc(place: Place) -> Oidc | None:
    fields = place.fields(_OIDC_FIELDS, {"client_secret": "Set REFLOAT_OIDC_SECRET."})
    texts = {n: fields[n].text() or "" for n in _OIDC_FIELDS[:4] if n in fields}
    if not (texts.get("issuer") and texts.get("client_id")):
        place.problem("it needs `issuer` and `client_id`", "Take them from your provider.")
        return None
    if not is_safe_for_secrets(texts["issuer"]):
        fields["issuer"].problem("this is not an https:// URL", "Write the provider's issuer.")
    scopes, session = fields.get("scopes"), fields.get("session")
    return Oidc(
        **texts,
        scopes=tuple(each.text() or "" for each in scopes.one_or_more()) if scopes else None,
        session=max(session.read(parse_duration) or 0, 1) if session else Oidc.session,
        consent="consent" not in fields or _read_bool(fields["consent"]),
    )


def _read_project(name: str, place: Place) -> Project:
    is_default = name == DEFAULT_PROJECT
    elsewhere = _ELSEWHERE_FOR_DEFAULT if is_default else {}
    project = Project(namespace=None if is_default else name)
    known = [each for each in _PROJECT_FIELDS if each not in elsewhere]
    for key, each in place.fields(known, elsewhere).items():
        match key:
            case "namespace":
                project.namespace = each.read(_check_name)
            case "roles":
                given = each.fields(get_args(Role)).items()
                project.roles = {cast(Role, role): _principals(who) for role, who in given}
            case "slots":
                project.slots = each.read(POOL_UNITS)
            case "pools":
                project.pools = {n: p.read(POOL_UNITS) or 1 for n, p in each.entries().items()}
            case "buckets":
                project.buckets = [item.read(_check_bucket) or "" for item in each.one_or_more()]
            case "service_accounts":
                project.service_accounts = [item.text() or "" for item in each.one_or_more()]
            case "processes":
                project.processes = _read_bool(each)
            case "direct":
                project.direct = _read_bool(each)
    return project


def _read_bool(place: Place) -> bool:
    return bool(place.read(lambda text: from_text(text, "bool")))


def _principals(place: Place) -> frozenset[str]:
    def read(text: str) -> str:
        if text.startswith("token:"):
            raise Invalid("a token has the role that it was created with", "Leave it out.")
        return read_principal(text)

    return frozenset(item.read(read) or "" for item in place.one_or_more())


def _check_name(name: str) -> str:
    if not re.fullmatch(PROJECT_PATTERN, name):
        fix = "Use up to 63 lower-case letters, digits and -, with no - at either end."
        raise Invalid(f"{quote(name)} cannot name a project or a namespace", fix)
    return name


def _check_bucket(uri: str) -> str:
    if buckets.driver_for(uri) is None or not uri.partition("://")[2].strip("/") or "*" in uri:
        raise Invalid(f"{quote(uri)} is not a bucket or a folder in one", "Write s3://raw/vision.")
    return uri
