"""Secrets and inherited credentials never reach a log."""

from tests.support.pipelines import write
from tests.support.waiting import wait_until


def keep_secret(folder, value):
    (folder / "home/secrets/db").mkdir(parents=True)
    (folder / "home/secrets/db/password").write_text(value)
    return {"PASSWORD": {"secret": "db", "key": "password"}}


async def test_a_log_and_a_failure_are_masked(start, runner, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "inherited-key")
    await start()
    script = """
        seq 200000; printf hunt; sleep 0.1; echo er2; set -x; : "$AWS_SECRET_ACCESS_KEY"; set +x
        printf '%3977s%s' x "$PASSWORD" | tr ' ' x > "$REFLOAT_FAILURE"; false
    """
    run = await runner.run(
        {"tasks": {"leak": {"env": keep_secret(tmp_path, "hunter2"), "script": script}}}
    )

    numbers = "".join(f"{number}\n" for number in range(1, 200001))
    assert (await runner.log(run, "leak")).startswith(f"{numbers}***\n+ : ***\n")
    journal = "".join(event.model_dump_json() for event in await runner.events(run.run_id))
    assert "xxx" in journal
    assert "xh" not in journal
    assert "inherited-key" not in journal


async def test_metrics_are_read_before_the_mask(refloat, tmp_path):
    task = {
        "search": {"space": {"word": ["loss", "cost"]}, "minimize": "loss", "algorithm": "grid"},
        "env": keep_secret(tmp_path, "2345") | {"WORD": "${{ item.word }}"},
        "script": "echo $WORD=0.123456",
    }
    run = await refloat.run({"tasks": {"tune": task}})

    assert run.node("tune").outputs["best"]["metrics"]["loss"] == 0.123456
    events = await refloat.events(run.run_id)
    quoted = {e.measures.last_lines for e in events if getattr(e, "measures", None)}
    assert quoted == {"", "cost=0.1***6"}


def test_no_raw_log_is_on_disk_when_the_executor_is_killed(cli, tmp_path):
    source = """tasks: {leak: {script: 'echo "key $HF_TOKEN"; sleep 600'}}"""
    command = cli.start("run", write(tmp_path, source), HF_TOKEN="inherited-key")
    wait_until(lambda: any(log.read_text() for log in tmp_path.glob("home/attempts/*/log")))
    command.kill()

    files = [path for path in tmp_path.glob("home/attempts/**/*") if path.is_file()]
    assert b"key ***\n" in [path.read_bytes() for path in files]
    assert not any(b"inherited-key" in path.read_bytes() for path in files)
