"""What the executor knows and may do when it reaches one remote artifact."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Final
from urllib.parse import urlsplit

from refloat.common.problems import Invalid, quote
from refloat.plan.remotes import Remote
from refloat_executor.storage.bounds import Bounds

_CLOUDS: Final = (
    "s3.amazonaws.com", "s3.*.amazonaws.com", "*.s3.amazonaws.com", "storage.googleapis.com",
    "oauth2.googleapis.com", "*.blob.core.windows.net",
)  # fmt: skip


@dataclass
class Access:
    uri: str
    remote: Remote
    secrets: dict[str, str]
    """The value of each of the remote's secrets."""
    bounds: Bounds
    hosts: list[str] | None
    """Patterns for the servers that may be reached besides the clouds', or None if any may."""

    def check_host(self, url: str) -> None:
        """Raise Invalid unless a pipeline may have the executor send requests to `url`.

        A deployed executor can reach what pods cannot, such as the address that hands out its own
        credentials.
        """
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "\\" in parts.netloc:
            raise Invalid(f"{quote(url)} is not a server's URL", "Write https://HOST/PATH.")
        host = parts.hostname
        if self.hosts is not None and not is_among(host, (*_CLOUDS, *self.hosts)):
            fix = "The operator can add it to allow.hosts in REFLOAT_CONFIG."
            raise Invalid(f"runs may not have the executor reach {host}", fix)


def is_among(host: str, patterns: Iterable[str]) -> bool:
    """A `*` stands for one part of a name, or alone for any host."""
    return any(
        each == "*" or (host.count(".") == each.count(".") and fnmatchcase(host, each))
        for each in patterns
    )
