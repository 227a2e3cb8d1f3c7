"""Finds what is wrong with a task or a resource without asking a cluster.

It checks images, quantities, the structure of manifests, and the restrictions in the operator's
file. The compiler runs these checks on the values that are known at submission. The executor runs
them again before an attempt, when all inputs are known. A value that is not known yet is absent,
and passes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, Problem, quote, suggest
from refloat.common.quantities import check_quantity, parse_quantity
from refloat.common.values import to_text
from refloat.config.operator_file import ANY, OperatorConfig
from refloat.plan import manifests
from refloat.plan.manifests import at, subfield
from refloat.plan.model import Manifest, Origin, Resource, Runnable, Task
from refloat.plan.requirements import check_image, resolve_requirements
from refloat.plan.resource_kinds import Kind
from refloat.plan.terms import evaluate
from refloat.validation import manifest_shapes
from refloat.validation.embedded import embedded_documents
from refloat.validation.manifest_shapes import Faults

_RESOURCE_FIELDS: Final = ("resources", "computeResources", "resourcesPerNode")
"""The names under which the known kinds keep a container's `requests` and `limits`."""
_SPARK_RESTART: Final = "spec.restartPolicy.type"


class Forbidden(Invalid):
    """A value that is valid in itself, but that the operator's file rules out."""


@dataclass
class Findings:
    """The problems of one body, with those that come from the operator's restrictions apart."""

    invalid: list[Problem] = field(default_factory=list)
    forbidden: list[Problem] = field(default_factory=list)

    def add(self, origin: Origin, error: Invalid) -> None:
        problem = Problem(**origin.model_dump(), message=error.message, fix=error.fix)
        (self.forbidden if isinstance(error, Forbidden) else self.invalid).append(problem)


