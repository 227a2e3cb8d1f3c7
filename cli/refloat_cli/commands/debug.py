"""`refloat debug`, which runs one task here with the inputs that it had. It records nothing."""

import asyncio
import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import RunId
from refloat_cli.connect import open_session


@command()
async def debug(
    settings: Settings,
    run_id: RunId,
    node: str,
    program: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND]", help="What to run in its place, such as bash."),
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Run a Python step in the debugger.")] = False,
    file: Annotated[
        Path | None, typer.Option(help="The pipeline, if it is not where the run had it.")
    ] = None,
) -> int:
    """Run one task here, with its recorded inputs and the code as it is now."""
    from refloat_cli.debugging import Workbench

    if pdb and program:
        raise Refused("invalid", "--pdb runs the step itself. Give it or a command, not both.")
    with tempfile.TemporaryDirectory(prefix="refloat-debug-", ignore_cleanup_errors=True) as folder:
        bench = Workbench(Path(folder).resolve(), settings)
        async with open_session(settings) as session:
            await bench.prepare(session, run_id, node, file, pdb=pdb)
        if program:
            bench.explain_shell()
        code = await _run_in_terminal(program or bench.argv, bench.variables, bench.working_folder)
        if not program:
            bench.report(code)
    return code if code >= 0 else 128 - code


async def _run_in_terminal(argv: list[str], variables: dict[str, str], folder: Path) -> int:
    # Ctrl-C is meant for the debugger or the shell, which gets it from the terminal too.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)
    try:
        process = await asyncio.create_subprocess_exec(*argv, env=variables, cwd=os.fspath(folder))
    except OSError as error:
        raise Refused("invalid", f"cannot start {argv[0]!r}: {error.strerror}") from None
    try:
        return await process.wait()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
