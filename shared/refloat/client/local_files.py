"""Tells whether what a run took from this machine has changed since."""

import socket
from contextlib import suppress
from pathlib import Path

from refloat.client import loading
from refloat.client.uploads import listing_digest
from refloat.common.errors import Refused
from refloat.protocol.events import LocalFiles

_NAMED = 5


def describe(loaded: loading.Loaded, uploads: dict[str, tuple[str, str]]) -> LocalFiles:
    host = socket.gethostname()
    return LocalFiles(host=host, file=loaded.file, digests=loaded.digests, uploads=uploads)


def check_code(run_id: str, local: LocalFiles | None) -> None:
    """Raises Refused if a retry would have to guess between the run's code and today's."""
    if local is None or local.file is None or local.host != socket.gethostname():
        return
    main = Path(local.file.rpartition(".py:")[0] + ".py" if ".py:" in local.file else local.file)
    if not main.is_file():
        return  # There is no new code to choose.
    now = loading.Loaded("", "")
    with suppress(Refused):  # The files that made it unreadable are compared below.
        now = loading.load(local.file, runs_python=False)
    for path in local.digests.keys() - now.digests.keys():
        with suppress(OSError):
            if Path(path).is_file():
                now.note(Path(path), Path(path).read_bytes())
    differing = {path for path, _ in local.digests.items() ^ now.digests.items()}
    if names := sorted(str(Path(p)).removeprefix(f"{main.parent}/") for p in differing):
        listed = ", ".join(names[:_NAMED]) + (", …" if len(names) > _NAMED else "")
        raise Refused(
            "changed",
            f"files have changed since run {run_id} was submitted: {listed}. To use the new code: "
            f"refloat retry {run_id} --file {local.file}. To use the old: --as-submitted.",
        )


def check_uploads(run_id: str, local: LocalFiles | None, given: set[str]) -> None:
    """The same for data that was uploaded, unless the retry has `given` its parameter anew."""
    if local is None or local.host != socket.gethostname():
        return
    for name, (path, was) in local.uploads.items():
        if name not in given and Path(path).exists() and listing_digest(Path(path)) != was:
            raise Refused(
                "changed",
                f"{path} has changed since it was uploaded for run {run_id}. To use the new data, "
                f"give it again with -p {name}=./…. To use the old: --as-submitted.",
            )
