"""Translates Katib's success and failure conditions from GJSON to CEL.

GJSON is a path language for JSON. Only the part that conditions need is supported: keys, `#(test)`
for the first match in a list, `#(test)#` for all matches, `|` and `@this`. As in Katib, a condition
holds if its path leads to an object, or to a list that is not empty.
"""

import json
import re
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat_compiler.frontends.common import cel_paths

_KEY: Final = r"(?:[\w/-]|\\.)+"
_TEXT: Final = r'"(?:[^"\\]|\\.)*"'
_FILTER: Final = (
    rf"#\(\s*(?P<path>{_KEY}(?:\.{_KEY})*)?\s*"
    rf"(?:(?P<sign>==?|!=|<=?|>=?|!?%)\s*(?P<value>{_TEXT}|[\w.+-]+))?\s*\)(?P<all>#)?"
)
_SEGMENT: Final = re.compile(
    rf"(?:{_FILTER}|(?P<this>\[@this\]|@this)|(?P<key>{_KEY}))(?P<then>[.|]|$)"
)
_MAX_SEGMENTS: Final = 12
_NEVER_OBJECTS: Final = ("phase", "state", "succeeded", "failed", "reason", "type", "jobStatus")
"""Status fields that hold a single value. A path that ends in one never holds, so it is refused."""
_EXAMPLE: Final = 'Write it as status.[@this].#(phase=="Succeeded")#, with one test in each #( ).'


def translate(source: str) -> str:
    """The CEL for a condition. Raises Invalid if it is not supported, or can never hold."""
    found = cel_paths.ROOT
    position = 0
    spread = False
    for _ in range(_MAX_SEGMENTS):
        if len(source) > 1000 or not (segment := _SEGMENT.match(source.strip(), position)):
            break
        key = segment["key"] and _keys(segment["key"])[0]
        # After a filter for all matches, `.` applies the next segment to each match (`spread`), and
        # `|` applies it to the list of matches.
        found = f"{found}.map(all, {_step('all', segment)})" if spread else _step(found, segment)
        position = segment.end()
        spread = (spread or bool(segment["all"])) and segment["then"] == "."
        if not segment["then"]:
            if key in _NEVER_OBJECTS:
                raise Invalid(
                    f"{quote(source)} can never hold: it leads to a single value", _EXAMPLE
                )
            return f"{found}.exists(v, type(v) == map || type(v) == list && size(v) > 0)"
    raise Invalid(
        f"cannot read the condition {quote(source)} from character {position + 1}", _EXAMPLE
    )


def _step(found: str, segment: re.Match[str]) -> str:
    if segment["key"]:
        return cel_paths.step(found, _keys(segment["key"])[0])
    if segment["this"]:
        return found if segment["this"] == "@this" else f"{found}.map(v, [v])"
    matches = f"{found}.filter(v, type(v) == list).map(items, items.filter(item, {_test(segment)}))"
    return matches if segment["all"] else cel_paths.step(matches, "0")


def _test(segment: re.Match[str]) -> str:
    """The CEL for the test inside `#( )`, applied to `item`. The operator `%` matches a glob."""
    value, sign = cel_paths.follow("[item]", _keys(segment["path"] or "")), segment["sign"]
    if not sign:
        return f"size({value}) > 0"
    written = segment["value"]
    written = re.sub(r"\\(.)", r"\1", written[1:-1]) if written.startswith('"') else written
    if not sign.endswith("%"):
        return cel_paths.comparison(value, "==" if sign == "=" else sign, written)
    glob = "".join(
        {"*": ".*", "?": "."}.get(c) or (c if c.isalnum() else f"\\x{{{ord(c):x}}}")
        for c in written
    )
    pattern = json.dumps(f"(?s)^{glob}$", ensure_ascii=False)
    return f"{value}.exists(v, type(v) == string && {sign[:-1]}v.matches({pattern}))"


def _keys(path: str) -> list[str]:
    return [re.sub(r"\\(.)", r"\1", key) for key in re.findall(_KEY, path)]
