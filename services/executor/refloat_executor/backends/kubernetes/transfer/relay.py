"""The relay route: files pass through the executor, as tar streams to and from the helpers.

The helpers need only a shell and the tools of busybox, and no access to the store. Streams are sent
in pieces and unpacked as they arrive, so the executor's memory does not grow with their size.
"""

import asyncio
import shlex
import tarfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.protocol.file_trees import Tree
from refloat.protocol.internal import Member
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import Api, ApiError
from refloat_executor.backends.kubernetes.client.exec import CommandFailed, exec_script
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, DRAINED, FILL, OPEN_GATE, ROOT
from refloat_executor.backends.kubernetes.transfer import checkpoint_script
from refloat_executor.failures import Failed, facts
from refloat_executor.metrics.meter import Meter, path_in_outputs
from refloat_executor.render import Launch
from refloat_executor.storage import disk
from refloat_executor.storage.archives import BLOCK, Archive, Unpacker
from refloat_executor.storage.content import ContentStore, Damaged
from refloat_executor.storage.owners import CONTENT
from refloat_executor.storage.store import members

_END_MARKER: Final = "inputs/.whole"


def unpack_command(archive: Archive, folder: str) -> str:
    """The `exec` protocol cannot close standard input, so `dd` is told how much to read."""
    return (
        f"dd bs={BLOCK} count={archive.blocks} iflag=fullblock 2>/dev/null "
        f"| {{ tar -xo -C {folder} && cat >/dev/null; }}"
    )


