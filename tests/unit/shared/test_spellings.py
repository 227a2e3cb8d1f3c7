"""Durations, quantities, images and typed values are read as people write them, or refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.common.durations import format_duration, parse_duration
from refloat.common.problems import Invalid
from refloat.common.quantities import check_quantity
from refloat.common.values import from_text
from refloat.plan.requirements import check_image


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10", 10), ("10s", 10), ("500ms", 0.5), ("0", 0), ("1e-3", 0.001), (".5", 0.5), ("1h30m", 5400),
     ("1.5h", 5400), ("2 min", 120), ("1 hour, 1 second", 3601), ("1d", 86400), ("1H", 3600),
     ("PT10S", 10), ("P1DT1M", 86460)],
)  # fmt: skip
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-1", "soon", "1 month", "1h30", "PT", "P1M", "inf", "1e99", "s"]
)
def test_bad_durations(text):
    with pytest.raises(Invalid) as error:
        parse_duration(text)
    assert error.value.fix


@given(st.floats(0.01, 10**7))
def test_a_formatted_duration_reads_back_close(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)


@pytest.mark.parametrize(
    ("resource", "text", "amount"),
    [("memory", "4Gi", 4 * 2**30), ("memory", "4G", 4e9), ("memory", "1e9", 1e9), ("memory", "1E", 1e18),
     ("memory", "0.5Gi", 2**29), ("cpu", "500m", 0.5), ("cpu", "2", 2), ("nvidia.com/gpu", "1", 1)],
)  # fmt: skip
def test_quantities(resource, text, amount):
    assert check_quantity(resource, text) == amount


@pytest.mark.parametrize(
    ("resource", "text", "fix"),
    [("memory", "4GB", "4G (powers of 1000) or 4Gi"), ("memory", "4g", "4Gi"), ("memory", "4 GiB", "4Gi?"),
     ("memory", "512m", "512Mi"), ("memory", "512", "512Mi"), ("memory", "-1Gi", "zero or more"),
     ("memory", "lots", "512Mi"), ("cpu", "2 cores", "500m"), ("nvidia.com/gpu", "0.5", "1, 2")],
)  # fmt: skip
def test_bad_quantities(resource, text, fix):
    with pytest.raises(Invalid) as error:
        check_quantity(resource, text)
    assert fix in error.value.fix


@pytest.mark.parametrize(
    ("name", "valid"),
    [("busybox", True), ("localhost:5000/a/b_c:1.0-RC", True), (f"a.io/b@sha256:{'0' * 64}", True),
     ("Python:3", False), ("a b", False), ("a:", False), ("https://a.io/b", False), ("", False)],
)  # fmt: skip
def test_images(name, valid):
    try:
        check_image(name)
    except Invalid:
        assert not valid
    else:
        assert valid


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [(" 3\n", "int", 3), ("1e3", "int", 1000), (str(2**63 + 1), "int", 2**63 + 1), ("3", "float", 3.0),
     ("no", "bool", False), ("True", "bool", True), ("007", "str", "007"), ("[1]", "list", [1])],
)  # fmt: skip
def test_values(text, kind, value):
    assert repr(from_text(text, kind)) == repr(value)


@pytest.mark.parametrize(
    ("text", "kind"),
    [("3.5", "int"), ("", "int"), ("nan", "float"), ("1e999", "float"), ("2", "bool"), ("{}", "list"),
     ("NaN", "json"), ("[" * 100 + "]" * 100, "json")],
)  # fmt: skip
def test_bad_values(text, kind):
    with pytest.raises(Invalid):
        from_text(text, kind)
