"""Asks the API server whether it would accept each node's object, before a run starts.

Each manifest is built and fitted as in the node's attempt, and sent as a server-side dry run.
Values that come from earlier nodes are not known yet, so they are left out or replaced by a
stand-in, and a refusal that this may have caused is dropped. The other refusals go to the retry
service, which decides whether they reject the run.
"""

import asyncio
import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from refloat.common import aio
from refloat.common.model import Json
from refloat.common.problems import Invalid, Problem
from refloat.common.values import artifact
from refloat.config.defaults import Defaults
from refloat.config.settings import Settings
from refloat.plan.identity import digest
from refloat.plan.manifests import at, select
from refloat.plan.model import Origin, Resource, Runnable, Task
from refloat.plan.static_inputs import inputs_affecting_pod, static_nodes
from refloat.plan.terms import evaluate, inputs_read
from refloat.protocol.internal import AttemptRequest, Compilation, Refusal
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.labels import with_marks
from refloat_executor.backends.kubernetes.pods.admission import fit_to_namespace
from refloat_executor.backends.kubernetes.pods.manifest import ROOT, pod_manifest
from refloat_executor.backends.kubernetes.resources import local_paths
from refloat_executor.backends.kubernetes.resources.admission import fit_templates
from refloat_executor.backends.kubernetes.resources.manifest import resource_manifest
from refloat_executor.backends.kubernetes.workloads.manifest import as_resource
from refloat_executor.failures import facts
from refloat_executor.render import manifest_inputs, render

_CONCURRENCY: Final = 8
_TIMEOUT: Final = 30
"""Seconds for all the requests of one pipeline together."""
_PREREQUISITE_KINDS: Final = (
    "CustomResourceDefinition", "Namespace", "ServiceAccount", "Role", "RoleBinding",
    "ClusterRoleBinding", "PriorityClass", "RuntimeClass",
)  # fmt: skip


@dataclass
class _Check:
    """One manifest to send, with the body of the node that it comes from."""

    body: Runnable
    manifest: Json
    complete: bool
    """False if the manifest lacks values that are not known before the run."""
    prefix: str = ""
    """For the pod of a workload, the path of its template in the workload's manifest."""

    @property
    def may_create_prerequisites(self) -> bool:
        """Whether the node might create something that other nodes need.

        A pod that has a service account of its own could create anything.
        """
        has_own_account = at(self.manifest, "spec.serviceAccountName") is not None
        return has_own_account or self.manifest["kind"] in _PREREQUISITE_KINDS


async def dry_run(cluster: Cluster, settings: Settings, compilation: Compilation) -> None:
    """Add to `compilation` what the operator's file forbids, and what the server refuses."""
    checks = await asyncio.to_thread(_plan_checks, cluster, settings, compilation)
    concurrency = asyncio.Semaphore(_CONCURRENCY)

    async def ask(check: _Check) -> None:
        try:
            async with concurrency:
                with suppress(ApiError):  # The dry run that follows meets the same refusal.
                    await _fit(cluster, check)
                await cluster.dry_run(check.manifest)
        except ApiError as error:
            others = any(
                each.may_create_prerequisites and each.body is not check.body for each in checks
            )
            compilation.refusals += _refusals(check, error, others, cluster.config.current.defaults)

    if checks and not compilation.problems:
        tasks = [asyncio.create_task(ask(check)) for check in checks]
        # If the server has not answered by then, the node's own attempt meets any refusal.
        await asyncio.wait(tasks, timeout=_TIMEOUT)
        await aio.cancel_and_wait(*tasks)
    compilation.refusals.sort(key=lambda refusal: refusal.origin.line or 0)


async def _fit(cluster: Cluster, check: _Check) -> None:
    """Fit the check's pods to their namespace, as an attempt would."""
    if isinstance(check.body, Task):
        await fit_to_namespace(cluster, check.manifest, is_task=True)
    else:
        await fit_templates(cluster, check.manifest, cluster.config.current.kind_of(check.manifest))


def _plan_checks(cluster: Cluster, settings: Settings, compilation: Compilation) -> list[_Check]:
    """Return the distinct manifests to send, and add the problems that need no server."""
    assert compilation.plan is not None
    distinct: dict[str, _Check] = {}
    validator, settings = cluster.validator, cluster.config.current.for_pods(settings)
    for body, known, may_run in static_nodes(compilation.plan, compilation.params):
        if not may_run or (isinstance(body, Resource) and body.action == "delete"):
            continue
        request = AttemptRequest(
            run_id="dry-run", run_uid="0", node_id="dry-run", attempt=1, body=body, inputs=known
        )
        for problem in validator.validate(body, manifest_inputs(request)).forbidden:
            if problem not in compilation.problems:
                compilation.problems.append(problem)
        # If the manifest cannot be built, the node's own attempt will say why.
        with suppress(Exception):
            for check in _checks_of(request, cluster, settings):
                check.manifest = with_marks(check.manifest, request, cluster.installation)
                # The plan may come from a caller, and an answer would tell of that namespace.
                if validator.allows_namespace(cluster.namespace_of(check.manifest)):
                    distinct.setdefault(digest(_deduplication_key(check)), check)
        if isinstance(body, Resource) and local_paths.is_given_a_path(
            body, compilation.plan, known
        ):
            _check_store(body, known, settings, compilation)
    return list(distinct.values())


