"""Runs one Flyte task, as `pyflyte-execute` does, and writes each of its outputs as JSON.

It makes the same two calls as that command, in this process. A failure is then an exception with
its traceback, and not an error file beside the exit code 0.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from functools import partial
from typing import Any

from flytekit import FlyteContextManager
from flytekit.bin.entrypoint import setup_execution
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.context_manager import ExecutionState, SecretsManager
from flytekit.core.type_engine import TypeEngine
from flytekit.deck.deck import _output_deck
from flytekit.exceptions import system, user
from flytekit.models.literals import LiteralMap
from flytekit.tools.module_loader import load_object_from_module

from refloat.steps.errors import Fatal
from refloat.steps.flyte import kinds
from refloat.steps.flyte.literals import Codec
from refloat.steps.plain import artifact, keep
from refloat.steps.values import VALUE_BYTES

_WRAPPERS = (user.FlyteUserRuntimeException, system.FlyteNonRecoverableSystemException)
_MAY_PASS = (
    user.FlyteRecoverableException,
    system.FlyteUploadDataException,
    system.FlyteDownloadDataException,
)
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Dist(Network|Backend|Store)Error|Rendezvous\w*Error"
)
"""What PyTorch says when another pod has gone. That pod's fate decides the verdict."""


def run(step: dict[str, Any], codebase: str) -> tuple[Exception, bool] | None:
    """Returns the exception that failed the task, and whether Flyte would never retry that."""
    try:
        _run(step, codebase)
    except Exception as error:
        cause = error
        while isinstance(cause, _WRAPPERS):
            cause = cause.value
        is_knock_on = "plugin" in step["flyte"] and _LOST_PEER.search(repr(cause))
        return cause, not (isinstance(cause, _MAY_PASS) or is_knock_on)
    return None


def _run(step: dict[str, Any], codebase: str) -> None:
    outputs, work = os.environ["REFLOAT_OUTPUTS"], os.path.dirname(codebase)
    raw, settings = os.path.join(outputs, ".values"), step["flyte"]
    # Of a workload's pods, those that give no results cannot write any.
    if gives_results := os.access(outputs, os.W_OK):
        os.makedirs(raw, exist_ok=True)
    if settings.get("plugin") == "ray":
        _share_path_with_ray()
    _set_variables(settings["resolver"][-1], os.path.join(work, "secrets"))
    _offer_secrets(settings.get("secret_files", ()))
    if step["plans"]:
        from refloat.steps.flyte.places import watch

        watch()
    checkpoint = os.environ.get("REFLOAT_CHECKPOINT") or os.path.join(work, "checkpoint")
    earlier = checkpoint if os.path.isdir(checkpoint) and os.listdir(checkpoint) else None
    # Outside an execution, `ImageSpec.is_container` is true for every image, as a process needs.
    task = None if settings["in_image"] else _load(*settings["resolver"])
    # In a fork, flytekit has chosen this folder before there was an attempt.
    FlyteContextManager.current_context().file_access._local_sandbox_dir = os.path.join(
        work, "flyte"
    )
    with setup_execution(raw, outputs, checkpoint, earlier) as context:
        task, codec = task or _load(*settings["resolver"]), Codec(raw, partial(_keep, raw))
        tempfile.tempdir = None  # The task's own may hold a socket, whose path must be short.
        given, declared = step["arguments"], task.interface.inputs
        inputs = LiteralMap({n: codec.to_literal(given.get(n), declared[n].type) for n in declared})
        if step["plans"]:
            results = _plan(task, inputs, codec, codebase, settings.get("interruptible", False))
        else:
            if not gives_results:
                task.post_execute = _ignore_outputs
            literals = _execute(task, inputs, step["debugger"] == "at-start")
            if literals is None:
                _check_can_do_without(task, raw, is_alone="plugin" not in settings)
                return
            results = _encode(task, literals, codec)
        if task.enable_deck:
            _output_deck(task.name.rpartition(".")[2], context.user_space_params)
    for name, value in results.items():
        with open(os.path.join(outputs, name), "w", encoding="utf-8") as stream:
            stream.write(json.dumps(value))


def _set_variables(name: str, secrets: str) -> None:
    run_id = os.environ.get("REFLOAT_RUN_ID", "")
    internal = {"EXECUTION_ID": run_id, "TASK_NAME": name, "TASK_VERSION": run_id}
    for whose in ("EXECUTION", "TASK"):
        internal |= {f"{whose}_PROJECT": "refloat", f"{whose}_DOMAIN": "default"}
    for key, value in internal.items():
        os.environ.setdefault(f"FLYTE_INTERNAL_{key}", value)
    os.environ["FLYTE_ATTEMPT_NUMBER"] = str(int(os.environ.get("REFLOAT_ATTEMPT", "1")) - 1)
    os.environ["FLYTE_SECRETS_DEFAULT_DIR"] = secrets


