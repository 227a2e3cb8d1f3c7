"""Every name that a release's user docs show is still there. Each list comes from the release."""

import json
import re
import runpy
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from refloat.common.errors import Refused
from refloat.config.settings import Settings, load_settings
from tests.compatibility.batch import run_all
from tests.compatibility.old_home import expect
from tests.compatibility.releases import blocks, quoted
from tests.compatibility.schemas import Comparison
from tests.support.cli import REPOSITORY
from tests.support.install import call

GENERATED = runpy.run_path(str(REPOSITORY / "scripts/generate"))["PAGES"]
CHART = "deploy/helm/refloat"


def lost(before, now, where=""):
    return [f"{where}{name} is gone" for name in before if name not in now]


@pytest.mark.slow
def test_python_names_methods_and_attributes(release, tmp_path):
    script = Path(__file__).with_name("python_names.py")
    old, new = (
        json.loads(call(python, "-P", script, cwd=tmp_path))
        for python in (release.program.with_name("python"), sys.executable)
    )
    assert "from_nodes" in old["classes"]["Client"]["methods"]["retry"]
    assert lost(old["names"], new["names"]) == []
    losses = []
    for name, was in old["classes"].items():
        now = new["classes"][name]
        for part in ("bases", "attributes", "awaited"):
            losses += lost(was[part], now[part], f"of {name}'s {part}, ")
        schemas = was["schema"], now["schema"]
        losses += Comparison(*schemas).of_output(*schemas, name)
        for method in was["methods"].keys() & now["methods"].keys():
            before, after = was["methods"][method], now["methods"][method]
            losses += lost(before, after, f"{name}.{method}'s argument ")
            for argument, given in after.items():
                earlier = before.get(argument, {"position": None, "required": False})
                moved = earlier["position"] not in (None, given["position"])
                if moved or given["required"] > earlier["required"]:
                    losses.append(f"{name}.{method}'s {argument} has moved or is now required")
    assert losses == []


@pytest.mark.slow
def test_commands_and_flags(release, cli):
    """A command's flags are those of the release's help that its docs mention."""

    def flags(text):
        return set(re.findall(r"(?<![\w-])(?:--[a-z][a-z-]*|-[a-z])(?![\w-])", text))

    usages = release.names("commands.md", "Command")
    commands = [usage.split()[0] for usage in usages]
    settings = release.names("commands.md", "Variable")[:6]  # "The first six are flags too."
    documented = flags(release.manual) | {f"--{n.lower().replace('_', '-')}" for n in settings}
    asked = [[command, "--help"] for command in commands]
    old, new = (run_all(program, asked, cli.folder) for program in (release.program, cli.program))
    losses = []
    for usage, command, (_, before, _), (code, now, _) in zip(
        usages, commands, old, new, strict=True
    ):
        assert flags(usage) <= flags(before)
        assert code == 0, f"refloat {command} is gone"
        # An option begins a line of the help. Its name may also occur in another's description.
        options = flags(" ".join(re.findall(r"(?m)^[│|][ *]{1,5}((?:--?[\w-]+,? *)+)", now)))
        losses += lost(sorted(flags(before) & documented), options, f"refloat {command} ")
    assert losses == []
    services = release.json(f"{CHART}/values.schema.json")["properties"]["services"]["properties"]
    assert lost(services, re.findall(r"\w+", new[commands.index("serve")][1])) == []


def test_settings(release, monkeypatch):
    rows = release.rows("commands.md", "Variable")
    for name in release.names("commands.md", "Variable"):
        with monkeypatch.context() as patch:
            patch.setenv(f"REFLOAT_{name}", "1")
            try:
                assert name.lower() in load_settings().model_fields_set, f"{name} is ignored"
            except Refused as refusal:  # It was read, although 1 does not suit it.
                assert f"REFLOAT_{name}" in refusal.message
    for variable, default, meaning in rows:
        name = quoted(variable)[0]
        if default.startswith("`") and default.endswith("`"):
            others = quoted(meaning) if meaning.startswith("Or ") else []
            assert getattr(load_settings(**{name.lower(): default[1:-1]}), name.lower()) == (
                Settings.model_fields[name.lower()].default
            ), f"{name} has another default"
            for value in filter(str.islower, others):
                assert getattr(load_settings(**{name.lower(): value}), name.lower()) == value


def test_commands_replies_and_events(release):
    old, new = (
        release.json("docs/events.schema.json"),
        json.loads(GENERATED["events.schema.json"]()),
    )
    assert lost(*([each["$ref"] for each in s] for s in (old["oneOf"], new["anyOf"]))) == []
    commands, comparison, losses = release.names("events.md", "Command"), Comparison(old, new), []
    for reference in old["oneOf"]:
        name = reference["$ref"].rpartition("/")[2]
        compare = comparison.of_input if name in commands else comparison.of_output
        losses += compare(reference, reference, name)
    assert losses == []

    def subjects(document):
        channels = json.loads(document)["channels"].values()
        return [f"{name} on {each['address']}" for each in channels for name in each["messages"]]

    before = subjects(release.text("docs/asyncapi.json"))
    assert lost(before, subjects(GENERATED["asyncapi.json"]())) == []