def _check_store(
    body: Resource, known: dict[str, Json], settings: Settings, compilation: Compilation
) -> None:
    """Add a problem if a resource that is given an artifact could not read the store."""
    problem = Problem(
        **body.manifest.origin().model_dump(), message=local_paths.MESSAGE, fix=local_paths.FIX
    )
    # If the manifest cannot be evaluated, the node's own attempt will say why.
    with suppress(Invalid):
        manifest = evaluate(body.manifest.term, {"inputs": known})
        unreadable = local_paths.is_unreadable_by_pods(local_paths.store_uri(settings), manifest)
        if unreadable and problem not in compilation.problems:
            compilation.problems.append(problem)


def _checks_of(request: AttemptRequest, cluster: Cluster, settings: Settings) -> Iterator[_Check]:
    """Yield the node's manifest, and for a workload also the manifests of its pods."""
    body, known = request.body, request.inputs
    if isinstance(body, Task):
        words = [*body.command, *body.args, *body.env.values(), body.script or ""]
        read = inputs_read([*words, *([body.pod.term] if body.pod else [])])
    else:
        read = inputs_read([body.manifest.term])
    unknown_inputs = inputs_affecting_pod(body) - known.keys()
    stand_ins = dict.fromkeys(read - unknown_inputs, "unknown")
    request = request.model_copy(update={"inputs": stand_ins | known})
    if isinstance(body, Task):
        artifacts = dict.fromkeys(body.artifacts, artifact(None, {}))
        request.inputs = dict.fromkeys(inputs_read(words), "unknown") | request.inputs | artifacts
        launch = render(request, ROOT, lambda _: None)
        if not body.workload:
            yield _Check(body, pod_manifest(request, launch, settings), not unknown_inputs)
            return
        request = as_resource(request, launch, settings, cluster.config.current)
        body = request.body
    manifest, kind = resource_manifest(request, cluster.config.current)
    yield _Check(body, manifest, not unknown_inputs)
    # The server admits a workload without checking whether it would admit its pods, so each
    # template gets a dry run of its own. Spark's are only a part of its pods.
    if unknown_inputs or kind.builtin in ("", "Pod", "SparkApplication"):
        return
    for field, template in (each for path in kind.templates for each in select(manifest, path)):
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": (template.get("metadata") or {}) | manifest["metadata"],
            "spec": copy.deepcopy(template.get("spec")),
        }
        if at(pod, "spec.containers"):
            yield _Check(body, pod, True, f"{field}.")


def _deduplication_key(check: _Check) -> Json:
    """What the server's answer depends on. Tasks that differ only in their commands share it."""
    if isinstance(check.body, Resource) or check.body.pod:
        return check.manifest
    main = check.manifest["spec"]["containers"][0]
    return [main.get("image"), main["resources"], len(check.manifest["spec"]["volumes"])]


def _refusals(
    check: _Check, error: ApiError, may_be_created: bool, defaults: Defaults
) -> list[Refusal]:
    """Turn the server's error into refusals, one for each field that it blames.

    `may_be_created` says whether another node might create what this one is missing.
    """
    unknown = re.findall(r'unknown field "([^"]*)"', error.message)
    if check.prefix and re.search("is invalid|cannot be handled|cannot create", error.message):
        # An invalid template shows in a Job's own dry run too, and an operator may complete one.
        # The permission to create pods is needed by the controller, and not by the executor.
        return []
    if unknown:
        fix = (
            f"Check its spelling and its indentation: a {check.manifest['kind']} has no such field."
        )
        found = [(field, f"unknown field {field.rpartition('.')[2]!r}", fix) for field in unknown]
    elif _may_be_accepted_later(check, error, may_be_created):
        return []
    else:
        found = [(error.fields[0] if error.fields else "", error.message, "")]
    return [
        Refusal(
            origin=_origin(check, field, defaults),
            facts=facts("create", error.reason, message, fix=fix, http_status=error.status),
            # Kubernetes creates a namespace's `default` service account a moment after it.
            may_be_created=may_be_created or "/default: " in message,
        )
        for field, message, fix in found
    ]


def _may_be_accepted_later(check: _Check, error: ApiError, may_be_created: bool) -> bool:
    if error.reason == "AlreadyExists":
        return True
    # Of an incomplete manifest, only a missing kind, namespace or permission is certain.
    if not check.complete and error.status != 404 and "cannot create" not in error.message:
        return True
    missing_class = re.search("no PriorityClass|RuntimeClass .* not found", error.message)
    return may_be_created and bool(missing_class)


def _origin(check: _Check, field: str, defaults: Defaults) -> Origin:
    """Where a field of the manifest was written: in the pipeline, or in the operator's file."""
    body = check.body
    own = body.manifest if isinstance(body, Resource) else body.pod
    if not own or {check.prefix + field, field.removeprefix("spec.")}.isdisjoint(own.lines):
        # The defaults of `main` reach each container, in each of a resource's templates.
        in_pod = re.sub(r"(initC|c)ontainers\[\d+\]", "containers[0]", f".{field}")
        for name, origin in defaults.origins.items():
            if in_pod.endswith(f".{name}"):
                return origin
    if isinstance(body, Resource):
        return body.manifest.origin((check.prefix + field).rstrip("."))
    return body.pod.origin(field) if body.pod and field else body.origins[""]
