"""Reads an Experiment's `trialTemplate` as the node that each trial runs.

The template is a Kubernetes manifest with `${trialParameters.NAME}` placeholders, written inline or
in a ConfigMap. It becomes a resource, or a call of a graph if it is an Argo Workflow that Refloat
compiles.
"""

import re
from collections.abc import Mapping
from typing import Final

from refloat.common.problems import Invalid, quote, suggest
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.plan.model import NodeSpec, Resource
from refloat.plan.search import Dimension
from refloat.plan.terms import Constant, Join, Read, Term, apply, text_operator
from refloat_compiler.frontends.argo import embedding as argo
from refloat_compiler.frontends.argo.scope import joined
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import (
    child,
    entries,
    flag,
    items,
    make_place,
    overlay,
    parse_embedded,
    text,
)
from refloat_compiler.frontends.common.manifests import check_kind, read_manifest
from refloat_compiler.frontends.common.namespaces import check_namespace, with_secrets_of
from refloat_compiler.frontends.katib.gjson import translate

_FIELDS: Final = (
    "trialSpec", "configMap", "trialParameters", "primaryContainerName", "primaryPodLabels",
    "successCondition", "failureCondition", "retain",
)  # fmt: skip
_PLACEHOLDER: Final = re.compile(r"\$\{trialParameters\.([^{}]*)\}")
_TRIAL_NAME_KEY: Final = "$name"
_TRIAL_NAME: Final = f"${{trialParameters.{_TRIAL_NAME_KEY}}}"
"""A placeholder of Refloat's own for the trial's name, which is filled like a trial parameter."""
_MASTER: Final = {"training.kubeflow.org/job-role": "master"}
_PRIMARY_LABELS: Final = {
    **dict.fromkeys(("TFJob", "PyTorchJob", "XGBoostJob", "MPIJob"), _MASTER),
    "TrainJob": {
        "jobset.sigs.k8s.io/replicatedjob-name": "node",
        "batch.kubernetes.io/job-completion-index": "0",
    },
}
"""Katib's default `primaryPodLabels` for each kind."""
_JOB_CONDITIONS: Final = {
    key: f'status.conditions.#(type=="{kind}")#|#(status=="True")#'
    for key, kind in (("successCondition", "Complete"), ("failureCondition", "Failed"))
}
"""Katib's default conditions for a Job."""


