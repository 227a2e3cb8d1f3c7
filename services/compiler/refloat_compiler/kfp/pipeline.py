"""A whole compiled pipeline."""

from dataclasses import dataclass
from typing import Final

from refloat.durations import parse_duration
from refloat.plan import Graph, Node, Plan, RetryPolicy, Task
from refloat.problems import quote, suggest
from refloat.reader import Place
from refloat.terms import FirstOf, Term
from refloat.values import from_text
from refloat_compiler.graphs import check_cycles, check_size, producers
from refloat_compiler.kfp.container import read_container
from refloat_compiler.kfp.definitions import (
    NOT_YET,
    Definitions,
    Dialect,
    child,
    entries,
    read_definitions,
    text,
)
from refloat_compiler.kfp.placeholders import Placeholders
from refloat_compiler.kfp.wiring import Wiring
from refloat_compiler.params import bind
from refloat_compiler.submission import Submission

_TOP: Final = (
    "pipelineInfo",
    "schemaVersion",
    "sdkVersion",
    "root",
    "components",
    "deploymentSpec",
)
_TASK: Final = (
    "taskInfo", "componentRef", "inputs", "dependentTasks", "cachingOptions", "retryPolicy",
)  # fmt: skip
_REFUSED_IN_TASK: Final = dict.fromkeys(
    ("triggerPolicy", "parameterIterator", "artifactIterator", "iteratorPolicy"), NOT_YET
)
_COMPONENT: Final = ("inputDefinitions", "outputDefinitions", "executorLabel")
_POLICIES: Final = {
    # Whether the policy retries a task that exited with an error.
    "POLICY_UNSPECIFIED": True,
    "POLICY_ALWAYS": True,
    "POLICY_ON_FAILURE": True,
    "POLICY_ON_ERROR": False,
    "POLICY_ON_TRANSIENT_ERROR": False,
}


@dataclass
class _Component:
    inputs: Definitions
    outputs: Definitions
    container: Place | None


def compile_kfp(documents: list[Place], submission: Submission) -> Plan:
    top, dialect = documents[0], Dialect(submission.is_json)
    fields = top.fields(_TOP, {"defaultPipelineRoot": "Remove it, and set REFLOAT_STORE instead."})
    fields.get("schemaVersion", top).choice(["2.1.0"], "schema versions")
    for extra in documents[1:]:
        for platform in entries(extra, "platforms").values() or [extra]:
            platform.problem("platform settings are not supported", NOT_YET)
    if submission.files:
        top.problem("a KFP pipeline takes no files", "Submit it without `files`.")
    root = fields.get("root", top)
    own = root.fields(("dag", "inputDefinitions", "outputDefinitions")) if root is not top else {}
    inputs = read_definitions(own.get("inputDefinitions"), dialect)
    if inputs.artifacts:
        message = "an artifact cannot be passed to a pipeline"
        own["inputDefinitions"].problem(message, "Pass its URI as a string parameter.")
    submission.params = bind(inputs.parameters, submission.given, top.problems)

    places = entries(own.get("dag"), "tasks")
    if not places:
        root.problem("the pipeline has no tasks", "Compile it again with kfp.")
    elif not check_size(root, len(places)):
        places = {}
    library = _Library(
        entries(top, "components"), entries(top, "deploymentSpec", "executors"), dialect
    )
    components = {name: library.component(place) for name, place in places.items()}
    wiring = Wiring(dialect, inputs, {name: used.outputs for name, used in components.items()})
    nodes = {n: _read_task(n, place, components[n], wiring) for n, place in places.items()}
    check_cycles(nodes, places)
    for name, node in nodes.items():
        if (
            submission.backend == "process"
            and components[name].container
            and isinstance(node.body, Task)
            and not node.body.command
        ):
            message = "the component relies on its image's entry point"
            places[name].problem(message, "Give it a command, or use --backend kubernetes.")
    graph = Graph(nodes=nodes, outputs=_read_outputs(child(own.get("dag"), "outputs"), wiring))
    return Plan(name=text(top, "pipelineInfo", "name")[:200] or "pipeline", graphs={"main": graph})


