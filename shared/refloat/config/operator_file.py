"""Reads the operator's file, in which whoever runs an installation configures it.

The file restricts what runs may use, describes the cluster, gives tasks their defaults, names the
projects, and adds to the built-in tables of resource kinds and retry rules. Its path is
`REFLOAT_CONFIG`, or else `config.yaml` in the home folder. Services notice a change to it without a
restart.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Final, get_args

import structlog

from refloat.common.durations import parse_duration
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.common.quantities import check_quantity
from refloat.common.teams import DEFAULT_PROJECT
from refloat.config.argo_settings import ArgoSettings, read_argo_settings
from refloat.config.defaults import Defaults, read_defaults, read_helpers
from refloat.config.notify_rules import read_notify
from refloat.config.retry_rules import read_rules
from refloat.config.settings import Settings
from refloat.config.task_settings import POOL_UNITS
from refloat.config.teams import Auth, Project, read_auth, read_projects
from refloat.documents import yaml_tree
from refloat.documents.fields import Place, Problems, TooManyProblems
from refloat.expressions import cel
from refloat.plan.model import BackendName, CustomRule
from refloat.plan.resource_kinds import CLAIM, KINDS, WORKLOADS, Kind, Lifetime
from refloat.plan.triggers import NotifyRule

ANY: Final = "*"
"""In a list under `allow`, this entry allows every name."""
_FIELDS: Final = (
    "allow", "defaults", "helpers", "kinds", "rules", "grace", "spot", "largest_node",
    "finalizer_grace", "pools", "notify", "argo", "auth", "projects",
)  # fmt: skip
_KIND_FIELDS: Final = (
    "group", "kind", "success", "failure", "invalid", "message", "pods", "replaceable", "container",
    "templates", "lifetime",
)  # fmt: skip

log = structlog.get_logger()


@dataclass
class OperatorConfig:
    """The contents of the operator's file. The defaults apply when there is no file."""

    allowed_namespaces: list[str] = field(default_factory=list)
    """The namespaces that runs may use besides the executor's own."""
    allowed_kinds: list[str] = field(default_factory=lambda: ["default"])
    """The entries as they were written. `usable_kinds` expands `default`."""
    allowed_service_accounts: list[str] = field(default_factory=lambda: [ANY])
    allowed_hosts: list[str] = field(default_factory=list)
    """The servers, besides the clouds' own, that a deployed executor may reach for artifacts."""
    kinds: list[Kind] = field(default_factory=list)
    """Further kinds. One with the group and the name of a built-in kind replaces that kind."""
    rules: list[CustomRule] = field(default_factory=list)
    grace: dict[str, float] = field(default_factory=dict)
    """By the name of a rule, the seconds for which it lets a stuck attempt wait."""
    spot: Json = None
    """The fields of a pod's spec that place an interruptible task on spot hosts."""
    largest_node: dict[str, str] = field(default_factory=dict)
    """By resource, the most that any cluster node has. A larger request is refused."""
    finalizer_grace: float = 15
    """How many seconds to wait for a deleted object's finalizers. Refloat never removes them."""
    defaults: Defaults = field(default_factory=Defaults)
    helper_resources: Json = field(default_factory=dict)
    """The `requests` and `limits` of Refloat's own containers, as far as the file states them."""
    pools: dict[str, int] = field(default_factory=dict)
    """How many units each pool has."""
    notify: list[NotifyRule] = field(default_factory=list)
    argo: ArgoSettings = field(default_factory=ArgoSettings)

    auth: Auth = field(default_factory=Auth)
    projects: dict[str, Project] = field(default_factory=lambda: {DEFAULT_PROJECT: Project()})
    project: str = DEFAULT_PROJECT
    """The one whose runs the fields above are for."""

    @property
    def has_several_projects(self) -> bool:
        return len(self.projects) > 1

    def of(self, name: str) -> "OperatorConfig":
        """The configuration for one project's runs, which have their own namespace and pools."""
        if name == DEFAULT_PROJECT:
            return self
        project = self.projects.get(name, Project())
        accounts = project.service_accounts
        return replace(
            self,
            project=name,
            allowed_namespaces=[],
            allowed_service_accounts=self.allowed_service_accounts
            if accounts is None
            else accounts,
            pools=project.pools,
        )

    def for_pods(self, settings: Settings) -> Settings:
        """The direct route's keys may open the whole store, so among several it needs leave."""
        may = not self.has_several_projects or self.projects.get(self.project, Project()).direct
        if may or not settings.direct_image:
            return settings
        return settings.model_copy(update={"direct_image": None})

    def how_to_allow(self, name: str) -> str:
        """The advice for something that is missing from the list `allow.<name>`."""
        if name == "namespaces" and self.project != DEFAULT_PROJECT:
            return f"The project {self.project} has no other."
        own = self.projects.get(self.project, Project()).service_accounts
        is_own = name == "service_accounts" and own is not None
        where = f"projects.{self.project}" if is_own else "allow"
        return f"The operator can add it to {where}.{name} in REFLOAT_CONFIG."

    def check_project(self, name: str, backend: BackendName | None = None) -> None:
        """Raise Refused unless the project exists, and may use this back end."""
        if name not in self.projects:
            fix = "`projects` in the operator's file names them."
            raise Refused("not_found", f"there is no project {quote(name)}. {fix}")
        if backend == "process" and self.has_several_projects and not self.projects[name].processes:
            raise Refused(
                "forbidden",
                f"the project {name} may not run processes, because they cannot be kept apart from "
                "other projects. Use --backend kubernetes, or have the operator give "
                f"projects.{name} `processes: true`.",
            )

    def kind_of(self, manifest: Json) -> Kind:
        """Return the kind of a manifest. For one that is in neither table, `success` is None."""
        group = str(manifest.get("apiVersion")).rpartition("/")[0]
        name = str(manifest.get("kind"))
        rows = (row for row in (*self.kinds, *KINDS) if (row.group, row.name) == (group, name))
        return next(rows, Kind(group, name))

    @property
    def usable_kinds(self) -> list[str]:
        """The kinds that runs may create, each as `Kind.group`, or as `Kind` for any group."""
        default = [f"{row.name}.{row.group}" for row in (*WORKLOADS, CLAIM, *self.kinds)]
        return [
            n for name in self.allowed_kinds for n in (default if name == "default" else [name])
        ]


