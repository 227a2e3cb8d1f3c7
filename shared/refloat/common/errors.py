"""The errors a caller can act on. Each message is written to be shown as it is."""

from collections.abc import Sequence

from refloat.common.problems import Problem


class RefloatError(Exception):
    """Something that Refloat could not do, with the reason and the fix in its message."""


class Unreachable(RefloatError):
    """The bus, or a service that is needed, does not answer."""


class Refused(RefloatError):
    """A request was understood and turned down. `code` says why, for programs."""

    def __init__(self, code: str, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.problems = list(problems)

    def __str__(self) -> str:
        return self.message
