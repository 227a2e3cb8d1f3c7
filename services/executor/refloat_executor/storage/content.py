"""The content store, which keeps each artifact under the digest of its names and bytes.

A piece of content is a tree of files, usually with one file or one folder at its top. It is stored
as plain files, so that a resource's pods can read it by its URI. Beside it is its *listing*, which
has the digest of each file. The digest of the listing is the content's name. The listing is written
last, so content without one counts as absent.

The listing's file also has a *stamp* for each file, such as its size and times or its etag.
Checking content reads only the files whose stamps have changed. All I/O here is blocking.
"""

import json
import os
import secrets
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Final

from refloat.protocol.attempt_names import content_digests_in
from refloat.protocol.bundles import inner_path
from refloat.protocol.file_trees import Tree, content_digest
from refloat.protocol.internal import Member
from refloat_executor.failures import Failed, facts
from refloat_executor.storage import owners
from refloat_executor.storage.owners import CONTENT
from refloat_executor.storage.store import Store

_DRAFTS: Final = ".drafts"


class Damaged(Exception):
    """Content is missing from the store, or is not what was put there."""


class ContentStore:
    def __init__(self, store: Store) -> None:
        self.store = store

    def uri(self, digest: str, name: str) -> str:
        return f"{self.store.url}/{CONTENT}/{digest}/{name}"

    def locate(self, uri: str) -> tuple[str, str] | None:
        """The content's digest and the path inside it, or None if `uri` names no content."""
        key = self.store.key_of(uri) or ""
        for digest in content_digests_in(f"/{key}")[:1]:
            if key.startswith(prefix := f"{CONTENT}/{digest}/"):
                return digest, key.removeprefix(prefix).rstrip("/")
        return None

    def put(self, tree: Tree, owner: str, movable: Collection[Path] = ()) -> str:
        """Store a tree for `owner`, and return its digest. Each file is read once.

        Files in `movable` may be moved instead of copied. If the store has a damaged copy of the
        same content, this repairs it for all its owners.
        """
        # The digest is known only when every file has been read, so the files go to a draft first.
        draft = f"{owner}/{_DRAFTS}/{secrets.token_hex(8)}"
        listing = [member.model_copy() for member, _ in tree]
        unfinished = ""
        try:
            for member, (_, path) in zip(listing, tree, strict=True):
                if member.is_file:
                    key = f"{draft}/{member.name}"
                    member.digest = self.store.put_file(
                        path, key, move=path in movable, digest=member.digest
                    )
            digest = content_digest(listing)
            if not self.acquire(digest, owner):
                unfinished = digest
                self.store.publish(draft, f"{CONTENT}/{digest}", listing)
                self._write_listing(digest, listing, self.store.stamps(f"{CONTENT}/{digest}"))
                unfinished = ""
        finally:
            self.store.remove(draft)
            if unfinished:
                self._remove_unfinished(unfinished, owner)
        return digest

    def _remove_unfinished(self, digest: str, owner: str) -> None:
        """Remove the files of content that got no listing. They may be what has filled the store.

        They stay if someone else may be storing the same content. That would be another owner, or
        this one with another draft, which it removes only after it has written the listing.
        """
        store = self.store
        if not (
            owners.owners_of(store, digest) != [owner]
            or store.names(f"{owner}/{_DRAFTS}")
            or store.exists(owners.listing_key(digest))
        ):
            store.remove(f"{CONTENT}/{digest}")

    def acquire(self, digest: str, owner: str) -> bool:
        """Make `owner` an owner of the content, and return whether the content is intact."""
        owners.acquire(self.store, owner, digest)
        return self.is_intact(digest)

    def is_intact(self, digest: str) -> bool:
        """Whether every file matches the listing. Only those whose stamps changed are hashed."""
        with suppress(Damaged, FileNotFoundError):
            listing, known = self._read_listing(digest)
            stamps = self.store.stamps(key := f"{CONTENT}/{digest}")
            rewritten = [
                m for m in listing if m.is_file and stamps.get(m.name) != known.get(m.name, "")
            ]
            if all(self.store.hash_file(f"{key}/{m.name}") == m.digest for m in rewritten):
                if rewritten:
                    # The new stamps only spare the next check from hashing.
                    with suppress(OSError):
                        self._write_listing(digest, listing, stamps)
                return True
        return False

    def holds(self, uri: str) -> bool:
        """Whether an artifact of this store is there and intact."""
        if place := self.locate(uri):
            return self.is_intact(place[0])
        with suppress(FileNotFoundError):
            return bool((key := self.store.key_of(uri)) and self.store.members(key))
        return False

    def listing(self, digest: str) -> list[Member]:
        """The content's entries. Raises Damaged if the listing is missing or altered."""
        return self._read_listing(digest)[0]

    def fetch(self, digest: str, folder: Path, only: Collection[str] | None = None) -> None:
        """Copy the content, or `only` these files of it, into `folder`. Raises Damaged."""
        listing = [m for m in self.listing(digest) if only is None or m.name in only]
        # Such files join others in one folder, which the executor then writes to and reads.
        if only is not None and (link := next((m for m in listing if m.link is not None), None)):
            raise Damaged(f"{self.uri(digest, link.name)} is a link, and not a file")
        folder.mkdir(parents=True, exist_ok=True)
        # Links come last, so that nothing is written through one.
        for member in sorted(listing, key=lambda member: member.link is not None):
            path = folder / member.name
            if member.is_folder:
                path.mkdir(exist_ok=True)
                continue
            if only:
                path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # An interrupted copy may have left it.
            if member.link is not None:
                path.symlink_to(member.link)
                continue
            try:
                copied = self.store.get_file(f"{CONTENT}/{digest}/{member.name}", path)
            except FileNotFoundError:
                raise Damaged(f"{self.uri(digest, member.name)} is not there") from None
            if copied != member.digest:
                raise self.mark_damaged(digest, member.name)
            path.chmod(path.stat().st_mode | (0o111 if member.executable else 0))
            os.utime(path, (member.modified, member.modified))

    def mark_damaged(self, digest: str, name: str) -> Damaged:
        """Record that the file `name` did not match its digest, and return the error to raise.

        A disk can corrupt a file without changing its stamp. So this drops the content's stamps,
        and the next `is_intact` hashes every file.
        """
        with suppress(OSError, Damaged):
            self._write_listing(digest, self.listing(digest), {})
        return Damaged(f"{self.uri(digest, name)} is not what was stored")

    def _read_listing(self, digest: str) -> tuple[list[Member], dict[str, str]]:
        place = f"{self.store.url}/{CONTENT}/{digest}"
        try:
            stored = json.loads(self.store.read(owners.listing_key(digest)))
            listing, stamps = [Member(**each) for each in stored["members"]], stored["stamps"]
        except FileNotFoundError:
            raise Damaged(f"{place} is not there") from None
        except (ValueError, KeyError, TypeError):
            listing, stamps = [], {}
        if content_digest(listing) != digest or not _is_tree(listing):
            raise Damaged(f"the listing of {place} is not what was stored")
        return listing, stamps

    def _write_listing(self, digest: str, listing: list[Member], stamps: dict[str, str]) -> None:
        # Unlike pydantic, the json module can write a file name that is not UTF-8.
        stored = {"members": [dict(member) for member in listing], "stamps": stamps}
        self.store.write(owners.listing_key(digest), json.dumps(stored).encode())


def fetch_artifact(content: ContentStore, uri: str, to: Path) -> None:
    """Copy an attempt's input to `to`. Raises Failed if it is missing or damaged."""
    try:
        if place := content.locate(uri):
            content.fetch(place[0], to)
        elif key := content.store.key_of(uri):
            content.store.fetch(key, to)
        else:
            raise FileNotFoundError(uri)
    except Damaged as error:
        raise Failed(facts("prepare", "ArtifactMissing", str(error))) from None
    except FileNotFoundError:
        raise Failed(facts("prepare", "ArtifactMissing", f"{uri} is not there")) from None


def _is_tree(listing: list[Member]) -> bool:
    """Whether the names are unique, and each is directly inside a folder of the listing.

    A pod may have written the listing, so `fetch` must not rely on it to stay inside the target
    folder.
    """
    folders = {"", *(member.name for member in listing if member.is_folder)}
    return len({member.name for member in listing}) == len(listing) and all(
        inner_path(m.name) == m.name and m.name.rpartition("/")[0] in folders for m in listing
    )
