"""Tickets: signed permissions to GET one address, for a short while.

A link cannot carry an Authorization header, so it has a ticket in its query in place of a token. A
ticket is its expiry time, an HMAC, and the name of the secret whose rights it has.
"""

import hashlib
import hmac
import time
from typing import Final
from urllib.parse import parse_qsl, urlencode

_SECONDS: Final = 120


def ticket(key: str, target: str, holder: str = "", expires: int | None = None) -> str:
    """Without a `holder`, it stands for the installation's token, which must then be the `key`."""
    expires = int(time.time()) + _SECONDS if expires is None else expires
    path, _, query = target.partition("?")
    pairs = sorted(parse_qsl(query), key=lambda pair: pair[0])
    signed = f"{expires} {holder} {path}?{urlencode(pairs)}".encode(errors="replace")
    signature = hmac.new(key.encode(), signed, hashlib.sha256).hexdigest()
    return f"{expires}.{signature}.{holder}".removesuffix(".")


def holder_in(presented: str) -> str:
    """Whom a ticket claims to stand for."""
    return "".join(presented.split(".", 2)[2:])


def is_valid(presented: str, key: str, target: str) -> bool:
    # The digits are cut, because `int` raises for a very long number.
    expires = presented.partition(".")[0][:20]
    if not (expires.isascii() and expires.isdigit()) or int(expires) < time.time():
        return False
    wanted = ticket(key, target, holder_in(presented), int(expires))
    return hmac.compare_digest(presented.encode(), wanted.encode())
