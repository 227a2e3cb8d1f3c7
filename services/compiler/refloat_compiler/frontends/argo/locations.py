"""Reads where an artifact is, such as its `s3` or its `git`, as a term for a remote artifact.

A bucket that is not spelled out in full counts only for its key, as in Argo. The rest then comes
from the default repository.
"""

from functools import partial
from typing import Final

from refloat.common import buckets
from refloat.documents.fields import Place, number
from refloat.plan.remotes import KEYED, REMOTE
from refloat.plan.terms import Constant, Term, apply
from refloat_compiler.frontends.argo.fields import is_on, read_fields
from refloat_compiler.frontends.argo.scope import Scope, joined
from refloat_compiler.frontends.common.fields import child, items, text

BUCKETS: Final = ("s3", "gcs", "azure")
LOCATIONS: Final = (*BUCKETS, "http", "git")
_SECRETS: Final = {
    "s3": {"accessKeySecret": "user", "secretKeySecret": "password", "sessionTokenSecret": "token"},
    "gcs": {"serviceAccountKeySecret": "password"},
    "azure": {"accountKeySecret": "password"},
    "http": {"usernameSecret": "user", "passwordSecret": "password"},
    "git": {"usernameSecret": "user", "passwordSecret": "password"},
}
"""For each kind, the fields that name a secret, and what the executor uses each for."""
_ADDRESS: Final = {
    "s3": ("key", "bucket", "endpoint"),
    "gcs": ("key", "bucket"),
    "azure": ("blob", "container", "endpoint"),
}
"""The fields for a key, for a bucket, and for whatever else a full address has."""
_OPTIONS: Final = {
    "s3": ("region", "insecure", "useSDKCreds", "createBucketIfNotPresent"),
    "gcs": (),
    "azure": ("useSDKCreds",),
}
_SCHEMES: Final = {"s3": "s3", "gcs": "gs", "azure": "az"}
_GIT: Final = ("repo", "revision", "depth", "fetch", "disableSubmodules", "singleBranch", "branch")
_DEPTH: Final = number("int", 0, 2**31, "It is a number of commits.")
_TRUE: Final = Constant(value=True)


def read_location(fields: dict[str, Place], scope: Scope, path: Term = "") -> Term | None:
    """The artifact whose `fields` these are, or None if it has no place. `path` is an output's."""
    kinds = [kind for kind in LOCATIONS if kind in fields]
    for kind in kinds[1:]:
        fields[kind].problem("an artifact has one place", f"Keep `{kinds[0]}` or `{kind}`.")
    if not kinds:
        return None
    kind, place = kinds[0], fields[kinds[0]]
    own: dict[str, Term] = {"archive": archive_of(fields, scope), "name": path}
    own["optional"] = Constant(value=is_on(fields.get("optional")))
    if kind not in BUCKETS:
        return _artifact(*(_read_url if kind == "http" else _read_git)(place, scope), own)
    key, bucket, *_ = _ADDRESS[kind]
    written = _bucket_fields(kind, place, scope)
    if not text(place, key):
        scope.surroundings.context.note(place, f"without a `{key}`, `{kind}` has no effect")
        return None
    if all(text(place, name) for name in _ADDRESS[kind]):
        return _in_bucket(kind, place, scope, scope.text_at(written[key]), own)
    own["is_key_only"] = _TRUE
    note, around = partial(scope.surroundings.context.note, place), scope.surroundings
    if repository := around.repository(place):
        if text(place, bucket):
            note(f"without an `endpoint`, `{bucket}` gives way to the repository's, as in Argo")
        return in_repository(repository, scope, scope.text_at(written[key]), own)
    if text(place, bucket):
        return _in_bucket(kind, place, scope, scope.text_at(written[key]), own)
    if around.context.capabilities.is_chosen:
        note("there is no artifact repository, so a key alone names a file in Refloat's store")
    return _artifact(joined([f"{KEYED}/", scope.text_at(written[key])]), {"kind": "store"}, own)


def in_repository(repository: Place, scope: Scope, key: Term, own: dict[str, Term]) -> Term | None:
    """The artifact with this key in a repository or an `archiveLocation`, if that has a bucket."""
    fields = read_fields(repository, BUCKETS, scope.surroundings.context, ("archiveLogs",))
    for kind, place in fields.items():
        if text(place, _ADDRESS[kind][1]):
            return _in_bucket(kind, place, scope, key, own)
        place.problem(f"the repository has no `{_ADDRESS[kind][1]}`", "Add it.")
    return None


def archived(
    location: Place, name: str, fields: dict[str, Place], scope: Scope, path: Term
) -> Term | None:
    """Where a template's `archiveLocation` puts its output `name`, which has no key of its own."""
    prefixes = (child(location, kind, _ADDRESS[kind][0]) for kind in BUCKETS)
    if (prefix := next(filter(None, prefixes), None)) is None:
        return None
    archive = archive_of(fields, scope)
    ending = ".zip" if archive == "zip" else ".tgz"
    file = apply("basename", path) if archive == "none" else name + ending
    key = joined([scope.text_at(prefix), "/", file])
    return in_repository(location, scope, key, {"archive": archive, "name": path})


