"""Submit and Retry in a real browser: a task gets what was typed and chosen, and nothing else."""

import asyncio
import json
import re
import sys

import pytest
from playwright.async_api import expect

from tests.support.pipelines import HOLD, lines, write

pytestmark = pytest.mark.slow

LARGE = 2**53 + 1
"""The first integer that a JavaScript number cannot hold."""
REPORT = (
    "import json, sys; print(json.dumps([a[1:] for a in sys.argv[2:]])); sys.exit(int(sys.argv[1]))"
)


def reporting(params, exit_code=0):
    """A pipeline whose task `t` prints the text of each parameter as it got it."""
    # Without the = a list would become several arguments.
    words = [f"=${{{{ params.{name} }}}}" for name in params]
    command = [sys.executable, "-c", REPORT, str(exit_code), *words]
    return {"params": params, "tasks": {"t": {"command": command}}}


class User:
    """Fills in and sends the Submit and Retry forms. `go` is the button that sends a form."""

    def __init__(self, page, refloat, gateway):
        self.page, self.refloat, self.url = page, refloat, gateway.url
        self.status = page.locator("form").get_by_role("status")
        self.go = page.locator("form button.primary")

    def field(self, name):
        return self.page.locator("form").get_by_label(name, exact=True)

    async def open_submit(self, source=None):
        await self.page.goto(f"{self.url}/#/submit")
        if source:
            await self.field("Source").fill(
                source if isinstance(source, str) else json.dumps(source)
            )

    async def open_retry(self, run_id):
        await self.page.goto(f"{self.url}/#/runs/{run_id}")
        await self.page.get_by_role("button", name="Retry", exact=True).click()

    async def pause(self):
        """Waits until the form has finished checking what was typed."""
        await expect(self.status).not_to_contain_text("Checking")

    async def type(self, name, *strokes):
        """Types text, or keys in <brackets>, at the end of a field, with a pause after each stroke."""
        await self.field(name).click()
        await self.page.keyboard.press("Control+End")
        for stroke in strokes:
            if key := re.fullmatch(r"<(.+)>", stroke):
                await self.page.keyboard.press(key[1])
            else:
                await self.page.keyboard.type(stroke, delay=20)
            await self.pause()

    async def run(self):
        await self.go.click()
        return await self.ended()

    async def ended(self):
        await expect(self.page.locator("form")).to_have_count(0)
        return await self.refloat.wait(self.page.url.rpartition("/")[2])

    async def received(self):
        """Sends the form of a `reporting` pipeline, and returns the values that its task got."""
        return json.loads(await self.refloat.log(await self.run(), "t"))

    async def lose_next_reply(self, path):
        """The request is carried out, and the page is told that the connection broke."""

        async def lose(route):
            await route.fetch()
            await route.abort()

        await self.page.route(f"**/api/v1/{path}", lose, times=1)


@pytest.fixture
def user(page, refloat, gateway):
    return User(page, refloat, gateway)


async def test_fields_stay_in_place_and_edits_outlive_a_typo_in_the_source(user):
    source = reporting({"epochs": 10, "batch": 32, "toString": "d"})
    await user.open_submit(source)
    await user.type("epochs", "<Backspace>", "<Backspace>")
    await expect(user.field("epochs")).to_have_accessible_description(re.compile("is not an int"))
    await expect(user.go).to_be_disabled()
    for digit in "50":
        await user.page.keyboard.type(digit)
        await user.pause()
    await user.type(
        "batch", "<Backspace>", "2"
    )  # It is 32 again, but now because the user says so.

    await user.field("Source").fill(json.dumps(source).replace("epochs", "epoch"))
    await expect(user.field("epoch")).to_have_value("10")
    await expect(user.status).to_contain_text("is valid")
    await user.field("Source").fill(json.dumps(source).replace('"batch": 32', '"batch": 64'))
    assert await user.received() == ["50", "32", "d"]


