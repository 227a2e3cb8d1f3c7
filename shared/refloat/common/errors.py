"""The exceptions that Refloat raises to its callers.

Each message is written for the user, so that it can be shown unchanged and without a traceback.
"""

from collections.abc import Sequence

from refloat.common.problems import Problem


class RefloatError(Exception):
    """Something that Refloat could not do, with the reason and the fix in its message."""


class Unreachable(RefloatError):
    """The bus, or a service that is needed, does not answer."""


class Refused(RefloatError):
    """A request was understood and turned down.

    `code` gives the reason to programs, and `message` gives it to people. If the reason is a faulty
    input, `problems` lists each mistake with its place.
    """

    def __init__(self, code: str, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.problems = list(problems)

    def __str__(self) -> str:
        return self.message
