"""Sends queued notifications, and tries again with longer pauses while a receiver is down."""

import asyncio
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

import structlog
from nats.aio.msg import Msg

from refloat.bus.connection import Bus
from refloat.bus.discovery import Finding
from refloat.common.model import utc_now
from refloat.common.problems import Invalid
from refloat.common.teams import DEFAULT_PROJECT
from refloat.config.notify_rules import check_address
from refloat.plan.triggers import SecretKey
from refloat.protocol.catalog import NotificationRequest
from refloat.protocol.pipelines import Notification
from refloat.protocol.projects import PROJECTS
from refloat.service.delivery import RedeliverLater
from refloat_triggers.notifier import NEWS_FOR, Notifier, OwnedRule, receiver_of

_TIMEOUT: Final = 10
_LONGEST_PAUSE: Final = 300

log = structlog.get_logger()


class Deliverer:
    def __init__(self, bus: Bus, notifier: Notifier, home: Path) -> None:
        self._bus, self._notifier, self._home = bus, notifier, home
        self.faults: dict[str, Finding] = {}
        """For `refloat doctor`, each receiver whose last notification did not get through."""

    async def on_request(self, message: Msg) -> None:
        request = NotificationRequest.model_validate(await self._bus.decode(message.data))
        notification, receiver = request.notification, request.receiver
        rules = await self._notifier.rules_for(
            notification.project, notification.pipeline, notification.state
        )
        if (rule := next((each for each in rules if receiver_of(each) == receiver), None)) is None:
            self.faults.pop(receiver, None)  # It is no longer wanted.
            return
        try:
            address = self._address(rule)
            await (_post if rule.by == "webhook" else _apprise)(address, notification)
        except Invalid as error:
            self.faults[receiver] = Finding(
                part="triggers",
                ok=False,
                message=f"a notification cannot be sent: {error.message}",
                fix=error.fix,
            )
            if utc_now() - request.created_at < NEWS_FOR:
                log.warning(
                    "a notification will be tried again",
                    run=notification.run_id,
                    error=error.message,
                )
                pause = min(2 ** min(message.metadata.num_delivered - 1, 10), _LONGEST_PAUSE)
                raise RedeliverLater(pause) from None
            log.error("a notification is given up", run=notification.run_id, error=error.message)
        else:
            self.faults.pop(receiver, None)

    def _address(self, rule: OwnedRule) -> str:
        """A pipeline's own rule can name only the secrets of its project."""
        if not isinstance(secret := rule.address, SecretKey):
            return secret
        home = (
            self._home if rule.project == DEFAULT_PROJECT else self._home / PROJECTS / rule.project
        )
        path = home / "secrets" / secret.name / secret.key
        try:
            return check_address(rule.by, path.read_text("utf-8-sig").strip())
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or "it is not text"
            fix = f"Put the receiver's URL in {path}, where the triggers service runs."
            raise Invalid(f"secret {secret.name}, key {secret.key}: {reason}", fix) from None


async def _post(url: str, notification: Notification) -> None:
    """An error names only the host, because the rest of the URL is often a token."""
    import aiohttp  # It is slow to import, and most commands send nothing.

    fix = "Check the receiver. Each notification is tried for a day."
    try:
        async with (
            aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(_TIMEOUT), trust_env=True
            ) as session,
            session.post(url, json=notification.model_dump(), allow_redirects=False) as response,
        ):
            status = response.status
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reason = f"cannot be reached ({type(error).__name__})"
        raise Invalid(f"the webhook on {urlsplit(url).hostname} {reason}", fix) from None
    if not 200 <= status < 300:
        raise Invalid(f"the webhook on {urlsplit(url).hostname} answers {status}", fix)


async def _apprise(url: str, notification: Notification) -> None:
    def send() -> bool:
        import apprise

        title, _, body = notification.text.partition("\n")
        kinds = {"succeeded": apprise.NotifyType.SUCCESS, "waiting": apprise.NotifyType.INFO}
        kind = kinds.get(notification.state, apprise.NotifyType.FAILURE)
        # Said to be text, it is escaped for a service that takes HTML.
        sent = apprise.Apprise(url).notify(body, title, kind, body_format=apprise.NotifyFormat.TEXT)
        return bool(sent)

    if not await asyncio.to_thread(send):
        fix = "Try its URL with the `apprise` command. Each notification is tried for a day."
        raise Invalid(f"Apprise cannot deliver to {url.partition('://')[0]}://", fix)
