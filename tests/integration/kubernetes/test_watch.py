"""`Watch` and its followers, through the real client, against a server that the test plays."""

import asyncio
import json

import pytest

from refloat.plan.manifests import version_of
from refloat_executor.backends.kubernetes.client import watch as watch_module
from refloat_executor.backends.kubernetes.client.watch import Follower, Watch
from tests.support.api_server import ApiServer, open_api
from tests.support.waiting import eventually

SELECTOR = {"labelSelector": "team=a"}
EXPIRED = {"kind": "Status", "code": 410, "message": "too old resource version"}


@pytest.fixture
async def server(kubeconfig):
    async with ApiServer() as server:
        server.write_kubeconfig(kubeconfig)
        yield server


@pytest.fixture
async def api(server):
    async with open_api() as api:
        yield api


@pytest.fixture
async def watch(api):
    watch = Watch(api, "/api/v1/namespaces/default/pods", list(SELECTOR.items()))
    yield watch
    await watch.close()


@pytest.fixture
def follower():
    return Follower(asyncio.Event())


def pod(name, version, **metadata):
    """Its uid is its name, unless another is given."""
    return {"metadata": {"name": name, "uid": name, "resourceVersion": str(version), **metadata}}


def versions(follower):
    return {uid: version_of(found) for uid, found in follower.objects.items()}


def line(kind, found):
    return json.dumps({"type": kind, "object": found}).encode() + b"\n"


async def expect_list(server):
    request = await server.next_request()
    assert "watch" not in request.query
    return request


async def expect_watch(server, version):
    request = await server.next_request()
    assert (request.query.get("watch"), request.query.get("resourceVersion")) == (
        "true",
        str(version),
    )
    return request


async def answer_list(server, request, version, *items):
    """Returns the watch request that follows. By then the followers have seen the list."""
    await request.reply({"metadata": {"resourceVersion": str(version)}, "items": items})
    return await expect_watch(server, version)


async def serve_list(server, version, *items):
    return await answer_list(server, await expect_list(server), version, *items)


async def send_and_end(server, request, version, *lines):
    """Returns the next watch request. By then the followers have seen all of `lines`."""
    await request.write(b"".join(lines))
    request.end()
    return await expect_watch(server, version)


async def test_an_object_on_a_later_page_of_a_list_is_not_taken_for_gone(server, watch, follower):
    follower.observe(pod("b", 5))
    with watch.following(follower):
        page = {"metadata": {"resourceVersion": "10", "continue": "more"}, "items": [pod("a", 7)]}
        await (await expect_list(server)).reply(page)
        second = await expect_list(server)
        await answer_list(server, second, 10, pod("b", 8))
        assert second.query.items() >= (SELECTOR | {"continue": "more"}).items()
        assert (versions(follower), follower.gone) == ({"a": 7, "b": 8}, set())


async def test_it_lists_and_then_watches_from_the_lists_version(server, watch):
    changed = asyncio.Event()
    follower = Follower(changed)
    with watch.following(follower):
        listing = await expect_list(server)
        watching = await answer_list(server, listing, 10, pod("a", 7))
        assert listing.query == SELECTOR | {"limit": "500"}
        assert watching.query.items() >= SELECTOR.items()
        assert (versions(follower), changed.is_set()) == ({"a": 7}, True)

        changed.clear()
        await watching.write(line("MODIFIED", pod("a", 11)) + line("ADDED", pod("b", 12)))
        await eventually(lambda: versions(follower) == {"a": 11, "b": 12})
        assert changed.is_set()


async def test_an_event_may_arrive_in_pieces(server, watch, follower):
    with watch.following(follower):
        watching = await serve_list(server, 10)
        second = line("ADDED", pod("b", 12))
        await watching.write(line("ADDED", pod("a", 11)) + second[:20])
        await eventually(lambda: "a" in follower.objects)
        await send_and_end(server, watching, 12, second[20:])
        assert versions(follower) == {"a": 11, "b": 12}


