"""Calls a pipeline's function, and writes down the tasks that it calls, in the native format.

Each parameter and each result is a `Future`. A pipeline that another one calls becomes a group. A
dynamic one becomes a group of two nodes: the step `plan`, which calls `sources.plan` with real
values, and `graph`, which runs the source that comes of that.

The source has a field `python`, with what the format has no words for: the Python line of each
field, the parameters whose default is None, the steps that plan, and the options that have no
effect.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from refloat.steps import decorators, pickles
from refloat.steps.changes import body_of, changes_in
from refloat.steps.decorators import OF_NODE, SETTINGS, WHEN_DEPLOYED, Definition, definition_of
from refloat.steps.errors import Mistake, calling_place, suggest, type_name
from refloat.steps.futures import NOT_THERE, Future, check_type_tests, refuse, tuple_length
from refloat.steps.ordering import Ordering
from refloat.steps.plain import NotPlain, artifact, is_path, is_plain, plain

_DEPTH = 15
_LITERAL_BYTES = 256 * 1024
_UNSAFE_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class Trace:
    """What the graphs of one source share."""

    def __init__(self, folder: str, scratch: str, main: str) -> None:
        """Lines are named relative to `folder`. `main` is the name by which `__main__` travels."""
        self._folder, self._scratch, self._main = folder, scratch, main
        self.params: dict[str, Any] = {}
        self.given: dict[str, Any] = {}
        """The parameters that the source needs a value for. An artifact's URI is a local path."""
        self.python: dict[str, Any] = {"lines": {}, "optional": [], "plans": []}
        self.labels: dict[str, Any] = {}
        self.previous: dict[str, Any] = {}
        self.of_main: set[str] = set()
        """The names in `__main__` that steps need."""
        self.names: set[str] = set()
        """The user's classes and functions that pickled constants name."""
        self._checked: set[object] = set()
        self.passed = 0
        """How many values have been passed into groups."""

    def note_line(self, path: str, place: tuple[str, int]) -> None:
        file = os.path.relpath(place[0], self._folder) if os.path.isfile(place[0]) else "notebook"
        self.python["lines"][path] = [file, place[1]]

    def check_changes_nothing(self, function: Callable[..., Any]) -> None:
        """Refuse a pipeline that changes a module's variable, which its steps would not see."""
        inner = inspect.unwrap(function)
        if inner in self._checked or not hasattr(inner, "__code__"):
            return
        self._checked.add(inner)
        variables = inner.__globals__ | dict.fromkeys(inner.__code__.co_varnames)
        for change in changes_in(body_of(inner), variables):
            message = f"the pipeline changes {change.name}, and its steps would not see that"
            place = inner.__code__.co_filename, change.line
            raise Mistake(message, "Pass the value to the task as an argument.", place)

    def call_of(self, definition: Definition) -> str:
        """The `module:name` by which a step finds a function."""
        function = definition.function
        for module in (definition.module, getattr(function, "__module__", "")):
            for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
                known = definition_of(value)
                if (known.function if known else value) is function and not re.match(
                    r"_+\d*$", name
                ):
                    self.of_main.update([name] if module == "__main__" else [])
                    return f"{self._main if module == '__main__' else module}:{name}"
        fix = "Define it at the top level of a module or in a cell, and pass it what it needs."
        raise Mistake(f"{definition.name} has no name by which a step could import it", fix)

    def constant(self, value: Any, what: str) -> dict[str, Any]:
        """A Path or a pickle as an artifact."""
        if is_path(value):
            if not value.exists():
                fix = "A Path is data that the step reads. Give any other location as a str."
                raise Mistake(f"{what} is the Path {value}, where there is nothing", fix)
            return artifact(os.path.abspath(value), {})
        try:
            found = pickles.constant(value, self._scratch)
        except pickles.Unpicklable as error:
            raise Mistake(f"{what} is {error}", "Make it inside the task.") from None
        names = [name.partition(":") for name in found["metadata"].get("names", ())]
        self.names.update(found["metadata"].get("names", ()))
        self.of_main.update(name for module, _, name in names if module == "__main__")
        return found

    def as_parameter(self, value: dict[str, Any]) -> str:
        """Add a parameter for a local file, and return the expression that reads it."""
        is_pickle = "python" in value["metadata"]
        place = os.path.relpath(value["uri"], self._scratch if is_pickle else self._folder)
        name = f"data-{hashlib.sha256(os.fsencode(place)).hexdigest()[:8]}"
        self.params[name], self.given[name] = {"type": "json" if is_pickle else "path"}, value
        self.python["optional"] = sorted({*self.python["optional"], name})  # For `refloat check`.
        return f"params['{name}']"

    def source(self, top: dict[str, Any]) -> str:
        of_run = {"labels": self.labels, "previous": self.previous}
        document = {"params": self.params, **top, "python": self.python}
        document |= {name: entries for name, entries in of_run.items() if entries}
        text = json.dumps(document, indent=1, ensure_ascii=False)
        return _UNSAFE_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class Graph:
    """The tasks of the top level, or of one group."""

    def __init__(self, trace: Trace, outer: Graph | None = None, path: str = "") -> None:
        self._trace, self._outer, self._path = trace, outer, path
        self._depth: int = outer._depth + 1 if outer else 0
        self.tasks: dict[str, dict[str, Any]] = {}
        self._counts: dict[str, int] = {}
        self._passed: dict[str, str] = {}
        """The group's parameters: for each expression of the graph around it, its name here."""
        self._after: list[str] = []
        """The nodes of the graph around it that its tasks come after."""
        self.ordering = Ordering()

    def add_call(self, definition: Definition, args: Any, kwargs: dict[str, Any]) -> Any:
        name, node = self._new_node(definition)
        if "search" not in definition.options:
            return self._fill(name, node, definition, args, kwargs, is_repeated=False)
        search = definition.options["search"]
        space = search.get("space") if isinstance(search, dict) else None
        for key in space if isinstance(space, dict) else ():
            if key in kwargs:
                raise Mistake(f"{key} is given, and is also in the search's space", "Remove one.")
            kwargs = {**kwargs, key: Future(f"item['{key}']", f"the trial's {key}", self)}
        self._fill(name, node, definition, args, kwargs, is_repeated=True)
        return Future(f"tasks['{name}'].outputs", f"the result of the search {name}", self, name)

    def add_map(self, definition: Definition, lists: Any, shared: dict[str, Any]) -> Any:
        name, node = self._new_node(definition)
        lists = [each if type(each) is Future else _as_list(each, definition) for each in lists]
        if len(lengths := {len(each) for each in lists if type(each) is list}) > 1:
            sizes = " and ".join(map(str, sorted(lengths)))
            fix = "They are zipped. Give what all the calls share by its keyword."
            raise Mistake(f"the lists of {definition.name}.map have {sizes} items", fix)
        node["for_each"] = {"zip": [self._list(each, f"an item for {name}") for each in lists]}
        items = [Future(f"item[{n}]", f"the item of {name}", self) for n in range(len(lists))]
        return self._fill(name, node, definition, items, shared, is_repeated=True)

    def add_approval(
        self,
        stem: str,
        message: Any,
        inputs: dict[str, Any],
        approvers: Any,
        timeout: Any,
        after: Any,
    ) -> Future:
        if type(message) not in (str, Future):
            fix = "Give a str, or the result of a task that writes it."
            raise Mistake(f"an approval's message is a {type_name(message)}", fix)
        place = calling_place()
        asked = {
            "message": self.value(message, "the approval's message"),
            "inputs": self._option(inputs, "inputs", place),
        }
        if approvers is not None:
            asked["approvers"] = self._option(approvers, "approvers", place)
        if _futures_in(inputs):
            fix = "Show it in the message, or ask in a dynamic pipeline."
            refuse(_futures_in(inputs)[0], "an approval's `inputs`", fix)
        limit = {} if timeout is None else {"timeout": self._option(timeout, "timeout", place)}
        name = self._add_gate(stem, {"approval": asked, **limit}, after)
        answer = Future(f"tasks['{name}'].outputs", f"the answer to {name}", self, name)
        answer._keys = [*inputs, "by"]
        return answer

    def add_sleep(self, stem: str, duration: Any, after: Any) -> None:
        self._add_gate(stem, {"sleep": self._option(duration, "duration", calling_place())}, after)

    def add_labels(self, labels: dict[str, Any]) -> None:
        if self._outer:
            fix = "Return the value, and label the run in the pipeline around this one."
            raise Mistake("only the pipeline that is run can call refloat.label", fix)
        for name, value in labels.items():
            self._trace.note_line(f"labels.{name}", place := calling_place())
            self._trace.labels[name] = self._label(value, name, place)

    def add_previous(self, labels: dict[str, Any]) -> Future:
        name, place = f"run-{len(self._trace.previous) + 1}", calling_place()
        self._trace.note_line(f"previous.{name}", place)
        wanted = {key: self._label(value, key, place) for key, value in labels.items()}
        self._trace.previous[name] = {"labels": wanted}
        found = Future(f"previous['{name}']", "the previous run", None)
        found._keys = ["run_id", "outputs"]
        return found

    def _label(self, value: Any, name: str, place: tuple[str, int]) -> Any:
        if type(value) not in (Future, str, bool, int, float):
            fix = "Give it text, a number, a bool, or the result of a task."
            raise Mistake(f"the label {name} is a {type_name(value)}", fix, place)
        return self.value(value, f"the label {name}")

    def _add_gate(self, stem: str, fields: dict[str, Any], after: Any) -> str:
        if not (type(stem) is str and re.fullmatch(r"[A-Za-z_]\w{0,99}", stem, re.ASCII)):
            raise Mistake(f"{stem!r} cannot name a node", "Use letters, digits and _.")
        name, node, _ = self._name_node(stem)
        node |= fields | {"after": self._nodes(after)}
        self.ordering.place(name, node)
        self.ordering.add_gate(name, node, waits_for_all=after is None)
        return name

    def _name_node(self, stem: str) -> tuple[str, dict[str, Any], str]:
        """Add an empty node, and return its name, itself and its path in the source."""
        count = self._counts[stem] = self._counts.get(stem, 0) + 1
        name = stem if count == 1 else f"{stem}-{count}"
        node = self.tasks[name] = {}
        path = f"{self._path}tasks.{name}"
        self._trace.note_line(path, calling_place())
        return name, node, path

    def _new_node(self, definition: Definition) -> tuple[str, dict[str, Any]]:
        name, node, path = self._name_node(re.sub(r"[^A-Za-z0-9_]", "_", definition.name)[:100])
        self.add_options(node, definition, (*SETTINGS, *OF_NODE), f"{path}.")
        self.ordering.place(name, node)
        for option in (each for each in WHEN_DEPLOYED if definition.options.get(each)):
            self._trace.note_line(
                unused := f"{definition.name}.{option}", definition.places[option]
            )
            self._trace.python.setdefault("unused", {})[unused] = option
        if "deadline" in definition.options:
            fix = "Move it to the pipeline that is run, or give its tasks a `timeout`."
            raise Mistake("only a whole run has a deadline", fix, definition.places["deadline"])
        return name, node

    def add_options(self, to: dict[str, Any], definition: Definition, names: Any, at: str) -> None:
        for name, value in definition.options.items():
            if name in names and value is not None:
                place = definition.places[name]
                self._trace.note_line(at + name, place)
                to[name] = (
                    self._nodes(value) if name == "after" else self._option(value, name, place)
                )

    def _fill(
        self,
        name: str,
        node: dict[str, Any],
        definition: Definition,
        args: Any,
        kwargs: dict[str, Any],
        *,
        is_repeated: bool,
    ) -> Any:
        """Give a node its body, and return what stands for its result."""
        arguments = _bind(definition, args, kwargs)
        length = 0 if is_repeated else tuple_length(definition.function)
        result = Future(
            f"tasks['{name}'].outputs.result", f"the result of {name}", self, name, length
        )
        if not definition.is_pipeline:
            node |= self.step(definition, arguments)
            if not is_repeated:
                node.pop("parallelism", None)  # It is meant for the task's `.map` or search.
            return result
        if self._depth >= _DEPTH:
            fix = "For a recursion, use @refloat.pipeline(dynamic=True), and end it with `if`."
            raise Mistake(f"pipelines call each other more than {_DEPTH} deep", fix)
        inner = Graph(self._trace, self, f"{self._path}tasks.{name}.")
        value = inner.trace(definition, args, kwargs)
        outputs = node["outputs"] = {}

        def export(future: Future) -> Future:
            key = "result" if future is value else f"result-{len(outputs) + 1}"
            outputs[key] = inner.value(future, "")
            return Future(
                f"tasks['{name}'].outputs['{key}']", future._label, self, name, future._length
            )

        if is_repeated or definition.options.get("dynamic"):
            # A search finds its objective among the outputs.
            named = value if "search" in node and type(value) is dict else {}
            for key, each in {**named, "result": value}.items():
                outputs[key] = inner.value(each, f"the result of {name}")
        else:
            result = _with_futures(value, export)
        node["tasks"] = inner.tasks
        node["params"] = {key: _reference(each) for each, key in inner._passed.items()}
        node["after"] = [*node.get("after", ()), *inner._after]
        self.ordering.add_group(name, node, inner.ordering, definition.options)
        return result

    def trace(self, definition: Definition, args: Any, kwargs: dict[str, Any]) -> Any:
        """Add the nodes of a pipeline to this graph, and return what stands for its result."""
        arguments = _bind(definition, args, kwargs)
        if definition.options.get("dynamic"):
            made = "tasks.plan.outputs.result"
            self.tasks["plan"] = self.step(definition, arguments)
            self.tasks["graph"] = {
                "pipeline_from": _reference(f"{made}.source"),
                "params": _reference(f"{made}.params"),
            }
            self._trace.python["plans"].append(f"{self._path}tasks.plan")
            self.ordering.add_dynamic(definition.function)
            return Future("tasks.graph.outputs.result", f"the result of {definition.name}", self)
        check_type_tests(definition.function, arguments)
        return self.call(definition.function, args, kwargs)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._trace.check_changes_nothing(function)
        token = decorators.graph.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            decorators.graph.reset(token)

    def step(self, definition: Definition, arguments: dict[str, Any]) -> dict[str, Any]:
        given = {
            name: self.value(each, f"the argument {name} of {definition.name}")
            for name, each in arguments.items()
        }
        return {"call": self._trace.call_of(definition), "with": given}

    def value(self, value: Any, what: str) -> Any:
        """A value as it is written in this graph. Futures may be inside its lists and dicts."""
        try:
            written = self._written(value, what)
        except NotPlain:
            written = self._constant(value, what)
        if NOT_THERE in (text := json.dumps(written)):
            fix = "Make the text inside a task."
            raise Mistake(f"{what} is text that shows a value which is not there yet", fix)
        is_large = len(text) > _LITERAL_BYTES and "${{" not in text
        return self._constant(value, what) if is_large else written

    def _written(self, value: Any, what: str) -> Any:
        """Raises NotPlain if the value is better pickled as a whole."""
        if type(value) is Future:
            return _reference(self._expression(value))
        if is_path(value):
            return self._constant(value, what)
        if _futures_in(value, with_paths=True):
            if type(value) is dict and is_plain(dict.fromkeys(value)):
                return {key: self.value(each, what) for key, each in value.items()}
            if type(value) in (list, tuple) and (type(value) is list or _futures_in(value)):
                return [self.value(each, what) for each in value]
        return _escaped(plain(value))

    def _list(self, items: Any, what: str) -> Any:
        """Each item stands alone, so that a change to one leaves the others' results."""
        if type(items) is Future:
            return self.value(items, what)
        return [self.value(each, what) for each in items]

    def _constant(self, value: Any, what: str) -> Any:
        found = self._trace.constant(value, what)
        return _reference(self._trace.as_parameter(found)) if found["uri"] else _escaped(found)

    def _expression(self, future: Future) -> str:
        if future._graph in (self, None):
            return future._expression
        if self._outer is None:
            refuse(future, "a pipeline other than its own", "Return it from that pipeline.")
        # It is passed in as a parameter, because a task here may have the name of the outer one.
        if (outer := self._outer._expression(future)) not in self._passed:
            self._trace.passed += 1
            self._passed[outer] = f"given-{self._trace.passed}"
        return f"params['{self._passed[outer]}']"

    def _nodes(self, value: Any) -> list[str]:
        """The names of this graph's nodes that `after` means."""
        futures = _futures_in(value)
        if (value is not None and not futures and value != []) or not all(f._node for f in futures):
            raise Mistake("`after` takes the results of tasks", "Write .options(after=[result]).")
        for future in (each for each in futures if each._graph is not self):
            self._expression(future)  # This refuses one of another pipeline.
            assert self._outer is not None
            self._after += self._outer._nodes(future)
        return [future._node for future in futures if future._graph is self]

    def _option(self, value: Any, name: str, place: tuple[str, int]) -> Any:
        def other(part: Any) -> Any:
            if type(part) is Future:
                return _reference(self._expression(part))
            if isinstance(part, timedelta):
                return part.total_seconds()
            if isinstance(part, os.PathLike):
                return os.fspath(part)
            if isinstance(part, tuple | range):
                return plain(list(part), other)
            if hasattr(part, "tolist"):
                return plain(part.tolist(), other)
            fix = "Options hold only text, numbers, lists and dicts."
            raise Mistake(f"the option {name} holds a {type_name(part)}", fix, place)

        return plain(value, other)


