"""Recognises the `sh -c` script with which the SDK installs a Python component's packages.

This preamble is taken out of the command and becomes the task's `Setup`. A pod runs it unchanged. A
back end without images runs only the installs, in an environment that it keeps between attempts,
and installs the SDK only if a recent enough version is missing.
"""

import re
import shlex
from typing import Final

from refloat.plan.identity import digest
from refloat.plan.model import Sdk, Setup

_RUNS_COMMAND: Final = re.compile(r'\s*&&\s*"\$0" "\$@"\s*$')
_INSTALL: Final = re.compile(r"python3 -m pip install (?:'[^']*'|\"[^\"]*\"|[^&|;()\\\n'\"])*")
# The other commands in the SDK's preambles: they bootstrap pip, or make a temporary virtual
# environment.
_BOILERPLATE: Final = re.compile(
    r'(?s)if ! \[ -x "\$\(command -v pip\)" \]; then.*?\bfi\b'
    r'|tmp=\$\(mktemp -d\).*?/bin/activate"'
    r"|(export )?PIP_DISABLE_PIP_VERSION_CHECK=1|[\s&|()]"
)
_PIN: Final = re.compile(r"kfp(?:-dsl)?==(2\.[0-9]+\.[0-9]+).*")
_USES_PIP: Final = re.compile(r"""\bpip3?['", ]+install\b""")
_ANY_SDK: Final = Sdk(name="kfp", version="2.2", script="python3 -m pip install -q 'kfp>=2.2,<3'")
_OLD_EXECUTOR: Final = "-m kfp.components.executor_main"
_EXECUTOR: Final = "-m kfp.dsl.executor_main"


def read_preamble(command: list[str]) -> Setup | None:
    """The setup in a command, or None if it has no preamble.

    A script that does more than install, as one written by hand may, is not taken for a preamble.
    """
    if len(command) <= 3 or command[:2] != ["sh", "-c"] or not _RUNS_COMMAND.search(command[2]):
        return None
    script = _RUNS_COMMAND.sub("", command[2])
    installs = [install.strip() for install in _INSTALL.findall(script)]
    if not installs or _BOILERPLATE.sub("", _INSTALL.sub("", script)):
        return None
    setup = Setup(wrapper=command[:3], script="")
    kept = []
    for install in installs:
        words = shlex.split(install)
        if "--user" in words and len(installs) > 1:
            # KFP 1 repeats each install with --user as a fallback.
            continue
        if pin := next(filter(None, map(_PIN.fullmatch, words)), None):
            setup.sdk = Sdk(name="kfp", version=pin[1], script=install)
            # The first releases install the SDK and the user's packages in one go.
            install = install.replace(f"'{pin[0]}'", "")
            if "--no-deps" in words or "'" not in install:
                continue
        kept.append(install)
    setup.script = " && ".join(kept)
    return setup


def setup_without_image(setup: Setup | None, rest: list[str]) -> Setup | None:
    """Add to `setup` what an image would supply. `rest` is the command after the preamble."""
    source = "\n".join(rest)
    found = setup or Setup(wrapper=[], script="")
    if _OLD_EXECUTOR in source or (_EXECUTOR in source and setup is None):
        found.sdk = _ANY_SDK
    # The component runs pip itself, and must not change the user's Python or another task's. A
    # no-op with the digest of its source makes the script unique, so it gets its own environment.
    if _USES_PIP.search(source):
        found.script = " && ".join(filter(None, (found.script, f": {digest(source)}")))
    return found if setup or found.sdk or found.script else None


def with_current_executor(word: str) -> str:
    """Replace the executor module of SDK 2.0 with that of the newer SDK that runs in its place."""
    return word.replace(_OLD_EXECUTOR, _EXECUTOR)
