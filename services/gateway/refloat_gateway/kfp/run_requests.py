"""What the requests for a run and for a recurring run share: what to run, and where."""

from pydantic import Field

from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json
from refloat.common.problems import quote
from refloat_gateway.bodies import Body
from refloat_gateway.context import Context
from refloat_gateway.kfp.metadata import find_experiment
from refloat_gateway.kfp.uploaded import Record, Uploads


class RuntimeConfig(Body):
    parameters: dict[str, Json] = Field(default_factory=dict)
    pipeline_root: str = Field(default="", max_length=2000)


class VersionReference(Body):
    pipeline_id: str = ""
    pipeline_name: str = ""
    pipeline_version_id: str = ""
    pipeline_version_name: str = ""


class RunRequest(Body):
    display_name: str = Field(default="", max_length=1000)
    description: str = Field(default="", max_length=10_000)
    experiment_id: str = ""
    namespace: str = Field(default="", max_length=63)
    pipeline_spec: dict[str, Json] | None = None
    pipeline_version_reference: VersionReference | None = None
    runtime_config: RuntimeConfig = Field(default_factory=RuntimeConfig)
    service_account: str = ""

    async def check(self, context: Context, experiment_id: str, namespace: str) -> None:
        """Take in the query's values and the experiment's namespace. Raises Refused."""
        if (self.pipeline_spec is None) == (self.pipeline_version_reference is None):
            raise Refused("invalid", "give either pipeline_spec or pipeline_version_reference.")
        if self.service_account:
            raise Refused(
                "invalid",
                "service_account is not supported: a KFP run's pods use their namespace's default.",
            )
        self.experiment_id = single_value("experiment_id", self.experiment_id, experiment_id)
        experiment = (
            await find_experiment(context, self.experiment_id) if self.experiment_id else {}
        )
        self.namespace = single_value(
            "namespace", self.namespace, namespace, experiment.get("namespace", "")
        )
        await _check_namespace(context, self.namespace)

    async def version(self, context: Context) -> Record | None:
        """The uploaded version that it names, or None if it brings its own spec."""
        if (named := self.pipeline_version_reference) is None:
            return None
        uploads = Uploads(context)
        if named.pipeline_id:
            pipeline = await uploads.pipeline(named.pipeline_id)
            single_value("pipeline_name", pipeline["name"], named.pipeline_name)
        elif named.pipeline_name:
            pipeline = await uploads.pipeline_named(named.pipeline_name, self.namespace)
        else:
            raise Refused("invalid", "pipeline_version_reference: give its pipeline_id too.")
        return await uploads.version(
            pipeline, named.pipeline_version_id, named.pipeline_version_name
        )

    def record(self) -> Record:
        return self.model_dump(
            include={"display_name", "description", "experiment_id", "namespace"}
        )


def single_value(field: str, *given: str) -> str:
    """The value of a field that a request can give in several places, which must agree."""
    if len(values := sorted(set(given) - {""})) > 1:
        message = f"{field} is given as {' and as '.join(map(quote, values))}. Give one."
        raise Refused("invalid", message)
    return values[0] if values else ""


async def _check_namespace(context: Context, namespace: str) -> None:
    """Refuse a run that asks for another namespace than the one in which pods run.

    Ignoring the request would be unsafe, because its pods would get other secrets than it expects.
    """
    backend = context.settings.chosen_backend
    if not namespace or backend == "process":
        return
    try:
        actual = await context.transport.look_up(("namespace",))
    except Unreachable:
        if backend is None:  # The scheduler chooses, and this installation reaches no cluster.
            return
        raise
    if actual != namespace:
        raise Refused(
            "invalid",
            f"the run asks for the namespace {quote(namespace)}, but this Refloat runs pods in "
            f"{quote(actual)}. Give the run and its experiment that namespace, or none.",
        )
