"""What the command's quick start relies on. Each test needs a Python that has imported nothing."""

import subprocess
import sys


def check(script):
    start = "import sys\nfrom refloat_cli.app import import_nats_without_aiohttp\n"
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_nats_imports_without_aiohttp_which_can_be_imported_afterwards():
    check("""
assert "nats" not in sys.modules
import_nats_without_aiohttp()
import refloat.client.asynchronous
assert "nats" in sys.modules and "aiohttp" not in sys.modules
import aiohttp
assert aiohttp.ClientSession
""")


def test_an_aiohttp_that_is_imported_already_is_left_alone():
    check("""
import aiohttp
import_nats_without_aiohttp()
assert sys.modules["aiohttp"] is aiohttp
""")


def test_registering_the_commands_imports_neither_library():
    """Otherwise it would be too late to hide aiohttp, or to leave it for a WebSocket URL."""
    check("""
from refloat_cli.main import main
sys.argv = ["refloat", "--version"]
try:
    main()
except SystemExit as exit:
    assert not exit.code
assert "refloat_cli.commands.serve" in sys.modules
assert not {"nats", "aiohttp"} & sys.modules.keys()
""")
