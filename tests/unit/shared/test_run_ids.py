"""Generated ids. A submission under the id of an equal one starts nothing, so they must differ."""

from refloat.common.model import utc_now
from refloat.protocol.commands import check_run_id, new_run_id


def test_the_ids_of_a_busy_day_all_differ_and_are_valid():
    now = utc_now()
    ids = {new_run_id("a-long-name" * 10, now) for _ in range(20_000)}
    assert len(ids) == 20_000
    assert check_run_id(longest := max(ids, key=len)) == longest
