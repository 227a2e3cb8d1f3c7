"""Fits a pod to the rules of its namespace, which it learns from the API server by dry runs.

A dry run needs no further permission, and shows the effect of every rule, a webhook's included.
When one is refused, the pod gets what the refusal asks for, if the pipeline has left that open, and
is sent again. The user's containers are settled first, because the helpers depend on them.
"""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at, containers_of, merge, select
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.labels import INSTALLATION, read_mark
from refloat_executor.backends.kubernetes.pods.helpers import (
    SIDES,
    amount,
    fit_helpers,
    security_of,
)
from refloat_executor.backends.kubernetes.pods.manifest import (
    HELPERS,
    HOME_VOLUME,
    add_home_folders,
)
from refloat_executor.backends.kubernetes.pods.variables import drop_overridden_defaults

_MAX_ROUNDS: Final = 6
USER: Final = 1000
"""The user where root is forbidden and nobody names another. Most images with a user have this one.
"""
_BOUND: Final = re.compile(r"(minimum|maximum) (\S+) usage per Container is (\S+), but")
_RATIO: Final = "max limit to request ratio per Container"
_NEEDS_LIMIT: Final = re.compile(
    rf"limits\.(cpu|memory)(?!=)|less than or equal to (\S+) limit|([\w-]+) {_RATIO}"
)
"""A quota demands a limit, or a LimitRange's default limit does not suit the request."""


async def fit_to_namespace(cluster: Cluster, pod: Json, *, is_task: bool) -> Json:
    """Change the pod's `spec` in place, and return it as it is admitted without its helpers.

    Raises ApiError if the pod is still refused.
    """
    await drop_overridden_defaults(cluster, pod)
    spec = pod["spec"]
    own = [each for _, each in containers_of(spec) if each.get("name") not in HELPERS]
    helpers = [each for _, each in containers_of(spec) if each.get("name") in HELPERS]
    may_be_root = [each for each in own if not security_of(spec, each).get("runAsNonRoot")]
    admitted, refusal = spec, None
    try:
        admitted = await _admit(cluster, pod, partial(_amend_own, spec, own), without=HELPERS)
    except ApiError as error:
        refusal = error
    confined = [each for each in may_be_root if security_of(spec, each).get("runAsNonRoot")]
    await _choose_user(cluster, pod, confined, admitted)
    if helpers:
        await _admit_helpers(cluster, pod, admitted, is_task, ask=refusal is None)
    if refusal:
        raise refusal
    return admitted


def hides_the_answer(error: ApiError) -> bool:
    """Whether the refusal leaves open what admission would do with the pod a moment later."""
    return error.is_temporary or "quota" in error.message


def has_chosen_user(pod: Json) -> bool:
    """Whether the namespace has made Refloat choose the user of one of the pod's containers."""
    has_home = any(each.get("name") == HOME_VOLUME for each in at(pod, "spec.volumes") or ())
    users = (at(each, "securityContext.runAsUser") for _, each in containers_of(pod["spec"]))
    return has_home and USER in users


async def fit_probe(cluster: Cluster, pod: Json) -> None:
    """Bring a probe's size within the namespace's LimitRange."""
    with suppress(ApiError):  # The create that follows meets the same refusal.
        await _admit(cluster, pod, partial(_keep_within_bounds, pod["spec"]["containers"]))


async def _admit(
    cluster: Cluster, pod: Json, amend: Callable[[str], None], without: tuple[str, ...] = ()
) -> Json:
    """Return the spec as it is admitted. `amend` gets each refusal, until it changes nothing."""
    spec, rounds = pod["spec"], 0
    while True:
        lists = {
            group: [each for each in spec.get(group) or () if each.get("name") not in without]
            for group in ("initContainers", "containers")
        }
        try:
            return (await cluster.dry_run(pod | {"spec": spec | lists}))["spec"]
        except ApiError as error:
            refused, rounds = copy.deepcopy(spec), rounds + 1
            amend(error.message)
            if spec == refused or rounds == _MAX_ROUNDS:
                raise


