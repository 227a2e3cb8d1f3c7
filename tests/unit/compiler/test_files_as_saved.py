"""A file compiles to the same plan in any encoding and layout, or is refused with the reason."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from refloat import Refused
from refloat.client.loading import load
from refloat.common import limits
from refloat_compiler.compile import compile_source
from tests.support.compiling import launch_of

SOURCE = """\
name: café 🚀
tasks:
  t:
    script: |
      echo one
      echo two
    env: {COUNTRY: "no", RATE: "1e-3", PYTHON: "3.10", MODE: "0755"}
"""
AS_JSON = yaml.safe_load(SOURCE)
SAVED = {
    "bom": SOURCE.encode("utf-8-sig"),
    "crlf": SOURCE.replace("\n", "\r\n").encode(),
    "utf-16": SOURCE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": SOURCE.encode("utf-16-be"),
    "utf-32": SOURCE.encode("utf-32"),
    "markers": f"%YAML 1.2\n---\n{SOURCE}...\n---\n".encode(),
    "unquoted": SOURCE.replace('"', "").encode(),
    "json": json.dumps(AS_JSON).encode(),
    "json with tabs": json.dumps(AS_JSON, indent="\t").encode("utf-8-sig"),
    "anchors": (
        "x-base: &base {COUNTRY: no, MODE: other}\n" + SOURCE.replace('COUNTRY: "no"', "<<: *base")
    ).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_it_means_the_same(saved, tmp_path):
    (tmp_path / "file").write_bytes(SAVED[saved])
    compiled = compile_source(load(tmp_path / "file").source)
    assert launch_of(compiled) == launch_of(compile_source(SOURCE))
    assert compiled.plan.name == "café 🚀"
    assert compiled.plan.graphs["main"].nodes["t"].body.script == "echo one\necho two\n"


def billion_laughs(levels):
    rows = (f"x-{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(levels))
    return "x-0: &a0 [lol]\n" + "".join(rows)


UNREADABLE = {
    "empty": ("# nothing\n", 1, "empty"),
    "prose": ("just words", 1, "not a pipeline"),
    "tabs": ("tasks:\n\tt: {}", 2, "not tabs"),
    "bare expression": ("tasks:\n  t:\n    command: [echo, ${{ params.n }}]", 3, "in quotes"),
    "control character": ("tasks:\n  t: \x07", 2, "control character"),
    "odd space after a key": (SOURCE.replace("name: ", "name:\xa0"), 1, "no-break space (U+00A0)"),
    "odd space after a last key": ("tasks:\n  t:\n    script:\xa0exit", 3, "no-break space"),
    "odd space before a block": (SOURCE.replace(": |", ":\xa0|"), 4, "no-break space"),
    "odd space after a block's bar": (SOURCE.replace("|", "|\xa0"), 4, "no-break space"),
    "odd space at a line's end": (SOURCE.replace("tasks:", "tasks:\xa0"), 2, "no-break space"),
    "odd space in braces": (SOURCE.replace('RATE: "', 'RATE:\xa0"'), 7, "no-break space"),
    "odd space before a value": ("tasks: {t: {command: [echo,\u202fa]}}", 1, "U+202F"),
    "odd space after quotes": ('name: "a"\xa0\ntasks: {}', 1, "no-break space"),
    "odd space in a name": (SOURCE.replace("RATE", "RATE\u200b"), 7, "zero width space"),
    "odd indentation": (SOURCE.replace("  ", "\xa0\xa0"), 3, "no-break space"),
    "fence": (f"```yaml\n{SOURCE}```\n", 1, "Markdown code fence"),
    "fence in prose": (f"Here it is:\n\n~~~\n{SOURCE}~~~\nEnjoy.", 3, "Markdown code fence"),
    "end of a fence": (f"{SOURCE}```\n", 8, "Markdown code fence"),
    "unknown alias": ("tasks: *all", 1, "refers to nothing"),
    "alias of itself": ("tasks: &a [*a]", 1, "refers to nothing"),
    "tag": (SOURCE + "description: !include other", 8, "!include"),
    "two pipelines": (f"{SOURCE}---\n{SOURCE}", 9, "second document"),
    "deep": ("a: " + "[" * 100_000, 1, "nested more than 64"),
    "deep by aliases": (
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
        65,
        "nested",
    ),
    "many aliases": (billion_laughs(30), 7, "aliases expanded"),
    "large aliases": (f"a: &a {'x' * 10**6}\nb: [{'*a,' * 100}]", 2, "aliases expanded"),
    "large": ("#" * (limits.SOURCE_BYTES + 1), None, "16 MiB"),
    "deep expression": (
        f"tasks: {{t: {{command: ['${{{{ {'(' * 500}1{')' * 500} }}}}']}}}}",
        1,
        "nested",
    ),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_it_is_refused_with_its_line(case):
    source, line, expected_text = UNREADABLE[case]
    [problem] = compile_source(source).problems
    assert problem.line == line
    assert expected_text in f"{problem.message} {problem.fix}"


def test_odd_spaces_and_fences_in_a_text_are_left_alone():
    script = "cat <<E\n```\nkey:\xa0value\n```\nE\n"
    block = "".join(f"      {line}\n" for line in script.splitlines())
    source = f'name: Note:\xa0a\xa0b\ndescription: "\xa0"\ntasks:\n  t:\n    script: |\n{block}'
    plan = compile_source(source).plan
    assert (plan.name, plan.graphs["main"].nodes["t"].body.script) == ("Note:\xa0a\xa0b", script)


def test_a_file_in_a_legacy_encoding_is_not_guessed_at(tmp_path):
    (tmp_path / "file").write_bytes("tasks: {}\nname: café".encode("latin-1"))
    with pytest.raises(Refused, match="Save the file as UTF-8") as refusal:
        load(tmp_path / "file")
    assert refusal.value.problems[0].line == 2


@given(
    st.integers(0, len(SOURCE)),
    st.integers(0, 5),
    st.text("{}[]:,-&*!|>'\"$ \n\t#?%@a1", max_size=6),
)
def test_a_damaged_file_gives_a_plan_or_problems(at, removed, inserted):
    compiled = compile_source(SOURCE[:at] + inserted + SOURCE[at + removed :])
    assert (compiled.plan is None) == bool(compiled.problems)
