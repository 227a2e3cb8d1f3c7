"""An executor's slots: who gets one, in which order, and what a repeated call does."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from refloat_executor.slots import Need, Slots


class Executor:
    """Runs are named by one letter. It records the order in which their attempts get slots."""

    def __init__(self, count):
        self.slots, self.shares, self.running, self.order = Slots(count), {}, [], ""

    def queue(self, runs):
        """Asks for a slot for each letter, and returns the last need."""
        with self.slots.together():
            for run in runs:
                if run not in self.shares:
                    self.shares[run] = self.slots.new_share()
                need = Need(self.shares[run])
                self.slots.ask(need, lambda run=run, need=need: self._start(run, need))
        return need

    def _start(self, run, need):
        self.order += run
        self.running.append((run, need))
        self.slots.count_turn(need.share)

    def finish(self, count=1, index=0):
        for _ in range(count):
            self.slots.release(self.running.pop(index)[1])


def test_no_more_are_granted_than_there_are():
    executor = Executor(2)
    executor.queue("abc")
    assert executor.order == "ab"


def test_a_new_run_gets_the_next_slot_even_if_other_runs_hold_none():
    executor = Executor(1)
    executor.queue("abc" * 9)
    executor.finish(3)
    executor.queue("n")
    executor.finish(3)
    assert executor.order == "abcanbc"


def test_a_loop_that_comes_later_gets_every_free_slot_until_the_shares_are_even():
    executor = Executor(4)
    executor.queue("a" * 20)
    executor.queue("b" * 20)
    executor.finish(2)
    assert executor.order == "aaaabb"


def test_a_run_of_long_tasks_does_not_gather_the_slots():
    executor = Executor(4)
    executor.queue("l" * 20 + "s" * 20)
    for _ in range(10):
        executor.finish(index=[run for run, _ in executor.running].index("s"))
    assert Counter(run for run, _ in executor.running) == {"l": 2, "s": 2}


def test_a_steady_supply_of_new_runs_does_not_starve_an_old_one():
    executor = Executor(1)
    executor.queue("aa")
    for number in range(1100):
        executor.queue(chr(1000 + number))
        executor.finish()
    assert executor.order.count("a") == 2


def projects_of(executor, **runs):
    for project, letters in runs.items():
        for priority, run in enumerate(letters):
            executor.shares[run] = executor.slots.new_share()
            executor.slots.place(executor.shares[run], project, priority)


def test_projects_share_evenly_however_many_runs_and_priorities_one_has():
    executor = Executor(4)
    projects_of(executor, busy="abc", quiet="x")
    executor.queue("aabbccccxxxx")
    assert executor.order == "cxcx"


def test_a_project_at_its_limit_leaves_the_slots_to_others_until_the_limit_is_raised():
    executor = Executor(4)
    projects_of(executor, limited="a", free="x")
    executor.slots.set_limits({"limited": 1, "free": None})
    executor.queue("aaaxx")
    assert executor.order == "axx"
    executor.slots.set_limits({"limited": 2, "free": None})
    assert executor.order == "axxa"


def test_a_slot_that_was_granted_in_vain_costs_no_turn():
    executor = Executor(1)
    executor.queue("aaa")
    share, granted = executor.slots.new_share(), []
    for need in (Need(share), Need(share)):
        executor.slots.ask(need, lambda need=need: granted.append(need))
    executor.finish()
    executor.slots.release(granted[0])
    assert (len(granted), executor.order) == (2, "a")


def test_asking_again_keeps_the_one_slot():
    executor, granted = Executor(2), []
    executor.slots.ask(executor.queue("a"), lambda: granted.append(True))
    executor.queue("b")
    assert (granted, executor.order) == ([True], "ab")


def test_releasing_twice_frees_one_slot():
    executor = Executor(1)
    need = executor.queue("a")
    executor.queue("bc")
    executor.slots.release(need)
    executor.slots.release(need)
    assert executor.order == "ab"


def test_a_release_gives_up_a_place_in_line():
    executor = Executor(1)
    executor.slots.release(executor.queue("ab"))
    executor.queue("c")
    executor.finish()
    assert executor.order == "ac"


def test_a_running_attempt_is_counted_even_without_room():
    executor = Executor(1)
    executor.queue("ab")
    executor.slots.take(adopted := Need(executor.slots.new_share()))
    executor.finish()
    assert executor.order == "a"
    executor.slots.release(adopted)
    assert executor.order == "ab"


@given(st.integers(1, 4), st.lists(st.text("abcd", min_size=1, max_size=5) | st.integers(0, 3)))
def test_no_slot_is_idle_and_each_goes_to_a_run_that_holds_the_fewest(count, steps):
    executor, asked = Executor(count), Counter()
    for step in steps:
        if isinstance(step, str):
            asked.update(step)
            executor.queue(step)
        elif step < len(executor.running):
            waiting = asked - Counter(executor.order)
            held = Counter(run for i, (run, _) in enumerate(executor.running) if i != step)
            executor.finish(index=step)
            assert not waiting or held[executor.order[-1]] == min(held[run] for run in waiting)
        assert len(executor.running) == count or Counter(executor.order) == asked
        assert len(executor.running) <= count
