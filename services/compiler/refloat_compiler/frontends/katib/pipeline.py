"""Compiles a Katib Experiment to a graph with one search.

The file may also hold the ConfigMap or the WorkflowTemplates that its trial template refers to.
"""

import re
from typing import Final

from refloat.documents.argo_templates import TEMPLATE_KINDS
from refloat.documents.fields import Place
from refloat.plan.model import Graph, NodeSpec, Resource, Search
from refloat.plan.terms import Read, Term
from refloat_compiler.frontends.common.context import Interface, Source
from refloat_compiler.frontends.common.fields import (
    child,
    choice,
    entries,
    kinds_of,
    make_place,
    text,
)
from refloat_compiler.frontends.common.missing_capabilities import resource_as_task
from refloat_compiler.frontends.common.namespaces import check_namespace
from refloat_compiler.frontends.common.searches import COUNT, hand_on_checkpoints
from refloat_compiler.frontends.katib.study import TRIAL_DIR, read_study
from refloat_compiler.frontends.katib.trial import TrialReader

_FIELDS: Final = (
    "objective", "algorithm", "earlyStopping", "parameters", "parallelTrialCount", "maxTrialCount",
    "maxFailedTrialCount", "resumePolicy", "metricsCollectorSpec", "trialTemplate",
)  # fmt: skip
_REFUSED: Final = {"nasConfig": "Refloat has no architecture search. Search over `parameters`."}
_DEFAULT_PARALLELISM: Final = 3
"""Katib's default for `parallelTrialCount`."""
_NODE: Final = "trial"
_OUTPUTS: Final = ("best", "trials")


def is_katib(documents: list[Place]) -> bool:
    return "Experiment" in kinds_of(documents)


def compile_katib(documents: list[Place], source: Source) -> Interface:
    context = source.context
    top = next(each for each in documents if text(each, "kind") == "Experiment")
    supporting = [
        each for each in documents if text(each, "kind") in ("ConfigMap", *TEMPLATE_KINDS)
    ]
    for each in documents:
        if each is not top and each not in supporting:
            each.problem(
                "this document is not supported here",
                "Keep one Experiment in a file, with its ConfigMap or WorkflowTemplates.",
            )
    fields = top.fields(("apiVersion", "kind", "metadata", "spec", "status"))
    fields.get("apiVersion", make_place(top, "")).read(choice("kubeflow.org/v1beta1"))
    name = text(top, "metadata", "name") or text(top, "metadata", "generateName").rstrip("-")
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name):
        fix = "Use up to 40 of a-z, digits and -, starting with a letter."
        (child(top, "metadata", "name") or top).problem("the experiment's name is not valid", fix)
    namespace = text(top, "metadata", "namespace")
    if namespace and not check_namespace(entries(top, "metadata")["namespace"], namespace, context):
        # Drop the refused namespace, so that the trial does not report it a second time.
        namespace = ""
    interface = Interface(name, source.graph, {}, list(_OUTPUTS))
    source.declare(interface)
    spec = fields.get("spec") or make_place(top, {})
    fields = spec.fields(_FIELDS, _REFUSED)
    # The policy is only validated, because Refloat can resume any search.
    if "resumePolicy" in fields:
        fields["resumePolicy"].read(choice("Never", "LongRunning", "FromVolume"))
    study = read_study(spec, fields, context)
    reader = TrialReader(
        fields.get("trialTemplate") or make_place(spec, {}), supporting, namespace, context
    )
    study.collector.pod_labels = reader.pod_labels
    trial = reader.read(f"{source.graph}/{_NODE}", name, study.space) if study.space else None
    limit = fields["parallelTrialCount"].read(COUNT) if "parallelTrialCount" in fields else None
    nodes = {}
    if trial and study.algorithm == "pbt":
        if isinstance(trial.body, Resource):  # Only a task has a checkpoint.
            has_pod = context.capabilities.runs_pods
            trial.body = resource_as_task(trial, trial.body, spec.problems, has_pod=has_pod)
        study.collector.pod_labels = {}
        hand_on_checkpoints(trial, fields["algorithm"], study.settings.pop(TRIAL_DIR, None))
    if trial:
        search = Search(each=trial, parallelism=limit or _DEFAULT_PARALLELISM, study=study)
        nodes[_NODE] = NodeSpec(body=search)
    outputs: dict[str, Term] = {
        key: Read(address=("tasks", _NODE, "outputs", key)) for key in _OUTPUTS
    }
    context.graphs[source.graph] = Graph(nodes=nodes, outputs=outputs)
    return interface
