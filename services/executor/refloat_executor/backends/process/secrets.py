"""Reads the secrets of a process, each from the file `secrets/<name>/<key>` in the home folder."""

import os
from pathlib import Path

from refloat.common.problems import quote
from refloat.plan.model import Secret
from refloat.protocol.bundles import inner_path
from refloat_executor.failures import Failed, facts


def read_secret(home: Path, name: str, secret: Secret) -> str | None:
    """The secret's value, or None if it is optional and cannot be read. Raises Failed."""
    if inner_path(f"{name}/{secret.key}") is None:
        raise Failed(facts("prepare", "InvalidSpec", f"{quote(name)} is not a secret's name"))
    path = home / "secrets" / name / secret.key
    try:
        value = os.fsdecode(path.read_bytes())
    except OSError as error:
        if secret.optional:
            return None
        message = f"secret {name}, key {secret.key}: {error.strerror}"
        fix = f"Put its value in {path}, then retry the run."
        raise Failed(facts("prepare", "SecretNotFound", message, fix=fix)) from None
    if "\0" in value:
        message = f"secret {name}, key {secret.key} holds a NUL, which no variable can"
        raise Failed(facts("prepare", "InvalidSpec", message, fix="Encode it, as base64 say."))
    # Editors and `echo` end a file with a newline that is no part of the value.
    return value.removesuffix("\n").removesuffix("\r")
