"""What a workflow finds around it: its namespace, ConfigMaps, and the repository for artifacts.

A ConfigMap is taken from the workflow's own file, or else from the cluster, when the run starts.
"""

from dataclasses import dataclass, field, replace
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import quote, suggest
from refloat.documents.fields import Place
from refloat.plan.remotes import DEFAULT_REPOSITORY
from refloat.plan.terms import ABSENT
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import entries, parse_embedded, text

WHERE_CONFIG_MAPS_ARE: Final = "Put the ConfigMap in the same file, or create it in the cluster."
_REPOSITORIES: Final = "artifact-repositories"


@dataclass
class Surroundings:
    context: CompileContext
    namespace: Place | None = None
    config_maps: list[Place] = field(default_factory=list)
    repository_reference: Place | None = None
    is_library: bool = False
    """Whether templates are being checked without a caller, so that what one would give is open."""
    makes_config_maps: bool = False
    """Whether a step creates a ConfigMap, which a value that is read at the start would miss."""

    @property
    def namespace_name(self) -> str:
        return text(self.namespace) or str(self.context.ask_cluster("namespace") or "default")

    def config_map(self, name: str, namespace: str = "") -> Json:
        """A ConfigMap's data. It is None if there is none, and ABSENT if no cluster was asked."""
        namespace = namespace or text(self.namespace)
        if own := self._in_file(name, namespace):
            return {key: text(each) for key, each in entries(own, "data").items()}
        question, context = ("config-map", namespace, name), self.context
        answer = context.ask_cluster(*question)
        is_open = (
            context.capabilities.has_namespaces and question not in context.environment.answers
        )
        return ABSENT if is_open or self.is_library else answer

    def repository(self, at: Place) -> Place | None:
        """The default place for artifacts, written as an artifact's is. Problems go to `at`."""
        reference = self.repository_reference
        name, key = text(reference, "configMap") or _REPOSITORIES, text(reference, "key")
        data = self.config_map(name)
        operators = self.context.environment.config.argo.artifact_repository
        if isinstance(data, dict):
            if (key := key or self._default_key(name)) in data:
                return parse_embedded(reference or at, data[key])
            if reference:
                message = f"the ConfigMap {name} has no repository {quote(key)}"
                reference.problem(message, suggest(key, data, "keys"))
        elif data is None and reference:
            reference.problem(f"there is no ConfigMap {quote(name)}", WHERE_CONFIG_MAPS_ARE)
        return replace(operators, problems=at.problems) if operators else None

    def _default_key(self, name: str) -> str:
        if own := self._in_file(name, text(self.namespace)):
            return text(own, "metadata", "annotations", DEFAULT_REPOSITORY)
        return self.context.ask_cluster("default-repository", text(self.namespace), name) or ""

    def _in_file(self, name: str, namespace: str) -> Place | None:
        for each in self.config_maps:
            own = text(each, "metadata", "namespace")
            if text(each, "metadata", "name") == name and (
                own == namespace or not own or not namespace
            ):
                return each
        return None
