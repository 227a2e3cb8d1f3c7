"""Reads an image's configuration from its registry, by the OCI distribution protocol."""

import base64
import ipaddress
import json
import platform
import re
from contextlib import suppress
from typing import Final, NamedTuple

import aiohttp

from refloat.common import limits
from refloat.common.model import Json

_DOCKER_HUB: Final = ("docker.io", "index.docker.io", "registry-1.docker.io")
_ACCEPTED: Final = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
)
_ARCHITECTURES: Final = {"x86_64": "amd64", "aarch64": "arm64"}
_TIMEOUT: Final = 60
_DOCUMENT_BYTES: Final = 4 * limits.MIB


class RegistryError(Exception):
    def __init__(self, message: str, *, is_temporary: bool = False) -> None:
        super().__init__(message)
        self.is_temporary = is_temporary


class ImageName(NamedTuple):
    registry: str
    repository: str
    version: str
    """A tag or a digest."""


def split_name(image: str) -> ImageName:
    name, _, digest = image.partition("@")
    first, slash, rest = name.partition("/")
    has_registry = bool(slash) and (first == "localhost" or "." in first or ":" in first)
    registry, path = (_canonical(first), rest) if has_registry else (_DOCKER_HUB[-1], name)
    repository, _, tag = path.partition(":")
    if registry in _DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return ImageName(registry, repository, digest or tag or "latest")


def login_for(image: ImageName, logins: dict[str, Json]) -> str | None:
    """The `Authorization` header for the image, given the `auths` of a Docker configuration."""
    for place, login in sorted(logins.items(), key=lambda entry: -len(entry[0])):
        host, _, path = re.sub(r"^https?://|/v[12]/?$", "", place).partition("/")
        if _canonical(host) == image.registry and image.repository.startswith(path):
            pair = f"{login.get('username')}:{login.get('password')}"
            return f"Basic {login.get('auth') or base64.b64encode(pair.encode()).decode()}"
    return None


async def read_configuration(image: ImageName, login: str | None) -> Json:
    """The image's `config`, with its `Entrypoint` and its `Cmd`. Raises RegistryError."""
    if _is_private(image.registry):  # Such a registry often has no certificate.
        with suppress(aiohttp.ClientError, TimeoutError):
            return await _read(image, login, "https")
    try:
        return await _read(image, login, "http" if _is_private(image.registry) else "https")
    except (aiohttp.ClientError, TimeoutError) as error:
        message = f"{image.registry} does not answer: {error or 'timed out'}"
        raise RegistryError(message, is_temporary=True) from None


async def _read(image: ImageName, login: str | None, scheme: str) -> Json:
    timeout = aiohttp.ClientTimeout(_TIMEOUT)
    async with aiohttp.ClientSession(timeout=timeout, trust_env=True) as session:
        reader = _Reader(session, f"{scheme}://{image.registry}/v2/{image.repository}", login)
        try:
            manifest = await reader.get(f"manifests/{image.version}")
            if "manifests" in manifest:
                manifest = await reader.get(f"manifests/{_for_this_platform(manifest)}")
            return (await reader.get(f"blobs/{manifest['config']['digest']}")).get("config") or {}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RegistryError(f"{image.registry} does not answer as a registry does") from None


class _Reader:
    def __init__(self, session: aiohttp.ClientSession, url: str, login: str | None) -> None:
        self._session, self._url, self._login = session, url, login
        self._headers = {"Accept": _ACCEPTED}

    async def get(self, path: str) -> Json:
        async with self._session.get(f"{self._url}/{path}", headers=self._headers) as response:
            if response.status != 401 or "Authorization" in self._headers:
                return await _document(response)
            challenge = response.headers.get("WWW-Authenticate", "")
        self._headers["Authorization"] = await self._answer(challenge)
        return await self.get(path)

    async def _answer(self, challenge: str) -> str:
        if not challenge.lower().startswith("bearer"):
            return self._login or ""
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        headers = {"Authorization": self._login} if self._login else {}
        async with self._session.get(
            fields.pop("realm"), params=fields, headers=headers
        ) as response:
            granted = await _document(response)
        return f"Bearer {granted.get('token') or granted['access_token']}"


async def _document(response: aiohttp.ClientResponse) -> Json:
    if (status := response.status) != 200:
        message = f"{response.url.host} answered {status}"
        raise RegistryError(message, is_temporary=status == 429 or status >= 500)
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > _DOCUMENT_BYTES:
            raise ValueError
    return json.loads(data)


def _for_this_platform(index: Json) -> str:
    """The digest of the image for the executor's architecture, or else for another of Linux."""
    own = _ARCHITECTURES.get(platform.machine(), platform.machine())
    linux = [each for each in index["manifests"] if each.get("platform", {}).get("os") == "linux"]
    return str(min(linux, key=lambda each: each["platform"]["architecture"] != own)["digest"])


def _canonical(host: str) -> str:
    return _DOCKER_HUB[-1] if host in _DOCKER_HUB else host


def _is_private(registry: str) -> bool:
    host = registry.partition(":")[0]
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_private
    return host == "localhost" or host.endswith((".local", ".localhost"))