async def test_a_watch_that_ends_resumes_from_its_last_whole_event(server, watch, follower):
    with watch.following(follower):
        watching = await serve_list(server, 10, pod("a", 7))
        change = line("MODIFIED", pod("a", 12))
        watching = await send_and_end(
            server, watching, 11, line("MODIFIED", pod("a", 11)), change[:-9]
        )
        assert versions(follower) == {"a": 11}
        await send_and_end(server, watching, 12, change)
        assert versions(follower) == {"a": 12}


async def test_a_bookmark_moves_the_version_and_is_no_object(server, watch, follower):
    with watch.following(follower):
        watching = await serve_list(server, 10)
        assert watching.query["allowWatchBookmarks"] == "true"
        bookmark = line("BOOKMARK", {"metadata": {"resourceVersion": "50"}})
        await send_and_end(server, watching, 50, bookmark)
        assert follower.objects == {}


async def expire_in_the_stream(watching):
    await watching.write(line("ERROR", EXPIRED))


async def expire_at_once(watching):
    await watching.reply(EXPIRED, status=410)


async def cut_the_connection(watching):
    await watching.write(b'{"type": "MODI')
    watching.cut()


@pytest.mark.parametrize("interrupt", [expire_in_the_stream, expire_at_once, cut_the_connection])
async def test_after_an_error_a_new_list_shows_what_was_missed(server, watch, follower, interrupt):
    with watch.following(follower):
        await interrupt(await serve_list(server, 10, pod("a", 7)))
        await serve_list(server, 90, pod("a", 80), pod("b", 85))
        assert (versions(follower), follower.gone) == ({"a": 80, "b": 85}, set())


async def test_a_list_that_fails_is_repeated_and_loses_no_object(server, watch, follower):
    follower.observe(pod("a", 7))
    with watch.following(follower):
        await (await expect_list(server)).reply({"message": "unavailable"}, status=503)
        await serve_list(server, 10, pod("a", 8))
        assert (versions(follower), follower.gone) == ({"a": 8}, set())


async def test_a_deleted_object_keeps_its_last_version_and_the_one_before(server, watch, follower):
    terminating = {"deletionTimestamp": "2030-01-01T00:00:00Z"}
    with watch.following(follower):
        watching = await serve_list(server, 10, pod("a", 7))
        watching = await send_and_end(
            server, watching, 11, line("MODIFIED", pod("a", 11, **terminating))
        )
        assert follower.gone == set()
        await send_and_end(server, watching, 12, line("DELETED", pod("a", 12, **terminating)))
        assert (versions(follower), follower.gone) == ({"a": 12}, {"a"})
        assert follower.before_deletion == {"a": pod("a", 7)}


async def test_an_object_that_was_deleted_during_a_gap_is_gone(server, watch):
    changed = asyncio.Event()
    follower = Follower(changed)
    with watch.following(follower):
        await expire_in_the_stream(await serve_list(server, 10, pod("a", 7)))
        changed.clear()
        await serve_list(server, 90)
        assert (versions(follower), follower.gone, changed.is_set()) == ({"a": 7}, {"a"}, True)


async def test_a_new_object_of_the_same_name_is_another_object(server, watch, follower):
    with watch.following(follower, ["a"]):
        await expire_in_the_stream(await serve_list(server, 10, pod("a", 7, uid="old")))
        await serve_list(server, 90, pod("a", 80, uid="new"))
        assert (versions(follower), follower.gone) == ({"old": 7, "new": 80}, {"old"})


async def test_an_object_that_is_newer_than_the_list_is_not_gone(server, watch, follower):
    with watch.following(follower):
        listing = await expect_list(server)
        follower.observe(pod("a", 11))  # The reply to a create overtakes the list.
        await answer_list(server, listing, 10)
        assert (versions(follower), follower.gone) == ({"a": 11}, set())


