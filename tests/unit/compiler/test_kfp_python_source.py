"""What the compiler learns from a KFP Python component's source."""

import pytest

from refloat_compiler.frontends.kfp.python_source import (
    find_function,
    never_opened,
    nullable_outputs,
)


def function(signature, body="pass"):
    source = f"def helper() -> Optional[int]: pass\ndef f{signature}:\n    {body}"
    return find_function(["sh", source, "--function_to_execute", "f"])


@pytest.mark.parametrize(
    ("body", "is_opened"),
    [
        ("open(out.path, 'w').write(data.uri + data.metadata['a'])", False),
        ("return [each.uri for each in data or []]", False),
        ("first = data[0] if len(data) else None; return first", False),
        ("open(data.path)", True),
        ("eval('data.path')", True),
        ("library.train(data)", True),
        ("getattr(data, 'pa' + 'th')", True),
        ("same = data; same = same; [open(each.path) for each in same]", True),
        ("library.train(lambda: data)", True),
        ("def get(): return data\n    get().path", True),
    ],
)
def test_an_input_is_fetched_unless_nothing_can_open_it(body, is_opened):
    unopened = never_opened(function("(data, out, given: InputPath())", body), ["data", "given"])
    assert unopened == (set() if is_opened else {"data"})


@pytest.mark.parametrize(
    ("annotation", "names"),
    [
        ("str", set()),
        ("Dict[str, Optional[int]]", set()),
        ("typing.Optional[str]", {"Output"}),
        ("Union[None, str]", {"Output"}),
        ("NamedTuple('N', a=int, b=int | None)", {"b"}),
        ("NamedTuple('N', [('a', Optional[int]), ('b', str)])", {"a"}),
    ],
)
def test_only_an_output_that_allows_none_may_be_missing(annotation, names):
    assert nullable_outputs(function(f"() -> {annotation}")) == names
