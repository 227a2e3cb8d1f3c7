"""`refloat doctor`, which checks the health of an installation."""

from refloat.common.problems import count
from refloat.config.settings import Settings
from refloat.display.text import console, one_line, plain, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session


@command()
async def doctor(settings: Settings, as_json: AsJson = False) -> int:
    """Check the bus, the services, the store and the cluster, and list dead letters."""
    async with open_session(settings) as session:
        if settings.is_embedded:
            await session.ensure_control_services()
            await session.ensure_executor(settings.backend)
        diagnosis = await session.transport.diagnose(session.has_executor)
    if as_json:
        print_json(diagnosis)
        return 0 if diagnosis.ok else 1
    out, total = console(), diagnosis.dead_letter_count
    for finding in diagnosis.findings:
        mark = plain("ok    ", "green") if finding.ok else plain("FAULT ", "bold red")
        out.print(mark + plain(f"{finding.part:<10} {finding.message}"))
        if finding.fix:
            out.print(plain(f"{'':<17}{finding.fix}"))
    out.print(plain(f"\n{count(total, 'dead letter')}{':' if total else '.'}"))
    for letter in diagnosis.dead_letters:
        out.print(
            plain(f"  {letter['time'][:19]} {letter['subject']}: {one_line(letter['reason'])}")
        )
    return 0 if diagnosis.ok else 1
