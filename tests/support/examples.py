from hypothesis import settings

SCALE = 1


def examples(count):
    """This many with --slow, and a fifth of them without."""
    return settings(max_examples=max(int(count * SCALE), 1))
