"""Compiles a KFP file: the pipeline's document, and the platform settings that may follow it.

If the pipeline has a workspace, pods share a volume claim that a first node creates. Without pods,
the tasks share a folder.
"""

import re
from typing import Final

from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Unreadable
from refloat_compiler.frontends.common.context import Interface, Source
from refloat_compiler.frontends.common.fields import child, entries, flag, integer, text
from refloat_compiler.frontends.common.params import Param
from refloat_compiler.frontends.kfp.builtins import read_workspace
from refloat_compiler.frontends.kfp.definitions import RECOMPILE, Dialect, read_definitions
from refloat_compiler.frontends.kfp.graph import COMPONENT, GraphReader
from refloat_compiler.frontends.kfp.markers import refuse_unfilled
from refloat_compiler.frontends.kfp.placeholders import RunPlaceholders
from refloat_compiler.frontends.kfp.volumes import WORKSPACE

_TOP: Final = (
    "pipelineInfo", "schemaVersion", "sdkVersion", "root", "components", "deploymentSpec",
    "defaultPipelineRoot",
)  # fmt: skip
_LIFETIMES: Final = ("resourceTtlOnCompletion", "resourceTtlOnSuccess", "resourceTtlOnFailure")
_IMPORTS_FOLDER: Final = re.compile(r"""[/'"]\.artifacts[/'"\\]""")
_PLATFORM: Final = "kubernetes"
_WORKSPACE_NODE: Final = "kfp-workspace"
_IDENTIFYING_FIELDS: Final = (
    "pipelineInfo", "deploymentSpec", "schemaVersion", "pipelineSpec", "pipeline_spec",
)  # fmt: skip


_OF_A_JOB: Final = {
    "runtimeConfig": "It belongs to a Vertex AI job. Remove it, and give its values with -p.",
    **dict.fromkeys(("displayName", "labels"), "It belongs to a Vertex AI job. Remove it."),
}


def is_kfp(documents: list[Place]) -> bool:
    keys = documents[0].entries().keys()
    return not keys.isdisjoint(_IDENTIFYING_FIELDS) or _is_old_component(documents[0])


def compile_kfp(documents: list[Place], source: Source) -> Interface:
    context, dialect = source.context, Dialect(source.is_json)
    _refuse_kfp_1(documents[0])
    top, *platforms = _unwrapped(documents)
    fields = top.fields(_TOP)
    fields.get("schemaVersion", top).choice(["2.1.0"], "schema versions")
    if "defaultPipelineRoot" in fields:
        context.note(
            fields["defaultPipelineRoot"], "artifacts go to REFLOAT_STORE, not to this root"
        )
    settings, config = _read_platforms(platforms)
    for key in config.keys() & set(_LIFETIMES):
        context.note(
            config[key], "pods are deleted as soon as they end, whatever their time to live"
        )

    for document in (top, *platforms):
        refuse_unfilled(document)

    root = fields.get("root", top)
    own = root.fields(COMPONENT) if root is not top else {}
    if not entries(own.get("dag"), "tasks"):
        root.problem("the pipeline has no tasks", RECOMPILE)
    inputs = read_definitions(own.get("inputDefinitions"), dialect)
    artifacts = {
        n: Param("path", a.origin, required=not a.optional) for n, a in inputs.artifacts.items()
    }
    outputs = [
        n
        for group in ("parameters", "artifacts")
        for n in entries(own.get("dag"), "outputs", group)
    ]
    name = text(top, "pipelineInfo", "name")
    interface = Interface(name, source.graph, inputs.parameters | artifacts, outputs)
    if "activeDeadlineSeconds" in config:
        interface.deadline = max(integer(config["activeDeadlineSeconds"]), 0) or None
    values = source.declare(interface)

    environment = context.environment
    in_pods = context.capabilities.runs_pods
    workspace = None
    if "workspace" in config:
        workspace = WORKSPACE if in_pods else environment.shared_folder
    job = RunPlaceholders(
        text(fields.get("defaultPipelineRoot")) or environment.store_url, workspace
    )
    if workspace and not in_pods and WORKSPACE in repr([top.value(), values]):
        job.own_paths = [WORKSPACE]
    executors = entries(top, "deploymentSpec", "executors")
    _check_workspace_imports(top, executors)
    reader = GraphReader(
        source, name, dialect, job, entries(top, "components"), executors, settings, values
    )
    scope = reader.read(source.graph, root, inputs)
    if workspace and in_pods:
        graph = context.graphs[source.graph]
        for node in graph.nodes.values():
            node.after += [_WORKSPACE_NODE]
        graph.nodes = {_WORKSPACE_NODE: read_workspace(config["workspace"], scope), **graph.nodes}
    return interface


def _is_old_component(top: Place) -> bool:
    return "implementation" in top.entries() and "tasks" not in top.entries()


def _refuse_kfp_1(first: Place) -> None:
    """Stop at a file of kfp 1, of which nearly every field would be another problem.

    Its Python components get their inputs in another form, so translating the fields is not enough.
    """
    if _is_old_component(first):
        fix = "Load it with kfp.components.load_component_from_file, and compile that with kfp 2."
        place = first.entries()["implementation"]
        raise Unreadable(place.line, "this is a component in the format of kfp 1", fix, place.path)
    wrapper = first.entries()
    top = wrapper.get("pipelineSpec") or wrapper.get("pipeline_spec") or first
    if (version := child(top, "schemaVersion")) and text(version) == "2.0.0":
        message = "the schema 2.0.0 is that of kfp 1.8's `kfp.v2`, and Refloat runs only 2.1.0"
        fix = "Compile the pipeline again with kfp 2, importing from `kfp` in place of `kfp.v2`."
        raise Unreadable(version.line, message, fix, version.path)


def _check_workspace_imports(top: Place, executors: dict[str, Place]) -> None:
    """Refuse a pipeline that looks for an imported artifact in the workspace.

    Refloat fetches a copy for each task, and puts none in the workspace.
    """
    for executor in executors.values():
        importer = child(executor, "importer")
        if (
            importer
            and flag(importer, "downloadToWorkspace")
            and _IMPORTS_FOLDER.search(repr(top.value()))
        ):
            message = "the pipeline reads the workspace's .artifacts folder, which is not filled"
            importer.problem(message, "Pass the importer's output to the task, and use its path.")


def _unwrapped(documents: list[Place]) -> list[Place]:
    """The pipeline and its platform settings as two documents. KFP's API wraps both in one."""
    wrapper = documents[0].entries()
    for names in (("pipeline_spec", "platform_spec"), ("pipelineSpec", "platformSpec")):
        if names[0] in wrapper:
            fields = documents[0].fields(names, _OF_A_JOB)
            return [
                wrapper[names[0]],
                *(fields[n] for n in names[1:] if n in fields),
                *documents[1:],
            ]
    return documents


def _read_platforms(documents: list[Place]) -> tuple[dict[str, Place], dict[str, Place]]:
    """The kfp-kubernetes settings by executor label, and the pipeline's `pipelineConfig`."""
    settings: dict[str, Place] = {}
    config: dict[str, Place] = {}
    for document in documents:
        for name, platform in entries(document.fields(("platforms",)).get("platforms")).items():
            if name != _PLATFORM:
                platform.problem(
                    f"settings for the platform {name!r} cannot be honoured", "Remove them."
                )
                continue
            platform.fields(("deploymentSpec", "pipelineConfig", "platform"))
            settings |= entries(platform, "deploymentSpec", "executors")
            if own := child(platform, "pipelineConfig"):
                config |= own.fields(("workspace", "activeDeadlineSeconds", *_LIFETIMES))
    return settings, config
