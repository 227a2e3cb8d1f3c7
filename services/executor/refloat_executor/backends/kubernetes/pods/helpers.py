"""Gives a pod's helpers their sizes and their users. It does no I/O.

Both follow from the container that a helper serves, as the API server has admitted it. Admission
may have given that container a user or default sizes of which the pipeline knows nothing.
"""

import copy
from decimal import Decimal
from typing import Final

from refloat.common.model import Json
from refloat.common.quantities import parse_quantity
from refloat.plan.manifests import at, containers_of
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, HELPERS, SHARE

SIDES: Final = ("requests", "limits")
_STEADY_CPU: Final = "250m"
"""The CPU of a helper whose request must equal its limit. It is held for as long as the task runs.
"""
_NOBODY: Final = 65534


def amount(quantity: Json) -> Decimal:
    return parse_quantity(str(quantity)) or Decimal(0)


def security_of(spec: Json, container: Json) -> Json:
    """The security context that holds for a container: its own, over that of its pod."""
    return (spec.get("securityContext") or {}) | (container.get("securityContext") or {})


def helper_sizes(built_in: Json, stated: Json, *, steady: bool) -> Json:
    """The `built_in` sizes with those that the operator has `stated` over them.

    With `steady`, each request equals its limit.
    """
    sizes = {side: built_in[side] | stated.get(side, {}) for side in SIDES}
    requests, limits = sizes["requests"], sizes["limits"]
    for name in built_in["limits"]:
        given = stated.get("limits", {}).get(name) or stated.get("requests", {}).get(name)
        if steady or amount(requests[name]) > amount(limits[name]):
            usual = min(_STEADY_CPU, limits[name], key=amount) if name == "cpu" else limits[name]
            requests[name] = limits[name] = given or usual
    return sizes


def fit_helpers(spec: Json, admitted: Json, stated: Json, *, steady: bool, is_task: bool) -> None:
    """Change the helpers of `spec` in place, which must still have their built-in sizes.

    `admitted` is the spec as the API server would store it, and `stated` the operator's sizes.
    """
    written, main = _served_container(spec), _served_container(admitted)
    own = {side: at(main, f"resources.{side}") or {} for side in SIDES}
    own["requests"] = own["limits"] | own["requests"]
    is_guaranteed = all(
        name in own["limits"] and amount(own["limits"][name]) == amount(own["requests"][name])
        for name in ("cpu", "memory")
    )
    # A quota that demands a size is then met, and one that does not is not charged for it.
    wanted = {side: own[side] | stated.get(side, {}) for side in SIDES}
    helpers = [each for _, each in containers_of(spec) if each.get("name") in HELPERS]
    for helper in helpers:
        sizes = helper_sizes(helper["resources"], stated, steady=steady or is_guaranteed)
        helper["resources"] = {
            side: {name: each for name, each in sizes[side].items() if name in wanted[side]}
            for side in SIDES
        }
        # With the same security context, a helper is the same user and meets the same policies.
        helper["securityContext"] = copy.deepcopy(written.get("securityContext") or {})
        helper["securityContext"].pop("privileged", None)
    security = security_of(admitted, main)
    if security.get("runAsUser") is not None:
        return
    # The image decides the user, and only root can read whatever an unknown user has written.
    dropped = at(security, "capabilities.drop") or ()
    if is_task and (security.get("runAsNonRoot") or {"ALL", "DAC_OVERRIDE"} & set(dropped)):
        _add_share_helper(spec, written)
    for helper in helpers:
        if security.get("runAsNonRoot"):
            helper["securityContext"]["runAsUser"] = _NOBODY
        elif is_task:
            # A resource's pod is created by its operator, which may not be allowed to ask for root.
            helper["securityContext"]["runAsUser"] = 0


def _served_container(spec: Json) -> Json:
    """The container whose files the helpers move. A webhook may have put another before it."""
    return next(
        container
        for container in spec["containers"]
        if container.get("name") not in HELPERS
        if "refloat-outputs" in [each.get("name") for each in container.get("volumeMounts") or ()]
    )


def _add_share_helper(spec: Json, main: Json) -> None:
    """Add a copy of the drain helper in the task's image, and so with the task's user.

    It comes before the drain helper, so it has started by the time that one has. If the image has
    no shell it fails to start, which does no harm to the task.
    """
    containers = spec["containers"]
    if drain := next((each for each in containers if each.get("name") == DRAIN), None):
        share = copy.deepcopy(drain) | {"name": SHARE, "image": main.get("image"), "envFrom": []}
        containers.insert(containers.index(drain), share)
