"""What a scalar without quotes means to Argo, which reads a file as YAML 1.1."""

import math
import re
from typing import Final

from refloat.common.model import Json
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.expressions.golang.printing import printed, without_exponent

_WORDS: Final[dict[str, bool | None]] = {
    spelling: meaning
    for words, meaning in (("true yes y on", True), ("false no n off", False), ("null ~", None))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_OCTAL: Final = re.compile(r"[-+]?0[0-7]+")
_INTEGER: Final = re.compile(r"[-+]?(0|[1-9][0-9]*|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)")
_FLOAT: Final = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def meaning(scalar: Scalar) -> Json:
    text = scalar.text
    if not scalar.plain or len(text) > 300 or text.startswith("_"):
        return text
    if text in _WORDS or not text:
        return _WORDS.get(text)
    digits = text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits) and -(2**63) <= int(digits, 0) < 2**64:
        return int(digits, 0)
    is_float = _FLOAT.fullmatch(digits) and math.isfinite(float(digits))
    return float(digits) if is_float else text


def parameter_text(place: Place) -> str | None:
    """A number or a bool as the value of a parameter. Any other value gives None."""
    value = place.value(meaning)
    if isinstance(value, bool):
        return printed(value)
    return without_exponent(float(value)) if isinstance(value, int | float) else None
