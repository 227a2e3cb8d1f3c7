"""Lays out a task's folder for `refloat debug`, as an executor would, but from a client's side."""

import asyncio
import base64
import json
import os
import shlex
import shutil
from pathlib import Path

from refloat.client import downloads, loading, local_files
from refloat.client.python_codebases import LocalCodebase
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.teams import DEFAULT_PROJECT
from refloat.common.values import artifact, artifacts_in, is_artifact, map_artifacts, shown
from refloat.config.operator_file import OperatorConfig
from refloat.config.settings import Settings
from refloat.config.step_python import step_python
from refloat.display.text import console, one_line, plain
from refloat.plan.codebase import TOP, Codebase, FileIndex
from refloat.plan.model import Secret, Step, Task
from refloat.plan.remotes import Remote, remote_of
from refloat.protocol import bundles
from refloat.protocol.attempt_names import content_digests_in
from refloat.protocol.events import RunSubmitted
from refloat.protocol.internal import AttemptRequest
from refloat.protocol.projects import SHARED
from refloat.reach.walk import Code
from refloat.runs.models import Run
from refloat.runs.views import NodeDetail
from refloat_cli.arguments import load_file
from refloat_cli.session import Session
from refloat_executor.attempts.step_files import StepFiles
from refloat_executor.backends.process import environments
from refloat_executor.backends.process.secrets import read_secret
from refloat_executor.failures import Failed
from refloat_executor.render import Launch, expand, render
from refloat_executor.storage.bounds import Bounds
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.external_artifacts import Importer
from refloat_executor.storage.remotes import transfers
from refloat_executor.storage.remotes.access import Access
from refloat_executor.storage.store import Store, open_store