class OperatorFile:
    """Keeps the configuration up to date with its file.

    The constructor reads the file, and raises Refused if it is invalid. A later change that makes
    it invalid is only logged, and the last good configuration stays in use.
    """

    def __init__(self, settings: Settings) -> None:
        self.path = settings.config or settings.home / "config.yaml"
        self._version = self._current_version()
        self.fault = ""
        """What is wrong with the file, as of the last look at `current`."""
        self._config = (
            read_config(self.path) if self._version or settings.config else OperatorConfig()
        )

    @property
    def current(self) -> OperatorConfig:
        """The configuration, which is read again first if the file has changed."""
        if (version := self._current_version()) != self._version:
            self._version = version
            try:
                self._config, self.fault = read_config(self.path), ""
            except Refused as error:
                self.fault = error.message
                log.error("keeping the last good configuration", error=error.message)
        return self._config

    def of(self, project: str) -> "OperatorFile":
        """The same file, whose `current` is the configuration for one project's runs."""
        return _ProjectsView(self, project)

    def _current_version(self) -> tuple[int, int] | None:
        """Return the file's modification time and size, or None if there is no file."""
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_mtime_ns, stat.st_size


class _ProjectsView(OperatorFile):
    def __init__(self, whole: OperatorFile, project: str) -> None:
        self.path, self._whole, self._project = whole.path, whole, project

    @property
    def current(self) -> OperatorConfig:
        return self._whole.current.of(self._project)


