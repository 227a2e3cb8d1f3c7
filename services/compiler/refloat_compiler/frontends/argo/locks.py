"""Reads `synchronization` as pools.

A mutex is a pool of one. A semaphore has the size that its ConfigMap gives, or else it is the
operator's pool of the same name.
"""

from typing import Final

from refloat.common.problems import quote
from refloat.documents.fields import Place, number
from refloat.plan.model import PoolUse
from refloat.plan.terms import ABSENT, Term
from refloat_compiler.frontends.argo.fields import is_on
from refloat_compiler.frontends.argo.scope import Scope, joined
from refloat_compiler.frontends.argo.surroundings import WHERE_CONFIG_MAPS_ARE
from refloat_compiler.frontends.common.fields import items, make_place, text

_SIZE: Final = number("int", 1, 1_000_000, "A semaphore's ConfigMap must give 1 or more.")


def read_locks(place: Place | None, scope: Scope) -> list[PoolUse]:
    """Argo holds a lock until the last attempt has ended, and so do these."""
    fields = place.fields(("mutex", "mutexes", "semaphore", "semaphores")) if place else {}
    pools = []
    for one, many, read in (("mutex", "mutexes", _mutex), ("semaphore", "semaphores", _semaphore)):
        for lock in filter(None, (fields.get(one), *items(fields.get(many)))):
            pools.append(read(lock, scope).model_copy(update={"across_retries": True}))
    return pools


def _mutex(place: Place, scope: Scope) -> PoolUse:
    fields = place.fields(("name", "namespace", "database"))
    if not text(place, "name"):
        place.problem("the mutex has no name", "Add `name`.")
    kind = "database" if is_on(fields.get("database")) else "mutex"
    name = scope.text_at(fields["name"]) if "name" in fields else ""
    return PoolUse(name=_pool_name(fields, scope, kind, name), size=1)


def _semaphore(place: Place, scope: Scope) -> PoolUse:
    fields = place.fields(("configMapKeyRef", "database", "namespace"))
    if ("configMapKeyRef" in fields) == ("database" in fields):
        place.problem("a semaphore has one size", "Give it `configMapKeyRef` or `database`.")
        return PoolUse(name="")
    source = fields.get("configMapKeyRef") or fields["database"]
    parts = ("key",) if "database" in fields else ("name", "key")
    written = source.fields((*parts, "optional"))
    names = [scope.read_static(written.get(part, source), str) or "" for part in parts]
    own, around = ".".join(names), scope.surroundings
    environment = around.context.environment
    if own in environment.config.pools or not all(names):
        return PoolUse(name=own)
    fix = f"Have the operator add `pools: {{{own}: SIZE}}` to REFLOAT_CONFIG."
    if "database" not in fields:
        fix = f"{WHERE_CONFIG_MAPS_ARE} Or have the operator add the pool {own}."
        data = around.config_map(names[0], scope.read_static(fields.get("namespace"), str) or "")
        if data is ABSENT:
            return PoolUse(name=own)
        if names[1] in (data or {}):
            size = make_place(source, data[names[1]]).read(_SIZE)
            return PoolUse(name=_pool_name(fields, scope, "semaphore", "/".join(names)), size=size)
    if environment.knows_pools and not around.is_library:
        source.problem(f"the semaphore {quote(own)} has no size", fix)
    return PoolUse(name=own)


def _pool_name(fields: dict[str, Place], scope: Scope, kind: str, name: Term) -> Term:
    around = scope.surroundings
    written = fields["namespace"] if text(fields.get("namespace")) else around.namespace
    namespace = scope.text_at(written) if written else around.namespace_name
    return joined(["argo/", namespace, f"/{kind}/", name])
