"""Finds a WorkflowTemplate or a ClusterWorkflowTemplate by its name.

It is looked for in the workflow's own file, in the other files that were sent with it, in the
catalog of stored pipelines, and in the cluster, in that order.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Final

from refloat.common.problems import suggest
from refloat.documents import yaml_tree
from refloat.documents.argo_templates import TemplateName, defined_by, named_by
from refloat.documents.fields import Place
from refloat.protocol.events import VERSION_PATTERN
from refloat_compiler.frontends.common.context import CATALOG, CompileContext
from refloat_compiler.frontends.common.fields import child, text

_FIX: Final = "Name its file or folder with --templates, or store it with `refloat deploy`."


class Shelf:
    def __init__(
        self,
        workflow: Place,
        in_file: Iterable[Place],
        context: CompileContext,
        adapt: Callable[[Place], Place] = lambda document: document,
    ) -> None:
        """`adapt` is applied to each document that is found."""
        self._workflow, self._context, self._adapt = workflow, context, adapt
        self._in_file = _by_name(in_file)
        self._stored: dict[TemplateName, Place] = {}
        self._found: dict[TemplateName, Place | None] = {}

    def spec_of(self, reference: Place, *, may_be_missing: bool = False) -> Place | None:
        """The spec of the template that `reference` names. Returns None after saying why."""
        reference.fields(("name", "template", "clusterScope"))
        name = named_by(reference.tree)
        if "{{" in name.name or not name.name:
            reference.problem("the template's `name` is missing or computed", "Write it out.")
            return None
        if name not in self._found:
            document = self._in_file.get(name) or self.sent.get(name) or self._ask(name, reference)
            document = document and self._adapt(document)
            self._found[name] = child(document, "spec") or document
        if self._found[name] is None and may_be_missing:
            self._context.note(reference, f"the {name} was not found, so its use is not checked")
        elif self._found[name] is None:
            self._report_missing(name, reference)
        return self._found[name]

    @cached_property
    def sent(self) -> dict[TemplateName, Place]:
        """The templates in the submission's other files.

        A stored version that a task calls has its files in a folder of its own, and those come
        first for that version and last for any other.
        """
        own, files = _version_folder(self._workflow.file or ""), self._context.pipelines
        found: dict[TemplateName, Place] = {}
        for path in sorted(files, key=lambda path: (_version_folder(path) != own, path)):
            for name, document in self._documents(files[path], path).items():
                first = found.setdefault(name, document)
                is_rival = _version_folder(first.file or "") == _version_folder(path) == own
                if is_rival and first.value() != document.value():
                    document.problem(f"the {name} is also in {first.file}", "Send only one.")
        return found

    def _ask(self, name: TemplateName, reference: Place) -> Place | None:
        context = self._context
        if stored := context.stored_source(name.name):
            # A template that is stored may refer to the others in its file.
            self._stored |= self._documents(stored, f"{name.name}@latest")
        if name in self._stored or (CATALOG, name.name) in context.questions:
            return self._stored.get(name)
        if not isinstance(spec := context.ask_cluster(*self._question(name)), dict):
            return None
        source = json.dumps(
            {"kind": name.kind, "metadata": {"name": name.name}, "spec": spec}, indent=1
        )
        return self._documents(source, f"{name.kind}/{name.name}").get(name)

    def _question(self, name: TemplateName) -> tuple[str, ...]:
        return name.kind, text(self._workflow, "metadata", "namespace"), name.name

    def _documents(self, source: str, file: str) -> dict[TemplateName, Place]:
        if "WorkflowTemplate" not in source:
            return {}
        problems = self._workflow.problems
        try:
            trees, faults = yaml_tree.parse(source)
        except yaml_tree.Unreadable as error:
            trees, faults = [], [error.problem]
        located = (fault.model_copy(update={"file": file}) for fault in faults)
        problems.extend(fault for fault in located if fault not in problems)
        return _by_name(Place(tree, "", tree.line, problems, file) for tree in trees)

    def _report_missing(self, name: TemplateName, reference: Place) -> None:
        answers, known = self._context.environment.answers, [*self._in_file, *self.sent]
        close = suggest(name.name, [each.name for each in known], "templates")
        if other := next((each for each in known if each.name == name.name), None):
            fix = f"It is a {other.kind}. Only a ClusterWorkflowTemplate has `clusterScope: true`."
        elif answers.get(self._question(name)):
            fix = f"The executor may not `get` {name.kind.lower()}s in the cluster. {_FIX}"
        elif self._question(name) in answers:
            fix = f"The cluster does not have it either. {_FIX}"
        else:
            fix = f"{_FIX} A run on Kubernetes, or `check --cluster`, also looks in the cluster."
        is_typo = close.startswith("Did") and other is None
        reference.problem(f"the {name} was not found", f"{close} {fix}" if is_typo else fix)


def _by_name(documents: Iterable[Place]) -> dict[TemplateName, Place]:
    return {name: each for each in documents if (name := defined_by(each.tree))}


def _version_folder(path: str) -> str:
    folder = path.partition("/")[0]
    return folder if re.fullmatch(VERSION_PATTERN, folder) else ""
