"""A recurring run's trigger fires at the times at which KFP's would."""

from datetime import UTC, datetime
from itertools import islice

import pytest

from refloat.plan.schedules import times_after
from refloat_gateway.kfp.schedules import Schedule

MONDAY = datetime(2027, 3, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("cron", "times"),
    [
        ("0 0 0 * * ?", ["02 00:00", "03 00:00", "04 00:00"]),
        ("0 2 * * *", ["01 00:02", "01 01:02", "01 02:02"]),
        ("0 0 9 * * 1/3", ["01 09:00", "04 09:00", "08 09:00"]),
        ("@weekly", ["07 00:00", "14 00:00", "21 00:00"]),
        ("@every 1h10m", ["01 01:10", "01 02:20", "01 03:30"]),
    ],
)
def test_its_first_times(cron, times):
    trigger = Schedule(cron_schedule={"cron": cron}).as_trigger(MONDAY, 1, catches_up=True)
    found = islice(times_after(trigger, datetime(2000, 1, 1, tzinfo=UTC)), 3)
    assert [f"{each:%d %H:%M}" for each in found] == times