@dataclass
class Validator:
    """Checks bodies against one version of the operator's file."""

    config: OperatorConfig
    namespace: str | None = None
    """The executor's own namespace. Only the executor knows it, and None skips that check."""
    account: str | None = None
    """The executor's own service account, which also only the executor knows."""

    def validate(self, body: Runnable, inputs: Mapping[str, Json]) -> Findings:
        """Return every problem that `body` has with these inputs."""
        findings = Findings()
        if isinstance(body, Task):
            requirements = resolve_requirements(body, inputs)
            findings.invalid += requirements.problems
            for name, amount in (requirements.limits | requirements.requests).items():
                origin = body.origins.get(f"requests.{name}") or body.origins[f"limits.{name}"]
                for _, error in self._check_amount("", name, amount):
                    findings.add(origin, error)
            if workload := body.workload:
                self._check_manifest(Resource(manifest=workload), workload, inputs, findings)
        manifest = body.pod if isinstance(body, Task) else body.manifest
        if manifest:
            self._check_manifest(body, manifest, inputs, findings)
        return findings

    def allows_namespace(self, namespace: Json) -> bool:
        allowed = self.config.allowed_namespaces
        return not self.namespace or ANY in allowed or namespace in [None, self.namespace, *allowed]

    def _check_manifest(
        self, body: Runnable, written: Manifest, inputs: Mapping[str, Json], findings: Findings
    ) -> None:
        try:
            manifest = evaluate(written.term, {"inputs": inputs})
        except Invalid as error:
            findings.add(written.origin(), error)
            return
        if not isinstance(manifest, dict):  # The front end has already reported this.
            return
        if isinstance(body, Resource):
            kind = self.config.kind_of(manifest)
            faults = [*self._check_kind(kind, body)]
        elif not (faults := [*manifest_shapes.check_pod_patch(manifest)]):
            manifest = manifests.as_pod(manifest)
            kind = Kind("", "Pod", templates=("",))
            faults = [*_check_reserved_pod_fields(manifest)]
        else:
            # The patch is too malformed to look inside, so the checks below get nothing to check.
            manifest = {}
            kind = Kind("", "Pod")
        faults += manifest_shapes.check_manifest(manifest, kind)
        faults += self._check_namespace_and_accounts(manifest)
        for name, container in manifests.containers(manifest, kind):
            faults += self._check_container(name, container)
        faults += self._check_other_quantities(manifest, kind)
        if kind.builtin == "SparkApplication" and at(manifest, _SPARK_RESTART) == "Always":
            message = "the operator would run the application again for ever"
            faults.append((_SPARK_RESTART, Invalid(message, "Write OnFailure or Never.")))
        if kind.full_name == "PersistentVolumeClaim":
            for name, storage in manifests.select(manifest, "spec.resources.*"):
                faults += self._check_amounts(name, storage)
        for name, error_found in faults:
            findings.add(written.origin(name), error_found)

    def _check_other_quantities(self, manifest: Json, kind: Kind) -> Faults:
        """Check the sizes that a workload holds outside its containers, or as text.

        The API server lets `4GB` pass there, or refuses it without naming the field.
        """
        if kind.builtin:  # In other kinds, `resources` may be anything.
            containers = dict(manifests.containers(manifest, kind))
            for name, mapping in manifests.mappings(manifest):
                if name not in containers:
                    yield from self._check_resources(name, mapping)
        for name, document in embedded_documents(manifest, kind):
            for inner, mapping in manifests.mappings(document):
                for place, error in self._check_resources(inner, mapping):
                    yield name, type(error)(f"{place.lstrip('.')}: {error.message}", error.fix)

    def _check_kind(self, kind: Kind, body: Resource) -> Faults:
        """Check that runs may create this kind, and that its success can be recognised."""
        usable = self.config.usable_kinds
        if not {ANY, kind.name, f"{kind.name}.{kind.group}"} & set(usable):
            # Of two groups with a kind of the same name, the one that is listed first is suggested.
            groups = dict(name.partition(".")[::2] for name in reversed(usable))
            fix = suggest(kind.name, [*reversed(groups)], "kinds")
            if kind.name in groups:
                fix = f"Did you mean apiVersion {groups[kind.name]}/…?".replace(" /…", " v1")
            # A correction only helps for a near miss. A kind that the table knows is no typo.
            if not fix.startswith("Did") or kind.success is not None:
                fix = ""
            advice = f"{fix} {self.config.how_to_allow('kinds')}".strip()
            yield "kind", Forbidden(f"runs may not create the kind {quote(kind.full_name)}", advice)
        elif kind.success is None and body.action == "create" and body.success is None:
            fix = "Give the task `success` in CEL, and `failure`. If existing is enough: true."
            yield "kind", Invalid(f"Refloat does not know when a {kind.name} has succeeded", fix)

    def _check_namespace_and_accounts(self, manifest: Json) -> Faults:
        namespace = at(manifest, "metadata.namespace")
        if not self.allows_namespace(namespace):
            message = f"runs may not use the namespace {quote(namespace)}"
            fix = f"Leave it out to use {self.namespace}. {self.config.how_to_allow('namespaces')}"
            yield "metadata.namespace", Forbidden(message, fix)
        accounts = self.config.allowed_service_accounts
        for name, mapping in manifests.mappings(manifest):
            for key in ("serviceAccountName", "serviceAccount"):
                account = mapping.get(key)
                if not isinstance(account, str) or account in accounts:
                    continue
                # `*` does not cover the executor's own account, which must be allowed by name.
                if ANY not in accounts or account == self.account:
                    message = f"runs may not use the service account {quote(account)}"
                    yield (
                        subfield(name, key),
                        Forbidden(message, self.config.how_to_allow("service_accounts")),
                    )

    def _check_container(self, name: str, container: Json) -> Faults:
        if isinstance(image := container.get("image"), str) and not _is_template(image):
            try:
                check_image(image)
            except Invalid as error:
                yield subfield(name, "image"), error
        yield from self._check_resources(name, container)

    def _check_resources(self, name: str, container: Json) -> Faults:
        if (size := at(container, "emptyDir.sizeLimit")) and not _is_template(to_text(size)):
            yield from self._check_amount(f"{name}.emptyDir.sizeLimit", "storage", to_text(size))
        for key in _RESOURCE_FIELDS:
            sides = {side: at(container, f"{key}.{side}") for side in ("requests", "limits")}
            sides = {side: amounts for side, amounts in sides.items() if isinstance(amounts, dict)}
            for side, amounts in sides.items():
                yield from self._check_amounts(f"{name}.{key}.{side}", amounts)
            for resource, text in sides.get("requests", {}).items():
                limit = sides.get("limits", {}).get(resource)
                requested = parse_quantity(to_text(text))
                limit_amount = parse_quantity(to_text(limit))
                if requested is not None and limit_amount is not None and requested > limit_amount:
                    message = f"the {resource} request {text} is above its limit {limit}"
                    fix = "Lower the request or raise the limit."
                    yield f"{name}.{key}.requests.{resource}", Invalid(message, fix)

    def _check_amounts(self, name: str, amounts: dict[str, Json]) -> Faults:
        for resource, amount in amounts.items():
            if amount is not None and not _is_template(text := to_text(amount)):
                yield from self._check_amount(subfield(name, resource), resource, text)

    def _check_amount(self, name: str, resource: str, text: str) -> Faults:
        """Check that a quantity is valid, and that the largest cluster node could provide it."""
        try:
            amount = check_quantity(resource, text)
        except Invalid as error:
            yield name, error
            return
        largest = self.config.largest_node.get(resource)
        # A limit may exceed what a cluster node has. For a device such as a GPU, whose name has a
        # slash, Kubernetes takes the limit as the request too.
        is_request = ".limits." not in name or "/" in resource
        if largest and is_request and amount > check_quantity(resource, largest):
            message = f"no node has {text} of {resource}; the largest has {largest}"
            yield name, Forbidden(message, "Ask for less.")


def _check_reserved_pod_fields(pod: Json) -> Faults:
    """Check that a task's `pod` sets none of the fields that Refloat must control."""
    if at(pod, "spec.restartPolicy") not in (None, "Never"):
        yield "spec.restartPolicy", Invalid("Refloat restarts a task itself", "Use `retry`.")
    for key in ("name", "generateName"):
        if at(pod, f"metadata.{key}"):
            yield f"metadata.{key}", Invalid("each attempt's pod has its own name", "Remove it.")


def _is_template(text: str) -> bool:
    """Whether the text has a placeholder that Argo or Tekton fills in on the cluster."""
    return "{{" in text or "$(" in text
