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
from refloat.plan.model import BackendName


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="REFLOAT_", env_ignore_empty=True, frozen=True)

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
