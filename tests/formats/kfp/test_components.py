"""What a component is given, and the Python in which it runs."""

import importlib.util
import json
import os
import sys
import uuid
from datetime import datetime

import pytest
import yaml

from tests.support.kfp import (
    check_training,
    check_values,
    compile_to,
    compile_training,
    compiled,
    nodes_of,
    notes,
    run_kfp,
    shown,
)
from tests.support.pipelines import verdicts
from tests.support.processes import build_wheel

pytestmark = pytest.mark.slow


async def test_prepare_train_evaluate(refloat, tmp_path):
    await check_training(refloat, await refloat.run(compile_training(tmp_path), {"rows": 50}))


async def test_values_arrive_as_the_component_typed_them(refloat, tmp_path):
    check_values(await refloat.run(compile_to(tmp_path, "flat:values"), {"whole": "5"}))


async def test_a_memory_limit_from_an_upstream_output_is_fatal(refloat, tmp_path):
    run = await refloat.run(compile_to(tmp_path, "flat:sized"))
    assert verdicts(run.node("with-default-2")) == [("fatal", "invalid-spec")]
    assert "resourceMemoryLimit" in run.cause.message


async def test_the_placeholders_about_the_run(refloat):
    run = await run_kfp(refloat, "containers:about", run_id="r")
    one, two = (node.outputs["Output"] for node in nodes_of(run, "facts"))
    assert (one["name"], one["resource"], one["own_report"]) == ("r", "about-r", True)
    assert (one["task"], two["task"]) == ("facts", "facts-2")
    assert uuid.UUID(one["id"]) == uuid.UUID(two["id"])
    assert uuid.UUID(one["task_id"]) != uuid.UUID(two["task_id"])
    assert {datetime.fromisoformat(one[key]) for key in ("created", "scheduled")} == {
        run.started_at.replace(microsecond=0)
    }
    assert one["root"].startswith(str(refloat.folder / "home/store"))
    assert (run.node("by-default").outputs["said"], shown(run)) == ("r by-default", ["run r"])
    given = await run_kfp(refloat, "containers:about", {"label": "{{$.pipeline_root}}"})
    assert shown(given) == ["{{$.pipeline_root}}"]


async def test_an_f_string_in_a_variable_is_filled_in(refloat):
    run = await run_kfp(refloat, "markers:variables", {"name": "$(HOME)"})
    assert sorted(node.outputs["said"] for node in nodes_of(run, "shell")) == [
        "$(HOME) made", "7 1 made 2", "8 1 made 2", "inner made",
    ]  # fmt: skip


async def test_argos_variables_differ_from_run_to_run(refloat):
    ids = set()
    for name in ("one", "two"):
        run = await run_kfp(refloat, "markers:argo", {"folder": "m/{{workflow.uid}}"}, run_id=name)
        ids.add(uid := run.node("echo").outputs["said"])
        assert shown(run) == sorted([f"{uid} argo-{name} {{{{item}}}}", f"m/{uid}"])
        assert run.node("shell").outputs == {"said": uid}
    assert len(ids) == 2


async def test_a_containers_arguments_and_outputs(refloat):
    run = await run_kfp(refloat, "containers:command_lines")
    made = run.node("reporting").outputs
    assert repr([made[key] for key in ("text", "on", "rate", "n")]) == repr([" a\n", True, 2.0, 4])
    parts, *words = run.outputs["Output"]
    assert [part["type"]["schemaTitle"] for part in json.loads(parts)] == ["system.Dataset"] * 2
    assert words == [
        "true", "--rate=2", '{"a": 1}', '{"k": [1]}', "has data", "z0", "no", "<->",
        "hello $(UNSET)",
    ]  # fmt: skip
    assert shown(run) == ["d x2 plain."]


