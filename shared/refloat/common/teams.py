"""The words that projects and roles are written in, for pipelines and the operator's file alike.

A *principal* is what a role or an approval is given to: `user:NAME`, `group:NAME`, `token:NAME`, or
`*` for every person who is signed in.
"""

import re
from typing import Final, Literal, TypeAlias

from refloat.common.problems import Invalid, quote

Role: TypeAlias = Literal["viewer", "runner", "approver", "admin"]

DEFAULT_PROJECT: Final = "default"
PROJECT_PATTERN: Final = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
"""It is that of a namespace, because a project's name is the default for its namespace's."""
EVERYONE: Final = "*"
INCLUDED: Final[dict[Role, tuple[Role, ...]]] = {
    "viewer": ("viewer",),
    "runner": ("viewer", "runner"),
    "approver": ("viewer", "approver"),
    "admin": ("viewer", "runner", "approver", "admin"),
}
"""The roles that come with each one."""


def read_principal(text: str) -> str:
    """Return a principal in the form in which it is compared, or raise Invalid."""
    if "@" in text and ":" not in text:
        text = f"user:{text}"
    if text != EVERYONE and not re.fullmatch(r"(user|group|token):\S(.{0,254}\S)?", text):
        fix = 'Write user:NAME or group:NAME, or "*" for everyone who is signed in.'
        raise Invalid(f"{quote(text)} is not a user or a group", fix)
    return user_principal(text.removeprefix("user:")) if text.startswith("user:") else text


def user_principal(name: str) -> str:
    return f"user:{user_name(name)}"


def user_name(name: str) -> str:
    """The case of an email address does not count. That of any other name may tell people apart."""
    return name.lower() if "@" in name and name.isascii() else name
