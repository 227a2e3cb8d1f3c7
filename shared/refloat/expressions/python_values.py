"""Selects from a Python step's result, and loops over it, although it may be a pickle.

No service unpickles anything. If the pickle's outline has the part that is wanted, that is the
answer. Otherwise the answer is the same artifact, with a note of what its reader must select.
refloat/steps/values.py describes the metadata.
"""

import json

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import is_artifact
from refloat.expressions import budget


def is_pickle(value: Json) -> bool:
    return is_artifact(value) and "python" in value["metadata"]


def get_item(value: Json, key: Json) -> Json:
    """Python's `value[key]`."""
    if is_pickle(value):
        outline = value["metadata"].get("outline", {})
        if "nth" in outline and type(key) is int:
            return _selected(value, "nth", _index(key, outline["length"]))
        return _selected(value, "item", key)
    if isinstance(value, list | str) and type(key) is int:
        return value[_index(key, len(value))]
    return _entry(value, key)


def get_attribute(value: Json, name: Json) -> Json:
    """Python's `value.name`. The entries of a plain dict count as its attributes."""
    if not is_pickle(value):
        return _entry(value, name)
    is_entry = json.dumps(name) in value["metadata"].get("outline", {}).get("item", ())
    return _selected(value, "item" if is_entry else "attribute", name)


def zipped(*lists: Json) -> list[Json]:
    """One list for each position, with the item that each of `lists` has there."""
    columns = [_items(each) for each in lists]
    if len(lengths := sorted({len(each) for each in columns})) > 1:
        sizes = " and ".join(map(str, lengths))
        raise Invalid(f"the lists have {sizes} items", "They are zipped, so make them as long.")
    return [list(row) for row in zip(*columns, strict=True)]


def _items(value: Json) -> list[Json]:
    if isinstance(value, list):
        return value
    length = value["metadata"].get("outline", {}).get("length") if is_pickle(value) else None
    if length is None:
        what = f"a pickled {value['metadata']['python']}" if is_pickle(value) else quote(value)
        raise Invalid(f"a loop needs a list, and got {what}", "Have a task return the list itself.")
    if length > limits.LOOP_ITEMS:
        raise Invalid(f"a loop may have {limits.LOOP_ITEMS:,} items", "Give each item more to do.")
    budget.spend(length * 5)
    return [_selected(value, "nth", index) for index in range(length)]


def _index(key: int, length: int) -> int:
    if not -length <= key < length:
        raise Invalid(f"there is no item {key} among {length}", "Check what the task returns.")
    return key % length


def _entry(value: Json, key: Json) -> Json:
    if isinstance(value, dict) and not is_artifact(value):
        if isinstance(key, str) and key in value:
            return value[key]
        raise Invalid(f"the dict has no key {key!r}", suggest(str(key), value, "keys"))
    what = "a path" if is_artifact(value) else quote(value)
    raise Invalid(f"{key!r} cannot be selected from {what}", "Do that inside the task.")


def _selected(value: Json, how: str, key: Json) -> Json:
    metadata = value["metadata"]
    label = json.dumps(key) if how == "item" else str(key)
    part = metadata.get("outline", {}).get(how, {}).get(label, {})
    # The executor masks secrets in metadata, and a step must not compute with the mask.
    if "value" in part and "***" not in json.dumps(part["value"]):
        return part["value"]
    kept = {name: each for name, each in metadata.items() if name != "text"}
    if not (select := metadata.get("select", [])):
        kept["python"] = f"part of {metadata['python']}"
    outline = {name: each for name, each in part.items() if name != "value"}
    return value | {"metadata": kept | {"select": [*select, [how, key]], "outline": outline}}
