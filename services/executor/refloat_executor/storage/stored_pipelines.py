"""Lists files for the triggers service, and keeps the content that stored pipelines need.

All I/O here is blocking.
"""

import glob
import re
import stat
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Final

from refloat.common.problems import Invalid
from refloat.protocol.catalog import Listing, StoreRequest
from refloat.protocol.projects import SHARED
from refloat_executor.storage import external_artifacts, owners, uploads
from refloat_executor.storage.bounds import Bounds, without_store
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.store import Store, version_of

MAX_FILES: Final = 20_000
_UP_TO_A_WILDCARD: Final = re.compile(r"[^*?\[]*/")


def handle(
    request: StoreRequest, content: ContentStore, bounds: Bounds, *, may_read_folders: bool
) -> Listing:
    """Raises Invalid, or an error of the store's or the bucket's library."""
    if request.action == "list":
        if external_artifacts.is_in_bucket(request.pattern):
            bounds.check_bucket(request.pattern)
        return _list(request.pattern, bounds.whole, may_read_folders)
    if not re.fullmatch(r"[\w-]+", request.owner):
        raise Invalid("that is not the name of an owner")
    owner = f"{SHARED}/pipelines/{request.owner}"
    if request.action == "release":
        owners.release_all(content.store, owner)
        content.store.remove(owner)
    for digest in request.digests:
        if not content.acquire(digest, owner):
            raise Invalid(f"the content {digest[:12]} is not in the store", "Deploy it again.")
        uploads.release_oldest(content.store, digest)
    return Listing()


def _list(pattern: str, store: Store, may_read_folders: bool) -> Listing:
    if external_artifacts.is_in_bucket(pattern):
        is_kept = without_store(store, pattern)
        found: Iterator[tuple[str, int, str]] = (f for f in _in_bucket(pattern) if is_kept(f[0]))
    elif (path := external_artifacts.local_path(pattern)) and may_read_folders:
        found = _in_folder(str(path))
    else:
        raise Invalid("this executor can look only in buckets", "Write s3://, gs:// or az://.")
    files = list(islice(found, MAX_FILES + 1))
    if len(files) > MAX_FILES:
        fix = "Narrow the pattern, or move old files away."
        raise Invalid(f"more than {MAX_FILES:,} files match", fix)
    return Listing(files=sorted(files))


def _in_folder(pattern: str) -> Iterator[tuple[str, int, str]]:
    """A hidden file matches no wildcard, so a writer can use one until it has finished."""
    folder = Path(found[0] if (found := _UP_TO_A_WILDCARD.match(pattern)) else "/")
    if Path(pattern).is_dir():
        raise Invalid("it names a folder", f"Write {pattern.rstrip('/')}/* for the files in it.")
    next(folder.iterdir(), None)  # `glob` would take a folder that it cannot read for empty.
    for name in glob.iglob(pattern, recursive=True):  # noqa: PTH207
        try:
            status = Path(name).stat()
        except FileNotFoundError:
            continue
        if stat.S_ISREG(status.st_mode):
            yield name, status.st_size, f"{status.st_size} {status.st_mtime_ns}"


def _in_bucket(pattern: str) -> Iterator[tuple[str, int, str]]:
    files, path = external_artifacts.open_bucket(pattern)
    bucket, _, inside = path.partition("/")
    if not inside or pattern.endswith("/"):
        raise Invalid("it names a folder", f"Write {pattern.rstrip('/')}/* for the files in it.")
    if not files.exists(bucket):
        raise Invalid(f"there is no bucket {bucket}, or the executor may not list it")
    # The start of the URI stays as it was written, because it may name an account.
    start = pattern.removesuffix(inside)
    for name, info in files.glob(path, detail=True).items():
        if info["type"] == "file" and not name.endswith("/"):
            yield start + name.partition("/")[2], info["size"], version_of(info)