@pytest.mark.parametrize("form", ["submit", "retry"])
async def test_an_edit_changes_only_what_was_typed(user, refloat, form):
    # For each parameter: its value, the strokes, and the text that the task must get.
    left = "<ArrowLeft>"
    cases = {
        "lines": ("a\nb", ["<Enter>", "c"], "a\nb\nc"),
        "crlf": ("a\r\nb", ["<Enter>", "c"], "a\r\nb\r\nc"),
        "mixed": ("a\r\nb\nc\rd", [left, left, "!"], "a\r\nb\nc!\rd"),
        "grown": (" a", ["<Shift+Enter>", "b "], " a\nb "),
        "large": (LARGE, ["1"], f"{LARGE}1"),
        "numbers": ([LARGE, 1.0, 1e-7], [left, ",2"], f"[{LARGE}, 1.0, 1e-07, 2]"),
        "table": ({"id": 2**70}, [left, ',"x":2.0'], f'{{"id": {2**70}, "x": 2.0}}'),
        "like_json": ('{"a":1.10}', [left, "0"], '{"a":1.100}'),
        "emptied": ("x", ["<Backspace>"], ""),
        "untouched": ([LARGE, 1.0], [], f"[{LARGE}, 1.0]"),
    }
    source = reporting({name: value for name, (value, _, _) in cases.items()}, exit_code=1)
    if form == "submit":
        await user.open_submit(source)
    else:
        await user.open_retry((await refloat.run(source)).run_id)
    for name, (_, strokes, _) in cases.items():
        await user.type(name, *strokes)
    await user.type("untouched", "oops")
    await user.page.get_by_role("button", name="Reset untouched").click()
    assert await user.received() == [wanted for _, _, wanted in cases.values()]
    await user.page.get_by_role("link", name="Results").click()
    await expect(user.page.locator(".values").first).to_contain_text(f"[{LARGE},1.0]")


@pytest.mark.filterwarnings("ignore")
async def test_an_optional_parameter_is_unset_until_it_is_edited(user, refloat):
    from kfp import compiler, dsl

    @dsl.container_component
    def optional(unset: str = None, empty: str = None, count: int = None):  # noqa: RUF013
        return dsl.ContainerSpec(image="python:3.11", command=["false"])

    compiler.Compiler().compile(optional, str(path := refloat.folder / "optional.yaml"))
    await user.open_submit()
    await user.field("Pipeline").set_input_files(path)
    await expect(user.field("unset")).to_have_attribute("placeholder", "not set")
    await user.type("empty", "x", "<Backspace>")
    await expect(user.field("empty")).to_have_attribute("placeholder", "empty")
    await user.type("count", "7")
    assert (await user.run()).params == {"empty": "", "count": 7}

    await user.open_retry((await user.refloat.client.list())[0].run_id)
    await user.type("unset", "now")
    assert (await user.run()).params == {"empty": "", "count": 7, "unset": "now"}


async def test_a_json_parameter_that_holds_text_stays_text(user):
    await user.open_submit(reporting({"word": {"type": "json", "default": "12"}}))
    await user.type("word", "<ArrowLeft>", "3")
    assert (await user.run()).params == {"word": "123"}


async def test_retry_shows_a_path_as_it_was_given_and_sends_only_edits(user, refloat):
    for name in ("old", "new"):
        (refloat.folder / name).write_text(name)
    task = {
        "command": ["sh", "-c", 'cat "$0"; exit $1', "${{ params.data }}", "${{ params.code }}"]
    }
    source = {"params": {"data": {"type": "path"}, "code": 1}, "tasks": {"t": task}}
    run = await refloat.run(source, {"data": str(refloat.folder / "old")})
    await user.open_retry(run.run_id)
    await expect(user.field("data")).to_have_value(str(refloat.folder / "old"))
    await user.type("data", *["<Backspace>"] * 3, "new")
    await expect(user.go).to_be_enabled()
    async with user.page.expect_request("**/retry") as sent:
        assert await refloat.log(await user.run(), "t") == "new"
    assert (await sent.value).post_data_json["params"] == {"data": str(refloat.folder / "new")}


