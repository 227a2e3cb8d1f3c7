"""A run has one timer, however many timeouts it sets, and none once it has ended."""

from refloat.bus.peeking import subjects_of
from tests.support.waiting import eventually


async def test_many_timeouts_set_the_timer_once_and_leave_nothing(refloat):
    bus = refloat.client._bus
    source = "tasks: {a: {command: ['true'], timeout: 1h, for_each: '${{ range(50) }}'}}"
    assert (await refloat.run(f"deadline: 30m\n{source}")).state == "succeeded"

    async def is_gone():
        return not await subjects_of(bus, "REFLOAT_TIMERS")

    await eventually(is_gone)
    assert await bus.last_position("REFLOAT_TIMERS") == 1


async def test_a_later_alarm_still_fires_after_an_earlier_one_became_needless(refloat):
    run = await refloat.run("""
        deadline: 1h
        tasks:
          a: {script: 'sleep 0.2', timeout: 2}
          b: {script: 'HOLD', timeout: 2, after: [a]}
    """)
    assert (run.cause.node_id, run.cause.rule) == ("b", "timeout")