def test_the_pipeline_format(release, cli):
    old = release.json("docs/pipeline.schema.json")
    new = json.loads(GENERATED["pipeline.schema.json"]())
    assert Comparison(old, new).of_input(old, new, "pipeline") == []

    # The schema does not list these, so the compiler is asked.
    pipelines = [text for text in blocks(release.manual, "yaml") if re.search("(?m)^tasks:", text)]
    fields = {quoted(name)[0]: meaning for name, meaning in release.rows("format.md", "Field")}
    types = quoted(fields["params"].partition("Types:")[2])
    task = {"command": ["true"], "outputs": {f"o{n}": t for n, t in enumerate([*types, ["path"]])}}
    pipelines.append(json.dumps({"tasks": {"t": task}}))
    pipelines += [
        json.dumps({"tasks": {"t": {"command": ["true"], "search": search}}})
        for search in searches(release)
    ]
    for number, text in enumerate(pipelines):
        (cli.folder / f"{number}.yaml").write_text(text)
    expect(cli, *((0, "check", f"{number}.yaml") for number in range(len(pipelines))))


def searches(release):
    """A search for each algorithm, each of its settings, and each way to collect metrics."""
    space = {
        "x": {"min": 1, "max": 9, "step": 1, "type": "int"},
        "y": {"min": 0.5, "max": 1.5, "step": 0.5},
    }
    base = {"space": space, "minimize": "loss", "trials": 30}
    samples = {"initial": 2, "candidates": 5, "gamma": 0.5, "prior_weight": 1.0, "sigma": 0.2}
    samples |= {"budget": "x", "max_budget": 9, "eta": 3}
    for names, settings, _ in release.rows("search.md", "Name"):
        listed = re.findall(r"(?:^|, )`(\w+)`(?: \((.*?)\))?", settings)
        given = {key: samples[key] for key, choices in listed if not quoted(choices)}
        variants = [{key: choice} for key, choices in listed for choice in quoted(choices)]
        for name in quoted(names):
            for variant in variants or [{}]:
                yield base | {"algorithm": {"name": name, **given, **variant}}
    collectors = {
        "file": {"file": "metrics.txt"},
        "format: json": {"file": "metrics.txt", "format": "json"},
        "patterns": {"patterns": [r"(\w+) is (\S+)"]},
        "tensorboard": {"tensorboard": "events"},
        "pod_labels": {"pod_labels": {"role": "chief"}},
    }
    for name in release.names("search.md", "`collect`"):
        yield base | {"collect": collectors[name]}
    yield base | {
        "space": {"x": {"min": 0.1, "max": 1, "distribution": "normal"}},
        "metrics": {"a": "latest", "b": "min", "c": "max"},
        "early_stopping": {"min_trials": 3, "start_step": 4},
    }


def test_the_names_of_rules(release):
    """Pipelines and the operator's file name rules, and verdicts carry the names."""
    before = release.names("rules.md", "Rule")
    assert lost(before, re.findall(r"(?m)^\| `([\w-]+)`", GENERATED["reference/rules.md"]())) == []


def test_the_operators_file(release, cli):
    [text] = [block for block in blocks(release.manual, "yaml") if block.startswith("allow:")]
    fuller = yaml.safe_load(text)  # With what the comments of the docs' example add.
    fuller["spot"] |= {"affinity": {}, "priorityClassName": "low"}
    fuller["kinds"] += [
        fuller["kinds"][0] | {"kind": n.title(), "lifetime": n} for n in ("run", "data")
    ]
    (cli.folder / "pipeline.yaml").write_text(
        "tasks: {t: {resource: {apiVersion: example.com/v1, kind: Simulation, metadata: {namespace: research}}}}"
    )
    for config in (text, json.dumps(fuller)):
        (cli.folder / "config.yaml").write_text(config)
        cli("check", "pipeline.yaml", "--backend", "kubernetes", REFLOAT_CONFIG="config.yaml")


def test_the_charts_values(release):
    old = release.json(f"{CHART}/values.schema.json")
    new = json.loads((REPOSITORY / CHART / "values.schema.json").read_text())
    assert Comparison(old, new).of_input(old, new, "values") == []
    values = yaml.safe_load(release.text(f"{CHART}/values.yaml"))
    for document in (values, *map(yaml.safe_load, blocks(release.text("docs/deploy.md"), "yaml"))):
        jsonschema.validate(document, new)

    def words(chart):
        templates = "".join(path.read_text() for path in chart.glob("templates/*"))
        return set(re.findall(r"\w+", " ".join(re.findall(r"(?s){{.*?}}", templates))))

    # A value that the schema accepts and no template reads is lost too.
    read = words(release.source / CHART) & set(re.findall(r'"(\w+)":', json.dumps(values)))
    assert lost(sorted(read), words(REPOSITORY / CHART)) == []


@pytest.mark.parametrize(
    ("heading", "files"),
    [("Build argument", ["Dockerfile"]), ("In `deploy/.env`", ["compose*.yaml", "up"])],
)
def test_the_variables_of_the_image_and_compose(release, heading, files):
    paths = [path for pattern in files for path in (REPOSITORY / "deploy").glob(pattern)]
    code = re.sub(r"(?m)^ *#.*", "", "".join(path.read_text() for path in paths))
    assert lost(release.names("deploy.md", heading), re.findall(r"\w+", code)) == []
