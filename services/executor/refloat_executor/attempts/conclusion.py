"""What follows a task's own end: its exports are delivered, and its `success` is tested."""

from collections.abc import Awaitable

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.plan.model import Task
from refloat.plan.terms import evaluate
from refloat.service.computing import compute
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.attempts.remotes import deliver_exports
from refloat_executor.failures import Failed, facts


async def conclude(
    attempt: AttemptContext, backend: Backend, running: Awaitable[dict[str, Json]]
) -> dict[str, Json]:
    """Wait for the attempt's outputs, and return them if it has succeeded. Raises Failed."""
    try:
        outputs = await running
    except Failed:
        try:  # What a failed task wrote, such as a test report, is wanted all the more.
            await deliver_exports(attempt, backend, attempt.extra_outputs)
        except Failed as failure:
            attempt.failure_hints.append(failure.facts.message)
        raise
    try:
        await deliver_exports(attempt, backend, outputs)
        await _test_success(attempt, outputs)
    except Failed:
        attempt.extra_outputs = attempt.extra_outputs | outputs
        raise
    return outputs


async def _test_success(attempt: AttemptContext, outputs: dict[str, Json]) -> None:
    body = attempt.request.body
    if not isinstance(body, Task) or (term := body.success) is None:
        return
    scope = {"inputs": attempt.request.inputs, "results": outputs}
    try:
        if await compute(lambda: evaluate(term, scope)) is True:
            return
        message = "its condition for success does not hold"
    except Invalid as error:
        message = f"its condition for success cannot be tested: {error.message}"
    fix = "Compare the condition with what the log shows."
    raise Failed(facts("run", "Error", message, exit_code=1, fix=fix))
