"""Recognises credentials among environment variables, so that they are neither stored nor shown.

This is a heuristic. A variable holds a credential if its name suggests one, as `API_TOKEN` does, or
if its value contains a URL with a password.
"""

import json
import re
from collections.abc import Mapping
from typing import Final

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.values import to_text

_MIN_CHECKED_LENGTH: Final = 12
"""`check_params` ignores shorter credentials. A short password, such as a development database's,
may occur in an ordinary value by chance.
"""
_CREDENTIAL_NAME: Final = re.compile(
    r"SECRET|TOKEN(?!IZ|S)|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|AUTHORIZATION|WEBHOOK"
    r"|(^|_)(KEY|KEY_ID|PASS|AUTH|PAT|DSN|COOKIE|CONNECTION_STRING)$|_(PWD$|(API|PRIVATE)_KEY)"
)
_SETTING_NAME: Final = re.compile(
    r"(_FILE|_PATH|_DIR|_DIRECTORY|_NAME|_TYPE|(?<!WEBHOOK)_URL|_APPLICATION_CREDENTIALS"
    r"|(^|_)(SORT|PRIMARY|FOREIGN|PARTITION|CACHE|PUBLIC)_KEY|(^|_)(BOS|EOS|PAD|UNK|MAX)_TOKEN)$"
)
"""Exceptions to `_CREDENTIAL_NAME`. Such a variable holds the location or the type of a secret
(`TOKEN_FILE`), or has nothing to do with one (`SORT_KEY`, `EOS_TOKEN`).
"""
_PASSWORD_IN_URL: Final = re.compile(r"://(?:[^/@:\s]*:([^/\s]+)|([^/@:\s]{20,}):?)@")
"""Matches `://user:password@`, and also `://token@`, as in a git URL. A user name of 20 or more
characters with no password is taken to be a token.
"""


def credentials_in(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the values that must be hidden, by the name of their variable.

    If a variable counts only because it contains URLs with passwords, the value to hide is those
    passwords, one on each line.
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
    """Return the password or the token of each URL in `text` that has one."""
    return [password or token for password, token in _PASSWORD_IN_URL.findall(text)]


def check_params(params: Mapping[str, Json], variables: Mapping[str, str]) -> None:
    """Raise Refused if a parameter contains the value of a credential among `variables`.

    Parameters are written to the run's journal, where they stay and are shown.
    """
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


def check_code(*texts: str, variables: Mapping[str, str]) -> None:
    """Raise Refused if code that was made from a program's values contains a credential.

    A pickle in such code comes with its strings, so they are seen too.
    """
    for variable, credential in credentials_in(variables).items():
        forms = (credential, json.dumps(credential)[1:-1])
        if len(credential) >= _MIN_CHECKED_LENGTH and any(f in t for f in forms for t in texts):
            raise Refused(
                "invalid",
                f"an argument or a variable of a step holds the value of {variable}, and those "
                f'are stored and shown. Read os.environ["{variable}"] inside the task, and on a '
                "cluster give it as a secret.",
            )
