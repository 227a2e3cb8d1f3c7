"""The project that a run belongs to.

Keys, subjects and store prefixes that format 2 has added all name a project, so that a team's data
can later be kept apart, listed and permitted by prefix. Run ids are unique in the installation, so
a name that holds a run's id or uid leads to its project in any case.
"""

from typing import Final

PROJECT: Final = "default"
"""The only project that there is."""
