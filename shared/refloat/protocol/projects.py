"""The name of a project, and where its files lie in the store.

Run ids are unique in the installation, so a key or a subject that holds one needs no project.
"""

from typing import Annotated, Final, TypeAlias

from pydantic import StringConstraints

from refloat.common.teams import DEFAULT_PROJECT, PROJECT_PATTERN

ProjectName: TypeAlias = Annotated[str, StringConstraints(pattern=f"^{PROJECT_PATTERN}$")]

PROJECT_HEADER: Final = "Refloat-Project"
"""On an event, the project that it is for. Without it, that is the default one."""
PROJECTS: Final = "projects"
"""The folder of the store that holds a store for each project but the default one."""
SHARED: Final = "shared"
"""The folder of a project's store for what belongs to no single run."""


def store_of(store: str, project: str) -> str:
    """The default project keeps the top of the store, where runs were before there were others."""
    store = store.rstrip("/")
    return store if project == DEFAULT_PROJECT else f"{store}/{PROJECTS}/{project}"
