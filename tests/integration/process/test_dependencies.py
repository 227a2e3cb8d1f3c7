"""The ways in which a task can reach code outside its `files`. An edit to it is a cache miss."""

from tests.support.pipelines import write

FORMS = {
    "changes-folder": "cd {0}/project && python3 main.py",
    "own-variable": 'python3 "$PROJECT/main.py"',
    "with-spaces": 'python3 "{0}/my project/main.py"',
    "inline-path": "PYTHONPATH={0}/project python3 -c 'import sibling'",
    "sources": "sh {0}/project/outer.sh",
    "package-data": "python3 -m package.show",
    "module-runs-tool": "python3 -m runs_tool",
}


async def test_an_edit_is_a_miss_however_the_task_reaches_it(start, runner, tmp_path, monkeypatch):
    for folder in ("project", "my project", "modules/package", "bin"):
        (tmp_path / folder).mkdir(parents=True)
    write(tmp_path, "import sibling", "project/main.py")
    write(tmp_path, '. "$(dirname "$0")/inner.sh"', "project/outer.sh")
    write(
        tmp_path,
        "import pathlib; print(pathlib.Path(__file__).with_name('q.sql').read_text())",
        "modules/package/show.py",
    )
    write(tmp_path, "import os; os.system('my-tool')", "modules/runs_tool.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "modules"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    await start()
    tasks = {
        name: {
            "script": f'({form.format(tmp_path)}) > "$REFLOAT_OUTPUTS/o"',
            "outputs": {"o": "str"},
        }
        for name, form in FORMS.items()
    }
    pipeline = {
        "defaults": {"cache": True, "env": {"PROJECT": str(tmp_path / "project")}},
        "tasks": tasks,
    }
    for version, is_cached in (("v1", False), ("v1", True), ("v2", False)):
        for name in ("project/sibling.py", "my project/main.py"):
            write(tmp_path, f"print('{version}')", name)
        write(tmp_path, f"echo {version}", "project/inner.sh")
        write(tmp_path, version, "modules/package/q.sql")
        write(tmp_path, f"#!/bin/sh\necho {version}", "bin/my-tool").chmod(0o755)
        run = await runner.run(pipeline)
        found = {node.id: (node.outputs.get("o"), bool(node.cached_from)) for node in run.nodes}
        assert found == dict.fromkeys(FORMS, (version, is_cached))


async def test_a_variable_counts_while_it_is_unset_and_by_its_prefix(start, runner, monkeypatch):
    by_prefix = "import os; print(*(v for n, v in os.environ.items() if n.startswith('APP_')))"
    tasks = {
        "default": {"script": "echo ${table:-none}"},
        "prefix": {"command": ["python3", "-c", by_prefix]},
    }
    for value in (None, "set"):
        for name in ("table", "APP_RATE") if value else ():
            monkeypatch.setenv(name, value)
        await start()
        run = await runner.run({"defaults": {"cache": True}, "tasks": tasks})
        assert [node.cached_from for node in run.nodes] == [None, None]
        await start.stop()