async def test_task_config_gets_the_settings_in_place_of_the_task(refloat):
    config = (await run_kfp(refloat, "pods:passed_through")).outputs["Output"]
    volume = config["volumes"][0]["name"]
    assert config == {
        "resources": {"requests": {"cpu": "900"}, "limits": {"example.com/gpu": "8"}},
        "node_selector": {"disk": "ssd"},
        "tolerations": [{"key": "a", "operator": "Exists"}],
        "volumes": [{"name": volume, "persistentVolumeClaim": {"claimName": "data"}}],
        "volume_mounts": [{"name": volume, "mountPath": "/data"}],
        "env": [{"name": "MODE", "value": "fast"}],
        "affinity": None,
        "resource_claims": None,
        "own": "fast",
    }


async def test_a_secrets_name_may_come_from_outside_its_group(refloat, tmp_path):
    (tmp_path / "home/secrets/login").mkdir(parents=True)
    (tmp_path / "home/secrets/login/user").write_text("ada")
    run = await run_kfp(refloat, "pods:secrets")
    assert [node.outputs for node in nodes_of(run, "shell")] == [{"said": "ada"}] * 4


async def test_placement_is_noted_and_does_not_hold_a_process_up(refloat):
    run = await run_kfp(refloat, "pods:selected")
    assert shown(run) == ["default"]
    assert "nodeSelector" in notes(run)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Makes two local wheels the only packages that pip can find."""
    build_wheel(tmp_path, "greeting", "hello")
    build_wheel(tmp_path, "farewell", "goodbye")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))


async def test_packages_go_into_one_cached_environment(index, start, runner, tmp_path):
    await start()
    pipeline = compile_to(tmp_path, "flat:packages")

    run = await runner.run(pipeline)
    hello, first = run.node("first").outputs["Output"].split()
    goodbye, second = run.node("second").outputs["Output"].split()
    assert (hello, goodbye) == ("hello", "goodbye")
    assert first == second
    assert first.startswith(str(tmp_path / "home"))
    importlib.invalidate_caches()
    assert importlib.util.find_spec("greeting") is None
    assert verdicts(run.node("hopeless")) == [("fatal", "package-install-failed")]
    assert "no-such-package" in run.cause.message

    for wheel in tmp_path.glob("*.whl"):
        wheel.unlink()
    assert (await runner.run(pipeline, cache=False)).node("first").outputs == run.node(
        "first"
    ).outputs


PIP = "PIP_DISABLE_PIP_VERSION_CHECK=1 python3 -m pip install --quiet"
PREAMBLES = {
    "apart": f"{PIP} 'kfp==2.7.0' '--no-deps' 'typing-extensions>=3.7.4,<5; python_version<\"3.9\"' && {PIP} 'greeting'",
    "together": f"{PIP} 'greeting' 'kfp==2.0.0-rc.2'",
    "version 1": f"({PIP} 'greeting' || {PIP} 'greeting' --user)",
    "by hand": f"export WANTED=greeting; {PIP} $WANTED",
}


@pytest.mark.parametrize("style", PREAMBLES)
async def test_other_preambles_need_no_old_sdk_and_change_no_python(index, start, runner, style):
    spec = yaml.safe_load(compiled("flat:first"))
    command = spec["deploymentSpec"]["executors"]["exec-first"]["container"]["command"]
    command[2] = f'{PREAMBLES[style]} && "$0" "$@"'
    if style == "together":
        command[5] = command[5].replace("kfp.dsl.executor_main", "kfp.components.executor_main")
    await start()
    run = await runner.run(spec)
    assert run.state == "succeeded", run.cause
    assert run.outputs["Output"].startswith(f"hello {runner.folder}/home")


async def test_refloats_own_sdk_serves_if_the_python_on_the_path_has_none(
    start, runner, monkeypatch
):
    folders = os.environ["PATH"].split(os.pathsep)
    monkeypatch.setenv("PATH", os.pathsep.join(f for f in folders if not f.startswith(sys.prefix)))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    await start()
    assert (await run_kfp(runner, "loops:total", {"numbers": [1, 2]})).outputs == {"Output": 3}


async def test_inputs_too_large_for_one_argument_fail_at_once(refloat):
    run = await run_kfp(refloat, "loops:total", {"numbers": [0] * 50_000}, "failed")
    assert "too long" in run.cause.message
    assert len(run.node("total").attempts) == 1
