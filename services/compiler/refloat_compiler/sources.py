"""Finds each source's format and runs its front end: for the main one, and those that it names."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.documents import yaml_tree
from refloat.documents.fields import Place, Problems
from refloat.plan.identity import digest
from refloat.plan.terms import ABSENT
from refloat.protocol.bundles import beside, pack
from refloat_compiler.frontends.argo.embedding import compile_argo
from refloat_compiler.frontends.common.context import Inherited, Interface, Source, Submission
from refloat_compiler.frontends.common.fields import text
from refloat_compiler.frontends.common.params import bind
from refloat_compiler.frontends.katib.experiment import compile_katib
from refloat_compiler.frontends.kfp.pipeline import compile_kfp
from refloat_compiler.frontends.native.pipeline import compile_native

_NESTING: Final = 16


class Sources:
    def __init__(
        self, submission: Submission, texts: Mapping[str, str], problems: Problems
    ) -> None:
        self._submission, self._texts, self._problems = submission, texts, problems
        self._interfaces: dict[str, Interface] = {}
        self._open: list[str] = []
        self.unused = set(texts)

    def read(
        self,
        source: str,
        graph: str,
        path: str | None,
        declare: Callable[[Interface], dict[str, Json]],
        inherited: Inherited,
    ) -> Interface:
        trees, faults = yaml_tree.parse(source)
        self._problems.extend(fault.model_copy(update={"file": path}) for fault in faults)
        documents = [Place(tree, "", tree.line, self._problems, path) for tree in trees]
        include = partial(self._include, path)
        return _front_end(
            documents,
            Source(
                self._submission,
                graph,
                path,
                yaml_tree.is_json(source),
                declare,
                include,
                inherited,
            ),
        )

    def _include(
        self,
        caller: str | None,
        place: Place,
        name: str,
        given: Mapping[str, Json],
        inherited: Inherited,
    ) -> Interface | None:
        path = beside(caller, name)
        self.unused.discard(path)
        if path not in self._texts:
            fix = "Its path is relative to this file. An event carries it in `pipelines`."
            place.problem(f"there is no pipeline {quote(name)}", fix)
            return None
        # A file is compiled once for each set of known values. One that names itself has none.
        recursive = path in self._open
        known = {name: value for name, value in given.items() if value is not ABSENT}
        settings = {name: each.value(lambda s: s.text) for name, each in inherited.settings.items()}
        variant = [known, sorted(given), settings, pack(inherited.files)[0]]
        graph = f"{path}#{'' if recursive else digest(variant)[:8]}"

        def declare(interface: Interface) -> dict[str, Json]:
            self._interfaces[graph] = interface
            fixed = {
                n: param for n, param in interface.params.items() if n in known or n not in given
            }
            return {} if recursive else bind(fixed, known, Problems())  # The caller reports faults.

        if graph not in self._interfaces:
            if len(self._open) >= _NESTING:
                place.problem(
                    f"pipelines name each other more than {_NESTING} deep", "Flatten them."
                )
                return None
            self._open.append(path)
            try:
                self.read(self._texts[path], graph, path, declare, inherited)
            except yaml_tree.Unreadable as error:
                error.problem.file = error.problem.file or path
                raise
            self._open.pop()
        return self._interfaces[graph]


def _front_end(documents: list[Place], source: Source) -> Interface:
    if not documents or not documents[0].is_mapping:
        line = documents[0].line if documents else 1
        message = "this is not a pipeline" if documents else "the source is empty"
        fix = "A pipeline is YAML or JSON: a mapping with `tasks`, or one of KFP, Argo or Katib."
        raise yaml_tree.Unreadable(line, message, fix)
    top = documents[0].entries()
    if top.keys() & {
        "pipelineInfo",
        "deploymentSpec",
        "schemaVersion",
        "pipelineSpec",
        "pipeline_spec",
    }:
        return compile_kfp(documents, source)
    kinds = {text(each, "kind") for each in documents if each.is_mapping}
    if "Experiment" in kinds:
        return compile_katib(documents, source)
    if kinds & {"Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate", "CronWorkflow"}:
        return compile_argo(documents, source)
    if "apiVersion" in top and "kind" in top:
        raise yaml_tree.Unreadable(
            top["kind"].line,
            f"a Kubernetes {top['kind'].text()} is not a pipeline format that Refloat reads",
            "Make it a task's `resource`.",
            "kind",
        )
    for extra in documents[1:]:
        extra.problem("a second document begins here", "Keep one pipeline in a file.")
    return compile_native(documents[0], source)
