"""Tells whether the files that a run took from this machine have changed since.

A submission records the digests of what it read. Someone who edits a file and then resumes the run
may want the new code or the old, so the resume is refused until they say which. Nothing is checked
on a machine with another host name.
"""

import socket
from contextlib import suppress
from pathlib import Path

from refloat.client import loading
from refloat.client.uploads import listing_digest
from refloat.common.errors import Refused
from refloat.protocol.events import LocalFiles

_MAX_NAMES_SHOWN = 5


def describe(loaded: loading.Loaded, uploads: dict[str, tuple[str, str]]) -> LocalFiles:
    """The record that goes into a submission, for the checks below to compare with."""
    host = socket.gethostname()
    return LocalFiles(host=host, file=loaded.file, digests=loaded.digests, uploads=uploads)


def check_code(run_id: str, local: LocalFiles | None) -> None:
    """Raise Refused if the pipeline, or a file that went into it, has changed."""
    if local is None or local.file is None or local.host != socket.gethostname():
        return
    script, has_name, _ = local.file.rpartition(".py:")
    main = Path(f"{script}.py" if has_name else local.file)
    if not main.is_file():
        return  # The pipeline's file is gone, so there is no new code to choose.
    current = loading.Loaded("", "")
    with suppress(Refused):  # If it no longer loads, the loop below still compares the files.
        current = loading.load(local.file, runs_python=False)
    for path in local.digests.keys() - current.digests.keys():
        with suppress(OSError):
            if Path(path).is_file():
                current.record_digest(Path(path), Path(path).read_bytes())
    differing = {path for path, _ in local.digests.items() ^ current.digests.items()}
    if names := sorted(str(Path(p)).removeprefix(f"{main.parent}/") for p in differing):
        listed = ", ".join(names[:_MAX_NAMES_SHOWN]) + (
            ", …" if len(names) > _MAX_NAMES_SHOWN else ""
        )
        raise Refused(
            "changed",
            f"files have changed since run {run_id} was submitted: {listed}. To use the new code: "
            f"refloat retry {run_id} --file {local.file}. To use the old: --as-submitted.",
        )


def check_uploads(run_id: str, local: LocalFiles | None, given: set[str]) -> None:
    """Raise Refused if uploaded data has changed, unless its parameter is `given` again."""
    if local is None or local.host != socket.gethostname():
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
