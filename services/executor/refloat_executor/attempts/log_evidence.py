"""What a failed attempt's log adds to the facts. The log is masked already."""

import re
from typing import Final

from refloat.common import limits
from refloat.common.regex import occurs
from refloat.protocol.events import Facts
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.storage.disk import read_piece

_SEARCHED: Final = 4 * limits.MIB
_TAIL_CHARS: Final = 4096
_TAIL_LINES: Final = 30
_EXCEPTION: Final = re.compile(r"(?m)^  File \".*\n(?:  .*\n)*([A-Za-z_][\w.]*(?:: .*)?)$")
"""The line that ends a Python traceback."""


def add_log_evidence(found: Facts, attempt: AttemptContext) -> None:
    rules = attempt.executor.config.current.rules
    patterns = dict.fromkeys([*attempt.request.log_patterns, *(r.log for r in rules if r.log)])
    start = max(attempt.log.stat().st_size - _SEARCHED, 0)
    text = read_piece(attempt.log, start, _SEARCHED).decode(errors="replace")
    found.log_matches = [pattern for pattern in patterns if occurs(pattern, text)]
    if not found.log_tail:
        found.log_tail = "\n".join(text[-_TAIL_CHARS:].splitlines()[-_TAIL_LINES:])
    # Python exits with 1 on an exception. A traceback further up was handled.
    last_lines = "\n".join(found.log_tail.splitlines()[-12:])
    if found.message.endswith("exited with code 1") and (raised := _EXCEPTION.findall(last_lines)):
        found.message += f": {raised[-1][:300]}"
