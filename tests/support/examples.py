"""Scales the number of examples in property tests. conftest.py sets SCALE."""

from hypothesis import settings

SCALE = 1


def examples(count):
    """Returns Hypothesis settings for `count` examples with --slow, and a fifth of them without."""
    return settings(max_examples=max(int(count * SCALE), 1))
