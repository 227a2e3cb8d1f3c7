"""A task gets its secrets, and their values reach no log, output, event or parameter."""

import pytest

from refloat import Refused
from tests.support.pipelines import stored_files, verdicts


async def test_a_task_gets_its_secrets_but_not_the_bus(start, runner, nats, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLOAT_NATS_URL", nats.url)
    monkeypatch.setenv("MY_OWN", "kept")
    (tmp_path / "home/secrets/db").mkdir(parents=True)
    (tmp_path / "home/secrets/db/dsn").write_text("hunter2\n")
    await start()
    run = await runner.run("""
        tasks:
          leak: {env: {DSN: {secret: db, key: dsn}}, script: env; exit 1}
          lack: {env: {DSN: {secret: db, key: other}}, command: ["true"], retry: 5}
        """)
    seen = await runner.log(run, "leak")
    assert {"DSN=***", "MY_OWN=kept"} <= set(seen.splitlines())
    assert nats.token not in seen
    assert verdicts(run.node("lack")) == [("fatal", "secret-file-missing")]
    assert not any("hunter2" in e.model_dump_json() for e in await runner.events(run.run_id))


async def test_a_secret_reaches_neither_a_value_nor_a_failure(refloat, tmp_path):
    (tmp_path / "home/secrets/db").mkdir(parents=True)
    (tmp_path / "home/secrets/db/dsn").write_text("correct-horse")
    run = await refloat.run("""
        defaults: {env: {DSN: {secret: db, key: dsn}}}
        tasks:
          value: {script: 'echo "url=$DSN" > "$REFLOAT_OUTPUTS/o"', outputs: {o: str}}
          number: {script: 'echo "$DSN" > "$REFLOAT_OUTPUTS/o"', outputs: {o: int}}
          failure: {script: 'echo "cannot log in with $DSN" > "$REFLOAT_FAILURE"; exit 1'}
    """)
    assert verdicts(run.node("value")) == [("fatal", "output-holds-secret")]
    assert run.node("failure").reason.endswith("cannot log in with ***")
    assert not any("correct-horse" in e.model_dump_json() for e in await refloat.events(run.run_id))
    assert not any(b"correct-horse" in path.read_bytes() for path in stored_files(tmp_path))


async def test_a_credential_is_refused_as_a_parameter_but_a_weak_one_fails_no_output(
    start, runner, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abcdef")
    monkeypatch.setenv("PGPASSWORD", "postgres")
    await start()
    source = """{params: {p: ""}, tasks: {t: {command: [sh, -c, 'echo "$0" > "$REFLOAT_OUTPUTS/o"', "${{ params.p }}"], outputs: {o: str}}}}"""
    with pytest.raises(Refused, match=r"params\.p holds the value of HF_TOKEN"):
        await runner.submit(source, {"p": "Bearer hf_0123456789abcdef"})
    assert (await runner.run(source, {"p": "postgres"})).node("t").outputs == {"o": "postgres"}