class RelayRoute:
    """Copies the files of one pod. Every method is safe to call again after an ApiError."""

    def __init__(self, api: Api, pod_path: str, attempt: AttemptContext) -> None:
        self._api, self._pod_path, self._attempt = api, pod_path, attempt
        self.filler = DRAIN if attempt.is_in_worker else FILL
        """The helper that takes the inputs."""
        self._archive: Archive | None = None
        self._is_released = self._has_outputs = False

    async def archive(self, launch: Launch) -> Archive:
        """All that the task must find in its pod."""
        attempt = self._attempt
        if self._archive is None:
            tree = await self._prepare_inputs(launch)
            folders = ["work"] if attempt.task.has_files else []
            if attempt.is_in_worker and attempt.task.script is not None and not attempt.task.files:
                folders.append("script")
            if folders:
                await attempt.write_files(launch)

            def pack() -> Archive:
                own = [e for name in folders for e in _local_tree(name, attempt.folder / name)]
                # The marker is the archive's last entry, and the script fails if it is missing.
                # So a stream that breaks off can never start the task.
                (marker := attempt.folder / "whole").touch()
                return Archive(tree + own + _local_tree(_END_MARKER, marker))

            self._archive = await asyncio.to_thread(pack)
        return self._archive

    async def fill(self, launch: Launch) -> None:
        """Put the inputs in place, and let the main container start."""
        attempt, archive = self._attempt, await self.archive(launch)
        try:
            steps = [
                "set -e; umask 0",
                unpack_command(archive, ROOT),
                f"rm {ROOT}/{_END_MARKER}",
                checkpoint_script.RESTORE_LINKS if "checkpoint" in launch.inputs else "",
                OPEN_GATE if self.filler == FILL else "",
            ]
            await exec_script(
                self._api, self._pod_path, self.filler, "\n".join(steps), archive.pieces()
            )
        except CommandFailed as error:
            if archive.damaged:
                digest, _, name = archive.damaged.name.removeprefix("inputs/").partition("/")
                damage = await asyncio.to_thread(
                    attempt.executor.content.mark_damaged, digest, name
                )
                raise Failed(facts("prepare", "ArtifactMissing", str(damage))) from None
            raise Failed(facts("prepare", "RelayFailed", str(error))) from None

    async def collect(self, *, releasing: bool = False) -> dict[str, Json]:
        """Fetch, store and return the task's outputs.

        With `releasing`, the same `exec` may also release the helper. That saves one `exec`, each
        of which is costly for the cluster node.
        """
        try:
            await self._receive(ROOT, "outputs", f" && touch {DRAINED}" if releasing else "")
            self._is_released |= releasing
            self._has_outputs = True
        except (Invalid, CommandFailed) as error:
            fix = "An output holds only files and folders, or links to them under /refloat."
            raise Failed(facts("collect", "OutputInvalid", str(error), fix=fix)) from None
        return await self._attempt.collect(ROOT)

    async def salvage(self) -> None:
        """Store what a failed or stopped task wrote. The drain helper must still be running."""
        # A broken link makes tar exit with an error, but only after it has sent everything else.
        with suppress(Invalid, CommandFailed):
            if not self._has_outputs:
                await self._receive(ROOT, "outputs", " || true")
        await self._attempt.store_partial_outputs(ROOT)

    async def upload_checkpoint(self, key: str, last: str) -> str:
        """Store the checkpoint under `key` unless its fingerprint is `last`. Returns the
        fingerprint.
        """
        folder, head = self._attempt.folder / "checkpoint", bytearray()
        script = f"last={last}{checkpoint_script.SEND}"

        async def receive(data: bytes) -> None:
            missing = checkpoint_script.FINGERPRINT_BYTES - len(head)
            head.extend(data[:missing])
            await unpacker.feed(data[missing:])

        try:
            async with _unpacking(folder) as unpacker:
                await exec_script(self._api, self._pod_path, DRAIN, script, None, receive)
                if (fingerprint := head.decode()) == last:
                    return last
                await unpacker.finish()
            await asyncio.to_thread(self._attempt.executor.store.put_path, folder, key)
        finally:
            await asyncio.to_thread(disk.discard, folder)
        return fingerprint

    async def measure(self, meter: Meter, *, final: bool, source: str = "pod") -> None:
        """Give `meter` what is new in the metrics file. TensorBoard's are read only at the end.

        `source` tells the pod from the attempt's others. Its name will not do, because an operator
        gives that to the pod's replacement too.
        """
        place = path_in_outputs(meter.collector)
        if meter.collector.format != "tensorboard":
            script = (
                f"tail -c +{meter.offsets[source] + 1} "
                f"{shlex.quote(f'{ROOT}/outputs/{place}')} 2>/dev/null || true"
            )
            await exec_script(
                self._api, self._pod_path, DRAIN, script, None, partial(meter.feed, source)
            )
            if final:
                meter.end_source(source)
        elif final:
            name = f"events-{source}"
            script = (
                f"cd {ROOT}; rm -rf scratch/events; mkdir scratch/events; cp -R "
                f"{shlex.quote(f'outputs/{place}/.')} scratch/events || true"
            )
            await exec_script(self._api, self._pod_path, DRAIN, script)
            folder = self._attempt.folder / "metrics"
            await asyncio.to_thread(disk.discard, folder / name)
            folder.mkdir(exist_ok=True)
            # The helper may be another user than a worker's agent, which could not remove them.
            remove = f" && rm -rf {ROOT}/scratch/events"
            (await self._receive(f"{ROOT}/scratch", "events", remove)).rename(folder / name)
            await asyncio.to_thread(meter.read_local, folder)

    async def release(self) -> None:
        """Let the drain helper exit: a task's on SIGTERM, and a resource's at once."""
        if not self._is_released:
            await exec_script(self._api, self._pod_path, DRAIN, f"touch {DRAINED}")

    async def _prepare_inputs(self, launch: Launch) -> Tree:
        """List the input files to send. Those in a local store are not copied first."""
        content, tree = self._attempt.executor.content, Tree()
        for place, uri in launch.inputs.items():
            if found := content.locate(uri):
                source = content.store.local_path(f"{CONTENT}/{found[0]}")
                source = source or await self._attempt.fetch(uri, place)
                tree += await asyncio.to_thread(_content_tree, content, found[0], place, source)
            else:
                key = content.store.key_of(uri) if place == "checkpoint" else None
                source = content.store.local_path(key) if key else None
                source = source or await self._attempt.fetch(uri, place)
                tree += await asyncio.to_thread(_local_tree, place, source)
        return tree

    async def _receive(self, parent: str, name: str, then: str = "") -> Path:
        """Copy the pod's folder `parent`/`name` into the attempt's folder, and return the copy.

        `then` is appended to the tar command.
        """
        folder = self._attempt.folder / name
        async with _unpacking(folder) as unpacker:
            script = f"tar -ch -C {parent} {name}{then}"
            await exec_script(self._api, self._pod_path, DRAIN, script, None, unpacker.feed)
            digests = await unpacker.finish()
        if name == "outputs":
            self._attempt.digests = digests
        return folder


def _local_tree(place: str, source: Path) -> Tree:
    """The entries for a local file or folder that is to be at `place` in the pod."""
    tree = [
        (
            member.model_copy(update={"name": f"{place}/{member.name}".rstrip("/")}),
            source / member.name,
        )
        for member in members(source)
    ]
    # A place without a slash is a mount point. Its own entry is left out, because the folder exists
    # already and the helper does not own it.
    return tree if "/" in place else tree[1:]


def _content_tree(content: ContentStore, digest: str, place: str, source: Path) -> Tree:
    """The entries for stored content. They have digests, so damage shows while they are sent."""
    try:
        listing = [Member(name="", size=None), *content.listing(digest)]
    except Damaged as error:
        raise Failed(facts("prepare", "ArtifactMissing", str(error))) from None
    return [
        (
            member.model_copy(update={"name": f"{place}/{member.name}".rstrip("/")}),
            source / member.name,
        )
        for member in listing
    ]


@asynccontextmanager
async def _unpacking(folder: Path) -> AsyncIterator[Unpacker]:
    unpacker = Unpacker(folder)
    try:
        yield unpacker
    except tarfile.TarError as error:
        raise ApiError(None, "Unreachable", f"the stream was cut short: {error}") from None
    finally:
        await unpacker.abandon()