async def test_a_preview_is_only_ever_of_what_would_run(user, refloat):
    each = {"for_each": [1, 2, 3], "command": ["echo", "${{ params.word }}"]}
    tasks = {"each": each, "last": {"command": ["false"], "after": ["each"]}}
    await user.open_retry((await refloat.run({"params": {"word": "a"}, "tasks": tasks})).run_id)
    await expect(user.status).to_contain_text("1 to run, 3 kept")

    asked, released, answered = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def delay(route):
        reply = await route.fetch()
        asked.set()
        await released.wait()
        await route.fulfill(response=reply)
        answered.set()

    await user.page.route("**/retry", delay, times=1)
    await user.field("word").press_sequentially("b")
    await asked.wait()
    await expect(user.status).to_have_text("Checking…")
    await expect(user.go).to_be_disabled()
    await user.page.keyboard.press("Enter")

    await user.page.keyboard.press("Backspace")
    await expect(user.status).to_contain_text("1 to run, 3 kept")
    released.set()  # The answer about the word that is no longer there comes last.
    await answered.wait()
    await user.page.evaluate("fetch('api/v1/auth').then(() => new Promise(requestAnimationFrame))")
    await expect(user.status).to_contain_text("1 to run, 3 kept")
    run = await user.run()
    assert (run.epoch, run.params, len(run.node("each[0]").attempts)) == (2, {"word": "a"}, 1)


async def test_a_run_gets_the_chosen_files_as_they_are_at_the_click(user, refloat):
    def choose(label, *paths):
        return user.field(label).set_input_files(paths)

    folder = refloat.folder
    main = write(folder, "name: first\nparams: {n: 1}\ntasks: {a: {pipeline: middle.yaml}}")
    middle = write(folder, "tasks: {b: {pipeline: ./the end.yaml}}", "middle.yaml")
    end = "files: [data, middle.yaml]\ntasks: {c: {script: cat data; test -e middle.yaml}}"
    end, data = write(folder, end, "the end.yaml"), write(folder, "old", "data")
    await user.open_submit()
    await choose("Pipeline", main)
    await choose("Files beside it", middle, end)
    await expect(user.status).to_contain_text("there is no file 'data'")
    await choose("Files beside it", data, write(folder, "", "stray"))
    await expect(user.status).to_contain_text("'stray' was sent but not listed")
    await user.page.get_by_role("button", name="Remove stray").click()
    await user.type("n", "0")
    await expect(user.status).to_contain_text("first is valid")

    for label, path, text in (
        ("Pipeline", main, main.read_text().replace("first", "again")),
        ("Files beside it", data, "newer"),
    ):
        path.write_text(text)
        await expect(user.page.get_by_role("alert")).to_contain_text(f"{path.name} has changed")
        await expect(user.status).not_to_contain_text("valid")
        await expect(user.go).to_be_disabled()
        await choose(label, path)
        await expect(user.status).to_contain_text("again is valid")

    await choose("Pipeline", write(folder, "", "other.py"))
    await expect(user.go).to_be_disabled()
    await choose("Pipeline", main)
    await expect(user.go).to_be_enabled()
    # In a tab that is not seen the files are not watched, so only the click itself can notice.
    await user.page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    data.write_text("newest")
    await user.go.click()
    await expect(user.page.get_by_role("alert")).to_contain_text("data has changed")
    await choose("Files beside it", data)
    run = await user.run()
    assert (await refloat.log(run, "a/b/c"), run.params) == ("newest", {"n": 10})
    assert len(await refloat.client.list()) == 1


async def test_fixing_a_rejected_run_keeps_its_files_and_parameters(user, refloat):
    write(refloat.folder, "kept", "data")
    source = """
    files: [data]
    params: {n: 1, word: a}
    tasks: {t: {command: [sh, -c, 'cat data; echo " $0 $1"', '${{ params.n }}', '${{ params.word }}']}}
    oops: 1"""
    await user.open_retry((await refloat.run(source, {"n": "2x", "word": "b"})).run_id)
    await expect(user.field("n")).to_have_value("2x")
    await user.type("Source", "<Shift+Home>", "<Backspace>")
    await user.type("n", "<Backspace>")
    assert await refloat.log(await user.run(), "t") == "kept 2 b\n"


async def test_the_form_checks_for_the_back_end_that_would_run_it(user):
    await user.open_submit("tasks: {t: {resource: {apiVersion: batch/v1, kind: Job, spec: {}}}}")
    await expect(user.status).to_contain_text("without choosing a back end")
    await user.field("Back end").select_option("process")
    await expect(user.status).to_contain_text("kubernetes", ignore_case=True)
    await expect(user.go).to_be_disabled()


