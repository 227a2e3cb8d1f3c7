"""The direct route: the helpers run Refloat's own image, and talk to the bucket themselves.

The executor starts `refloat_executor.helper` in a helper with `exec`, sends it one request as JSON,
and reads one answer. Artifacts and checkpoints therefore never pass through the executor.
"""

from contextlib import suppress

from pydantic_core import from_json, to_json

from refloat.common.model import Json
from refloat.protocol.attempt_names import run_folder
from refloat.protocol.events import Facts, Stage
from refloat.protocol.file_trees import Tree
from refloat_executor.backends.kubernetes.client.exec import CommandFailed, exec_script
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, ROOT
from refloat_executor.backends.kubernetes.transfer.relay import RelayRoute
from refloat_executor.failures import Failed, facts
from refloat_executor.render import Launch, outputs_path


class DirectRoute(RelayRoute):
    """Only the pipeline's own `files` and a metrics file still go through the executor."""

    async def collect(self, *, releasing: bool = False) -> dict[str, Json]:
        return await self._read_outputs("collect")

    async def salvage(self) -> None:
        if not self._attempt.extra_outputs:
            with suppress(Failed):
                await self._read_outputs("salvage")

    async def _read_outputs(self, verb: str) -> dict[str, Json]:
        request, task = self._attempt.request, self._attempt.task
        seen_at = f"{ROOT}/{outputs_path(request)}"
        owner = run_folder(request)
        answer = await self._run_helper(DRAIN, verb, task=task, owner=owner, seen_at=seen_at)
        outputs, self._attempt.extra_outputs = answer
        return dict(outputs)

    async def upload_checkpoint(self, key: str, last: str) -> str:
        return str(await self._run_helper(DRAIN, "checkpoint", key=key, last=last))

    async def _prepare_inputs(self, launch: Launch) -> Tree:
        if launch.inputs:
            await self._run_helper(self.filler, "fetch", inputs=launch.inputs)
        return []

    async def _run_helper(self, helper: str, verb: str, **arguments: Json) -> Json:
        """Have a helper carry out one request. Returns its result, or raises Failed."""
        order = {
            "verb": verb,
            "root": ROOT,
            "store": self._attempt.executor.store.url,
            **arguments,
        }
        script = "exec python3 -m refloat_executor.helper"
        output = bytearray()
        try:
            await exec_script(
                self._api,
                self._pod_path,
                helper,
                script,
                iter([to_json(order) + b"\n"]),
                output.extend,
            )
        except CommandFailed as error:
            fix = "Check that REFLOAT_DIRECT_IMAGE holds this version of Refloat."
            stage: Stage = "prepare" if verb == "fetch" else "collect"
            raise Failed(facts(stage, "HelperFailed", str(error)[-500:], fix=fix)) from None
        answer = from_json(output)
        if "facts" in answer:
            raise Failed(Facts.model_validate(answer["facts"]))
        return answer["result"]
