"""What each back end can do, as one table.

The compiler never asks which back end a plan is for. It asks for a capability, so that a new back
end needs a row here and no change to a front end.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from refloat.plan.model import BackendName

USE_KUBERNETES: Final = "Run it with --backend kubernetes."
"""The fix for a problem that comes from a missing capability."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What the compiler must know about a back end."""

    runs_pods: bool
    """A task runs in a pod, so it can have a pod patch, volumes and sidecars. Otherwise the
    settings that would change its result are refused."""
    creates_resources: bool
    """Any Kubernetes object can be created, such as a volume claim or an Argo Workflow. Otherwise
    a Pod or a Job is converted to a task, a Workflow is compiled, and other kinds are refused."""
    runs_images: bool
    """A task runs in its image, which supplies an entry point and Python packages. Otherwise a
    task needs a command, and a KFP component gets its SDK from the executor."""
    requires_image: bool
    """A task without an image is a problem."""
    has_namespaces: bool
    """A task can run in the namespace that its file names. Otherwise the namespace only selects
    the folder that secrets are read from."""
    has_cluster: bool
    """An executor can answer questions about its cluster, and makes a dry run of each plan."""
    expands_pod_variables: bool
    """`$(NAME)` is expanded for variables that only the pod has, such as those from `envFrom`."""
    enforces_restrictions: bool
    """What the operator's file forbids is a problem."""
    is_chosen: bool = True
    """False only when no back end was named. Notes on how a pipeline will run are then left out."""


CAPABILITIES: Final[Mapping[BackendName | None, Capabilities]] = {
    "process": Capabilities(
        runs_pods=False,
        creates_resources=False,
        runs_images=False,
        requires_image=False,
        has_namespaces=False,
        has_cluster=False,
        expands_pod_variables=False,
        enforces_restrictions=False,
    ),
    "kubernetes": Capabilities(
        runs_pods=True,
        creates_resources=True,
        runs_images=True,
        requires_image=True,
        has_namespaces=True,
        has_cluster=True,
        expands_pod_variables=True,
        enforces_restrictions=True,
    ),
    # A check that names no back end accepts what any of them can run, and asks no cluster. The
    # operator's restrictions still apply.
    None: Capabilities(
        runs_pods=True,
        creates_resources=True,
        runs_images=True,
        requires_image=False,
        has_namespaces=True,
        has_cluster=False,
        expands_pod_variables=False,
        enforces_restrictions=True,
        is_chosen=False,
    ),
}