class Workbench:
    """After `prepare`, it has the task's command, its variables and its working folder."""

    argv: list[str]
    _run: Run
    _session: Session

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self.working_folder, self.variables = folder / "work", dict(os.environ)
        self._is_step = False

    async def prepare(
        self, session: Session, run_id: str, node_id: str, file: Path | None, *, pdb: bool
    ) -> None:
        self._session, self._run = session, Run(**dict(await session.client.summary(run_id)))
        node = await session.reader.node(run_id, node_id)
        task = _task_of(node, pdb)
        submission = local_files.own(await session.reader.submission(run_id), self._settings.home)
        await session.ensure_executor(self._run.backend)
        about = self._run.model_dump(include={"run_id", "run_uid"})
        number = node.attempts[-1].number if node.attempts else 1
        fetched = {
            name: await asyncio.to_thread(self._fetch_remote, node.inputs[name])
            for name in task.artifacts
            if remote_of(node.inputs.get(name))
        }
        request = AttemptRequest(
            **about, node_id=node.id, attempt=number, body=task, inputs=node.inputs | fetched
        )
        try:
            launch = render(request, str(self._folder), _key_of)
            self._set_variables(task, launch)
        except Failed as failure:
            raise Refused("invalid", f"{failure.facts.message}. {failure.facts.fix}") from None
        for name in {"work", "outputs", "checkpoint", launch.outputs}:
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        stored = [node.inputs.get(name) for name in task.artifacts if name not in fetched]
        for uri in {each["uri"] for each in artifacts_in(stored)}:
            if key := _key_of(uri or ""):
                await self._download(uri, self._folder / "inputs" / key.partition("/content/")[2])
        for path, place in launch.mounts.items():
            _note(f"the input for {path} is not put there, but at {self._folder / place}")
        local = submission.local
        if (
            not file
            and local
            and local_files.main_file(local)
            and (local.reloads or not local.codebase)
        ):
            file = Path(local.file or "")
        loaded = load_file(file) if file else None
        self.argv = [
            expand(each, lambda name: self.variables.get(name, ""))
            for each in launch.command + launch.args
        ]
        if task.step:
            debugger = "" if not pdb else "after-error" if node.state == "failed" else "at-start"
            await self._write_step(task.step, launch, submission, loaded, debugger)
        elif task.image:
            _note("it runs on this machine, and not in its image")
        self._output_names = list(task.outputs)
        current = loaded.files if loaded else submission.files
        bundles.unpack(current if task.files else {}, self.working_folder)
        if task.script is not None:
            bundles.unpack({launch.script: launch.script_text}, self._folder)
        self.variables |= {
            "PWD": str(self.working_folder),
            "REFLOAT_COMMAND": shlex.join(self.argv),
        }

    def explain_shell(self) -> None:
        _note("this is a copy of the task's folder, which is removed afterwards")
        _note('its inputs are in $REFLOAT_INPUTS, and `eval "$REFLOAT_COMMAND"` runs it')

    def report(self, code: int) -> None:
        outcome = f"It exited with code {code}"
        if code == 0 and self._is_step:
            files = [self._folder / "outputs" / name for name in self._output_names]
            found = {e.name: json.loads(e.read_bytes()) for e in files if e.suffix != ".html"}
            outcome = f"It returned {one_line(shown(found.get('result', found)))}"
        console(stderr=True).print(plain(f"{outcome}. Nothing was recorded."))

    def _set_variables(self, task: Task, launch: Launch) -> None:
        variables = self.variables
        variables |= {
            "REFLOAT_FAILURE": f"{self._folder}/failure",
            "REFLOAT_INPUTS": f"{self._folder}/inputs",
        }
        for name, secret in launch.secrets.items():
            wanted = task.secrets[name].model_copy(update={"optional": True})
            if (value := read_secret(self._settings.home, secret, wanted)) is not None:
                variables[name] = value
            elif name not in variables:
                _note(
                    f"the secret {secret}/{wanted.key} is not on this machine. Set {name} yourself"
                )
        for name, word in launch.env.items():
            variables[name] = expand(word, lambda other: variables.get(other, ""))

    def _fetch_remote(self, value: Json) -> Json:
        """Copy a remote input among the task's inputs, with this machine's own credentials.

        Returns the artifact that stands for the copy, or None for an optional one that is missing.
        """
        home, scratch, uri = self._settings.home, self._folder / "remote", value["uri"]
        remote, content = Remote.model_validate(remote_of(value)), ContentStore(Store(scratch))
        try:
            secrets = {}
            for purpose, (name, key) in remote.secrets.items():
                folder = f"{remote.namespace}/{name}".removeprefix("/")
                secret = read_secret(home, folder, Secret(name=folder, key=key))
                secrets[purpose] = (secret or "").strip()
            store = open_store(self._settings.store, home)
            bounds = Bounds(DEFAULT_PROJECT, store, store, OperatorConfig())
            access = Access(uri, remote, secrets, bounds, None)
            copy, _ = transfers.copy_in(access, Importer(content, scratch), f"{SHARED}/debug")
        except Failed as failure:
            place = f"{home}/secrets/{folder}/{key}"
            message = f"cannot fetch {uri}: {failure.facts.message}. Put its value in {place}."
            raise Refused("invalid", message) from None
        except Exception as error:  # Each fsspec driver raises its own error types.
            if remote.optional and isinstance(error, FileNotFoundError):
                return None
            why = getattr(error, "strerror", None) or error
            raise Refused("invalid", f"cannot fetch {uri} from this machine: {why}") from None
        digest = content_digests_in(copy)[0]
        content.fetch(digest, self._folder / "inputs" / digest)
        _note(f"{uri} was fetched as it is now, which may not be what the run read")
        return artifact(copy, {})

    async def _download(self, uri: str, to: Path) -> None:
        await downloads.save_output(self._session.transport, self._run, artifact(uri, {}), to)

    async def _write_step(
        self,
        step: Step,
        launch: Launch,
        submission: RunSubmitted,
        loaded: loading.Loaded | None,
        debugger: str,
    ) -> None:
        local = loaded.codebase if loaded else _with_present_modules(submission, step)
        codebase = local.codebase if local else submission.codebase
        if codebase is None:
            raise Refused(
                "invalid", "the run was sent without a codebase. Name its pipeline with --file."
            )
        if local is None:
            _note("this is the run's own code. To use the code that you have here, add --file")
        sources = {name: base64.b64decode(text) for name, text in codebase.sources.items()}
        reach = Code(codebase, sources.get).reach([step.call], plans=step.plans)
        step = step.model_copy(
            update={"strings": reach.strings, "has_all_files": reach.has_all_files}
        )
        files = StepFiles(step, codebase, FileIndex(codebase.files), launch.arguments, self._folder)
        self.working_folder = files.write_code(installs=True, debugger=debugger)
        files.write_library(copies=False)
        top = self._folder / "work" / TOP
        for name in files.data_files:
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            if local:
                shutil.copy(local.root / name, top / name)
            else:
                await self._download(
                    f"{codebase.store}/{codebase.files[name].part}/{TOP}/{name}", top / name
                )
        self._is_step, self.argv[0] = True, step_python(self.variables)
        self._use_python(step, codebase, top)
        self._name_arguments(launch.arguments)

    def _use_python(self, step: Step, codebase: Codebase, top: Path) -> None:
        """Let a shell find the step's Python, and that find the codebase."""
        if step.packages:  # They must not be installed into the user's own Python.
            environments.create(own := self._folder / "python", environments.describe(self.argv[0]))
            self.variables, self.argv[0] = (
                environments.activated(self.variables, own),
                str(own / "bin/python3"),
            )
        roots = [
            *(os.path.normpath(top / root) for root in codebase.roots),
            self.variables.get("PYTHONPATH"),
        ]
        self.variables["PYTHONPATH"] = os.pathsep.join(
            filter(None, [*roots, f"{self._folder}/work/library"])
        )
        self.variables["PATH"] = (
            f"{Path(self.argv[0]).parent}{os.pathsep}{self.variables.get('PATH', '')}"
        )

    def _name_arguments(self, arguments: dict[str, Json]) -> None:
        """Give each argument a file of its name, since the store names them by their digests."""
        (folder := self._folder / "inputs").mkdir(exist_ok=True)
        for name, value in ((n, v) for n, v in arguments.items() if n.isidentifier()):
            if not is_artifact(value):
                paths = map_artifacts(value, lambda each: each["uri"])
                (folder / f"{name}.json").write_text(json.dumps(paths, indent=1))
            elif "data" in value["metadata"]:
                (folder / f"{name}.pickle").write_bytes(base64.b64decode(value["metadata"]["data"]))
            else:
                suffix = ".pickle" if "python" in value["metadata"] else ""
                (folder / f"{name}{suffix}").symlink_to(value["uri"])