class TrialReader:
    def __init__(
        self, place: Place, supporting: list[Place], namespace: str, context: CompileContext
    ) -> None:
        """`supporting` holds the file's ConfigMaps and WorkflowTemplates."""
        config_maps = [each for each in supporting if text(each, "kind") == "ConfigMap"]
        self._library = [each for each in supporting if each not in config_maps]
        self._place, self._namespace, self._context = place, namespace, context
        self._fields = place.fields(_FIELDS)
        self._manifest = self._find_manifest(config_maps)
        self._values: dict[str, Term] = {}
        self._inputs: dict[str, Term] = {}

    @property
    def pod_labels(self) -> dict[str, str]:
        """The labels that select the pods from which metrics are read."""
        stated = {
            name: text(each) for name, each in entries(self._place, "primaryPodLabels").items()
        }
        kind = text(self._manifest, "kind")
        if (
            _is_plain_job_or_pod(self._manifest)
            and not self._context.capabilities.creates_resources
        ):
            return {}  # The trial becomes one task, so there are no pods to choose among.
        return stated or _PRIMARY_LABELS.get(kind, {})

    def read(self, graph: str, experiment: str, space: Mapping[str, Dimension]) -> NodeSpec | None:
        """The node for one trial, or None if there is no template to read."""
        if self._manifest is None:
            return None
        if flag(self._place, "retain"):
            self._context.note(
                self._fields["retain"],
                "a trial's resource is removed when it ends; its log is kept",
            )
        declared = self._read_parameters(self._manifest, experiment, space)
        primary = text(self._place, "primaryContainerName")
        metadata = {"name": _TRIAL_NAME} | (
            {"namespace": self._namespace} if self._namespace else {}
        )
        manifest = overlay(
            _with_trial_name(self._manifest, primary),
            make_place(self._manifest, {"metadata": metadata}),
        )
        for key in entries(self._manifest, "metadata").keys() & {"name", "namespace"}:
            written = entries(self._manifest, "metadata")[key]
            written.problem(f"each trial gets its own {key}", "Leave it out.")
        conditions = {key: self._condition(key) for key in _JOB_CONDITIONS}
        if argo.is_compiled(manifest, self._context):
            node = argo.as_call(
                manifest,
                graph,
                self._context,
                self._split,
                self._library,
                lambda each: _with_trial_name(each, primary),
            )
        else:
            argo.refuse_templates(manifest, self._library, self._context)
            if self._namespace and not self._context.capabilities.has_namespaces:
                manifest = with_secrets_of(self._namespace, manifest)
            node = NodeSpec(body=self._resource(manifest, *conditions.values()))
            node.inputs = self._inputs
        for name in declared.keys() - set(_PLACEHOLDER.findall(repr(manifest.value()))):
            declared[name].problem(
                f"{quote(name)} is not used", f"Write ${{trialParameters.{name}}} in the template."
            )
        return node

    def _resource(self, manifest: Place, success: str | None, failure: str | None) -> Resource:
        resource = Resource(
            manifest=read_manifest(manifest, self._text_at), success=success, failure=failure
        )
        check_kind(resource.manifest, manifest)
        resource.container = text(self._place, "primaryContainerName") or None
        if _is_plain_job_or_pod(manifest) and resource.container:
            pod = child(manifest, "spec", "template") or manifest
            names = [text(each, "name") for each in items(pod, "spec", "containers")]
            if resource.container not in names:
                message = f"the pod has no container {quote(resource.container)}"
                self._fields["primaryContainerName"].problem(
                    message, suggest(resource.container, names, "containers")
                )
        return resource

    def _condition(self, key: str) -> str | None:
        """A condition as CEL, or None to use Refloat's own rule for the kind."""
        written = text(self._fields.get(key))
        if not written or (
            _kind_of(self._manifest) == ("batch/v1", "Job") and written == _JOB_CONDITIONS[key]
        ):
            return None
        return self._fields[key].read(translate)

    def _find_manifest(self, config_maps: list[Place]) -> Place | None:
        """The inline template, or the one in a ConfigMap of this file or else of the cluster."""
        fields = self._fields
        if ("trialSpec" in fields) == ("configMap" in fields):
            self._place.problem("a trial has one template", "Give `trialSpec` or `configMap`.")
            return None
        if "trialSpec" in fields:
            return fields["trialSpec"]
        place, keys = fields["configMap"], ("configMapName", "configMapNamespace", "templatePath")
        place.fields(keys)
        name, namespace, key = (text(place, each) for each in keys)
        found = [
            entries(each, "data") for each in config_maps if text(each, "metadata", "name") == name
        ]
        written = child(place, "configMapNamespace")
        if not found and written and not check_namespace(written, namespace, self._context):
            return None
        if found:
            data = found[0]
        else:
            answer = self._context.ask_cluster("config-map", namespace, name) if name else None
            data = {k: make_place(place, v) for k, v in (answer or {}).items()}
        if key in data:
            return parse_embedded(data[key], text(data[key]))
        if data:
            place.problem(f"the ConfigMap has no key {quote(key)}", suggest(key, data, "keys"))
        else:
            fix = "Put it in this file after a line with ---, or in a namespace that runs may use."
            place.problem(f"the ConfigMap {quote(name)} is not at hand", fix)
        return None

    def _read_parameters(
        self, manifest: Place, experiment: str, space: Mapping[str, Dimension]
    ) -> dict[str, Place]:
        """Store each trial parameter's term in `_values`, and return where each is declared."""
        seed = Join(parts=[Read(address=("run", "uid")), Read(address=("node", "id"))])
        name = Join(
            parts=[f"{experiment}-", text_operator("trunc", apply("uuid", seed), Constant(value=8))]
        )
        references: dict[str, Term] = {key: Read(address=("item", key)) for key in space}
        for key, dimension in space.items() if "trialSpec" in self._fields else ():
            if any("\\" in each for each in dimension.choices if isinstance(each, str)):
                # Katib pastes the value into a JSON string, so its escapes are read.
                references[key] = text_operator("go.unescape", references[key])
        trial_fields: dict[str, Term] = {
            "Name": name,
            "Kind": text(manifest, "kind"),
            "APIVersion": text(manifest, "apiVersion"),
            "Namespace": "",
        }
        for key in ("Labels", "Annotations"):
            trial_fields |= {
                f"{key}[{k}]": text(v)
                for k, v in entries(manifest, "metadata", key.lower()).items()
            }
        references |= {f"${{trialSpec.{key}}}": term for key, term in trial_fields.items()}
        declared: dict[str, Place] = {}
        self._values = {_TRIAL_NAME_KEY: name}
        for place in items(self._fields.get("trialParameters")):
            place.fields(("name", "reference", "description"))
            parameter, reference = text(place, "name"), text(place, "reference")
            if parameter in self._values:
                place.problem(f"{quote(parameter)} is declared twice", "Rename one of them.")
            elif reference not in references:
                place.problem(
                    f"there is no parameter {quote(reference)}",
                    suggest(reference, references, "references"),
                )
            declared[parameter] = place
            self._values[parameter] = references.get(reference, "")
            if reference == "${trialSpec.Namespace}":
                self._values[parameter] = (
                    self._namespace or self._context.ask_cluster("namespace") or "default"
                )
        for key in set(space) - {text(place, "reference") for place in declared.values()}:
            self._place.problem(
                f"no trial parameter refers to {quote(key)}", "Add it to `trialParameters`."
            )
        return declared

    def _split(self, written: str) -> list[Term]:
        """Split text into its literal pieces and a term for each placeholder."""
        pieces: list[Term] = list(_PLACEHOLDER.split(written))
        for index in range(1, len(pieces), 2):
            if (name := str(pieces[index])) not in self._values:
                known = self._values.keys() - {_TRIAL_NAME_KEY}
                raise Invalid(
                    f"trialParameters has no {quote(name)}",
                    suggest(name, known, "trial parameters"),
                )
            pieces[index] = Join(parts=[self._values[name]])
        return [piece for piece in pieces if piece != ""]

    def _text_at(self, place: Place) -> Term:
        """The term for a scalar of the manifest. Each placeholder becomes an input of the node."""
        parts: list[Term] = []
        names = iter(_PLACEHOLDER.findall(place.text() or ""))
        for piece in place.read(self._split) or []:
            if not isinstance(piece, str):
                name = next(names)
                self._inputs[name] = piece
                piece = Read(address=("inputs", name))
            parts.append(piece)
        term = joined(parts)
        # A ConfigMap holds YAML, in which a placeholder without quotes may become a number.
        plain = "configMap" in self._fields and isinstance(place.tree, Scalar) and place.tree.plain
        return text_operator("loose", term) if plain and not isinstance(term, str) else term


