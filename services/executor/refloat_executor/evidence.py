"""What a failed attempt's log adds to the facts."""

import re
from typing import Final

from refloat import limits
from refloat.events import Facts
from refloat.patterns import occurs
from refloat.plan import Runnable, Task
from refloat_executor.attempt import Attempt
from refloat_executor.store import read_piece

_SEARCHED: Final = 4 * limits.MIB
_TAIL_CHARS: Final = 4096
_TAIL_LINES: Final = 30


def add_log_evidence(found: Facts, attempt: Attempt) -> None:
    rules = attempt.workplace.config.current.rules
    patterns = dict.fromkeys([*attempt.request.log_patterns, *(r.log for r in rules if r.log)])
    start = max(attempt.log.stat().st_size - _SEARCHED, 0)
    text = read_piece(attempt.log, start, _SEARCHED).decode(errors="replace")
    found.log_matches = [pattern for pattern in patterns if occurs(pattern, text)]
    # Events are kept for good, and a task that has secrets may have printed them.
    if not found.log_tail and not has_secrets(attempt.request.body):
        found.log_tail = "\n".join(text[-_TAIL_CHARS:].splitlines()[-_TAIL_LINES:])


def has_secrets(body: Runnable) -> bool:
    if isinstance(body, Task) and body.secrets:
        return True
    manifest = body.pod if isinstance(body, Task) else body.manifest
    return re.search(r"""['"]secret(KeyRef|Ref|Name|s)?['"]: """, repr(manifest)) is not None
