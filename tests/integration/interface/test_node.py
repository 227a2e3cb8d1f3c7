"""Tools of another language accept the schemas, and the example in TypeScript works."""

import asyncio
import json
import re
import shutil

import pytest

from tests.integration.interface.test_sharing import configuration, installed, url
from tests.support.cli import REPOSITORY
from tests.support.node import npm_project, output

pytestmark = pytest.mark.slow


def test_the_official_parser_accepts_the_asyncapi_document(tmp_path):
    folder, text = (
        npm_project("tests/tools", tmp_path),
        (REPOSITORY / "docs/asyncapi.json").read_text(),
    )
    parsed = json.loads(output(folder, "node", "parse_asyncapi.js", given=text))
    assert (parsed["errors"], "refloat.ended.{run_id}" in parsed["addresses"]) == ([], True)
    broken = text.replace('"action": "send"', '"action": "shout"')
    assert json.loads(output(folder, "node", "parse_asyncapi.js", given=broken))["errors"]


async def test_the_example_submits_shows_progress_and_consumes_endings(start, tmp_path):
    folder = npm_project("examples/typescript", tmp_path)
    shutil.copytree(REPOSITORY / "docs", tmp_path / "docs")
    output(folder, "npm", "run", "build")
    types = re.findall(r"export (?:interface|type) (\w+)", (folder / "messages.ts").read_text())
    assert "RunEnded" in types
    assert [name for name in types if name[-1].isdigit() or name in ("Task", "Plan")] == []
    async with installed(start, tmp_path, configuration()) as server:

        async def run(program, role, *arguments):
            argv = ("node", f"dist/{program}.js", *arguments)
            printed = await asyncio.to_thread(
                output, folder, *argv, REFLOAT_NATS_URL=url(server, role)
            )
            return printed.splitlines()

        lines = await run("submit", "user", "acme")
        assert lines[:3] == [f"square: {n} of 3" for n in (1, 2, 3)]
        assert lines[-2:] == ["log: writing the report", "output: [1, 4, 9]"]
        [billed] = await run("endings", "observer")
        assert billed.startswith(f"{lines[-3].partition(':')[0]} succeeded for acme in ")
        assert await run("endings", "observer") == []
        assert "Violation" not in (server.folder / "log").read_text()