@dataclass
class _Library:
    components: dict[str, Place]
    executors: dict[str, Place]
    dialect: Dialect

    def component(self, task: Place) -> _Component:
        reference = child(task, "componentRef", "name") or task
        place = self.components.get(reference.choice(self.components, "components") or "")
        fields = place.fields(_COMPONENT, {"dag": NOT_YET}) if place else {}
        container = None
        label = fields.get("executorLabel")
        if label and (name := label.choice(self.executors, "executors")):
            refused = dict.fromkeys(("importer", "resolver", "customJob"), NOT_YET)
            container = self.executors[name].fields(("container",), refused).get("container")
        if place and container is None and not place.problems:
            place.problem("the component has no container", "Compile it again with kfp.")
        return _Component(
            read_definitions(fields.get("inputDefinitions"), self.dialect),
            read_definitions(fields.get("outputDefinitions"), self.dialect),
            container,
        )


def _read_task(name: str, place: Place, component: _Component, wiring: Wiring) -> Node:
    fields = place.fields(_TASK, _REFUSED_IN_TASK)
    inputs = wiring.task_inputs(name, place, component.inputs)
    task = Task()
    if component.container:
        placeholders = Placeholders(name, component.inputs, component.outputs, inputs)
        task = read_container(component.container, placeholders)
    task.origins[""] = place.origin
    task.artifacts = list(entries(place, "inputs", "artifacts"))
    after = []
    for item in fields["dependentTasks"].items() if "dependentTasks" in fields else []:
        if (other := text(item)) in wiring.outputs:
            after.append(other)
        else:
            item.problem(
                f"there is no task {quote(other)}", suggest(other, wiring.outputs, "tasks")
            )
    # `dependentTasks` can be incomplete.
    after = list(dict.fromkeys(after + producers(inputs.values())))
    return Node(after=after, inputs=inputs, retry=_read_retry(fields.get("retryPolicy")), body=task)


def _read_retry(place: Place | None) -> RetryPolicy:
    known = ("maxRetryCount", "backoffDuration", "backoffFactor", "backoffMaxDuration", "policy")
    fields, policy = place.fields(known) if place else {}, RetryPolicy(backoff=0)
    if count := fields.get("maxRetryCount"):
        policy.limit = max(count.read(lambda number: from_text(number, "int")) or 0, 0)
    if backoff := fields.get("backoffDuration"):
        policy.backoff = backoff.read(parse_duration) or 0
    if factor := fields.get("backoffFactor"):
        policy.factor = factor.read(lambda number: from_text(number, "float")) or policy.factor
        if policy.factor < 0:
            factor.problem("the factor is negative", "Use 1 or more.")
    if cap := fields.get("backoffMaxDuration"):
        policy.max_backoff = cap.read(parse_duration) or policy.max_backoff
    policy.system_limit = max(policy.system_limit, policy.limit)
    if "policy" in fields and not _POLICIES.get(
        fields["policy"].choice(_POLICIES, "policies") or ""
    ):
        policy.limit = 0
    return policy


def _read_outputs(place: Place | None, wiring: Wiring) -> dict[str, Term]:
    outputs: dict[str, Term] = {}
    for name, spec in entries(place, "parameters").items():
        fields = spec.fields(("valueFromParameter",), {"valueFromOneof": NOT_YET})
        if source := fields.get("valueFromParameter"):
            outputs[name] = wiring.output_of(source, "producerSubtask", "parameters")
    for name, spec in entries(place, "artifacts").items():
        selectors = spec.fields(("artifactSelectors",)).get("artifactSelectors")
        sources = selectors.items() if selectors else []
        options = [wiring.output_of(source, "producerSubtask", "artifacts") for source in sources]
        outputs[name] = FirstOf(options=options)
    return outputs
