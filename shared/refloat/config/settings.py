"""The settings of a command or a service, from `REFLOAT_*` variables and from flags.

The field `nats_url` is the variable `REFLOAT_NATS_URL`, and so on. The table of settings in the
docs says what each one means. Use `load_settings`, which turns a bad value into a message for the
user.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import Field, FilePath, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from refloat.common import limits
from refloat.common.durations import parse_duration
from refloat.common.errors import Refused
from refloat.common.problems import Invalid
from refloat.common.quantities import check_quantity
from refloat.common.teams import PROJECT_PATTERN
from refloat.config.login import read_login
from refloat.plan.model import BackendName


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="REFLOAT_", env_ignore_empty=True, frozen=True)

    url: str | None = None
    """The gateway, for a command or a client that does not use the bus."""
    token: str | None = Field(default=None, repr=False)
    project: str | None = None
    nats_url: str | None = Field(default=None, repr=False)
    nats_token: str | None = Field(default=None, repr=False)
    nats_creds: FilePath | None = None
    nats_ca: FilePath | None = None
    nats_cert: FilePath | None = None
    nats_key: FilePath | None = None
    nats_replicas: int | None = Field(default=None, ge=1, le=5)
    nats_storage: int | None = None
    """The size of the NATS server's storage in bytes. None means the account's limit."""
    nats_server: Path | None = None
    """The nats-server program that embedded mode starts."""
    prefix: str = Field(default="refloat", pattern=r"^[a-z][a-z0-9_-]{0,31}$")
    """The first word of every subject and stream."""
    home: Path = Field(default_factory=lambda: user_data_path("refloat"))
    backend: BackendName = "process"
    namespace: str | None = Field(default=None, pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")
    store: str | None = None
    slots: int | None = Field(default=None, ge=1)
    writable: Annotated[tuple[Path, ...], NoDecode] = ()
    """The folders to which a sandboxed process may write, besides its own."""
    config: Path | None = None
    argo: Literal["auto", "compiled", "resource"] = "auto"
    retention: float | None = Field(default=None, gt=0)
    """For how many seconds a run is kept after its end. None keeps it for ever."""
    endings_kept: float = Field(default=30 * 86_400, ge=1)
    """For how many seconds the feed keeps an ending."""
    min_free: int = 256 * limits.MIB
    """New runs are refused while an executor's disk has fewer free bytes than this."""
    drain: float = 20
    """For how many seconds an executor that is told to stop lets its processes run on."""
    health_host: str = "127.0.0.1"
    health_port: int | None = Field(default=None, ge=1, le=65535)
    http_host: str = "127.0.0.1"
    http_port: int = Field(default=8642, ge=0, le=65535)
    http_token: str | None = Field(default=None, repr=False, pattern=r"^[!-~]+$")
    http_cert: FilePath | None = None
    http_key: FilePath | None = None
    oidc_secret: str | None = Field(default=None, repr=False)
    http_names: str = ""
    """The host names that the gateway answers to besides loopback's, separated by commas."""
    dashboard_url: str | None = Field(default=None, pattern=r"^https?://\S+$")
    """The dashboard's address as people reach it, for the links in notifications."""
    helper_image: str = "busybox"
    direct_image: str | None = None
    """Refloat's own image. With it, a pod's helpers talk to the store's bucket themselves."""
    direct_secret: str | None = None
    """A Secret with the variables that those helpers need to reach the bucket."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None

    @field_validator("home")
    @classmethod
    def _make_absolute(cls, home: Path) -> Path:
        # Attempts get paths under the home, and run in other working folders.
        return home.expanduser().resolve()

    @field_validator("writable", mode="before")
    @classmethod
    def _parse_folders(cls, given: Any) -> tuple[Path, ...]:
        names = filter(None, given.split(os.pathsep)) if isinstance(given, str) else given
        folders = tuple(Path(name).expanduser().resolve() for name in names)
        for folder in folders:
            if not folder.is_dir():
                raise ValueError(f"{folder} is not a folder. Separate folders with '{os.pathsep}'")
        return folders

    @field_validator("retention", "endings_kept", "drain", mode="before")
    @classmethod
    def _parse_duration(cls, given: object) -> object:
        try:
            return parse_duration(given) if isinstance(given, str) else given
        except Invalid as error:
            raise ValueError(f"{error.message}. {error.fix}") from None

    @field_validator("nats_storage", "min_free", mode="before")
    @classmethod
    def _parse_size(cls, given: object) -> object:
        try:
            return int(check_quantity("storage", given)) if isinstance(given, str) else given
        except Invalid as error:
            raise ValueError(f"{error.message}. {error.fix}") from None

    @field_validator("nats_url")
    @classmethod
    def _check_urls(cls, url: str | None) -> str | None:
        server = r"((nats|tls|wss?)://)?([^/@\s]+@)?([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?/?"
        if url is not None and not all(re.fullmatch(server, s.strip()) for s in url.split(",")):
            raise ValueError("should look like nats://[token@]host:4222")
        return url

    @field_validator("url")
    @classmethod
    def _check_gateway(cls, url: str | None) -> str | None:
        address = r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[\w./~%-]*)?"
        if url is not None and not re.fullmatch(address, url, re.ASCII):
            raise ValueError("should look like https://refloat.example.com")
        return url and url.rstrip("/")

    @field_validator("token")
    @classmethod
    def _check_token(cls, token: str | None) -> str | None:
        if token is not None and not re.fullmatch(r"\s*[!-~]+\s*", token):
            raise ValueError("a token is one word of ASCII. Copy it again")
        return token and token.strip()

    @field_validator("project")
    @classmethod
    def _check_project(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(PROJECT_PATTERN, name):
            raise ValueError("a project's name has only lower-case letters, digits and -")
        return name

    @property
    def is_embedded(self) -> bool:
        """Whether there is no deployment to talk to, so that a command starts what it needs."""
        return self.url is None and self.nats_url is None

    @property
    def chosen_backend(self) -> BackendName | None:
        """The back end, if the user set one. None leaves the choice to the scheduler's default."""
        return self.backend if "backend" in self.model_fields_set else None


def load_settings(**given: Any) -> Settings:
    """Read the settings from the environment, or raise Refused.

    Each argument that is not None overrides its variable.
    """
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        # The message leaves the value out, because a URL may hold a password.
        faults = (
            f"REFLOAT_{str(fault['loc'][0]).upper()}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
        )
        raise Refused("invalid", "; ".join(faults)) from None


def load_client_settings(**given: Any) -> Settings:
    """Like `load_settings`, for whatever uses an installation. At most one of the two URLs is set.

    An argument goes before a variable, and either before the gateway of `refloat login`.
    """
    settings = load_settings(**given)
    if settings.url and settings.nats_url:
        unset = [name for name in ("url", "nats_url") if given.get(name) is None]
        if len(unset) != 1:
            fix = "Set only one: the gateway's for people, or the bus's for trusted programs."
            raise Refused("invalid", f"both REFLOAT_URL and REFLOAT_NATS_URL are set. {fix}")
        settings = settings.model_copy(update={unset[0]: None})
    login = None if settings.nats_url else read_login(settings.home)
    if login and settings.url in (None, login.url):  # No other address may get its token.
        own = {name: getattr(settings, name) or value for name, value in login}
        settings = settings.model_copy(update=own)
    if settings.token and settings.is_embedded:  # The run would succeed, on the wrong machine.
        fix = "Set REFLOAT_URL to its gateway, or unset it to use this machine."
        raise Refused("invalid", f"a token is given, as in REFLOAT_TOKEN, but no gateway. {fix}")
    return settings
