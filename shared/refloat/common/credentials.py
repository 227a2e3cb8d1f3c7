"""Tells which variables hold credentials, by their names and by passwords in addresses."""

import re
from collections.abc import Mapping
from typing import Final

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.values import to_text

_MIN_CHECKED_LENGTH: Final = 12
"""A shorter password, such as a development database's, may equal an innocent value."""
_CREDENTIAL_NAME: Final = re.compile(
    r"SECRET|TOKEN(?!IZ|S)|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|AUTHORIZATION|WEBHOOK"
    r"|(^|_)(KEY|KEY_ID|PASS|AUTH|PAT|DSN|COOKIE|CONNECTION_STRING)$|_(PWD$|(API|PRIVATE)_KEY)"
)
_SETTING_NAME: Final = re.compile(
    r"(_FILE|_PATH|_DIR|_DIRECTORY|_NAME|_TYPE|(?<!WEBHOOK)_URL|_APPLICATION_CREDENTIALS"
    r"|(^|_)(SORT|PRIMARY|FOREIGN|PARTITION|CACHE|PUBLIC)_KEY|(^|_)(BOS|EOS|PAD|UNK|MAX)_TOKEN)$"
)
"""Such a variable holds the place or the kind of a secret, or has nothing to do with one."""
_PASSWORD_IN_URL: Final = re.compile(r"://(?:[^/@:\s]*:([^/\s]+)|([^/@:\s]{20,}):?)@")


def credentials_in(variables: Mapping[str, str]) -> dict[str, str]:
    """The values to hide among inherited variables, by the variable's name.

    Of a variable that only holds addresses, their passwords are given, one on each line.
    """
    found = {}
    for name, value in variables.items():
        if (
            _CREDENTIAL_NAME.search(name.upper())
            and not _SETTING_NAME.search(name.upper())
            and value.lower() not in ("true", "false", "none")
        ):
            found[name] = value
        elif passwords := passwords_in(value):
            found[name] = "\n".join(passwords)
    return found


def passwords_in(text: str) -> list[str]:
    return [password or token for password, token in _PASSWORD_IN_URL.findall(text)]


def check_params(params: Mapping[str, Json], variables: Mapping[str, str]) -> None:
    """Raises Refused if a parameter holds a credential, since parameters are stored for good."""
    if not params:
        return
    for variable, credential in credentials_in(variables).items():
        for name, value in params.items():
            if len(credential) >= _MIN_CHECKED_LENGTH and credential in to_text(value):
                raise Refused(
                    "invalid",
                    f"params.{name} holds the value of {variable}, and parameters are stored and "
                    "shown. Give it to the task as a secret, or let a process inherit it.",
                )
