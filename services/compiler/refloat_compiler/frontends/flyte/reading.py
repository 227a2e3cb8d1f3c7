"""What the parts of this front end share while they read one source."""

from dataclasses import dataclass, replace

from refloat.documents.fields import Place
from refloat.protocol.bundles import path_from_main
from refloat_compiler.frontends.common.context import CompileContext, Source
from refloat_compiler.frontends.flyte.source import FlyteSource, Line


@dataclass
class Reading:
    flyte: FlyteSource
    source: Source
    top: Place
    has_bad_sizes: bool = False
    """Whether some size has been reported. Tasks then get none, so that it is not found again."""

    @property
    def context(self) -> CompileContext:
        return self.source.context

    def at(self, line: Line, path: str) -> Place:
        """The user never sees the source, so a problem is reported in the Python that made it."""
        file = path_from_main(self.source.path, line[0]) if line[0] else self.source.path
        return replace(self.top, path=path, file=file, line=line[1])