def _with_trial_name(place: Place, primary: str, key: str = "") -> Place:
    """Add the trial's name as Katib does: as a pod label, and in the primary container's `env`."""
    if place.is_list:
        return make_place(place, [_with_trial_name(each, primary, key) for each in place.items()])
    if not place.is_mapping:
        return place
    fields: dict[str, object] = {
        name: _with_trial_name(each, primary, name) for name, each in place.entries().items()
    }
    if (key == "containers" and place.entries().get("name", place).value() == primary) or (
        key in ("container", "script") and primary == "main"
    ):
        others = [each for each in items(place, "env") if text(each, "name") != "KATIB_TRIAL_NAME"]
        fields["env"] = [{"name": "KATIB_TRIAL_NAME", "value": _TRIAL_NAME}, *others]
    if key == "template" and "spec" in fields:
        labels = {"metadata": {"labels": {"katib.kubeflow.org/trial": _TRIAL_NAME}}}
        return overlay(make_place(place, fields), make_place(place, labels))
    return make_place(place, fields)


def _kind_of(manifest: Place | None) -> tuple[str, str]:
    return text(manifest, "apiVersion"), text(manifest, "kind")


def _is_plain_job_or_pod(manifest: Place | None) -> bool:
    """The group counts too, because other projects also have a kind named Job."""
    return _kind_of(manifest) in (("batch/v1", "Job"), ("v1", "Pod"))
