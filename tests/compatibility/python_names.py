"""Prints the public names of whichever `refloat` this Python has, as JSON."""

import inspect
import json
import typing

import pydantic

import refloat


def arguments(function):
    """For each argument, its position if it has one, and whether it is required."""
    found = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind == each.VAR_KEYWORD:
            for options in typing.get_args(each.annotation):  # It is `Unpack[a TypedDict]`.
                for name in options.__annotations__:
                    found[name] = {"position": None, "required": name in options.__required_keys__}
        elif each.kind != each.VAR_POSITIONAL:
            found[each.name] = {
                "position": None if each.kind == each.KEYWORD_ONLY else position,
                "required": each.default is each.empty,
            }
    return found


def describe(kind, classes):
    """A model's fields are those of its schema, which leaves out the internal ones."""
    is_model = issubclass(kind, pydantic.BaseModel)
    own = [base for base in kind.__mro__ if base.__module__.startswith("refloat")]
    special = ("__enter__", "__aenter__", *(() if is_model else ("__init__",)))
    members = {
        name: getattr(kind, name)
        for base in own
        for name in vars(base)
        if name in special or not name.startswith(("_", "model_"))
    }
    methods = {name: member for name, member in members.items() if inspect.isfunction(member)}
    attributes = list(members)
    if kind is refloat.Refused:
        attributes += vars(kind("invalid", "a message"))
    return {
        "bases": [name for name, other in classes.items() if issubclass(kind, other)],
        "attributes": attributes,
        "methods": {name: arguments(method) for name, method in methods.items()},
        "awaited": [
            name
            for name, method in methods.items()
            if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
        ],
        "schema": kind.model_json_schema(mode="serialization") if is_model else {},
    }


if __name__ == "__main__":
    names = {name: getattr(refloat, name) for name in refloat.__all__}
    classes = {name: each for name, each in names.items() if inspect.isclass(each)}
    described = {name: describe(kind, classes) for name, kind in classes.items()}
    print(json.dumps({"names": list(names), "classes": described}))
