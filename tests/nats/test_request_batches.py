"""Requests that are made together share a parcel, and each still ends as it would alone."""

from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import Disconnected, LinkLost, NoResponders, Outcome, PermissionDenied, Timeout
from moonlink.nats._core.requests import Replies
from tests.nats.scripted import msg, scripted


@pytest.fixture(autouse=True, params=["batched", "alone"])
def way(request, monkeypatch, autojump_clock):
    if request.param == "alone":
        monkeypatch.setattr(Replies, "can_batch", lambda self: False)
    return request.param


async def queue(nc, server, subjects, **timeouts):
    """Queue a request for each subject behind a blocked write. The first is never in a batch."""
    await server.block_writer(nc)
    calls = {}
    for subject in ["first", *subjects]:
        ask = partial(nc.request, subject, b"?", timeout=timeouts.get(subject, 5.0))
        calls[subject + "2" * (subject in calls)] = server.spawn(ask)
        await wait_all_tasks_blocked()
    return calls


async def inboxes(server):
    ops = await server.read_available()
    return {op.args[0]: op.args[1] for op in ops if op.verb == "PUB" and len(op.args) == 3}


def ending(call):
    return type(call.error), call.error.outcome


async def test_each_gets_its_own_answer(way):
    async with scripted(polite=False) as (nc, server):
        calls = await queue(nc, server, "abc")
        parcels = {*nc._connection.link.protocol.requests.values()}
        assert len(parcels) == (2 if way == "batched" else 4)
        inbox = await inboxes(server)
        assert [*inbox] == ["first", *"abc"]
        await server.send(msg(inbox["c"], 1, b"C"), msg(inbox["c"], 1, b"again"))
        await server.send(msg(inbox["b"], 1, block=b"NATS/1.0 503\r\n\r\n"))
        await server.send(msg(inbox["a"], 1, b"A"), msg(inbox["first"], 1))
        assert [(await calls[name].result()).data for name in "ac"] == [b"A", b"C"]
        assert ending(calls["b"]) == (NoResponders, Outcome.REJECTED)
        await calls["first"].result()
        statistics = nc.statistics()
        assert (statistics.messages_sent, statistics.pending_requests) == (5, 0)
        server.serve()


@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize("cancelled", ["a", "b", "abc"])
async def test_one_that_is_cancelled_in_the_queue_is_withdrawn(is_sealed, cancelled):
    async with scripted(polite=False) as (nc, server):
        calls = await queue(nc, server, "abc")
        if is_sealed:
            nc.publish_nowait("later")
        before = nc.statistics().pending_sends
        for name in cancelled:
            calls[name].cancel()
        assert nc.statistics().pending_sends == before - len(cancelled)
        assert [*await inboxes(server)] == ["first", *sorted({*"abc"} - {*cancelled})]
        assert (nc.statistics().pending_sends, nc.statistics().pending_send_bytes) == (0, 0)
        server.serve()


async def test_each_has_its_own_deadline_in_the_queue_and_after_it():
    async with scripted(polite=False) as (nc, server):
        calls = await queue(nc, server, "abcd", a=1.0, b=3.0, c=4.0, d=0.5)
        await trio.sleep(2)
        assert [ending(calls[name]) for name in "ad"] == [(Timeout, Outcome.NOT_SENT)] * 2
        inbox = await inboxes(server)
        assert [*inbox] == ["first", *"bc"]
        await trio.sleep(1.5)
        assert ending(calls["b"]) == (Timeout, Outcome.WRITTEN)
        await server.send(msg(inbox["b"], 1, b"late"), msg(inbox["c"], 1, b"C"))
        assert (await calls["c"].result()).data == b"C"
        server.serve()


async def test_one_that_comes_after_the_first_deadline_has_passed_still_times_out():
    async with scripted(polite=False) as (nc, server):
        await queue(nc, server, "ab", a=1.0)
        await trio.sleep(2)
        with pytest.raises(Timeout):
            await nc.request("c", timeout=1.0)
        server.serve()


async def test_one_whose_scope_ran_out_while_the_loop_was_blocked_is_not_sent(autojump_clock):
    async def ask(subject):
        with trio.move_on_after(1 if subject == "hasty" else 3):
            await nc.request(subject)

    async with scripted(polite=False) as (nc, server):
        await queue(nc, server, "a")
        for subject in "hasty", "patient":
            server.spawn(partial(ask, subject))
            await wait_all_tasks_blocked()
        batch = [*nc._connection.link.protocol.requests.values()][-2]
        assert not batch.begin_write(trio.current_time() + 2)
        autojump_clock.jump(2)
        assert [*await inboxes(server)] == ["first", "a", "patient"]
        server.serve()


async def test_a_refusal_ends_only_the_requests_that_it_names():
    async with scripted(polite=False) as (nc, server):
        calls = await queue(nc, server, "abb")
        inbox = await inboxes(server)
        while server.unanswered > 1 or (server.unanswered and server.seen[-1].verb != "PING"):
            await server.pong()
        await server.send(*["-ERR 'Permissions Violation for Publish to \"b\"'"] * 2)
        await server.send(msg(inbox["a"], 1, b"A"))
        assert (await calls["a"].result()).data == b"A"
        await wait_all_tasks_blocked()
        assert {ending(calls[name]) for name in ("b", "b2")} == {
            (PermissionDenied, Outcome.REJECTED)
        }
        server.serve()


@pytest.mark.parametrize("outcome", [Outcome.NOT_SENT, Outcome.WRITTEN])
async def test_a_lost_link_tells_each_how_far_it_got_and_counts_those_still_waiting(outcome):
    async with scripted(polite=False) as (nc, server), nc.events() as events:
        calls = await queue(nc, server, "abc")
        if outcome is Outcome.WRITTEN:
            await inboxes(server)
        calls["b"].cancel()
        server.cut()
        lost = await anext(events)
        await wait_all_tasks_blocked()
        assert {ending(calls[name]) for name in "ac"} == {(Disconnected, outcome)}
        assert isinstance(lost, LinkLost)
        # The publish that blocked the writer is in doubt too.
        assert (lost.not_sent, lost.in_doubt) == ((3, 1) if outcome is Outcome.NOT_SENT else (0, 4))
        await nc.aclose()
