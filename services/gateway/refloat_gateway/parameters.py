"""Describes a pipeline's parameters as the fields of a form. It does no I/O.

JavaScript cannot hold every value: it rounds large integers, and does not tell 1.0 from 1. So each
value is turned into text here, and the text of an edited field goes to the compiler as it was
typed.
"""

import json
from collections.abc import Mapping

from refloat.common.model import Json, Model
from refloat.common.values import to_text
from refloat.protocol.internal import Compilation


class ParameterField(Model):
    name: str
    type: str
    required: bool
    text: str | None
    """The parameter's value if the field is not edited, or None if it then has no value."""
    description: str
    choices: list[str]


def parameter_fields(
    compiled: Compilation, stored: Mapping[str, Json], rejected: Mapping[str, Json]
) -> list[ParameterField]:
    """A field for each parameter, in the order of the source.

    `stored` are the values of a run that has started. `rejected` are the values that a rejected run
    was given. Any of those that the compiler could not read is shown as it was typed.
    """
    values, fields = {**compiled.params, **stored}, []
    for name, declared in compiled.declared.items():
        text = _editable(values[name], declared.type) if name in values else None
        if text is None and rejected.get(name) is not None:
            text = to_text(rejected[name])
        fields.append(
            ParameterField(
                name=name,
                type=declared.type,
                required=declared.required,
                text=text,
                description=declared.description,
                choices=[_editable(each, declared.type) for each in declared.choices],
            )
        )
    return fields


def _editable(value: Json, kind: str) -> str:
    """Text that the compiler reads back as `value`."""
    if kind == "path" and isinstance(value, dict):
        return str(value.get("source") or value.get("uri") or "")
    # Without its quotes, the text "1" of a `json` parameter would come back as a number.
    return json.dumps(value, ensure_ascii=False) if kind == "json" else to_text(value)
