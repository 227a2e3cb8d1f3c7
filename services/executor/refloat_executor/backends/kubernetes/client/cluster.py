"""A cluster as one executor uses it: where each kind is served, and how objects come and go."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Final
from urllib.parse import quote

from refloat.common.model import Json
from refloat.config.operator_file import ANY, ConfigFile
from refloat.validation.tasks import Validator
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import Api, ApiError, Params, retry_api_call
from refloat_executor.backends.kubernetes.client.watch import Watch
from refloat_executor.backends.kubernetes.labels import (
    ATTEMPT,
    INSTALLATION,
    NODE_ID,
    RUN_UID,
    read_mark,
)
from refloat_executor.failures import Blocked, facts

_STRICT: Final = (("fieldValidation", "Strict"),)
_PODS: Final = {"name": "pods", "namespaced": True}


class Cluster:
    def __init__(self, api: Api, config: ConfigFile, installation: str) -> None:
        self.api, self.config, self.installation = api, config, installation
        self.installation_selector: Params = (("labelSelector", f"{INSTALLATION}={installation}"),)
        self._account = api.account
        self._served: dict[tuple[str, str], Json] = {("v1", "Pod"): _PODS}
        self._watches: dict[tuple[str, Params], Watch] = {}
        self._pause: tuple[float, ApiError] | None = None

    async def close(self) -> None:
        for watch in self._watches.values():
            await watch.close()
        await self.api.close()

    @property
    def validator(self) -> Validator:
        return Validator(self.config.current, self.api.namespace, self._account)

    def watch(self, path: str, params: Params = ()) -> Watch:
        return self._watches.setdefault((path, tuple(params)), Watch(self.api, path, params))

    def namespace_of(self, manifest: Json) -> str:
        return str((manifest.get("metadata") or {}).get("namespace") or self.api.namespace)

    def core_collection(self, plural: str, manifest: Json) -> str:
        """The collection of a core kind in the manifest's namespace."""
        return join_path("/api/v1/namespaces", self.namespace_of(manifest), plural)

    async def collection(self, manifest: Json) -> str:
        """Where objects like this one are served. A miss is looked up afresh each time."""
        version, kind = key = manifest["apiVersion"], manifest["kind"]
        if key not in self._served:
            for row in await self.resources_in(version):
                self._served[version, row["kind"]] = row
        if key not in self._served:
            raise await self._not_served_error(version, kind)
        row = self._served[key]
        scope = ("namespaces", self.namespace_of(manifest)) if row["namespaced"] else ()
        return join_path(_api_root(version), *scope, row["name"])

    async def resources_in(self, version: str) -> list[Json]:
        listing = await self.get(_api_root(version)) or {}
        return [row for row in listing.get("resources", ()) if "/" not in row["name"]]

    async def usable_resources(self) -> AsyncIterator[tuple[str, Json]]:
        """Each kind that is served and that runs may create, with its version."""
        allowed = self.config.current.usable_kinds
        groups = {name.partition(".")[2] for name in allowed}
        anywhere = any("." not in name for name in allowed)
        served = (await self.api.call("GET", "/apis"))["groups"]
        versions = [
            g["preferredVersion"]["groupVersion"] for g in served if anywhere or g["name"] in groups
        ]
        for version in ("v1", *versions):
            rows = []
            with suppress(ApiError):  # One broken API service must not shield the rest.
                rows = await self.resources_in(version)
            for row in rows:
                names = {ANY, row["kind"], f"{row['kind']}.{version.rpartition('/')[0]}"}
                if names & {"Pod.", *allowed} and "list" in row["verbs"]:
                    yield version, row

    async def dry_run(self, manifest: Json) -> None:
        path = await self.collection(manifest)
        await self.api.call("POST", path, [*_STRICT, ("dryRun", "All")], manifest)

    async def create(self, attempt: AttemptContext, manifest: Json, *, reuse: bool = False) -> Json:
        """The attempt's object, made now or by a create that went unheard. Raises Blocked.

        With `reuse`, one that an earlier attempt of the same node made will do.
        """
        existed, attempt.launched = attempt.launched, True
        sent = False
        try:
            if self._pause and time.monotonic() < self._pause[0]:
                raise self._pause[1].with_traceback(None)
            attempt.manifest = manifest
            path, sent = await self.collection(manifest), True
            try:
                return await self.api.call("POST", path, _STRICT, manifest)
            except ApiError as error:
                # A quota refuses a second create before the server notices that the name is taken.
                if error.reason != "AlreadyExists" and (error.is_temporary or not existed):
                    raise
                return await self._take_existing(
                    join_path(path, manifest["metadata"]["name"]), manifest, error, reuse
                )
        except ApiError as error:
            raise self.as_blocked(
                attempt, error, launched=existed or (sent and error.may_have_taken_effect)
            ) from None

    def as_blocked(self, attempt: AttemptContext, error: ApiError, *, launched: bool) -> Blocked:
        attempt.launched = launched
        is_new = self._pause is None or error is not self._pause[1]
        if is_new and error.status in (429, 502, 503) and "webhook" not in error.message:
            self._pause = (time.monotonic() + max(error.retry_after, 1), error)
        reason = facts("create", error.reason, error.message, http_status=error.status)
        return Blocked(reason, retry_after=error.retry_after)

    async def get(self, path: str) -> Json:
        try:
            return await self.api.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def delete(
        self,
        path: str,
        *,
        uid: str | None = None,
        grace: int | None = None,
        foreground: bool = False,
    ) -> Json:
        """The object as it is after the request, or None if nothing is left of it."""
        options = {
            "propagationPolicy": "Foreground" if foreground else "Background",
            "gracePeriodSeconds": grace,
            "preconditions": {"uid": uid},
        }
        try:
            reply = await retry_api_call(lambda: self.api.call("DELETE", path, (), options))
        except ApiError as error:
            if error.status in (404, 409):  # With 409 the name is another object's by now.
                return None
            raise
        return None if reply.get("kind") == "Status" else reply

    async def _take_existing(self, path: str, manifest: Json, error: ApiError, reuse: bool) -> Json:
        found = await self.get(path)
        if found and read_mark(found, ATTEMPT) == read_mark(manifest, ATTEMPT):
            return found
        if (
            not found
            or error.reason != "AlreadyExists"
            or found["metadata"].get("deletionTimestamp")
        ):
            raise error
        if any(read_mark(found, name) != read_mark(manifest, name) for name in (RUN_UID, NODE_ID)):
            raise ApiError(409, "NameTaken", f"{error.message}, and is not this step's")
        if reuse:
            return found
        await self.delete(path, uid=found["metadata"]["uid"])
        raise error

    async def _not_served_error(self, version: str, kind: str) -> ApiError:
        group = version.rpartition("/")[0]
        listed = (
            (await self.get(join_path("/apis", group)) or {}).get("versions", ()) if group else ()
        )
        for other in [each["groupVersion"] for each in listed] if group else ["v1"]:
            if any(row["kind"] == kind for row in await self.resources_in(other)):
                message = f"the cluster serves {kind} as {other}, not as {version}"
                return ApiError(404, "VersionNotServed", message)
        return ApiError(404, "NotFound", f"the cluster has no kind {kind} in {version}")


def join_path(path: str, *names: str) -> str:
    """Names are users' text, and must stay one step of the path each."""
    segments = (quote(name, safe=":") for name in names)
    return "/".join(
        (path, *("-" if segment in ("", ".", "..") else segment for segment in segments))
    )


def _api_root(version: str) -> str:
    return join_path("/apis" if "/" in version else "/api", *version.split("/", 1))