def read_config(path: Path) -> OperatorConfig:
    """Read the file, or raise Refused with one line for each of its problems."""
    problems = Problems()
    try:
        trees, faults = yaml_tree.parse(yaml_tree.decode(path.read_bytes()))
        problems.extend(faults)
        places = [Place(tree, "", tree.line, problems, str(path)) for tree in trees]
        for extra in places[1:]:
            extra.problem("a second document begins here", "Merge the two.")
        config = _read_document(places[0]) if places else OperatorConfig()
    except OSError as error:
        raise Refused("invalid", f"REFLOAT_CONFIG: cannot read {path}: {error.strerror}") from None
    except yaml_tree.Unreadable as error:
        problems.append(error.problem)
    except TooManyProblems:
        pass  # Those that were collected are reported below.
    if problems:
        parts = ((f"{path}:{p.line}", p.path, f"{p.message}. {p.fix}") for p in problems)
        lines = (": ".join(filter(None, each)) for each in parts)
        raise Refused("invalid", "\n".join(lines))
    return config


def _read_document(top: Place) -> OperatorConfig:
    config = OperatorConfig()
    for key, place in (fields := top.fields(_FIELDS)).items():
        match key:
            case "allow":
                allowed = place.fields(("namespaces", "kinds", "service_accounts", "hosts"))
                for what, names in allowed.items():
                    setattr(config, f"allowed_{what}", _texts(names))
            case "defaults":
                config.defaults = read_defaults(place)
            case "helpers":
                config.helper_resources = read_helpers(place)
            case "kinds":
                config.kinds = [_read_kind(item) for item in place.items()]
            case "rules":
                config.rules = read_rules(place, "operator")
            case "grace":
                config.grace = {n: p.read(parse_duration) or 0 for n, p in place.entries().items()}
            case "spot":
                config.spot = _read_spot(place)
            case "largest_node":
                for name, amount in place.entries().items():
                    config.largest_node[name] = _checked_text(amount, partial(check_quantity, name))
            case "pools":
                config.pools = {n: p.read(POOL_UNITS) or 1 for n, p in place.entries().items()}
            case "notify":
                config.notify = read_notify(place)
            case "argo":
                config.argo = read_argo_settings(place)
            case "finalizer_grace":
                config.finalizer_grace = place.read(parse_duration) or 0
            case "auth":
                config.auth = read_auth(place)
            case "projects":
                config.projects = read_projects(place)
    for name, project in config.projects.items():
        if project.namespace and {ANY, project.namespace} & set(config.allowed_namespaces):
            message = f"the default project's runs could use the namespace of {name}"
            fields["allow"].problem(message, "List only namespaces that no other project has.")
    return config


def _read_spot(place: Place) -> Json:
    fields = place.fields(("nodeSelector", "tolerations", "affinity", "priorityClassName"))
    spot = {name: each.value() for name, each in fields.items()}
    if selector := fields.get("nodeSelector"):
        # A label's value is text, even if it is written as `true` or as a number.
        spot["nodeSelector"] = {label: each.text() for label, each in selector.entries().items()}
    return spot


def _read_kind(place: Place) -> Kind:
    fields = place.fields(_KIND_FIELDS)
    for name in ("kind", "success"):
        if name not in fields:
            place.problem(f"the row has no {name}", "A row needs `kind` and `success`.")
    values: dict[str, Any] = {"group": "", "name": "", "lifetime": "attempt"}
    for key, each in fields.items():
        if key in ("success", "failure", "invalid"):
            values[key] = _checked_text(each, cel.parse)
        elif key in ("pods", "replaceable"):
            sets = each.items() if each.is_list else [each]
            values[key] = [{n: p.text() for n, p in labels.entries().items()} for labels in sets]
        elif key == "templates":
            values[key] = tuple(_texts(each))
        elif key == "lifetime":
            values[key] = each.choice(get_args(Lifetime), "lifetimes")
        else:
            values["name" if key == "kind" else key] = each.text()
    return Kind(**values)


def _checked_text(place: Place, check: Callable[[str], object]) -> str:
    place.read(check)
    return place.text() or ""


def _texts(place: Place) -> list[str]:
    return [item.text() or "" for item in place.one_or_more()]
