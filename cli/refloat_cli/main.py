"""The entry point of the `refloat` command."""

import gc
from importlib import import_module

_COMMANDS = (
    "run", "submit", "watch", "cancel", "retry", "check", "get", "list", "why", "logs", "download",
    "compare", "lineage", "trials", "debug", "delete", "approve", "deploy", "pipelines", "publish",
    "audit", "login", "token", "doctor", "up", "ui", "serve",
)  # fmt: skip
"""The modules in `commands`. Importing one registers its command, so `--help` has this order."""


def main() -> None:
    # Imports and large runs make many long-lived objects, which each garbage collection visits.
    # So collect less often, and say so before anything is imported.
    gc.set_threshold(50_000, 20, 20)
    for name in _COMMANDS:
        import_module(f"refloat_cli.commands.{name}")
    import_module("refloat_cli.app").app(prog_name="refloat")
