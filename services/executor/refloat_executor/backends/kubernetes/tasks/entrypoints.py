"""Completes a command that wraps its image's own entry point.

Kubernetes does not tell what an image would run, so the registry is asked, with the pull secrets
that the pod would use.
"""

import base64
import json
import re
from collections import OrderedDict
from contextlib import suppress
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client import registry
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.failures import Failed, facts
from refloat_executor.storage.remotes.access import is_among

_ANSWERS_KEPT: Final = 256
_FIX: Final = "Write it out as `command`, or have the operator list the image under argo.images."
_PUBLIC: Final = (
    "registry-1.docker.io", "ghcr.io", "quay.io", "gcr.io", "*.gcr.io", "*.pkg.dev", "nvcr.io",
    "registry.k8s.io", "public.ecr.aws", "*.dkr.ecr.*.amazonaws.com", "mcr.microsoft.com",
    "*.azurecr.io", "registry.gitlab.com",
)  # fmt: skip
"""The registries whose servers no pipeline's author controls."""


class Entrypoints:
    """The attempts of one epoch share an answer, because registries limit their requests."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._answers: OrderedDict[tuple[str, str], Json] = OrderedDict()

    async def complete(self, manifest: Json, attempt: AttemptContext) -> None:
        """Change the pod's manifest in place. Raises Failed."""
        for container in manifest["spec"]["containers"]:
            if container["name"] not in attempt.task.entrypoints:
                continue
            image = container["image"]
            entrypoint, arguments = await self._look_up(image, manifest, attempt)
            words = entrypoint if container.get("args") else entrypoint + arguments
            if not (words or container.get("args")):
                message = f"the container has no command, and neither has {image}"
                raise Failed(facts("prepare", "InvalidSpec", message, fix="Add `command`."))
            container["command"] += [word.replace("$", "$$") for word in words]

    async def _look_up(
        self, image: str, pod: Json, attempt: AttemptContext
    ) -> tuple[list[str], list[str]]:
        scope = attempt.lookup_scope
        if listed := self._cluster.config.current.argo.images.get(image):
            return listed
        if (found := self._answers.get((scope, image))) is None:
            name = registry.split_name(image)
            if not attempt.executor.lends_its_machine:
                self._check_registry(name.registry, image)
            login = registry.login_for(name, await self._logins(pod))
            try:
                found = self._answers[scope, image] = await registry.read_configuration(name, login)
            except registry.RegistryError as error:
                reason = "StorageError" if error.is_temporary else "InvalidSpec"
                message = f"cannot learn the entry point of {image}: {error}"
                raise Failed(facts("prepare", reason, message, fix=_FIX)) from None
            if len(self._answers) > _ANSWERS_KEPT:
                self._answers.popitem(last=False)
        return found.get("Entrypoint") or [], found.get("Cmd") or []

    def _check_registry(self, server: str, image: str) -> None:
        """Raise Failed unless a pipeline may have a deployed executor ask this registry.

        An image's name can hold any address, and the executor reaches what pods cannot. A registry
        that passes is trusted to name the servers for its tokens and its blobs.
        """
        plain = re.fullmatch(r"([A-Za-z0-9.-]+)(:\d+)?", server)
        allowed = (*_PUBLIC, *self._cluster.config.current.allowed_hosts)
        if not (plain and is_among(plain[1].lower(), allowed)):
            message = (
                f"cannot learn the entry point of {image}: "
                f"runs may not have the executor reach {server}"
            )
            fix = f"{_FIX} The operator can also add the registry to allow.hosts."
            raise Failed(facts("prepare", "InvalidSpec", message, fix=fix))

    async def _logins(self, pod: Json) -> dict[str, Json]:
        """The registries' logins in the pod's pull secrets, or else in its service account's."""
        references = at(pod, "spec.imagePullSecrets")
        if not references:
            name = at(pod, "spec.serviceAccountName") or "default"
            references = at(await self._read(pod, "serviceaccounts", name), "imagePullSecrets")
        logins: dict[str, Json] = {}
        for reference in references or ():
            data = at(await self._read(pod, "secrets", reference.get("name", "")), "data") or {}
            with suppress(KeyError, ValueError, TypeError):
                logins = json.loads(base64.b64decode(data[".dockerconfigjson"]))["auths"] | logins
        return logins

    async def _read(self, pod: Json, plural: str, name: str) -> Json:
        path = join_path(self._cluster.core_collection(plural, pod), name)

        async def read() -> Json:
            try:
                return await self._cluster.get(path)
            except ApiError as error:
                if error.is_temporary:
                    raise
                return None  # The registry will say if it needs the login.

        return await retry_api_call(read)
