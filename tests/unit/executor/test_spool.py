"""What a worker pod keeps of an attempt's log, for an executor that adopts it."""

import random

import pytest

from refloat.steps.workers import spool
from refloat_executor.storage import capped_log


def test_it_keeps_as_much_of_a_log_as_the_store_does():
    assert spool._FIRST_FILES * spool._FILE_BYTES >= capped_log.START_BYTES
    assert (spool._LATEST_FILES - 1) * spool._FILE_BYTES >= capped_log.END_BYTES


@pytest.mark.parametrize(("size", "gaps"), [(5, 0), (690, 0), (900, 1), (9000, 1)])
def test_a_long_log_loses_only_its_middle(tmp_path, monkeypatch, size, gaps):
    monkeypatch.setattr(spool, "_FILE_BYTES", 100)
    log, printed = spool.Spool(str(tmp_path)), random.Random(size).randbytes(size)
    for start in range(0, size, 7):
        log.write(printed[start : start + 7])

    offset, skipped = 0, []
    while offset < size:
        start, data = log.read(offset)
        assert data and data == printed[start : start + len(data)]
        skipped += [(offset, start)] if start > offset else []
        offset = start + len(data)
    assert len(skipped) == gaps
    assert all(first >= 400 and last <= size - 200 for first, last in skipped)
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 7 * 107
