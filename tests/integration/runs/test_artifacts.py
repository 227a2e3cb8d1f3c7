"""Artifacts and path parameters: what is stored, for how long, and what a task may do to it."""

import os
from pathlib import Path

import pytest

from refloat import Refused
from tests.support.pipelines import stored_files, verdicts, write
from tests.support.waiting import eventually

READ = """
    params: {data: {type: path}}
    tasks:
      read: {cache: true, env: {D: "${{ params.data }}"}, script: 'cat "$D" > "$REFLOAT_OUTPUTS/text"; echo spoilt > "$D"', outputs: {text: str}}
      later: {env: {D: "${{ params.data }}", T: "${{ tasks.read.outputs.text }}"}, script: 'test "$(cat "$D")" = "$T"'}
    outputs: {text: "${{ tasks.read.outputs.text }}"}
"""


async def test_a_path_parameter_counts_by_its_bytes_and_each_task_has_a_copy(refloat, tmp_path):
    data = write(tmp_path, "v1", "data.csv")
    first = await refloat.run(READ, {"data": str(data)})
    assert (first.state, first.outputs, data.read_text()) == ("succeeded", {"text": "v1"}, "v1")
    data.write_text("v2")
    assert (await refloat.run(READ, {"data": str(data)})).outputs == {"text": "v2"}
    (tmp_path / "elsewhere").mkdir()
    moved = write(tmp_path, "v1", "elsewhere/data.csv")
    again = await refloat.run(READ, {"data": str(moved)})
    assert again.node("read").cached_from == first.run_id

    absent = await refloat.run(READ, {"data": str(tmp_path / "absent.csv")})
    assert (absent.state, absent.problems[0].path) == ("rejected", "params.data")
    assert "absent.csv: there is no such file" in absent.problems[0].message


