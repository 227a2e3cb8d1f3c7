"""Which values count as secrets, and how they are masked in a stream that arrives in pieces."""

import base64
import itertools
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.common.credentials import credentials_in
from refloat_executor.attempts.leaks import find_leak
from refloat_executor.masking import Mask, MaskedStream


def mask_of(*values):
    mask = Mask()
    for value in values:
        mask.add("a secret", value)
    return mask


def streamed(mask, *pieces):
    written = bytearray()
    stream = MaskedStream(mask, written.extend)
    for piece in pieces:
        stream.write(piece)
    stream.close()
    return bytes(written)


# With so few letters, values often overlap each other and themselves.
def words(**sizes):
    return st.text("ab\n", **sizes).map(str.encode)


@given(st.lists(words(min_size=4, max_size=7), max_size=3), st.data())
def test_any_split_gives_the_same_as_the_whole(values, data):
    mask = mask_of(*values)
    text = b"".join(data.draw(st.lists(st.sampled_from([b"c", *values]) | words(max_size=4))))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]

    assert streamed(mask, *pieces) == streamed(mask, text)
    assert streamed(mask, *pieces, b"c") == mask.data(text) + b"c"
    for value in (value.strip() for value in values if len(value.strip()) >= 4):
        assert value not in streamed(mask, *pieces)


@pytest.mark.parametrize(
    ("values", "text", "shown"),
    [
        ([b"abcdef", b"defghi"], b"<abcdefghi>", b"<***>"),
        ([b"abcd"], b"abcdabcd abc", b"****** abc"),
        ([b"abcdefgh"], b"killed at abcde", b"killed at ***"),
        ([b"abc"], b"abc YWJj", b"abc YWJj"),
        ([b"first\nsecond"], b"> first\n> second\n", b"> ***\n> ***\n"),
        ([b"pg://me:p%40ss1@db"], b"p@ss1 was refused", b"*** was refused"),
        ([b'{"type": "account", "private_key": "k3y-text"}'], b"account k3y-text", b"account ***"),
    ],
)
def test_what_is_hidden(values, text, shown):
    assert streamed(mask_of(*values), text) == shown


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        repr,
        lambda text: quote(text, safe=""),
        lambda text: base64.b64encode(text.encode()).decode(),
    ],
)
def test_a_quoted_value_is_hidden(spell):
    value = 'it\'s "é"\t\\/x'
    assert mask_of(value.encode()).text(spell(value)).strip("'\"") == "***"


@pytest.mark.parametrize(
    ("uri", "leaks"),
    [
        ("https://me:correct-horse@host/data", True),
        ("https://host/data?signature=correct-horse", True),
        ("s3://correct-horse/data", False),
    ],
)
def test_a_secret_in_an_artifacts_address_is_a_leak_where_credentials_go(uri, leaks):
    outputs = {"data": {"type": "path", "uri": uri, "metadata": {}}}
    assert bool(find_leak(outputs, mask_of(b"correct-horse"))) == leaks


def test_which_variables_are_credentials():
    hidden = (
        "AWS_SECRET_ACCESS_KEY hf_token PGPASSWORD OPENAI_API_KEY_2 SLACK_WEBHOOK_URL MYSQL_PWD"
    )
    plain = "PWD SSH_AUTH_SOCK MAX_TOKENS TOKENIZERS_PARALLELISM SORT_KEY token_file EOS_TOKEN"
    variables = dict.fromkeys(f"{hidden} {plain}".split(), "value")
    variables |= {"USE_AUTH": "true", "INDEXES": "https://a:first@x https://y https://b:second@z"}
    expected = dict.fromkeys(hidden.split(), "value") | {"INDEXES": "first\nsecond"}
    assert credentials_in(variables) == expected
