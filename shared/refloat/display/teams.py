"""Shows the audit trail and a project's tokens."""

from collections.abc import Sequence
from datetime import datetime

from rich.table import Table

from refloat.common.model import utc_now
from refloat.display.text import new_table, one_line, plain
from refloat.protocol.access import ApiToken
from refloat.protocol.audit_trail import AuditEntry


def time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def audit_table(entries: Sequence[AuditEntry]) -> Table:
    table = new_table("TIME", "BY", "ACTION", "WHAT", "")
    for each in entries:
        cells = (
            time(each.time),
            each.by or "-",
            each.action,
            f"{each.kind} {each.name}",
            each.detail,
        )
        table.add_row(*(plain(one_line(cell)) for cell in cells))
    return table


def token_table(tokens: Sequence[ApiToken]) -> Table:
    table = new_table("NAME", "ROLE", "CREATED", "BY", "EXPIRES")
    for each in tokens:
        is_over = each.expires_at <= utc_now()
        end = plain(time(each.expires_at)) + plain(", expired" * is_over, "red")
        table.add_row(each.name, each.role, time(each.created_at), plain(each.created_by), end)
    return table
