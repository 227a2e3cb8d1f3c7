"""Which of the event loop's own errors reach the user."""

import asyncio
import socket

import pytest
import uvloop

from refloat_cli.app import on_loop_error


async def error_of_a_closed_socket():
    ours, theirs = socket.socketpair()
    with theirs:
        transport, _ = await asyncio.get_running_loop().create_connection(
            asyncio.Protocol, sock=ours
        )
        transport.abort()
        await asyncio.sleep(0)
        with pytest.raises(RuntimeError) as raised:
            transport.write(b"late")
    return raised.value


@pytest.mark.parametrize(
    ("message", "closed", "shown"),
    [
        ("Fatal error on SSL protocol", True, False),
        ("Fatal error on SSL protocol", False, True),
        ("Fatal error on transport", True, True),
    ],
)
def test_only_tls_on_a_closed_socket_is_passed_over(caplog, message, closed, shown):
    async def report():
        error = await error_of_a_closed_socket() if closed else RuntimeError("something else")
        on_loop_error(asyncio.get_running_loop(), {"message": message, "exception": error})

    uvloop.run(report())
    assert (message in caplog.text) == shown
