"""Finds what a JSON schema has lost since a release."""

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


class Comparison:
    """Compares parts of two documents, in which `$ref` is resolved."""

    def __init__(self, old_document, new_document):
        self._old, self._new = old_document, new_document

    def of_input(self, old, new, where):
        """Users write these, so the new schema must accept all that the old one did."""
        return list(self._losses(old, new, where, True, ()))

    def of_output(self, old, new, where):
        """Users read these, so a field may be added, and is never lost or given another type."""
        return list(self._losses(old, new, where, False, ()))

    def _losses(self, old, new, where, is_input, above):
        if (id(old), id(new)) in above:  # The schema is recursive.
            return
        above = (*above, (id(old), id(new)))
        before, now = _choices(old, self._old), _choices(new, self._new)
        if not is_input:
            for kind in sorted({kind for kind, _ in now} - {kind for kind, _ in before}):
                yield f"{where} may now be {kind}"
        for kind, schema in before:
            fits = (kind, "number") if is_input and kind == "integer" else (kind,)
            candidates = [candidate for other, candidate in now if other in fits]
            yield from min(
                (
                    list(self._parts(schema, candidate, where, is_input, above))
                    for candidate in candidates
                ),
                key=len,
                default=[f"{where} can no longer be {kind}"],
            )

    def _parts(self, old, new, where, is_input, above):
        if (allowed := _values(new)) is not None:
            for value in _values(old) or ["any value"]:
                if value not in allowed:
                    yield f"{where} can no longer be {value!r}"
        was_required, required = set(old.get("required", ())), set(new.get("required", ()))
        if is_input:
            yield from (f"{where}.{name} is now required" for name in required - was_required)
        for group in ("properties", "patternProperties"):
            for name, field in old.get(group, {}).items():
                if name not in new.get(group, {}):
                    yield f"{where}.{name} is gone"
                    continue
                if not is_input and name in was_required - required:
                    yield f"{where}.{name} may now be missing"
                yield from self._losses(field, new[group][name], f"{where}.{name}", is_input, above)
        for key in ("items", "additionalProperties"):
            if isinstance(old.get(key), dict):
                yield from self._losses(old[key], new.get(key, True), f"{where}.*", is_input, above)


def _choices(schema, document):
    """Each type that a schema allows, with the part of it that applies to that type."""
    if isinstance(schema, bool):
        return [(kind, {}) for kind in TYPES if schema]
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return _choices(target, document)
    if "type" not in schema and (branches := schema.get("anyOf") or schema.get("oneOf")):
        return [choice for branch in branches for choice in _choices(branch, document)]
    kinds = schema.get("type", TYPES)
    return [(kind, schema) for kind in ([kinds] if isinstance(kinds, str) else kinds)]


def _values(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum")
