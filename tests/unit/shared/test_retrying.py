"""Which errors a Retrier tries again, how often, and how long it pauses. No test here sleeps."""

import asyncio
from types import SimpleNamespace

import pytest

from refloat.common import retrying
from refloat.common.retrying import Retrier


class Temporary(Exception):
    pass


class Call:
    """Raises the given errors, one for each try, and then answers."""

    def __init__(self, *errors):
        self.errors, self.tries = list(errors), 0

    async def __call__(self):
        self.tries += 1
        if self.errors:
            raise self.errors.pop(0)
        return "answer"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(retrying, "asyncio", SimpleNamespace(sleep=sleep))
    return pauses


def retry(call, **overrides):
    options = {
        "is_temporary": lambda error: isinstance(error, Temporary),
        "tries": None,
        "first_delay": 1,
        "max_delay": 5,
    }
    return Retrier(**options | overrides).retry_until_answered(call)


async def test_a_call_that_answers_is_made_once_with_no_pause(pauses):
    call = Call()
    assert (await retry(call), call.tries, pauses) == ("answer", 1, [])


async def test_the_pause_doubles_up_to_its_limit(pauses):
    assert await retry(Call(*[Temporary()] * 5)) == "answer"
    assert pauses == [1, 2, 4, 5, 5]


async def test_a_lasting_error_ends_the_tries(pauses):
    call = Call(Temporary(), KeyError())
    with pytest.raises(KeyError):
        await retry(call)
    assert (call.tries, pauses) == (2, [1])


async def test_the_last_try_raises_its_own_error_with_no_pause_after_it(pauses):
    with pytest.raises(Temporary, match="third"):
        await retry(Call(*map(Temporary, ["first", "second", "third", "fourth"])), tries=3)
    assert pauses == [1, 2]


async def test_without_a_limit_it_outlasts_a_long_outage(pauses):
    # More tries than a float can be doubled.
    assert await retry(Call(*(Temporary() for _ in range(1100))), first_delay=0.1) == "answer"
    assert (len(pauses), pauses[-1]) == (1100, 5)


async def test_an_error_can_lengthen_its_own_pause_but_not_shorten_it(pauses):
    await retry(Call(Temporary(30), Temporary(0.5)), retry_after=lambda error: error.args[0])
    assert pauses == [30, 2]


async def test_a_cancellation_is_never_retried():
    call = Call(asyncio.CancelledError())
    with pytest.raises(asyncio.CancelledError):
        await retry(call, is_temporary=lambda _: True)
    assert call.tries == 1
