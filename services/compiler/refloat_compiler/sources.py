"""Compiles the files of one run: the main source, and the pipelines that its tasks name.

Each file goes to the front end of its own format, so a native pipeline can call one in any other
format. All of them add their graphs to the same `CompileContext`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.config.task_settings import read_pool
from refloat.documents import yaml_tree
from refloat.documents.fields import Place, Problems
from refloat.plan.identity import digest
from refloat.plan.model import Plan, Resource, Task
from refloat.plan.nesting import every_node
from refloat.plan.terms import ABSENT
from refloat.protocol.bundles import pack, path_from_main, stored_path
from refloat_compiler.formats import detect_format
from refloat_compiler.frontends.common.context import CompileContext, Inherited, Interface, Source
from refloat_compiler.frontends.common.params import bind

_MAX_NESTING: Final = 16


class Sources:
    def __init__(
        self, context: CompileContext, texts: Mapping[str, str], problems: Problems
    ) -> None:
        self._context, self._texts, self._problems = context, texts, problems
        self._interfaces: dict[str, Interface] = {}
        self._being_read: list[str] = []
        self.unused = set(texts)

    def read(
        self,
        text: str,
        graph: str,
        path: str | None,
        declare: Callable[[Interface], dict[str, Json]],
        inherited: Inherited,
    ) -> Interface:
        """Parse one file and compile it, under the graph name `graph`."""
        trees, faults = yaml_tree.parse(text)
        self._problems.extend(fault.model_copy(update={"file": path}) for fault in faults)
        documents = [Place(tree, "", tree.line, self._problems, path) for tree in trees]
        source = Source(
            context=self._context,
            graph=graph,
            path=path,
            is_json=yaml_tree.is_json(text),
            declare=declare,
            include=partial(self._include, path),
            inherited=inherited,
        )
        before = set(self._context.graphs)
        interface = detect_format(documents).compile(documents, source)
        if not interface.inherits and (pool := inherited.settings.get("pool")):
            self._give_pool(pool, self._context.graphs.keys() - before)
        return interface

    def _give_pool(self, place: Place, names: set[str]) -> None:
        """The caller's pool holds for each task, even in a format that inherits nothing else."""
        pools = read_pool(place, Place.read, self._context.environment.pool_sizes)
        for node in every_node(Plan(name="", graphs={n: self._context.graphs[n] for n in names})):
            if isinstance(node.body, Task | Resource):
                node.pools = node.pools + pools

    def _include(
        self,
        caller: str | None,
        place: Place,
        name: str,
        given: Mapping[str, Json],
        inherited: Inherited,
    ) -> Interface | None:
        """Compile the pipeline that a task in the file `caller` names. See `Source.include`."""
        path = path_from_main(caller, name)
        if path not in self._texts and stored_path(name) in self._texts:
            path = stored_path(name)
        self.unused.discard(path)
        if path not in self._texts:
            fix = "Its path is relative to this file. An event carries it in `pipelines`."
            place.problem(f"there is no pipeline {quote(name)}", fix)
            return None
        # Some fields need their values at submission, so a file gets a separate graph for each set
        # of known arguments and inherited settings. A recursive call could produce new values
        # without end, so it gets one shared graph in which no value is known.
        recursive = path in self._being_read
        known = {name: value for name, value in given.items() if value is not ABSENT}
        settings = {name: each.value(lambda s: s.text) for name, each in inherited.settings.items()}
        variant = [known, sorted(given), settings, pack(inherited.files)[0]]
        graph = f"{path}#{'' if recursive else digest(variant)[:8]}"

        def declare(interface: Interface) -> dict[str, Json]:
            self._interfaces[graph] = interface
            bindable = {
                n: param for n, param in interface.params.items() if n in known or n not in given
            }
            # These problems are dropped, because the calling task reports bad arguments itself.
            return {} if recursive else bind(bindable, known, Problems())

        if graph not in self._interfaces:
            if len(self._being_read) >= _MAX_NESTING:
                place.problem(
                    f"pipelines name each other more than {_MAX_NESTING} deep", "Flatten them."
                )
                return None
            self._being_read.append(path)
            try:
                self.read(self._texts[path], graph, path, declare, inherited)
            except yaml_tree.Unreadable as error:
                error.problem.file = error.problem.file or path
                raise
            self._being_read.pop()
        return self._interfaces[graph]
