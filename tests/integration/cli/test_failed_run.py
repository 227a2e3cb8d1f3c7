from tests.support.pipelines import lines, write

CHAIN = """
tasks:
  a: {script: 'echo a >> "$SCRATCH/ran"; echo table > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}
  b:
    script: echo b >> "$SCRATCH/ran"; echo "try $REFLOAT_ATTEMPT"; test -e "$SCRATCH/fixed"
    after: [a]
  c: {script: echo c >> "$SCRATCH/ran", after: [b]}
"""


def test_fail_look_fix_and_retry(cli, tmp_path):
    failed = cli("run", write(tmp_path, CHAIN), "--id", "r", code=1)
    why = cli("why", "r").out
    for said in ("b failed on attempt 1", "exited with code 1", "try 1", "refloat retry r"):
        assert said in failed.out
        assert said in why
    assert cli("why", "r", "--json").json["cause"]["node_id"] == "b"

    (tmp_path / "fixed").touch()
    run = cli("retry", "r", "--json").json
    assert lines(tmp_path / "ran") == ["a", "b", "b", "c"]
    assert list((tmp_path / "home/attempts").iterdir()) == []
    assert {
        "run_id",
        "name",
        "state",
        "started_at",
        "finished_at",
        "outputs",
        "problems",
    } <= run.keys()
    first, second = run["nodes"][1]["attempts"]
    assert (run["state"], first["failure"]["verdict"], second["failure"]) == (
        "succeeded",
        "user",
        None,
    )

    assert cli("get", "r", "--json").json == run
    assert cli("watch", "r", "--json").json == run
    assert cli("logs", "r", "b").out == "try 2\n"
    assert cli("logs", "r", "b", "--attempt", 1).out == "try 1\n"
    assert [each["run_id"] for each in cli("list", "--json").json["runs"]] == ["r"]
    cli("download", "r", "a", "data")
    assert (tmp_path / "data").read_text() == "table\n"
    assert cli("retry", "r", "--json", code=2).json["error"]["code"] == "not_retryable"
    assert cli.survivors() == []
