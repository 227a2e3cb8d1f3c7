"""The entry point."""

import gc
from importlib import import_module

_GROUPS = ("running", "retrying", "checking", "reading", "trials", "operating", "serving")
"""In the order of the help."""


def main() -> None:
    # Imports, and a large run, are many objects that live long, and each collection visits them.
    gc.set_threshold(50_000, 20, 20)
    for group in _GROUPS:
        import_module(f"refloat_cli.commands.{group}")
    import_module("refloat_cli.app").app(prog_name="refloat")
