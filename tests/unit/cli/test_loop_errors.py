"""Which of the event loop's own errors reach the user."""

import asyncio
from types import SimpleNamespace

import pytest

from refloat_cli.app import on_loop_error


@pytest.mark.parametrize(
    ("message", "closed", "shown"),
    [
        ("Fatal error on SSL protocol", True, False),
        ("Fatal error on SSL protocol", False, True),
        ("Fatal error on transport", True, True),
    ],
)
async def test_only_tls_on_a_closed_socket_is_passed_over(caplog, message, closed, shown):
    context = {"message": message, "transport": SimpleNamespace(is_closing=lambda: closed)}
    on_loop_error(asyncio.get_running_loop(), context)
    assert (message in caplog.text) == shown
