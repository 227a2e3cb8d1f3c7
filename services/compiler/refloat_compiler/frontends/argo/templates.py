"""Finds the templates of a file, applies `templateDefaults`, and lists their inputs and outputs."""

import json
import re
from dataclasses import dataclass, field
from typing import Final

from refloat.common.problems import quote, suggest
from refloat.documents.fields import Place
from refloat_compiler.frontends.argo.fields import BODIES, TEMPLATE, by_name, read_fields
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, items, make_place, overlay, text

_LEAF_ONLY: Final = ("timeout", "activeDeadlineSeconds")
_INPUT_IN_STATIC_FIELD: Final = re.compile(
    r'"(limit|retryPolicy|duration|factor|cap|maxDuration|timeout|activeDeadlineSeconds|parallelism'
    r'|action|successCondition|failureCondition|key|path)": "[^"]{0,200}inputs\W'
    r'|"(manifest|podSpecPatch)": "\{\{'
)
"""Matches the JSON of a spec in which a field that must be static may read an input."""


@dataclass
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


class Library:
    """The templates of a workflow and of the WorkflowTemplates in its file, read on first use."""

    def __init__(
        self, specs: dict[str, Place], defaults: Place | None, context: CompileContext
    ) -> None:
        self._places = {owner: by_name(items(spec, "templates")) for owner, spec in specs.items()}
        self._defaults, self._context = defaults, context
        self._read: dict[tuple[str, str], Template | None] = {}
        self.needs_static_inputs = any(
            _INPUT_IN_STATIC_FIELD.search(json.dumps(spec.value())) for spec in specs.values()
        )
        """Whether an input may stand in a field that must be known at submission."""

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
            return self._template(f"{fields['inline'].path}", owner, fields["inline"])
        elif "template" in fields:
            return self.named(owner, fields["template"])
        elif (other := self.owner_in(fields["templateRef"])) is not None:
            return self.named(
                other, child(fields["templateRef"], "template") or make_place(step, "")
            )
        return None

    def owner_in(self, reference: Place) -> str | None:
        """The name of the WorkflowTemplate that `reference` names, if that is in the file."""
        reference.fields(("name", "template", "clusterScope"))
        if (name := text(reference, "name")) and name in self._places:
            return name
        fix = "Put it in the same file, after a line with ---."
        reference.problem(f"the WorkflowTemplate {quote(name)} is not in this file", fix)
        return None

    def _template(self, name: str, owner: str, place: Place) -> Template | None:
        problems = len(place.problems)
        bodies = [key for key in read_fields(place, TEMPLATE, self._context) if key in BODIES]
        if len(bodies) != 1:
            if len(place.problems) == problems:
                place.problem("a template has one body", f"Give it one of {', '.join(BODIES)}.")
            return None
        inapplicable = set(BODIES) - {*bodies}
        if bodies[0] in ("steps", "dag"):
            inapplicable |= {*_LEAF_ONLY}
        if self._defaults:
            applicable = {
                k: v for k, v in self._defaults.entries().items() if k not in inapplicable
            }
            place = overlay(place, make_place(self._defaults, applicable))
        fields = read_fields(place, TEMPLATE, self._context)
        for key in inapplicable & fields.keys():
            fields[key].problem(f"{bodies[0]} cannot have `{key}`", "Set it on a template in it.")
        inputs, outputs = (self.declared(fields.get(key)) for key in ("inputs", "outputs"))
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