async def test_a_lost_reply_or_a_double_click_runs_nothing_twice(user, refloat):
    alert = user.page.get_by_role("alert")
    source = {"params": {"n": 1}, "tasks": {"t": {"script": 'echo x >> "$SCRATCH/ran"; false'}}}
    await user.open_submit(source)
    await user.lose_next_reply("runs")
    await user.go.click()
    await expect(alert).to_contain_text("You can send it again")
    await user.go.dblclick()
    run = await user.ended()
    assert (len(await refloat.client.list()), lines(refloat.folder / "ran")) == (1, ["x"])

    await user.open_retry(run.run_id)
    await expect(user.go).to_be_enabled()
    await user.lose_next_reply("runs/*/retry")
    await user.go.dblclick()
    await expect(alert).to_contain_text("has been retried since")
    await expect(user.go).to_be_disabled()
    assert ((await refloat.wait(run.run_id)).epoch, lines(refloat.folder / "ran")) == (2, ["x"] * 2)

    await user.open_submit(source)
    await user.lose_next_reply("runs")
    await user.go.click()
    await user.type("n", "0")
    await user.go.click()
    await expect(alert).to_contain_text("What you sent earlier did arrive")
    assert len(await refloat.client.list()) == 2
    assert (await user.run()).params == {"n": 10}


async def test_a_cancel_that_is_sent_again_spares_the_cleanup(user, refloat):
    page = user.page
    run_id = await refloat.submit(
        {"tasks": {"t": {"script": HOLD}}, "finally": {"tidy": {"script": HOLD}}}
    )
    await refloat.held()
    await page.goto(f"{user.url}/#/runs/{run_id}")
    await user.lose_next_reply("runs/*/cancel")
    await page.get_by_role("button", name="Cancel").click()
    await page.get_by_role("button", name="Cancel the run").click()
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
    await refloat.held(2)
    await page.get_by_role("button", name="Cancel the run").dblclick()
    await expect(page.get_by_role("dialog")).to_have_count(0)
    (refloat.folder / "gate").touch()
    assert (await refloat.wait(run_id)).node("tidy").state == "succeeded"


async def test_changed_files_are_named_and_the_code_as_submitted_can_run(user):
    """Only a gateway on the submitter's machine sees that a file has changed, so that is faked."""
    page, retries = user.page, []

    async def refuse_if_unasked(route):
        retries.append(body := route.request.post_data_json)
        if body.get("as_submitted"):
            return await route.fallback()
        error = {"code": "changed", "message": "train.py has changed since the run."}
        return await route.fulfill(status=409, json={"error": error, "problems": []})

    await page.route("**/retry*", refuse_if_unasked)
    await user.open_retry((await user.refloat.run(reporting({"n": 1}, exit_code=1))).run_id)
    await expect(user.status).to_contain_text("train.py has changed")
    await expect(user.go).to_have_text("Retry with the code as submitted")
    assert ((await user.run()).epoch, retries[-1]["as_submitted"]) == (2, True)
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_draft_outlives_a_reload_and_back_and_its_fields_explain_themselves(user):
    params = {"who": {"type": "str", "description": "Whom to greet"}, "n": 1}
    await user.open_submit(reporting(params))
    explained = user.page.locator("#about-param-who")
    await expect(explained).to_contain_text("Whom to greet")
    await expect(explained).to_contain_text("required")
    await expect(user.page.locator("form")).not_to_contain_text("-p who")
    await user.type("who", "wor", "ld")
    await user.page.reload()
    await user.type("n", "2")
    await user.page.get_by_role("link", name="Runs", exact=True).click()
    await user.page.go_back()
    assert await user.received() == ["world", "12"]
    await user.open_submit()
    await expect(user.field("Source")).to_be_empty()


async def test_a_preview_counts_the_tasks_of_a_called_pipeline_and_says_what_it_leaves_out(user):
    write(user.refloat.folder, "tasks: {a: {sleep: 0s}, b: {sleep: 0s}}", "two.yaml")
    tasks = {f"t{n}": {"sleep": "0s", "after": "first"} for n in range(205)}
    tasks |= {"first": {"command": ["false"]}, "two": {"pipeline": "two.yaml", "after": "first"}}
    await user.open_retry((await user.refloat.run({"tasks": tasks})).run_id)
    await expect(user.status).to_contain_text("208 to run")
    await expect(user.status).to_contain_text("These are 200 of 207 rows")
    await user.page.get_by_role("button", name="Show more").click()
    await expect(user.status.get_by_role("row", name="two")).to_contain_text("2 tasks")