def _load(resolver: str, *arguments: str) -> Any:
    found = load_object_from_module(resolver)
    if hasattr(found, "compile"):  # A task that is defined in a workflow is made only then.
        found.compile()
    return found.load_task(loader_args=list(arguments))


def _offer_secrets(wanted: list[dict[str, str]]) -> None:
    """Refloat gives each secret as a variable. By default, Flyte gives it as a file too."""
    manager = SecretsManager()
    for secret in wanted:
        path = manager.get_secrets_file(secret["group"], secret["key"])
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(path, "wb") as stream:
            stream.write(
                os.fsencode(os.environ[manager.get_secrets_env_var(secret["group"], secret["key"])])
            )
        if secret["env_var"]:
            os.environ[secret["env_var"]] = path


def _share_path_with_ray() -> None:
    """Every pod has the codebase at the same place, but Ray's workers would not look there."""
    ray: Any = __import__("ray")
    start = ray.init

    def start_with_path(*arguments: Any, **options: Any) -> Any:
        environment = options["runtime_env"] = dict(options.get("runtime_env") or {})
        path = {"PYTHONPATH": os.environ["PYTHONPATH"]}
        environment["env_vars"] = path | environment.get("env_vars", {})
        return start(*arguments, **options)

    ray.init = start_with_path
    os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"  # The path includes the job's own.


def _ignore_outputs(*_: Any) -> None:
    raise IgnoreOutputs


def _execute(task: Any, inputs: Any, debugs: bool) -> Any:
    """Returns the task's literals, or None if it has raised IgnoreOutputs."""
    if debugs and hasattr(task, "_task_function"):
        import pdb

        task._task_function = partial(pdb.runcall, task._task_function)
    try:
        return task.dispatch_execute(FlyteContextManager.current_context(), inputs).literals
    except (IgnoreOutputs, user.FlyteUserRuntimeException) as error:
        if not isinstance(getattr(error, "value", error), IgnoreOutputs):
            raise
        return None


def _check_can_do_without(task: Any, raw: str, *, is_alone: bool) -> None:
    if is_alone and task.interface.outputs:
        raise Fatal("the task raised IgnoreOutputs, so it has no outputs")
    if not is_alone and any(names for _, _, names in os.walk(raw)):
        fix = "Write from rank 0 alone, or to a bucket"
        raise Fatal(f"this pod gives no results, so the files that it wrote would be lost. {fix}")


def _encode(task: Any, literals: Any, codec: Codec) -> dict[str, Any]:
    results = {}
    for name, variable in task.interface.outputs.items():
        value = codec.to_json(literals[name], kinds.describe(variable.type))
        results[name] = _within_limit(value, os.path.join(codec.raw, f"{name}.json"))
    return results


def _plan(
    task: Any, inputs: Any, codec: Codec, codebase: str, interruptible: bool
) -> dict[str, Any]:
    """Call a dynamic workflow with its real inputs, and give the source of what it has built."""
    from refloat.steps.flyte.sources import Source

    context = FlyteContextManager.current_context()
    arguments = TypeEngine.literal_map_to_kwargs(context, inputs, task.python_interface.inputs)
    state = context.execution_state.with_params(mode=ExecutionState.Mode.DYNAMIC_TASK_EXECUTION)
    compiling = context.with_compilation_state(context.new_compilation_state(prefix="d"))
    with FlyteContextManager.with_context(compiling.with_execution_state(state)):
        task._create_and_cache_dynamic_workflow()
        task._wf.compile(**arguments)
        source = Source(codec, codebase)
        return {
            "source": source.write_dynamic(task._wf, interruptible=interruptible),
            "params": source.files,
        }


def _keep(raw: str, path: str) -> Any:
    """What flytekit has written is among the outputs already. An input that is passed on is not."""
    if not (path := os.path.abspath(path)).startswith(os.path.join(raw, "")):
        path = keep(path, os.path.join(raw, os.urandom(8).hex()))
    return artifact(path, {})


def _within_limit(value: Any, path: str) -> Any:
    text = json.dumps(value)
    if len(text) <= VALUE_BYTES or '{"type": "path", "uri"' in text:  # Artifacts must stay in view.
        return value
    with open(path, "w", encoding="utf-8") as stream:
        stream.write(text)
    return {"$stored": artifact(path, {})}
