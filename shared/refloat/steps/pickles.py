"""Writes and reads the values that are pickled. `values.py` describes their metadata."""

from __future__ import annotations

import binascii
import io
import json
import os
import pickle
import sys
from contextlib import suppress

from refloat.steps.errors import is_users, type_name
from refloat.steps.plain import NotPlain, artifact, is_path, keep, plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

_FILE = "result.pickle"
_INLINE_BYTES = 64 * 1024
_OUTLINE_BYTES = 4096
_OUTLINED_PARTS = 100
_WORDS = 200


class Unpicklable(Exception):
    """Its text completes a sentence such as "fit returned"."""


def carried_path(name: str) -> Any:
    """Stands in a pickle for a Path whose files lie beside the pickle. `_Reader` replaces it."""
    raise pickle.UnpicklingError("this value holds files, so only `client.load` can read it")


class _Writer(pickle.Pickler):
    def __init__(self, stream: IO[bytes], carry: Callable[[Any], str | None]) -> None:
        super().__init__(stream, protocol=5)
        self._carry = carry
        self.names: set[str] = set()
        """The user's own classes and functions that the pickle names, as `module:name`."""

    def reducer_override(self, value: Any) -> Any:
        if is_path(value) and (name := self._carry(value)):
            return carried_path, (name,)
        # Any object may be pickled by its name, as a cached function is.
        if callable(value) and isinstance(name := getattr(value, "__qualname__", None), str):
            module = getattr(value, "__module__", None) or ""
            file = getattr(sys.modules.get(module), "__file__", None)
            if module == "__main__" or (file and is_users(file)):
                self.names.add(f"{module}:{name.partition('.')[0]}")
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], modules: dict[str, str], folder: str) -> None:
        super().__init__(stream)
        self._modules, self._folder = modules, folder

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, carried_path.__name__):
            from pathlib import Path

            return Path(self._folder).joinpath
        return super().find_class(self._modules.get(module, module), name)


def dump(value: Any, stream: IO[bytes], carry: Callable[[Any], str | None]) -> set[str]:
    """Pickle a value, and return the names of the user's code in it. Raises Unpicklable."""
    writer = _Writer(stream, carry)
    try:
        writer.dump(value)
    except OSError:
        raise
    except Exception as error:  # An object's own `__reduce__` may raise anything.
        raise Unpicklable(f"a {type_name(value)}, which cannot be pickled: {error}") from None
    return writer.names


def write(value: Any, folder: str, code: str) -> dict[str, Any]:
    """Pickle a step's result into `folder`, and return the artifact, with its path as its URI."""
    whole, carried = os.path.join(folder, "result"), 0
    os.makedirs(whole)

    def carry(path: Any) -> str | None:
        """Keep the files of a path that would be gone when the step has ended."""
        import tempfile

        nonlocal carried
        place, attempt = os.path.abspath(path), os.path.dirname(os.path.dirname(folder))
        temporary = tuple(os.path.join(each, "") for each in (attempt, tempfile.gettempdir()))
        if not (place.startswith(temporary) and os.path.exists(place)):
            return None
        carried += 1
        return os.path.relpath(keep(path, os.path.join(whole, str(carried))), whole)

    with open(file := os.path.join(whole, _FILE), "wb") as stream:
        names = dump(value, stream, carry)
    return artifact(
        whole if carried else file, _describe(value) | ({"code": code} if names else {})
    )


def constant(value: Any, folder: str) -> dict[str, Any]:
    """Pickle a constant of a pipeline. Only a large one gets a file, which is in `folder`."""
    import hashlib

    names = dump(value, stream := io.BytesIO(), lambda _: None)
    data, metadata = stream.getvalue(), _describe(value)
    if names:
        metadata["names"] = sorted(names)
    if len(data) <= _INLINE_BYTES:
        return artifact(None, metadata | {"words": words_in(data), "data": to_text(data)})
    file = os.path.join(folder, hashlib.sha256(data).hexdigest()[:12], _FILE)
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with open(file, "wb") as written:
        written.write(data)
    return artifact(file, metadata)


def words_in(data: bytes) -> list[str]:
    """The first short strings in a pickle."""
    import pickletools

    texts = (each for _, each, _ in pickletools.genops(data) if isinstance(each, str))
    return [*dict.fromkeys(each for each in texts if len(each) < 500 and each.isprintable())][
        :_WORDS
    ]


def to_text(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def restore(text: str, module: str, *_needs: object) -> Any:
    """Unpickle a notebook's variable in the `module` that was made from the notebook.

    `_needs` are the code and the files that the pickle names, so that the step is seen to reach
    them.
    """
    return _Reader(io.BytesIO(binascii.a2b_base64(text)), {"__main__": module}, "").load()


def read(value: dict[str, Any], modules: dict[str, str], locate: Callable[[Any], str]) -> Any:
    metadata = value["metadata"]
    if "data" in metadata:
        whole = _Reader(io.BytesIO(binascii.a2b_base64(metadata["data"])), modules, "").load()
    else:
        path = locate(value)
        with open(os.path.join(path, _FILE) if os.path.isdir(path) else path, "rb") as stream:
            whole = _Reader(stream, modules, path).load()
    for how, key in metadata.get("select", ()):
        if how == "nth":
            whole = list(whole)[key]
        elif how == "attribute" and not (type(whole) is dict and key in whole):
            whole = getattr(whole, key)
        else:
            whole = whole[key]
    return whole


def _describe(value: Any) -> dict[str, Any]:
    metadata = {"python": type_name(value), "outline": _outline(value, [_OUTLINE_BYTES])}
    if hasattr(type(value), "__float__") and not hasattr(type(value), "__len__"):
        metadata["text"] = str(value)[:40] if type(value) is not int else "a large number"
    return metadata


def _outline(value: Any, room: list[int], depth: int = 0) -> dict[str, Any]:
    """What can be known of a value without unpickling it. `room` has the bytes that are left."""
    outline: dict[str, Any] = {}
    room[0] -= 30
    try:
        # A set has no length here, because each process would list its items in another order.
        if not isinstance(value, set | frozenset | str | bytes):
            outline["length"] = len(value)
    except Exception:  # An array with no dimensions has `__len__`, and raises.
        pass
    kind = type(value)
    if hasattr(kind, "__float__") and "length" not in outline and "bool" not in kind.__name__:
        with suppress(Exception):  # A complex number has `__float__`, and raises.
            outline["number"] = repr(float(value))
    if depth and outline.get("length", 0) <= _OUTLINED_PARTS:
        try:
            if (size := len(json.dumps(copy := plain(value)))) <= room[0]:
                room[0] -= size
                return {"value": copy}
        except NotPlain:
            pass
    for how, parts in _parts(value).items() if depth < 4 else ():
        for key, part in parts:
            room[0] -= len(key)
            if room[0] > 0:
                outline.setdefault(how, {})[key] = _outline(part, room, depth + 1)
    return outline


def _parts(value: Any) -> dict[str, list[tuple[str, Any]]]:
    """The first parts of the containers whose items and attributes are plain data."""
    from itertools import islice

    found = {}
    fields = getattr(type(value), "__dataclass_fields__", ())
    if type(value) is dict:
        pairs = islice(value.items(), _OUTLINED_PARTS)
        found["item"] = [(json.dumps(k), v) for k, v in pairs if type(k) in (str, int)]
    elif type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        found["nth"] = [(str(n), item) for n, item in enumerate(value[:_OUTLINED_PARTS])]
        fields = getattr(value, "_fields", ())
    if fields:
        found["attribute"] = [(n, getattr(value, n)) for n in fields if hasattr(value, n)]
    return found
