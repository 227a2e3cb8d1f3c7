"""Gives a finished plan the operator's defaults, wherever its pipeline has not stated a setting.

They become part of the plan, so they count in identities as if the pipeline had written them, and a
run keeps the defaults that it was compiled with.
"""

from refloat.config.defaults import Defaults
from refloat.config.operator_file import OperatorConfig
from refloat.plan.gates import Gate
from refloat.plan.model import Cache, Origin, Plan, Resource, Secret, Task
from refloat.plan.nesting import every_node
from refloat_compiler.capabilities import Capabilities
from refloat_compiler.frontends.common.manifests import entries_of


def apply_defaults(plan: Plan, config: OperatorConfig, capabilities: Capabilities) -> None:
    """Change `plan` in place.

    A switch that the pipeline has turned off looks like one that it left out. So a front end sets
    such a field only if the pipeline states it, and the model remembers which fields were set.
    """
    defaults = config.defaults
    # Every other node inherits these two from the node around it.
    for node in plan.graphs[plan.entry].nodes.values():
        node.retry = node.retry or defaults.retry
        if not isinstance(node.body, Gate):  # That timeout is meant for attempts.
            node.timeout = node.timeout or defaults.timeout
    for node in every_node(plan):
        if not isinstance(body := node.body, Task | Resource):
            continue
        if "interruptible" not in node.model_fields_set:
            node.interruptible = defaults.interruptible
        if capabilities.runs_pods and _has_pod_templates(body, config):
            body.pod_defaults = defaults.pod
        if isinstance(body, Task):
            if defaults.cache and "cache" not in node.model_fields_set:
                node.cache = Cache()
            node.reuse = defaults.reuse if node.reuse is None else node.reuse
            _apply_to_task(body, defaults, capabilities)


def _has_pod_templates(body: Task | Resource, config: OperatorConfig) -> bool:
    return isinstance(body, Task) or bool(config.kind_of(entries_of(body.manifest.term)).templates)


def _apply_to_task(task: Task, defaults: Defaults, capabilities: Capabilities) -> None:
    if "checkpoint_every" not in task.model_fields_set:
        task.checkpoint_every = defaults.checkpoint_every
    if task.image is None and defaults.image and capabilities.runs_images:
        task.image, task.origins["image"] = defaults.image, Origin(path="defaults.image")
    if capabilities.runs_pods:  # A pod gets the variables from `pod_defaults`.
        return
    for name, value in defaults.env.items():
        if name in task.env or name in task.secrets:
            continue
        if isinstance(value, Secret):
            task.secrets = task.secrets | {name: value}
        else:
            task.env = {name: value} | task.env
