"""The manual agrees with the code: its links, examples, schemas and lists are checked here."""

import functools
import json
import re
import runpy

import jsonschema
import pytest
import yaml

from refloat.common import telemetry
from refloat.config.operator_file import read_config
from refloat.config.settings import Settings
from refloat.protocol import events
from refloat_compiler.compile import compile_source
from refloat_retry.judge import check_config
from tests.support.cli import REPOSITORY
from tests.support.pipelines import write

DOCS = REPOSITORY / "docs"
GENERATED = runpy.run_path(str(REPOSITORY / "scripts/generate"))["PAGES"]
PAGES = [
    *sorted(REPOSITORY.glob("*.md")),
    REPOSITORY / "tests/README.md",
    *sorted(DOCS.rglob("*.md")),
]


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_current(name):
    assert (DOCS / name).read_text() == GENERATED[name](), "run scripts/generate"


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_links_to_sections_lead_to_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page.parent / (target or page.name), anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)\)", page.read_text())
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []


def test_the_index_lists_every_page():
    index = (DOCS / "README.md").read_text()
    pages = [str(page.relative_to(DOCS)) for page in DOCS.glob("*/*.md")]
    assert pages
    assert [page for page in pages if f"]({page})" not in index] == []


def test_the_pipelines_in_the_docs_compile():
    blocks = [b for page in PAGES for b in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]
    pipelines = [block for block in blocks if re.search(r"(?m)^tasks:", block)]
    assert pipelines
    files = dict.fromkeys(("src/model.py", "settings.toml", "fit.py"), "")
    compiled = (
        compile_source(t, files=files if re.search(r"files: \[", t) else {}, backend=None)
        for t in pipelines
    )
    assert [problem for each in compiled for problem in each.problems] == []
    validator = jsonschema.Draft202012Validator(
        json.loads((DOCS / "pipeline.schema.json").read_text())
    )
    for text in pipelines:
        validator.validate(yaml.safe_load(text))
    assert not validator.is_valid({"tasks": {"group": {"tasks": {"t": {"comand": ["a"]}}}}})


def test_the_operators_file_in_the_docs_is_valid(tmp_path):
    block = re.search(
        r"(?s)```yaml\n(allow:.*?)```", (DOCS / "reference/operator-file.md").read_text()
    )[1]
    check_config(config := read_config(write(tmp_path, block)))
    assert config.kinds[0].templates == ("spec.workers.*.template",)


def test_every_setting_is_documented():
    text = (DOCS / "reference/settings.md").read_text()
    documented = re.findall(r"(?m)^\| `REFLOAT_(\w+)` \|", text)
    # The steps' Python is read from the variables of each run, and not once for a service.
    assert sorted(documented) == sorted(name.upper() for name in [*Settings.model_fields, "python"])


async def test_real_events_fit_the_schema(refloat):
    validator = jsonschema.Draft202012Validator(
        json.loads((DOCS / "events.schema.json").read_text())
    )
    run = await refloat.run(
        "tasks: {t: {script: test $REFLOAT_ATTEMPT = 3, retry: {limit: 1, backoff: 0}}}"
    )
    await refloat.client.retry(run.run_id)
    public = [e for e in await refloat.events(run.run_id) if isinstance(e, events.PUBLIC_EVENTS)]
    assert len({event.type for event in public}) == 11
    for event in public:
        validator.validate(event.model_dump(mode="json"))
    assert validator.is_valid({"type": "RunSubmitted", "run_id": "r", "source": ""})
    assert not validator.is_valid({"type": "RunSubmitted", "run_id": "r"})


def test_the_asyncapi_document_refers_only_to_what_it_has():
    text = (DOCS / "asyncapi.json").read_text()
    references = set(re.findall(r'"\$ref": "#/([^"]+)"', text))
    assert "components/schemas/RunDeleteRequested" in references
    for reference in references:
        assert functools.reduce(dict.get, reference.split("/"), json.loads(text)), reference


def test_every_metric_is_documented():
    text = (DOCS / "reference/operations.md").read_text()
    families = [metric.describe()[0] for metric in vars(telemetry.enable()).values()]
    names = [each.name + "_total" * (each.type == "counter") for each in families]
    assert len(names) == 8
    assert [name for name in names if f"`{name}`" not in text] == []
