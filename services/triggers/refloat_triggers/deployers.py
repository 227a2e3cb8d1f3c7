"""Says whether a stored pipeline may still run. Its triggers run as whoever deployed it."""

from refloat.bus.access import Access
from refloat.bus.connection import Bus
from refloat.common.errors import Refused
from refloat.config.operator_file import OperatorConfig
from refloat.protocol.catalog import Entry


async def why_not_allowed(bus: Bus, config: OperatorConfig, entry: Entry) -> str:
    """The reason why its triggers may start nothing at present, or "" if they may."""
    version = entry.latest
    try:
        config.check_project(entry.project, version.backend)
    except Refused as error:
        return error.message
    if not version.is_verified:  # It came from the bus, or with the installation's token.
        return ""
    deployer = await Access(bus).identity_named(entry.project, version.by)
    deployer = deployer if deployer and deployer.is_known(config) else None
    if deployer and "runner" in deployer.roles_in(entry.project, config):
        return ""
    if deployer:
        why = f"no longer has the role runner in the project {entry.project}"
    elif version.by.startswith("token:"):
        why = "has expired or been revoked"
    else:
        why = "must sign in again, as the provider no longer vouches for them"
    fix = f"Any runner can take it over: refloat deploy {entry.name}@latest"
    return f"{version.by}, who deployed it, {why}. {fix}"
