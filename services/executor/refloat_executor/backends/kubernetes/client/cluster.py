"""Creates, reads and deletes objects of any kind, on behalf of one executor.

`Cluster` finds the path of each kind through the API server's discovery, and shares one watch of a
collection among all attempts. Creates and deletes are safe to repeat. A create whose reply was lost
finds its object again by the attempt's mark, and a delete that names a uid cannot hit a newer
object of the same name.
"""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Final
from urllib.parse import quote

from refloat.common.model import Json
from refloat.config.operator_file import ANY, OperatorFile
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
"""Makes the server refuse an unknown field, which it would otherwise drop."""
_PODS: Final = {"name": "pods", "namespaced": True}


class Cluster:
    def __init__(self, api: Api, config: OperatorFile, installation: str) -> None:
        self.api, self.config, self.installation = api, config, installation
        self.installation_selector: Params = (("labelSelector", f"{INSTALLATION}={installation}"),)
        """The parameters that limit a list or a watch to this installation's objects."""
        self._account = api.account
        self._served: dict[tuple[str, str], Json] = {("v1", "Pod"): _PODS}
        """The discovery entry for each `apiVersion` and `kind` that has been looked up."""
        self._watches: dict[tuple[str, Params], Watch] = {}
        self._pause: tuple[float, ApiError] | None = None
        """Until when all creates are held back because the server is overloaded, and its error."""

    async def close(self) -> None:
        for watch in self._watches.values():
            await watch.close()
        await self.api.close()

    @property
    def validator(self) -> Validator:
        return Validator(self.config.current, self.api.namespace, self._account)

    def watch(self, path: str, params: Params = ()) -> Watch:
        """Return the shared watch of a collection. It starts when it gets its first follower."""
        return self._watches.setdefault((path, tuple(params)), Watch(self.api, path, params))

    def namespace_of(self, manifest: Json) -> str:
        return str((manifest.get("metadata") or {}).get("namespace") or self.api.namespace)

    def core_collection(self, plural: str, manifest: Json) -> str:
        """The path of a core collection, such as "pods", in the manifest's namespace."""
        return join_path("/api/v1/namespaces", self.namespace_of(manifest), plural)

    async def collection(self, manifest: Json) -> str:
        """The path of the collection that the manifest's object belongs to, or raise ApiError.

        A kind that is not found is looked up again on the next call, since its CRD may be installed
        at any time.
        """
        version, kind = manifest["apiVersion"], manifest["kind"]
        key = (version, kind)
        if key not in self._served:
            for row in await self.resources_in(version):
                self._served[version, row["kind"]] = row
        if key not in self._served:
            raise await self._not_served_error(version, kind)
        row = self._served[key]
        scope = ("namespaces", self.namespace_of(manifest)) if row["namespaced"] else ()
        return join_path(_api_root(version), *scope, row["name"])

    async def resources_in(self, version: str) -> list[Json]:
        """The discovery entries of an `apiVersion`, without subresources such as `pods/log`."""
        listing = await self.get(_api_root(version)) or {}
        return [row for row in listing.get("resources", ()) if "/" not in row["name"]]

    async def usable_resources(self) -> AsyncIterator[tuple[str, Json]]:
        """Yield the version and discovery entry of each served kind that runs may create."""
        allowed = self.config.current.usable_kinds
        groups = {name.partition(".")[2] for name in allowed}
        # A kind that is allowed without its group, or "*", may be in any group.
        anywhere = any("." not in name for name in allowed)
        served = (await self.api.call("GET", "/apis"))["groups"]
        versions = [
            g["preferredVersion"]["groupVersion"] for g in served if anywhere or g["name"] in groups
        ]
        for version in ("v1", *versions):
            rows = []
            # One broken API service must not hide the kinds of the others.
            with suppress(ApiError):
                rows = await self.resources_in(version)
            for row in rows:
                names = {ANY, row["kind"], f"{row['kind']}.{version.rpartition('/')[0]}"}
                if names & {"Pod.", *allowed} and "list" in row["verbs"]:
                    yield version, row

    async def dry_run(self, manifest: Json) -> Json:
        """Return the object as the server would store it, or raise ApiError."""
        self._check_pause()
        path = await self.collection(manifest)
        return await self.api.call("POST", path, [*_STRICT, ("dryRun", "All")], manifest)

    def _check_pause(self) -> None:
        if self._pause and time.monotonic() < self._pause[0]:
            raise self._pause[1].with_traceback(None)

    async def create(self, attempt: AttemptContext, manifest: Json, *, reuse: bool = False) -> Json:
        """Create the attempt's object, or find the one that it created before. Raises Blocked.

        With `reuse`, an object that an earlier attempt of the same node created is returned too.
        """
        was_launched = attempt.launched
        # Set before the request, so that the object is looked for if this call is cancelled.
        attempt.launched = True
        sent = False
        try:
            self._check_pause()
            attempt.manifest = manifest
            path = await self.collection(manifest)
            sent = True
            try:
                return await self.api.call("POST", path, _STRICT, manifest)
            except ApiError as error:
                # An earlier create may have taken effect without a reply. That shows as
                # AlreadyExists, or as another refusal: a full quota refuses the second create
                # before the server notices that the name is taken.
                if error.reason != "AlreadyExists" and (error.is_temporary or not was_launched):
                    raise
                return await self._take_existing(
                    join_path(path, manifest["metadata"]["name"]), manifest, error, reuse
                )
        except ApiError as error:
            raise self.as_blocked(
                attempt, error, launched=was_launched or (sent and error.may_have_taken_effect)
            ) from None

    def as_blocked(self, attempt: AttemptContext, error: ApiError, *, launched: bool) -> Blocked:
        """Turn an error into the Blocked that parks the attempt.

        `launched` says whether the attempt's object may exist. If the server is overloaded or
        unavailable, the creates of all attempts are paused as well.
        """
        attempt.launched = launched
        # The error that began the pause is raised again during it, and must not prolong it.
        is_new = self._pause is None or error is not self._pause[1]
        if is_new and error.status in (429, 502, 503) and "webhook" not in error.message:
            self._pause = (time.monotonic() + max(error.retry_after, 1), error)
        reason = facts("create", error.reason, error.message, http_status=error.status)
        return Blocked(reason, retry_after=error.retry_after)

    async def get(self, path: str) -> Json:
        """Return the object, or None if it does not exist."""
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
        """Delete an object, retrying through any outage.

        Returns the object if it still exists, as during a grace period, and otherwise None. With
        `foreground`, Kubernetes deletes what the object owns without waiting for the object to go.
        """
        options = {
            "propagationPolicy": "Foreground" if foreground else "Background",
            "gracePeriodSeconds": grace,
            "preconditions": {"uid": uid},
        }
        try:
            reply = await retry_api_call(lambda: self.api.call("DELETE", path, (), options))
        except ApiError as error:
            # A 409 means that the uid differs, so the name belongs to another object by now.
            if error.status in (404, 409):
                return None
            raise
        return None if reply.get("kind") == "Status" else reply

    async def _take_existing(self, path: str, manifest: Json, error: ApiError, reuse: bool) -> Json:
        """After a create has failed with `error`, return the object at `path` if it is usable."""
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
        # An earlier attempt left it. The create succeeds when this attempt is delivered again.
        await self.delete(path, uid=found["metadata"]["uid"])
        raise error

    async def _not_served_error(self, version: str, kind: str) -> ApiError:
        """The error for an unknown kind. It names another version if the cluster serves one."""
        group = version.rpartition("/")[0]
        if group:
            listing = await self.get(join_path("/apis", group)) or {}
            served = [each["groupVersion"] for each in listing.get("versions", ())]
        else:
            served = ["v1"]
        for other in served:
            if any(row["kind"] == kind for row in await self.resources_in(other)):
                message = f"the cluster serves {kind} as {other}, not as {version}"
                return ApiError(404, "VersionNotServed", message)
        return ApiError(404, "NotFound", f"the cluster has no kind {kind} in {version}")


def join_path(path: str, *names: str) -> str:
    """Append names to an API path, each as exactly one segment.

    Names come from users, so a slash or a ".." in one must not lead to another endpoint.
    """
    segments = (quote(name, safe=":") for name in names)
    return "/".join(
        (path, *("-" if segment in ("", ".", "..") else segment for segment in segments))
    )


def _api_root(version: str) -> str:
    return join_path("/apis" if "/" in version else "/api", *version.split("/", 1))