def is_complete(location: Place) -> bool:
    """Whether an `archiveLocation` has a whole address. Argo takes no notice of any other."""
    return any(all(text(location, kind, name) for name in _ADDRESS[kind]) for kind in BUCKETS)


def archive_of(fields: dict[str, Place], scope: Scope) -> str:
    ways = read_fields(fields.get("archive"), ("none", "tar", "zip"), scope.surroundings.context)
    for way, place in ways.items():
        if "compressionLevel" in place.fields(("compressionLevel",) if way == "tar" else ()):
            scope.surroundings.context.note(place, "`compressionLevel` has no effect")
    return next((way for way in ("none", "tar", "zip") if way in ways), "")


def _bucket_fields(kind: str, place: Place, scope: Scope) -> dict[str, Place]:
    known = (*_ADDRESS[kind], *_SECRETS[kind], *_OPTIONS[kind])
    inert = ("blobNameFormat",) if kind == "azure" else ("keyFormat", "keyPrefix")
    return read_fields(place, known, scope.surroundings.context, inert)


def _in_bucket(kind: str, place: Place, scope: Scope, key: Term, own: dict[str, Term]) -> Term:
    fields, context = _bucket_fields(kind, place, scope), scope.surroundings.context
    scheme = f"{_SCHEMES[kind]}://"
    place.try_compute(partial(buckets.check_installed, scheme))
    uses_own = is_on(fields.get("useSDKCreds")) or not fields.keys() & _SECRETS[kind].keys()
    if uses_own:
        context.note(
            place, "a bucket without secrets is reached as the executor, and not as the pod"
        )
    if kind == "s3" and ("accessKeySecret" in fields) != ("secretKeySecret" in fields):
        place.problem("a key needs both of its parts", "Give accessKeySecret and secretKeySecret.")
    remote: dict[str, Term] = {"kind": kind, **_secrets(kind, fields, scope)}
    if text(fields.get("endpoint")):
        protocol = "http://" if is_on(fields.get("insecure")) else "https://"
        endpoint = scope.text_at(fields["endpoint"])
        remote["endpoint"] = joined([protocol, endpoint]) if kind == "s3" else endpoint
    if "region" in fields:
        remote["region"] = scope.text_at(fields["region"])
    if creation := fields.get("createBucketIfNotPresent"):
        read_fields(creation, (), context)
        remote["creates_bucket"] = _TRUE
    bucket = scope.text_at(fields[_ADDRESS[kind][1]])
    return _artifact(joined([scheme, bucket, "/", key]), remote, own)


def _read_url(place: Place, scope: Scope) -> tuple[Term, dict[str, Term]]:
    context = scope.surroundings.context
    fields = read_fields(place, ("url", "headers", "auth"), context)
    headers = [
        apply("list", *(_required(header, key, scope) for key in ("name", "value")))
        for header in items(fields.get("headers"))
        if header.fields(("name", "value"))
    ]
    basic = read_fields(fields.get("auth"), ("basicAuth",), context).get("basicAuth")
    secrets = _secrets("http", read_fields(basic, _SECRETS["http"], context), scope)
    remote: dict[str, Term] = {"kind": "http", "headers": apply("list", *headers)}
    return _required(place, "url", scope), remote | secrets


def _read_git(place: Place, scope: Scope) -> tuple[Term, dict[str, Term]]:
    context = scope.surroundings.context
    fields = read_fields(place, (*_GIT, *_SECRETS["git"]), context)
    remote: dict[str, Term] = {
        "kind": "git",
        "revision": scope.text_at(fields["revision"]) if "revision" in fields else "",
        "depth": Constant(value=scope.read_static(fields.get("depth"), _DEPTH) or 0),
        "fetch": apply("list", *map(scope.text_at, items(fields.get("fetch")))),
        "submodules": Constant(value=not is_on(fields.get("disableSubmodules"))),
    }
    if is_on(fields.get("singleBranch")):
        remote["branch"] = _required(place, "branch", scope)
    elif "branch" in fields:
        context.note(fields["branch"], "as in Argo, `branch` has no effect without `singleBranch`")
    return _required(place, "repo", scope), remote | _secrets("git", fields, scope)


def _secrets(kind: str, fields: dict[str, Place], scope: Scope) -> dict[str, Term]:
    flat: list[Term] = []
    for field, purpose in _SECRETS[kind].items():
        if place := fields.get(field):
            place.fields(("name", "key", "optional"))
            flat += [purpose, apply("list", *(_required(place, k, scope) for k in ("name", "key")))]
    namespace = scope.surroundings.namespace
    where = scope.text_at(namespace) if namespace else ""
    return {"secrets": apply("map", *flat), "namespace": where} if flat else {}


def _required(place: Place, key: str, scope: Scope) -> Term:
    if (found := child(place, key)) is None:
        place.problem(f"there is no `{key}`", "Add it.")
    return scope.text_at(found) if found else ""


def _artifact(uri: Term, remote: dict[str, Term], own: dict[str, Term]) -> Term:
    flat = [each for entry in (remote | own).items() if entry[1] != "" for each in entry]
    return apply("artifact", uri, apply("map", REMOTE, apply("map", *flat)))
