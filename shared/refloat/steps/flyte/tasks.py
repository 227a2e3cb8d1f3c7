"""Describes a task with its node's overrides, or refuses one that needs a Flyte server."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Iterator
from typing import Any

from flytekit import ContainerTask, PythonFunctionTask
from flytekit.configuration import SerializationSettings
from flytekit.core.python_auto_container import PythonAutoContainerTask, default_task_resolver

from refloat.steps.errors import Mistake
from refloat.steps.flyte import kinds, quantities
from refloat.steps.flyte.containers import describe_container, image_config
from refloat.steps.flyte.places import Place, place_of

_IN_ONE_CONTAINER = ("python-task", "nb-python-task", "raw-container")
_REFUSED = {
    "Eager": (
        "is @eager, which sends its tasks to a Flyte server",
        "Write it as @dynamic, or as a @workflow.",
    ),
    "Reference": (
        "is a reference to what a Flyte server has registered",
        "Import the task or the launch plan itself.",
    ),
    "RemoteEntity": ("was fetched from a Flyte server", "Import it from its own module."),
    "ConnectorExecutorMixin": (
        "is a connector's task, which needs Flyte's connector service",
        "Call that system's own client in a @task.",
    ),
    "AgentExecutorMixin": (
        "is an agent's task, which needs Flyte's connector service",
        "Call that system's own client in a @task.",
    ),
    "MapPythonTask": ("is a map task of the old kind", "Use flytekit.map_task."),
}
"""By a part of the name of one of the entity's classes."""


def short_name(entity: Any) -> str:
    return str(entity.name).rpartition(".")[2]


def is_dynamic(task: Any) -> bool:
    mode = getattr(task, "execution_mode", None)
    return mode is PythonFunctionTask.ExecutionBehavior.DYNAMIC


def check_can_run(entity: Any, place: Place) -> None:
    classes = [each.__name__ for each in type(entity).__mro__ if "flyte" in each.__module__]
    for part, (what, fix) in _REFUSED.items():
        if any(part in each for each in classes):
            raise Mistake(f"{short_name(entity)} {what}", fix, place)


def is_supported(entity: Any) -> bool:
    return isinstance(entity, PythonAutoContainerTask | ContainerTask)


def describe_task(
    task: Any, node: Any, metadata: Any, note: Callable[[str], None]
) -> dict[str, Any]:
    """`metadata` is that of the node, or for a map task that of each item."""
    if not is_supported(task):
        what = f"{short_name(task)} is a {type(task).__name__}, which only Flyte's plug-ins can run"
        raise Mistake(what, "Do its work in a @task.", place_of(node))
    own = task.metadata
    described = describe_container(task, node, note) | {
        "name": short_name(task),
        "outputs": {name: kinds.describe(v.type) for name, v in task.interface.outputs.items()},
        "retries": metadata.retries.retries if metadata.retries else own.retries,
        "timeout": metadata.timeout.total_seconds() or None if metadata.timeout else None,
        "secrets": [_secret(each, task) for each in getattr(task.security_context, "secrets", ())],
        "has_deck": bool(task.enable_deck),
    }
    if task.task_type not in _IN_ONE_CONTAINER:
        described |= {"plugin": task.task_type, "plugin_config": _plugin_config(task)}
    if own.cache if metadata.cacheable is None else metadata.cacheable:
        version = metadata.cache_version or own.cache_version
        described["cache"] = {"version": version, "ignored": list(own.cache_ignore_input_vars)}
        if own.cache_serialize or metadata.cache_serializable:
            note("`cache_serialize` has no effect: equal tasks that start together each run")
    if isinstance(task, ContainerTask):
        return described | {"container": _raw_container(task)}
    resolver = task.task_resolver
    arguments = resolver.loader_args(_settings(), task)
    holder = (arguments[1], arguments[3]) if resolver is default_task_resolver else None
    module, name = holder or resolver.location.rsplit(".", 1)
    return described | {
        "call": f"{module}:{name}",
        "resolver": [resolver.location, *arguments],
        "dynamic": is_dynamic(task),
    }


def quantities_of(task: Any, node: Any) -> Iterator[quantities.Quantity]:
    """Without a `node`, those of a task that a dynamic workflow may call."""
    name, place = short_name(task), place_of(task)
    views = [(describe_container(task, None, lambda _: None), place)]
    views += [(describe_container(task, node, lambda _: None), place_of(node))] if node else []
    first = {
        each[:3]: each for v, at in views[::-1] for each in quantities.in_settings(v, name, at)
    }
    yield from first.values()
    if task.task_type not in _IN_ONE_CONTAINER:
        yield from quantities.in_settings(_plugin_config(task), f"{name}.task_config", place)
    if is_dynamic(task):
        yield from quantities.in_body(task.task_function, name)


def _plugin_config(task: Any) -> Any:
    def tidy(value: Any) -> Any:
        """Protobuf gives its maps in any order, and the same file must give the same source."""
        if isinstance(value, list):
            return [tidy(each) for each in value]
        if not isinstance(value, dict):
            return value
        return {
            key: quantities.by_resource(each) if key in ("requests", "limits") else tidy(each)
            for key, each in sorted(value.items())
        }

    more = {"rayVersion": importlib.metadata.version("ray")} if task.task_type == "ray" else {}
    return tidy(task.get_custom(_settings()) or {}) | more


def _settings() -> Any:
    return SerializationSettings(image_config())


def _secret(secret: Any, task: Any) -> dict[str, Any]:
    if not (secret.group and secret.key) or secret.group_version:
        fix = "Give it a `group`, which names the secret, and a `key`, and no `group_version`."
        raise Mistake(
            f"{short_name(task)} has a secret that Refloat cannot find", fix, place_of(task)
        )
    described = {"group": secret.group, "key": secret.key, "env_var": secret.env_var or ""}
    return described | {"is_file": secret.mount_requirement != secret.MountType.ENV_VAR}


def _raw_container(task: Any) -> dict[str, Any]:
    return {
        "command": [*(task._cmd or ()), *(task._args or ())] if task._cmd else [],
        "inputs": {name: kinds.describe(v.type) for name, v in task.interface.inputs.items()},
        "input_folder": task._input_data_dir or "",
        "output_folder": task._output_data_dir or "",
    }
