"""The parts in which a file is sent to a bucket keep to the limits of S3 and GCS."""

from hypothesis import example, given
from hypothesis import strategies as st

from refloat.common.limits import MIB
from refloat_executor.storage.store import _part_size

GIB = 1024 * MIB


@given(st.integers(0, 5 * 1024 * GIB))
@example(157 * GIB)
@example(5 * 1024 * GIB)
def test_no_file_needs_too_many_parts(size):
    part = _part_size(size)
    assert size <= 10_000 * part
    assert 5 * MIB <= part <= 5 * GIB
    assert part % (256 * 1024) == 0
