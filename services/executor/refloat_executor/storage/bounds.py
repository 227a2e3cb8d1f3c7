"""Says where the executor may go with its own credentials on behalf of one project.

Those credentials open the whole store, and every team's data. So once there are several projects,
each gets only its own part of the store, and the buckets that the operator lists for it. The
answers go by the URI alone, and so reveal nothing of what is there.
"""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from refloat.common import buckets
from refloat.common.problems import Invalid
from refloat.config.operator_file import OperatorConfig
from refloat.protocol.projects import PROJECTS
from refloat_executor.storage.store import Store


@dataclass
class Bounds:
    project: str
    own: Store
    whole: Store
    config: OperatorConfig

    @property
    def _closed(self) -> tuple[str, ...]:
        """A project that the operator has removed still has its files in the store."""
        store = _parts(self.whole.url)
        return store if self.config.has_several_projects else (*store, PROJECTS)

    def check_artifact(self, uri: str) -> None:
        """Raise Invalid if `uri` is in the store, but not in this project's part of it."""
        if _is_inside(_parts(uri), self._closed) and self.own.key_of(uri) is None:
            fix = "Download it with a role in its own project, and pass that copy."
            raise Invalid(f"it is not an artifact of the project {self.project}", fix)

    def check_bucket(self, uri: str) -> None:
        """Raise Invalid unless the executor may read, list or write there. It may be a pattern.

        The only project may name a place around the store, since `without_store` narrows that.
        """
        fixed, has_several = _before_wildcards(uri), self.config.has_several_projects
        if _is_inside(fixed, self._closed) or (has_several and _is_inside(self._closed, fixed)):
            message = "it reaches into Refloat's store, where projects keep their files"
            raise Invalid(message, "Name a place that holds only this project's data.")
        if not has_several:
            return
        project = self.config.projects.get(self.project)
        allowed = map(_parts, project.buckets if project else ())
        if ".." in uri.split("/") or not any(_is_inside(fixed, each) for each in allowed):
            fix = f"The operator can add it to projects.{self.project}.buckets in REFLOAT_CONFIG."
            raise Invalid(f"the executor may not go there for the project {self.project}", fix)

    def check_writable(self, uri: str) -> None:
        """Raise Invalid if `uri` is in the store, whoever's credentials would write it."""
        if _is_inside(_parts(uri), _parts(self.whole.url)):
            raise Invalid("that is inside Refloat's own store", "Choose another key.")


def without_store(store: Store, place: str) -> Callable[[str], bool]:
    """A test of whether to keep a URI that was found in the folder, or by the pattern, `place`.

    The store's files are nobody's data, and each run adds to them. But a store that is a whole
    bucket may have data beside its own folders, so from within only other projects' are left out.
    """
    root = _parts(store.url)
    hidden = (*root, PROJECTS) if _is_inside(_before_wildcards(place), root) else root
    return lambda uri: not _is_inside(_parts(uri), hidden)


def _before_wildcards(uri: str) -> tuple[str, ...]:
    scheme, *names = _parts(uri)
    return scheme, *takewhile(lambda name: not re.search(r"[*?\[]", name), names)


def _parts(uri: str) -> tuple[str, ...]:
    """The kind of storage and the names in it, which are the same for every way to write a URI."""
    scheme, _, place = uri.partition("://") if "://" in uri else ("file", "", uri)
    names = [each for each in posixpath.normpath(f"/{place}").split("/") if each]
    if (driver := buckets.driver_for(uri)) and names:
        return driver.protocol, names[0].partition("@")[0].lower(), *names[1:]
    return scheme, *names


def _is_inside(inner: tuple[str, ...], outer: tuple[str, ...]) -> bool:
    return inner[: len(outer)] == outer
