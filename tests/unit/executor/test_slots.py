"""An executor's slots: who gets one, in which order, and what a repeated call does."""

from refloat_executor.slots import Slots


def slots_for(count):
    return Slots(count, on_room=lambda: None)


def test_no_more_are_granted_than_there_are():
    slots = slots_for(2)
    assert [slots.ask(holder).is_set() for holder in "abc"] == [True, True, False]


def test_those_who_wait_count_against_the_room():
    slots = slots_for(1)
    rooms = [slots.room()]
    for holder in "abc":
        slots.ask(holder)
        rooms.append(slots.room())
    assert rooms == [1, 0, -1, -2]


def test_a_free_slot_goes_to_whoever_has_waited_longest():
    slots = slots_for(1)
    _, second, third = (slots.ask(holder) for holder in "abc")
    slots.release("a")
    assert (second.is_set(), third.is_set()) == (True, False)
    slots.release("b")
    assert third.is_set()


def test_a_holder_that_asks_again_keeps_its_one_slot():
    slots = slots_for(1)
    slots.ask("a")
    assert (slots.ask("a").is_set(), slots.room()) == (True, 0)


def test_asking_again_keeps_the_place_in_line():
    slots = slots_for(1)
    _, first_ask, later, second_ask = (slots.ask(holder) for holder in "abcb")
    slots.release("a")
    assert (first_ask.is_set(), second_ask.is_set(), later.is_set()) == (True, True, False)


def test_releasing_twice_frees_one_slot():
    slots = slots_for(1)
    _, second, third = (slots.ask(holder) for holder in "abc")
    slots.release("a")
    slots.release("a")
    assert (second.is_set(), third.is_set()) == (True, False)


def test_a_release_gives_up_a_place_in_line():
    slots = slots_for(1)
    _, gone, third = (slots.ask(holder) for holder in "abc")
    slots.release("b")
    slots.release("a")
    assert (gone.is_set(), third.is_set()) == (False, True)


def test_a_running_attempt_is_counted_even_without_room():
    slots = slots_for(1)
    slots.ask("a")
    slots.take("adopted")
    waiting = slots.ask("b")
    slots.release("a")
    assert not waiting.is_set()
    slots.release("adopted")
    assert waiting.is_set()


def test_the_callback_sees_the_room_that_a_release_leaves():
    seen = []
    slots = Slots(1, on_room=lambda: seen.append(slots.room()))
    slots.ask("a")
    slots.ask("b")
    slots.release("a")
    slots.release("b")
    assert seen == [0, 1]
