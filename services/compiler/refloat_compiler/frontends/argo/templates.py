"""Finds a workflow's templates, applies `templateDefaults`, and lists their inputs and outputs."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from refloat.common.problems import quote, suggest
from refloat.documents.argo_templates import named_by
from refloat.documents.fields import Place
from refloat_compiler.frontends.argo.fields import (
    BODIES,
    INERT_IN_TEMPLATE,
    TEMPLATE,
    by_name,
    read_fields,
    set_fields,
)
from refloat_compiler.frontends.argo.locations import BUCKETS, LOCATIONS, is_complete
from refloat_compiler.frontends.argo.shelf import Shelf
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, items, make_place, overlay, text

CONTAINER_BODIES: Final = ("container", "script", "containerSet")
_LEAF_ONLY: Final = ("timeout", "activeDeadlineSeconds")
_INPUT_IN_STATIC_FIELD: Final = re.compile(
    r'"(limit|retryPolicy|duration|factor|cap|maxDuration|timeout|activeDeadlineSeconds|parallelism'
    r"|action|successCondition|failureCondition|key|path|target|maxAge|retries|depth)"
    r'": "[^"]{0,200}inputs\W'
    r'|"(manifest|podSpecPatch)": "\{\{|"configMapKeyRef": \{[^}]{0,200}inputs\W|"supplied"'
    r"|lastRetry.{0,500}\{\{ ?inputs|\{\{ ?inputs.{0,500}lastRetry"
)
"""Matches the JSON of a spec in which a field that must be static may read an input."""


@dataclass(eq=False)
class Template:
    name: str
    owner: str
    """The WorkflowTemplate in which its steps look up templates, or "" for the workflow itself."""
    place: Place
    fields: dict[str, Place]
    body: str
    """The field that says what it does: one of `BODIES`."""
    inputs: dict[str, Place]
    outputs: dict[str, Place]
    """Like `inputs`, by `parameters.<name>` and `artifacts.<name>`."""
    keys: dict[str, str] = field(default_factory=dict)
    """The name of the node's output for each of `outputs`, and for `result`. A parameter and an
    artifact may have the same name, and then the later one gets a number."""

    @property
    def is_leaf(self) -> bool:
        return self.body not in ("steps", "dag")

    @property
    def fetches(self) -> bool:
        """Whether it is given files, which its caller may have placed in a bucket or at a URL."""
        return self.is_leaf and any(name.startswith("artifacts.") for name in self.inputs)

    @property
    def exports(self) -> bool:
        """Whether it may write an output to a bucket or a URL."""
        outputs = [each for name, each in self.outputs.items() if name.startswith("artifacts.")]
        return self.is_leaf and any(
            "archiveLocation" in self.fields or child(each, kind)
            for each in outputs
            for kind in LOCATIONS
        )


def hooks_in(fields: dict[str, Place]) -> dict[str, Place]:
    """The hooks of a step or of a workflow by name, with `onExit` as the hook `exit`."""
    listed = fields["hooks"].entries() if "hooks" in fields else {}
    if text(fields.get("onExit")):
        listed["exit"] = make_place(fields["onExit"], {"template": fields["onExit"]})
    return listed


class Library:
    """The templates of a workflow and of the WorkflowTemplates it refers to, read on first use."""

    def __init__(
        self, spec: Place, shelf: Shelf, context: CompileContext, *, is_lenient: bool = False
    ) -> None:
        """With `is_lenient`, a WorkflowTemplate that cannot be found is no problem."""
        self._places = {"": by_name(items(spec, "templates"))}
        self._shelf, self._context, self._is_lenient = shelf, context, is_lenient
        self._defaults = child(spec, "templateDefaults")
        self._read: dict[tuple[str, str], Template | None] = {}
        self.callees: dict[Template, list[Template]] = {}
        """The templates that `explore` has reached, each with those that it calls."""
        self.text = json.dumps(
            {k: v.value() for k, v in spec.entries().items() if k != "templates"}
        )
        """The JSON of the spec and of those templates, in which to look ahead."""
        self.needs_static_inputs = False
        """Whether an input may stand in a field that must be known at submission."""

    def own_templates(self) -> list[Template]:
        found = (self.named("", each.entries()["name"]) for each in self._places[""].values())
        return [each for each in found if each]

    def explore(self, roots: Iterable[Template]) -> None:
        """Read every template that can be reached from `roots`."""
        pending = list(roots)
        for template in pending:
            if template not in self.callees:
                steps = _steps_of(template)
                called = (each for step in steps for each in self.called_by(template.owner, step))
                self.callees[template] = list(dict.fromkeys(called))
                pending += self.callees[template]
        self.text += "".join(json.dumps(each.place.value()) for each in self.callees)
        self.needs_static_inputs = bool(_INPUT_IN_STATIC_FIELD.search(self.text))

    def called_by(self, owner: str, step: Place) -> list[Template]:
        """The templates of a step and of its hooks."""
        fields = set_fields(step)
        own = self.for_step(owner, step, fields)
        return [*filter(None, [own]), *self.of_hooks(owner, fields)]

    def within(self, owner: str, step: Place) -> set[Template]:
        """The templates that a step or its hooks may come to run, at any depth."""
        pending = self.called_by(owner, step)
        found = set(pending)
        for template in pending:
            more = [each for each in self.callees[template] if each not in found]
            pending += more
            found.update(more)
        return found

    def of_hooks(self, owner: str, fields: dict[str, Place]) -> list[Template]:
        found = (self.for_step(owner, hook, set_fields(hook)) for hook in hooks_in(fields).values())
        return [each for each in found if each]

    def named(self, owner: str, place: Place) -> Template | None:
        """The template of `owner` whose name is written at `place`."""
        name, places = place.text() or "", self._places[owner]
        if name not in places:
            place.problem(f"there is no template {quote(name)}", suggest(name, places, "templates"))
            return None
        if (owner, name) not in self._read:
            self._read[owner, name] = self._template(name, owner, places[name])
        return self._read[owner, name]

    def for_step(self, owner: str, step: Place, fields: dict[str, Place]) -> Template | None:
        """The template that a step or a hook calls, by `template`, `templateRef` or `inline`."""
        if len(fields.keys() & {"template", "templateRef", "inline"}) != 1:
            step.problem(
                "a step has one template", "Give it `template`, `templateRef` or `inline`."
            )
        elif "inline" in fields:
            key = owner, fields["inline"].path
            if key not in self._read:
                self._read[key] = self._template(key[1], owner, fields["inline"])
            return self._read[key]
        elif "template" in fields:
            return self.named(owner, fields["template"])
        elif (other := self._owner_in(fields["templateRef"])) is not None:
            return self.named(
                other, child(fields["templateRef"], "template") or make_place(step, "")
            )
        return None

    def _owner_in(self, reference: Place) -> str | None:
        """The `owner` of the templates that `reference` leads to, if they can be found."""
        if (spec := self._shelf.spec_of(reference, may_be_missing=self._is_lenient)) is None:
            return None
        kind, name = named_by(reference.tree)
        owner = name if kind == "WorkflowTemplate" else f"{name}@cluster"
        if owner not in self._places:
            self._places[owner] = by_name(items(spec, "templates"))
        return owner

    def _template(self, name: str, owner: str, place: Place) -> Template | None:
        problems = len(place.problems)
        written = read_fields(place, TEMPLATE, self._context, INERT_IN_TEMPLATE)
        bodies = [key for key in written if key in BODIES]
        if len(bodies) != 1:
            if len(place.problems) == problems:
                place.problem("a template has one body", f"Give it one of {', '.join(BODIES)}.")
            return None
        inapplicable = set(BODIES) - {*bodies}
        if bodies[0] in ("steps", "dag", "suspend"):
            inapplicable |= {*_LEAF_ONLY}
        if self._defaults:
            applicable = {
                k: v for k, v in self._defaults.entries().items() if k not in inapplicable
            }
            place = overlay(place, make_place(self._defaults, applicable))
        fields = read_fields(place, TEMPLATE, self._context, INERT_IN_TEMPLATE)
        for key in inapplicable & fields.keys():
            fix = (
                "Give it a `duration`." if bodies[0] == "suspend" else "Set it on a template in it."
            )
            fields[key].problem(f"{bodies[0]} cannot have `{key}`", fix)
        if (location := fields.get("archiveLocation")) and not is_complete(location):
            del fields["archiveLocation"]
            if read_fields(location, BUCKETS, self._context, ("archiveLogs",)):
                message = "as in Argo, an `archiveLocation` without a whole address has no effect"
                self._context.note(location, message)
        inputs, outputs = (self.declared(fields.get(key)) for key in ("inputs", "outputs"))
        # An artifact's place may read the parameters, wherever those are written.
        inputs = dict(sorted(inputs.items(), key=lambda entry: entry[0].startswith("artifacts.")))
        if bodies[0] == "http" and outputs:
            message = "an http template gives only outputs.result, and not what `outputs` lists"
            self._context.note(fields["outputs"], message)
            outputs = {}
        template = Template(name, owner, place, fields, bodies[0], inputs, outputs)
        for output in (*outputs, "result"):
            key = output.rpartition(".")[2]
            template.keys[output] = (
                f"{key}.{len(template.keys)}" if key in template.keys.values() else key
            )
        return template

    def declared(self, place: Place | None) -> dict[str, Place]:
        """The entries of `inputs`, `outputs` or `arguments`, by `<kind>.<name>`."""
        fields = read_fields(place, ("parameters", "artifacts"), self._context)
        return {
            f"{kind}.{name}": each
            for kind, listed in fields.items()
            for name, each in by_name(listed.items(), values=True).items()
        }


def _steps_of(template: Template) -> list[Place]:
    if template.body == "dag":
        return items(template.fields["dag"], "tasks")
    groups = items(template.fields.get("steps"))
    return [step for group in groups for step in (group.items() if group.is_list else [group])]