def _amend_own(spec: Json, containers: list[Json], refusal: str) -> None:
    """Give the user's containers what a refusal asks for. Nothing that they ask for is reduced."""
    if 'violates PodSecurity "restricted' in refusal:
        confined = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        spec["securityContext"] = confined | (spec.get("securityContext") or {})
        for container in containers:
            dropping = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
            container["securityContext"] = merge(dropping, container.get("securityContext") or {})
    for name in map("".join, _NEEDS_LIMIT.findall(refusal)):
        for container in containers:
            if request := (at(container, "resources.requests") or {}).get(name):
                limit = {"limits": {name: request}}
                container["resources"] = merge(limit, container["resources"])
    _keep_within_bounds(containers, refusal, may_shrink=False)


def _keep_within_bounds(containers: list[Json], refusal: str, *, may_shrink: bool = True) -> None:
    """Move each stated size to the bound of a LimitRange that the refusal names."""
    for end, name, bound in _BOUND.findall(refusal):
        for sizes in (at(each, f"resources.{side}") for each in containers for side in SIDES):
            if name in (sizes or ()) and (may_shrink or end == "minimum"):
                sizes[name] = (max if end == "minimum" else min)(sizes[name], bound, key=amount)


async def _choose_user(cluster: Cluster, pod: Json, confined: list[Json], admitted: Json) -> None:
    """Give a user to each container that has been forbidden root, unless admission assigns one."""
    spec = pod["spec"]
    as_admitted: Json = {each.get("name"): each for _, each in containers_of(admitted)}
    is_chosen = False
    for container in confined:
        result = as_admitted.get(container.get("name"), container)
        if security_of(admitted, result).get("runAsUser") is None:
            for each in (container, result):
                each["securityContext"] = (each.get("securityContext") or {}) | {"runAsUser": USER}
            add_home_folders(spec, container)
            is_chosen = True
    has_group = at(admitted, "securityContext.fsGroup") is not None
    if is_chosen and not has_group and await _owns_volumes(cluster, pod):
        spec["securityContext"]["fsGroup"] = USER


async def _owns_volumes(cluster: Cluster, pod: Json) -> bool:
    """Whether the pod writes to claims, and Refloat has made all of them.

    Only root can write to a new volume, unless `fsGroup` is set. But that changes the group of
    every file in the pod's volumes, which must not happen to someone else's data.
    """
    claims = select(pod, "spec.volumes.*.persistentVolumeClaim")
    names = [str(claim.get("claimName")) for _, claim in claims if not claim.get("readOnly")]
    collection = cluster.core_collection("persistentvolumeclaims", pod)
    for name in names:
        try:
            found = await cluster.get(join_path(collection, name))
        except ApiError as error:
            if error.is_temporary:
                raise
            return False
        if not (found and read_mark(found, INSTALLATION)):
            return False
    return bool(names) or any(select(pod, "spec.volumes.*.ephemeral"))


async def _admit_helpers(
    cluster: Cluster, pod: Json, admitted: Json, is_task: bool, *, ask: bool
) -> None:
    """Fit the helpers to the container that they serve, and with `ask` to a LimitRange."""
    spec, stated = pod["spec"], cluster.config.current.helper_resources
    built_in = copy.deepcopy(spec)

    def fit(*, steady: bool) -> None:
        spec.update(copy.deepcopy(built_in))
        fit_helpers(spec, admitted, stated, steady=steady, is_task=is_task)

    def helpers() -> list[Json]:
        return [each for _, each in containers_of(spec) if each.get("name") in HELPERS]

    def amend(refusal: str) -> None:
        if _RATIO in refusal:
            fit(steady=True)
        _keep_within_bounds(helpers(), refusal)

    fit(steady=False)
    if ask and any(helpers()[0]["resources"].values()):
        await _admit(cluster, pod, amend)