def _bind(definition: Definition, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Each argument by the name of its parameter. Raises Mistake if they do not fit."""
    signature = inspect.signature(definition.function)
    kinds = {each.kind: name for name, each in signature.parameters.items()}
    keywords = kinds.get(inspect.Parameter.VAR_KEYWORD)
    for name in kwargs.keys() - signature.parameters.keys() if keywords is None else ():
        fix = suggest(name, signature.parameters, "parameters")
        raise Mistake(f"{definition.name} has no parameter {name!r}", fix)
    try:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        names = ", ".join(signature.parameters) or "nothing"
        raise Mistake(f"{definition.name}: {error}", f"It takes {names}.") from None
    if (rest := kinds.get(inspect.Parameter.VAR_POSITIONAL)) in arguments:
        arguments[rest] = list(arguments[rest])
    extra = arguments.pop(keywords, {}) if keywords else {}
    for name in extra.keys() & signature.parameters.keys():
        fix = "Rename one of them."
        raise Mistake(
            f"{definition.name} is given {name} by name, and also takes it by position", fix
        )
    return arguments | dict(extra)


def _as_list(items: Any, definition: Definition) -> list[Any]:
    if isinstance(items, str | bytes | dict | set | frozenset) or not hasattr(items, "__iter__"):
        fix = "Give what all the calls share by its keyword, and anything else as a list."
        raise Mistake(f"{definition.name}.map is given a {type_name(items)} to loop over", fix)
    return list(items)


def _futures_in(value: Any, *, with_paths: bool = False, depth: int = 0) -> list[Any]:
    if type(value) is Future or (with_paths and is_path(value)):
        return [value]
    parts = (
        value.values() if type(value) is dict else value if isinstance(value, list | tuple) else ()
    )
    inside = (_futures_in(each, with_paths=with_paths, depth=depth + 1) for each in parts)
    return [found for each in inside for found in each] if depth < 20 else []


def _with_futures(value: Any, change: Callable[[Future], Future]) -> Any:
    if type(value) is Future:
        return change(value)
    if not _futures_in(value):
        return value
    if type(value) is dict:
        return {key: _with_futures(each, change) for key, each in value.items()}
    items = [_with_futures(each, change) for each in value]
    return getattr(type(value), "_make", type(value))(items)


def _reference(expression: str) -> str:
    return "${{ " + expression + " }}"


def _escaped(value: Any) -> Any:
    """Keep the user's text from being read as an expression."""
    if type(value) is dict:
        return {key: _escaped(each) for key, each in value.items()}
    if type(value) is list:
        return [_escaped(each) for each in value]
    return value.replace("${{", "${{ '${{' }}") if type(value) is str else value