async def test_a_stale_version_does_not_replace_a_newer_one(server, watch):
    changed = asyncio.Event()
    follower = Follower(changed)
    with watch.following(follower):
        watching = await serve_list(server, 8, pod("a", 7))
        follower.observe(pod("a", 10))  # The reply to a read overtakes the watch.
        changed.clear()
        await send_and_end(server, watching, 9, line("MODIFIED", pod("a", 9)))
        assert (versions(follower), changed.is_set()) == ({"a": 10}, False)
        assert follower.before_deletion == {"a": pod("a", 10)}


async def test_followers_share_one_watch_and_each_gets_only_its_own(server, watch):
    of_a, of_b, of_all = (Follower(asyncio.Event()) for _ in range(3))
    picky = Follower(asyncio.Event(), accept=lambda found: found["metadata"]["name"] == "c")
    with watch.following(of_a, ["a"]), watch.following(of_all), watch.following(picky):
        with watch.following(of_b, ["b"]):
            watching = await serve_list(server, 10, pod("a", 1), pod("b", 2), pod("c", 3))
        changes = [line("MODIFIED", pod(name, 11 + n)) for n, name in enumerate("abc")]
        await send_and_end(server, watching, 13, *changes)
    assert versions(of_a) == {"a": 11}
    assert versions(of_b) == {"b": 2}, "it left before the change"
    assert versions(picky) == {"c": 13}
    assert versions(of_all) == {"a": 11, "b": 12, "c": 13}


async def test_a_watch_without_followers_is_kept_for_the_next_one(server, watch, follower):
    with watch.following(Follower(asyncio.Event())):
        watching = await serve_list(server, 10)
    with watch.following(follower):
        await send_and_end(server, watching, 11, line("ADDED", pod("a", 11)))
        assert versions(follower) == {"a": 11}


async def test_an_idle_watch_hangs_up_and_starts_again_with_a_list(
    server, watch, follower, monkeypatch
):
    monkeypatch.setattr(watch_module, "_IDLE_SECONDS", 0)
    with watch.following(Follower(asyncio.Event())):
        watching = await serve_list(server, 10)
    await eventually(watching.ended.is_set)
    with watch.following(follower):
        await serve_list(server, 20, pod("a", 15))
        assert versions(follower) == {"a": 15}


async def test_events_are_followed_by_the_object_that_they_are_about(server, api, follower):
    def event(name, version, about):
        return line("ADDED", pod(name, version) | {"involvedObject": {"name": about}})

    watch = Watch(api, "/api/v1/namespaces/default/events", ())
    try:
        with watch.following(follower, ["a"]):
            listing = await expect_list(server)
            assert listing.query == {"limit": "1"}
            watching = await answer_list(server, listing, 10)
            await send_and_end(server, watching, 12, event("x", 11, "a"), event("a", 12, "b"))
            assert versions(follower) == {"x": 11}
    finally:
        await watch.close()


async def test_a_follower_that_entered_twice_can_leave_twice(server, watch, follower):
    with watch.following(follower, ["a"]), watch.following(follower, ["a"]):
        await expect_list(server)
    assert watch._followers == {}


@pytest.mark.parametrize("junk", [b"<html>502</html>", b"\xff", b"[]", b'{"type": "ADDED"}'])
async def test_a_line_that_cannot_be_read_leads_to_a_new_list(server, watch, follower, junk):
    with watch.following(follower):
        request = await serve_list(server, 5, pod("a", 5))
        await request.write(junk + b"\n")
        await serve_list(server, 7, pod("a", 7))
        assert versions(follower) == {"a": 7}


async def test_a_watch_starts_again_after_an_error_that_nobody_foresaw(server, watch, follower):
    with watch.following(follower):
        await (await expect_list(server)).reply({"not": "a list"})
        await serve_list(server, 7, pod("a", 7))
        assert versions(follower) == {"a": 7}
