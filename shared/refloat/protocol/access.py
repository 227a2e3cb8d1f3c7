"""Who is asking, and what is stored in order to tell: tokens, sessions and people.

bus/access.py reads and writes these records.
"""

import base64
import hashlib
from datetime import datetime
from typing import Annotated, Final, TypeAlias

from pydantic import ConfigDict, Field, StringConstraints

from refloat.common.model import Json, Model
from refloat.common.teams import Role

TOKEN_NAME_PATTERN: Final = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
TokenName: TypeAlias = Annotated[str, StringConstraints(pattern=f"^{TOKEN_NAME_PATTERN}$")]


class NewToken(Model):
    model_config = ConfigDict(extra="forbid")

    name: TokenName
    role: Role
    expires: str = Field("90d", description="How long it is valid, such as 12h or 90d.")


class ApiToken(Model):
    """A program's token, without its secret."""

    name: str
    project: str
    role: Role
    created_by: str
    created_at: datetime
    expires_at: datetime


class CreatedToken(ApiToken):
    token: str
    """The secret. It is not stored, so it cannot be shown again."""


class Credential(Model):
    """What is stored for a secret, which is an API token's or that of a person's session."""

    digest: str
    expires_at: datetime
    token: ApiToken | None = None
    person: str = ""
    """For a session, the person's name."""
    person_uid: str = ""


class Offer(Model):
    """A session that a person has granted in the browser, until their terminal fetches it."""

    session: Credential | None
    expires_at: datetime


class Person(Model):
    """What the provider last said of somebody."""

    name: str
    uid: str
    """Their sessions have it too. It is new after the provider has ceased to vouch for them."""
    groups: list[str]
    claims: dict[str, Json]
    """Those of the sign-in's ID token that a later one must repeat."""
    refresh_token: str = ""
    """It is encrypted with a key that only gateways have."""
    due_at: datetime | None = None
    """When to ask the provider again, if that can be done."""
    trusted_until: datetime | None = None
    """If it can, they have no role after this time, until the provider has answered again."""


class Whoami(Model):
    """The caller as the gateway knows them."""

    name: str
    is_admin: bool
    """Whether they administer the whole installation."""
    projects: dict[str, list[Role]]
    """Their roles, for each project in which they have any."""
    project: str | None
    """The one that a request is for if it names none."""
    is_trusted: bool
    """Whether they have the installation's token, with which a request may give any `by`."""
    format: int


def terminal_code(secret: str) -> str:
    """What a person confirms in order to sign in the terminal that has this secret."""
    letters = base64.b32encode(hashlib.sha256(secret.encode()).digest()).decode()
    return "-".join(letters[start : start + 4] for start in range(0, 16, 4))
