"""Reads `notify`, which a pipeline and the operator's file write in the same way."""

from collections.abc import Callable
from typing import Final, cast, get_args
from urllib.parse import urlsplit

from refloat.common.durations import parse_duration
from refloat.common.problems import Invalid
from refloat.config.task_settings import read_secret
from refloat.documents.fields import Place
from refloat.plan.triggers import NotifiedState, NotifyRule, SecretKey

FIELDS: Final = ("states", "webhook", "apprise", "stuck_after")
_BY_DEFAULT: Final[list[NotifiedState]] = ["failed", "rejected", "waiting", "stuck"]
_MAX_RULES: Final = 20


def read_notify(listed: Place) -> list[NotifyRule]:
    places = listed.items()
    if len(places) > _MAX_RULES:
        listed.problem(f"there may be {_MAX_RULES} receivers", "Have one of them pass it on.")
    return [rule for place in places[:_MAX_RULES] if (rule := _read_rule(place))]


def check_address(by: str, address: str) -> str:
    """Return the address, or raise Invalid. The message leaves it out, as it may hold a token."""
    if by == "webhook":
        try:
            parts = urlsplit(address)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return address
        except ValueError:
            pass
        raise Invalid(
            "this is not a webhook's URL", "Write one that starts with https:// or http://."
        )
    import apprise  # It is slow to import, and most files name no receiver.

    if not apprise.Apprise.instantiate(address):
        fix = "Write a URL such as slack://… or mailto://…. For https, use `webhook`."
        raise Invalid("Apprise cannot use this URL", fix)
    return address


def _read_rule(place: Place) -> NotifyRule | None:
    fields = place.fields(FIELDS, dict.fromkeys(("on", "state"), "Did you mean 'states'?"))
    if len(ways := fields.keys() & {"webhook", "apprise"}) != 1:
        place.problem("a receiver has either `webhook` or `apprise`", "Give it one of them.")
        return None
    by, states = ways.pop(), _BY_DEFAULT
    if "states" in fields:
        named = (
            each.choice(get_args(NotifiedState), "states")
            for each in fields["states"].one_or_more()
        )
        states = [cast(NotifiedState, each) for each in named if each]
    address: str | SecretKey | None
    if fields[by].is_mapping:
        secret = read_secret(fields[by], _as_written)
        address = SecretKey(name=str(secret.name), key=secret.key) if secret else None
    else:
        address = fields[by].read(lambda text: check_address(by, text))
    if address is None:
        return None
    rule = NotifyRule.model_validate({"states": states, "by": by, "address": address})
    if after := fields.get("stuck_after"):
        if "stuck" not in states:
            after.problem("`states` does not have `stuck`", "Add it, or remove this.")
        rule.stuck_after = max(after.read(parse_duration) or 0, 1)
    return rule


def _as_written(place: Place, convert: Callable[[str], object]) -> object:
    return place.read(convert)