def _task_of(node: NodeDetail, pdb: bool) -> Task:
    if node.task is None:
        fix = (
            "Name one of the nodes in it, which `refloat get` lists."
            if node.counts
            else "Only a task can run here."
        )
        raise Refused("invalid", f"{node.id} is a {node.kind.replace('call', 'group')}. {fix}")
    if not node.has_inputs:
        raise Refused(
            "invalid",
            f"{node.id} was never given its inputs; it is {node.state}. Debug a task before it.",
        )
    if pdb and not node.task.step:
        raise Refused(
            "invalid", f"--pdb needs a Python step, and {node.id} is a command. Try `-- bash`."
        )
    return node.task


def _with_present_modules(submission: RunSubmitted, step: Step) -> LocalCodebase | None:
    """The codebase as it is now, around the module that was made from a notebook or a script."""
    local, sent = submission.local, submission.codebase
    if not (local and sent and local.codebase and Path(local.codebase).is_dir()):
        return None
    made = {name: base64.b64decode(sent.sources[name]).decode() for name in local.made_modules}
    for name in made:
        what = "the notebook" if name.endswith("__notebook__.py") else name
        _note(f"edits to {what} are not used, as the step needs values that it had for the run")
    emptied = sent.model_copy(update={"sources": {}})
    present = LocalCodebase(Path(local.codebase), emptied, [step.call], made)
    loading.read_codebase(present)
    return present


def _key_of(uri: str) -> str | None:
    """The end of an artifact's URI from its digest on, if it is in a content store."""
    digests = content_digests_in(uri)
    return uri[uri.rindex(f"/{SHARED}/content/{digests[0]}") + 1 :] if digests else None


def _note(text: str) -> None:
    console(stderr=True).print(plain(f"note: {text}", "yellow"))