async def test_a_relative_path_is_uploaded_and_a_retry_asks_if_it_has_changed(
    refloat, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set/empty").mkdir(parents=True)
    (tmp_path / "set/large").write_bytes(large := os.urandom(1_000_000))
    (tmp_path / "set/none").touch()
    source = """
        params: {data: {type: path}, name: ""}
        tasks: {t: {command: [sh, -c, 'cp -r "$0" "$REFLOAT_OUTPUTS/copy"; echo $1; test -e "$0/fixed"', "${{ params.data }}", "${{ params.name }}"], outputs: {copy: path}}}
    """
    run = await refloat.run(source, {"data": "./set", "name": "set"})
    assert await refloat.log(run, "t") == "set\n", "text that names a file stays text"
    copy = await refloat.client.download(run.run_id, "t", "copy", tmp_path / "copy")
    assert sorted(path.name for path in copy.iterdir()) == ["empty", "large", "none"]
    assert (copy / "large").read_bytes() == large

    (tmp_path / "set/fixed").touch()
    with pytest.raises(Refused, match="set has changed since it was uploaded"):
        await refloat.client.retry(run.run_id)
    await refloat.client.retry(run.run_id, params={"data": Path("set")})
    assert (await refloat.wait(run.run_id)).state == "succeeded"
    await refloat.client.delete(run.run_id)
    await eventually(lambda: not stored_files(tmp_path))


async def test_damage_is_noticed_by_a_reader_and_a_download_and_a_retry_repairs_it(
    refloat, tmp_path
):
    run_id = await refloat.submit("""
        tasks:
          make: {script: 'echo rows > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}
          wait:
            script: HOLD
            after: make
          use: {command: [grep, rows, "${{ tasks.make.outputs.data }}"], after: wait}
    """)
    await refloat.held()
    made = (await refloat.client.get(run_id)).node("make").outputs["data"]
    (path := Path(made["uri"].removeprefix("file://"))).chmod(0o644)
    path.write_text("cows\n")
    (tmp_path / "gate").touch()
    assert verdicts((await refloat.wait(run_id)).node("use")) == [("fatal", "artifact-missing")]
    with pytest.raises(Refused, match="is damaged"):
        await refloat.client.download(run_id, "make", "data", tmp_path / "data")
    forecast = {
        each.node_id: (each.action, each.reason) for each in await refloat.client.forecast(run_id)
    }
    assert forecast["make"] == ("run", "an artifact that it made is missing or damaged")
    assert forecast["wait"] == ("run", "it comes after make, which runs")
    await refloat.client.retry(run_id)
    assert (await refloat.wait(run_id)).state == "succeeded"
    assert path.read_text() == "rows\n"


async def test_what_a_failed_attempt_wrote_can_be_downloaded(refloat, tmp_path):
    model = 'echo model $REFLOAT_ATTEMPT > "$REFLOAT_OUTPUTS/model"'
    outputs = {"model": "path", "loss": "float"}
    run = await refloat.run(
        {
            "tasks": {
                "forgets": {
                    "script": f'{model}; echo 1 > "$REFLOAT_OUTPUTS/los"',
                    "outputs": outputs,
                },
                "crashes": {
                    "script": f"{model}; exit 1",
                    "outputs": outputs,
                    "retry": {"limit": 1, "backoff": 0},
                },
                "hangs": {"script": f"{model}; sleep 600", "outputs": outputs, "timeout": 2},
                "reads": {"command": ["cat", "${{ tasks.forgets.outputs.model }}"]},
            }
        }
    )

    async def saved(node, output, **options):
        to = tmp_path / f"{node}-{output}-{len(options)}"
        return (await refloat.client.download(run.run_id, node, output, to, **options)).read_text()

    assert run.node("reads").state == "skipped"
    assert [await saved("forgets", "model"), await saved("forgets", "los")] == ["model 1\n", "1\n"]
    assert [await saved("crashes", "model"), await saved("crashes", "model", attempt=1)] == [
        "model 2\n",
        "model 1\n",
    ]
    assert await saved("hangs", "model") == "model 1\n"


async def test_an_artifact_lives_as_long_as_any_run_that_was_given_it(refloat, tmp_path):
    maker = await refloat.run("""
        tasks: {t: {script: 'echo v1 > "$REFLOAT_OUTPUTS/model"; echo "$REFLOAT_OUTPUTS/model" > "$REFLOAT_OUTPUTS/where"', outputs: {model: path, where: str}}}
    """)
    uri, where = maker.node("t").outputs["model"]["uri"], maker.node("t").outputs["where"]
    assert uri == f"file://{where}", "a path that a task hands on still leads somewhere"
    as_path = await refloat.run(READ, {"data": uri})
    as_text = await refloat.run(
        "{params: {uri: ''}, tasks: {t: {command: ['true']}}}", {"uri": where}
    )
    for run in (maker, as_path):
        await refloat.client.delete(run.run_id)
        await eventually(lambda run=run: not list(tmp_path.glob(f"home/store/{run.run_id}-*")))
        assert Path(where).read_text() == "v1\n"
    await refloat.client.delete(as_text.run_id)
    await eventually(lambda: not stored_files(tmp_path))
    assert (
        "not in the store any more" in (await refloat.run(READ, {"data": uri})).problems[0].message
    )


async def test_nothing_that_a_task_wrote_to_its_outputs_is_thrown_away(refloat, tmp_path):
    run = await refloat.run("""
        params: {rate: 1}
        tasks:
          stray: {env: {R: "${{ params.rate }}"}, script: 'cd "$REFLOAT_OUTPUTS"; echo $R | tee model.pkl > loss', outputs: {loss: float}}
          silent: {script: 'echo notes > "$REFLOAT_OUTPUTS/notes"'}
          linked: {script: 'cd "$REFLOAT_OUTPUTS"; mkdir m; echo w > m/w; ln -s absent m/latest', outputs: {m: path}}
    """)
    await refloat.client.retry(run.run_id, params={"rate": 2})
    assert (await refloat.wait(run.run_id)).node("stray").outputs == {"loss": 2}
    for number, (node, output, attempt, inner, text) in enumerate(
        [
            ("stray", "model.pkl", None, "", "2\n"),
            ("stray", "model.pkl", 1, "", "1\n"),
            ("stray", "loss", 1, "", "1.0"),
            ("silent", "notes", None, "", "notes\n"),
            ("linked", "m", None, "w", "w\n"),
        ]
    ):
        to = await refloat.client.download(
            run.run_id, node, output, tmp_path / f"got-{number}", attempt=attempt
        )
        assert (to / inner).read_text() == text


async def test_an_external_input_is_looked_at_by_each_task_that_reads_it(refloat, tmp_path):
    write(tmp_path, READ.replace("; echo spoilt", "; true"), "read.yaml")
    data = write(tmp_path, "v1", "data.csv")
    read = {"pipeline": "read.yaml", "params": {"data": str(data)}}
    tasks = {
        "first": read,
        "rewrite": {"after": "first", "script": f"echo v2 > {data}"},
        "second": read | {"after": "rewrite"},
    }
    run = await refloat.run({"tasks": tasks})
    assert [run.node(name).outputs["text"] for name in ("first", "second")] == ["v1", "v2"]


async def test_an_fsspec_store_keeps_files_and_folders(start, runner, tmp_path):
    await start(store=f"memory://{tmp_path.name}")
    run = await runner.run("""
        tasks:
          make:
            script: cd "$REFLOAT_OUTPUTS"; echo one > file; mkdir -p dir/sub; echo two > 'dir/sub/[*]'
            outputs: {file: path, dir: path}
          use:
            command: [cat, "${{ tasks.make.outputs.file }}", "${{ tasks.make.outputs.dir }}/sub/[*]"]
        """)
    assert await runner.log(run, "use") == "one\ntwo\n"
    assert run.node("make").outputs["file"]["uri"].startswith("memory://")
    saved = await runner.client.download(run.run_id, "make", "dir", tmp_path / "saved")
    assert (saved / "sub/[*]").read_text() == "two\n"


async def test_an_output_that_is_too_deep_fails_its_task_and_says_why(refloat, tmp_path):
    task = {"script": f'mkdir -p "$REFLOAT_OUTPUTS/o/{"d/" * 1200}"', "outputs": {"o": "path"}}
    run = await refloat.run({"tasks": {"a": task}})
    facts = run.node("a").attempts[-1].facts
    assert (facts.reason, "more than 256 folders deep" in facts.message) == ("OutputInvalid", True)
    await eventually(lambda: not any((tmp_path / "home/attempts").glob("*/outputs")))


async def test_a_file_whose_name_is_not_utf_8_is_downloaded(refloat, tmp_path):
    script = r"""mkdir "$REFLOAT_OUTPUTS/d"; echo x > "$REFLOAT_OUTPUTS/d/$(printf 'caf\351')" """
    task = {"script": script, "outputs": {"d": "path"}}
    run = await refloat.wait(await refloat.client.submit({"tasks": {"t": task}}))
    saved = await refloat.client.download(run.run_id, "t", "d", tmp_path / "saved")
    assert [bytes(each.relative_to(saved)) for each in saved.iterdir()] == [b"caf\xe9"]
