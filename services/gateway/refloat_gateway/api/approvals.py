"""The routes that answer a node which waits for approval."""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import APIRouter

from refloat.common.errors import Refused
from refloat.protocol.commands import build_command
from refloat.protocol.events import ApprovalAnswered
from refloat_gateway.auth.roles import needs
from refloat_gateway.bodies import body_of
from refloat_gateway.context import Context, Ctx
from refloat_gateway.idempotency import Change, Once

router = APIRouter()


# mypy cannot see into a base class that is made at run time.
class Approve(body_of(ApprovalAnswered, without=("node_id", "approved"))):  # type: ignore[misc]
    pass


class Reject(body_of(ApprovalAnswered, without=("node_id", "approved", "params"))):  # type: ignore[misc]
    pass


@router.post("/runs/{run_id}/approve", status_code=204)
@needs("approver")
async def approve(context: Ctx, once: Once, run_id: str, node: str, body: Approve) -> None:
    """Approve a node that waits for that, with the values that it asks for in `params`."""
    await _answer(context, once, run_id=run_id, node_id=node, approved=True, **dict(body))


@router.post("/runs/{run_id}/reject", status_code=204)
@needs("approver")
async def reject(context: Ctx, once: Once, run_id: str, node: str, body: Reject) -> None:
    """Reject a node that waits for approval, which fails it."""
    await _answer(context, once, run_id=run_id, node_id=node, approved=False, **dict(body))


async def _answer(context: Context, once: Change, **fields: Any) -> None:
    command = await asyncio.to_thread(build_command, ApprovalAnswered, **fields)
    await once.send(command)
    # The answer stands even if the run needs another back end, so it must not seem refused.
    with suppress(Refused):
        await context.after_command(command.run_id)
