"""Tells whether the files that a run took from this machine have changed since.

A submission records the digests of what it read. Someone who edits a file and then resumes the run
may want the new code or the old, so the resume is refused until they say which. Python steps are
the exception: an edit reruns only what it reaches, so their resume takes the new code. Nothing is
checked on another machine, or with another home.

Any runner can write such a record, and a resume runs and uploads the files that it names. So a
submission must pass through `own` before it is given to anything else here.
"""

import hmac
import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import NewType

from refloat.client import loading
from refloat.client.local_paths import listing_digest
from refloat.client.python_codebases import LocalCodebase
from refloat.common.errors import Refused
from refloat.config.embedded_endpoint import create_secret
from refloat.config.home import make_private
from refloat.protocol.events import LocalFiles, RunSubmitted

_MAX_NAMES_SHOWN = 5
Own = NewType("Own", RunSubmitted)
"""A submission that has passed through `own`."""


def describe(
    loaded: loading.Loaded,
    uploads: dict[str, tuple[str, str]],
    implied: list[str],
    run_id: str,
    home: Path,
) -> LocalFiles:
    """The record that goes into a submission, for the checks below to compare with."""
    local = LocalFiles(file=loaded.file, digests=loaded.digests, uploads=uploads)
    local.templates = loaded.templates
    if codebase := loaded.codebase:
        local.codebase, local.made_modules = str(codebase.root), sorted(codebase.modules)
        local.implied, local.reloads = implied, loaded.reloads
    return sealed(local, run_id, home)


def sealed(local: LocalFiles, run_id: str, home: Path) -> LocalFiles:
    """The record with this machine's seal. One that names no path needs none."""
    seal = _seal(local, run_id, home) if _names_paths(local) else ""
    return local.model_copy(update={"seal": seal})


def own(submission: RunSubmitted, home: Path) -> Own:
    """The submission, without its record if that names paths and another machine wrote it."""
    if (local := submission.local) is None or not _names_paths(local):
        return Own(submission)
    is_own = local.seal and local.seal == _seal(local, submission.run_id, home)
    return Own(submission if is_own else submission.model_copy(update={"local": None}))


def _names_paths(local: LocalFiles) -> bool:
    return any((local.file, local.digests, local.templates, local.codebase, local.uploads))


def _seal(local: LocalFiles, run_id: str, home: Path) -> str:
    """It is empty if the home cannot be written. A resume from elsewhere may change `uploads`."""
    covered = local.model_dump(include={"file", "digests", "templates", "codebase", "reloads"})
    text = json.dumps([socket.gethostname(), run_id, covered], sort_keys=True)
    with suppress(OSError):
        make_private(home)
        (path := home / "gateway" / "seal").parent.mkdir(mode=0o700, exist_ok=True)
        create_secret(path)
        return hmac.new(path.read_bytes(), text.encode(), "sha256").hexdigest()
    return ""


def add_templates_of(submission: Own, loaded: loading.Loaded) -> None:
    """Give a corrected pipeline the run's templates: as they are now, or else as they were sent."""
    if not loaded.version:
        local = submission.local
        paths = local.templates if local else []
        here = [each for each in paths if Path(each).exists()]
        loading.add_templates(loaded, here, submission.pipelines)


def main_file(local: LocalFiles) -> Path | None:
    """The pipeline's file, if it is on this machine."""
    if local.file is None:
        return None
    script, has_name, _ = local.file.rpartition(".py:")
    main = Path(f"{script}.py" if has_name else local.file)
    return main if main.is_file() else None


def edited_file(submission: Own) -> str | None:
    """The file that a resume of Python steps loads again, if anything has changed."""
    local = submission.local
    if local is None or not local.reloads or (main := main_file(local)) is None:
        return None
    has_changed = _changed_in_codebase(submission) or _changed_files(local, main, lists_again=False)
    return local.file if has_changed else None


def check_code(run_id: str, submission: Own) -> None:
    """Raise Refused if the pipeline, or a file that went into it, has changed."""
    if (local := submission.local) is None:
        return
    main, sources = main_file(local), submission.codebase.sources if submission.codebase else {}
    names = {name for name in _changed_in_codebase(submission) if name in sources}
    names |= _changed_files(local, main, lists_again=not local.codebase) if main else set()
    if not names:
        return
    listed = ", ".join(sorted(names)[:_MAX_NAMES_SHOWN]) + (
        ", …" if len(names) > _MAX_NAMES_SHOWN else ""
    )
    new = f"refloat retry {run_id} --file {local.file}"
    if local.codebase and not local.reloads:
        new = f"refloat.run(…, resume={run_id!r})"
    raise Refused(
        "changed",
        f"files have changed since run {run_id} was submitted: {listed}. To use the new code: "
        f"{new}. To use the old: --as-submitted.",
    )


def _changed_files(local: LocalFiles, main: Path, *, lists_again: bool) -> set[str]:
    """With `lists_again`, it also finds the new files that the patterns under `files` select."""
    current = loading.Loaded("", "")
    if lists_again:
        with suppress(Refused):  # If it no longer loads, the loop below still compares the files.
            current = loading.load(local.file, runs_python=False)
    for path in local.digests.keys() - current.digests.keys():
        with suppress(OSError):
            if Path(path).is_file():
                current.record_digest(Path(path), Path(path).read_bytes())
    differing = {path for path, _ in local.digests.items() ^ current.digests.items()}
    return {str(Path(path)).removeprefix(f"{main.parent}/") for path in differing}


def _changed_in_codebase(submission: Own) -> set[str]:
    local, sent = submission.local, submission.codebase
    if not (local and sent and local.codebase):
        return set()
    if not (root := Path(local.codebase)).is_dir():
        return set()
    try:
        loading.scan_codebase(current := LocalCodebase(root))
    except OSError as error:
        raise Refused("invalid", f"cannot read {error.filename}: {error.strerror}") from None
    old, new = ({(n, f.digest) for n, f in each.files.items()} for each in (sent, current.codebase))
    return {name for name, _ in old ^ new if not name.endswith("__notebook__.py")}


def check_uploads(run_id: str, local: LocalFiles | None, given: set[str]) -> None:
    """Raise Refused if uploaded data has changed, unless its parameter is `given` again."""
    if local is None:
        return
    for name, (path, uploaded_digest) in local.uploads.items():
        if (
            name not in given
            and Path(path).exists()
            and listing_digest(Path(path)) != uploaded_digest
        ):
            raise Refused(
                "changed",
                f"{path} has changed since it was uploaded for run {run_id}. To use the new data, "
                f"give it again with -p {name}=./…. To use the old: --as-submitted.",
            )
