"""Inboxes, deadlines and cancellation of requests, with the wire in view."""

import random
import re
import tracemalloc

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import Disconnected, NoResponders, Outcome, SendBudget, State, Timeout
from tests.nats.scripted import msg, scripted

either_inbox = pytest.mark.parametrize("dedicated", [False, True], ids=["shared", "dedicated"])

NO_RESPONDERS = b"NATS/1.0 503\r\n\r\n"


async def asked(server):
    """The inbox and sid of each request that the client has written, after answering its PINGs."""
    requests = [op for op in await server.read_available() if op.line.startswith("PUB ask ")]
    while server.unanswered:
        await server.pong()
    sids = {op.args[0]: op.args[1] for op in server.seen if op.verb == "SUB"}
    inboxes = [op.args[1] for op in requests]
    return [(inbox, sids.get(inbox) or sids[re.sub("[0-9]+$", "*", inbox)]) for inbox in inboxes]


async def test_requests_share_one_subscription_and_replies_may_come_in_any_order(autojump_clock):
    async with scripted(inbox_prefix="my.inbox") as (nc, server):
        first, second = [await nc.submit_request("ask") for _ in range(2)]
        (one, sid), (two, _) = await asked(server)
        (subscribe,) = [op.line for op in server.seen if op.verb == "SUB"]
        prefix = re.fullmatch(r"SUB (my\.inbox\.[0-9a-f]{24}\.)\* 1", subscribe)[1]
        assert (one, two) == (prefix + "1", prefix + "2")
        assert (first.outcome, first.reply) == (Outcome.WRITTEN, None)
        await server.send(msg(two, sid, b"2"), msg(two, sid, b"again"), msg(one, sid, b"1"))
        await first.confirmed()
        assert (first.reply.data, second.reply.data) == (b"1", b"2")


async def test_inboxes_are_new_each_time_and_owe_nothing_to_the_random_module(autojump_clock):
    inboxes, state = [], random.getstate()
    for _ in range(2):
        async with scripted() as (nc, server):
            await nc.submit_request("ask")
            inboxes += [(await asked(server))[0][0], nc.new_inbox(), nc.new_inbox()]
        random.setstate(state)
    assert len(set(inboxes)) == 6
    assert all(re.fullmatch(r"_INBOX\.[0-9a-f]{24}\.[0-9]+", inbox) for inbox in inboxes)


async def test_nothing_gets_between_a_dedicated_sub_and_its_unsub(autojump_clock):
    async with scripted(buffer_size=4, dedicated_inboxes=True) as (nc, server):
        for _ in range(20):
            server.spawn(nc.request, "ask")
            server.spawn(nc.publish, "noise")
            server.spawn(nc.flush)
        server.spawn(server.send, *["PING"] * 20)
        ops = await server.read_available()
        subs = [index for index, op in enumerate(ops) if op.verb == "SUB"]
        assert len({ops[index].args[1] for index in subs}) == 20
        for index in subs:
            inbox, sid = ops[index].args
            following = [op.line for op in ops[index + 1 : index + 3]]
            assert following == [f"UNSUB {sid} 1", f"PUB ask {inbox} 0"]


@pytest.mark.parametrize("ending", ["reply", "503", "timeout", "cancellation"])
async def test_a_dedicated_inbox_is_withdrawn_unless_its_reply_has_used_it_up(
    autojump_clock, ending
):
    async with scripted(dedicated_inboxes=True) as (nc, server):
        call = server.spawn(nc.request, "ask", timeout=1)
        ((inbox, sid),) = await asked(server)
        if ending == "cancellation":
            call.cancel()
        elif ending != "timeout":
            await server.send(msg(inbox, sid, block=NO_RESPONDERS if ending == "503" else None))
        await trio.sleep(2)
        assert await server.lines() == ([] if ending == "reply" else [f"UNSUB {sid}", "PING"])


@either_inbox
async def test_only_an_empty_503_means_no_responders(autojump_clock, dedicated):
    async with scripted(dedicated_inboxes=dedicated) as (nc, server):
        empty, full = [await nc.submit_request("ask") for _ in range(2)]
        one, two = await asked(server)
        await server.send(msg(*one, block=NO_RESPONDERS), msg(*two, b"x", block=NO_RESPONDERS))
        assert (await empty.wait(), await full.wait()) == (Outcome.REJECTED, Outcome.CONFIRMED)
        assert isinstance(empty.error, NoResponders)
        assert (empty.reply, full.reply.status) == (None, 503)


@either_inbox
async def test_silence_is_a_timeout_that_leaves_nothing_behind(autojump_clock, dedicated):
    async with scripted(dedicated_inboxes=dedicated) as (nc, server):
        call = server.spawn(nc.request, "ask")
        (route,) = await asked(server)
        with pytest.raises(Timeout, match="'ask' within 5 s") as caught:
            await call.result()
        assert trio.current_time() == 5
        assert (caught.value.outcome, caught.value.outcome_unknown) == (Outcome.WRITTEN, True)
        assert nc.statistics().pending_requests == 0
        ticket = await nc.submit_request("ask")
        await server.send(msg(*route, b"late"))
        await server.send(msg(*(await asked(server))[0], b"mine"))
        await ticket.confirmed()
        assert ticket.reply.data == b"mine"


@pytest.mark.parametrize("timeout", [0, -1.0, float("nan"), None, True])
async def test_a_bad_timeout_sends_nothing(autojump_clock, timeout):
    async with scripted() as (nc, server):
        with pytest.raises(ValueError, match="timeout"):
            await nc.request("ask", timeout=timeout)
        with pytest.raises(ValueError, match="timeout"):
            await nc.request_many("ask", timeout=timeout).__aenter__()
        assert await server.lines() == []


@either_inbox
@pytest.mark.parametrize("max_items", [1, 2], ids=["unadmitted", "queued"])
async def test_a_timeout_behind_a_stuck_writer_is_not_sent(autojump_clock, dedicated, max_items):
    options = {"dedicated_inboxes": dedicated, "budget": SendBudget(max_items=max_items)}
    async with scripted(buffer_size=64, **options) as (nc, server):
        await server.block_writer(nc)
        with pytest.raises(Timeout) as caught:
            await nc.request("ask", timeout=1)
        assert (caught.value.outcome, trio.current_time()) == (Outcome.NOT_SENT, 1)
        assert nc.statistics().pending_sends == 1
        assert await asked(server) == []
        assert "UNSUB" not in {op.verb for op in server.seen}


async def test_a_submitted_request_expires_in_the_queue_though_nobody_waits(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        ticket = await nc.submit_request("ask", timeout=1)
        await trio.sleep(2)
        assert (ticket.outcome, type(ticket.error)) == (Outcome.NOT_SENT, Timeout)


async def test_giving_up_in_mid_write_is_unknown_and_never_tears_the_frame(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        ticket = await nc.submit_request("ask", bytes(1000), timeout=1)
        assert await ticket.wait() is Outcome.UNKNOWN
        with trio.move_on_after(1):
            await nc.request("never")
        assert len(await asked(server)) == 1
        with trio.move_on_after(1):
            await nc.request("ask", bytes(1000))
        await trio.sleep(100)
        assert len(await asked(server)) == 1
        assert nc.state is State.CONNECTED


async def test_a_ticket_can_be_cancelled(autojump_clock):
    async with scripted(buffer_size=256) as (nc, server):
        sent = await nc.submit_request("ask")
        await sent.written()
        await server.block_writer(nc)
        queued = await nc.submit_request("ask")
        sent.cancel()
        queued.cancel()
        assert (await sent.wait(), await queued.wait()) == (Outcome.WRITTEN, Outcome.NOT_SENT)
        assert (len(await asked(server)), nc.statistics().pending_requests) == (1, 0)


async def test_a_cancelled_request_is_withdrawn_before_any_task_runs(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        call = server.spawn(nc.request, "ask")
        await wait_all_tasks_blocked()
        assert nc.statistics().pending_sends == 2
        call.cancel()
        assert nc.statistics().pending_sends == 1
        assert await asked(server) == []


async def test_a_withdrawn_request_gives_its_memory_back_at_once(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        tracemalloc.start()
        try:
            ticket = await nc.submit_request("ask", bytes(1_000_000))
            held = tracemalloc.get_traced_memory()[0]
            ticket.cancel()
            assert held - tracemalloc.get_traced_memory()[0] > 990_000
        finally:
            tracemalloc.stop()


class BeforeTheWriter(trio.abc.Instrument):
    """Acts as a task would that runs just before the writer, in the same pass of the scheduler."""

    def __init__(self, nc, action):
        self._nc, self._action = nc, action
        trio.lowlevel.add_instrument(self)

    def before_task_step(self, task):
        if task.name == "moonlink.writer" and self._nc.statistics().pending_requests:
            trio.lowlevel.remove_instrument(self)
            self._action()


@either_inbox
async def test_a_timeout_that_passed_while_the_loop_was_held_is_not_sent(autojump_clock, dedicated):
    async with scripted(dedicated_inboxes=dedicated) as (nc, server):
        BeforeTheWriter(nc, lambda: autojump_clock.jump(2))
        with pytest.raises(Timeout) as caught:
            await nc.request("ask", timeout=1)
        assert caught.value.outcome is Outcome.NOT_SENT
        assert await asked(server) == []


@either_inbox
@pytest.mark.parametrize("held_for", [2, 20], ids=["scope passed", "both passed"])
async def test_a_scope_that_passed_while_the_loop_was_held_cancels_and_sends_nothing(
    autojump_clock, dedicated, held_for
):
    async with scripted(dedicated_inboxes=dedicated) as (nc, server):
        BeforeTheWriter(nc, lambda: autojump_clock.jump(held_for))
        with trio.move_on_after(1) as scope, trio.move_on_after(100):
            await nc.request("ask", timeout=10)
        assert scope.cancelled_caught
        assert await asked(server) == []


@either_inbox
async def test_a_request_goes_on_if_its_scope_was_extended(autojump_clock, dedicated):
    async with scripted(buffer_size=64, dedicated_inboxes=dedicated) as (nc, server):
        await server.block_writer(nc)
        call = server.spawn(nc.request, "ask", timeout=100)
        call.scope.deadline = 1
        await wait_all_tasks_blocked()
        call.scope.deadline = 50
        await trio.sleep(2)
        await server.send(msg(*(await asked(server))[0], b"yes"))
        assert (await call.result()).data == b"yes"


async def test_a_reply_that_came_in_time_beats_a_timeout_that_passed_while_the_loop_was_held(
    autojump_clock,
):
    async with scripted() as (nc, server):
        call = server.spawn(nc.request, "ask", timeout=1)
        (route,) = await asked(server)
        await wait_all_tasks_blocked()
        server.send_nowait(msg(*route, b"in time"))
        autojump_clock.jump(2)
        assert (await call.result()).data == b"in time"


@either_inbox
async def test_a_lost_link_fails_each_request_at_once_with_how_far_it_got(
    autojump_clock, dedicated
):
    async with scripted(buffer_size=256, dedicated_inboxes=dedicated) as (nc, server):
        calls = []
        for size in (0, 1000, 0):
            calls.append(server.spawn(nc.request, "ask", bytes(size)))
            await wait_all_tasks_blocked()
        server.cut()
        for call, outcome in zip(calls, ["WRITTEN", "UNKNOWN", "NOT_SENT"], strict=True):
            with pytest.raises(Disconnected) as caught:
                await call.result()
            assert caught.value.outcome is Outcome[outcome]
        assert (trio.current_time(), nc.statistics().pending_requests) == (0, 0)
        await nc.aclose()


async def survey(nc, replies, **options):
    async with nc.request_many("ask", **options) as subscription:
        async for reply in subscription:
            replies.append(reply.data)


async def surveyed(server):
    await asked(server)
    (route,) = await asked(server)
    return route


async def test_request_many_ends_cleanly_at_its_timeout_and_unsubscribes(autojump_clock):
    async with scripted() as (nc, server):
        call = server.spawn(survey, nc, replies := [])
        inbox, sid = await surveyed(server)
        for body in (b"1", b"2", b"late"):
            await trio.sleep(0.4)
            await server.send(msg(inbox, sid, body))
        await call.result()
        assert replies == [b"1", b"2"]
        assert f"UNSUB {sid}" in await server.lines()
        assert nc.statistics().pending_requests == nc.statistics().subscriptions == 0


async def test_request_many_gives_its_replies_before_the_loss_of_the_link(autojump_clock):
    async with scripted() as (nc, server):
        call = server.spawn(survey, nc, replies := [])
        await server.send(msg(*await surveyed(server), b"1"))
        server.cut()
        with pytest.raises(Disconnected):
            await call.result()
        assert replies == [b"1"]
        await nc.aclose()


async def test_request_many_that_could_not_ask_is_a_timeout_and_not_an_empty_answer(autojump_clock):
    async with scripted(buffer_size=256) as (nc, server):
        unsubscribed = server.spawn(survey, nc, [])
        await trio.sleep(2)
        await asked(server)
        queued = server.spawn(survey, nc, [])
        await server.expect("SUB .*", "PING")
        await server.block_writer(nc)
        await server.pong()
        for call in (unsubscribed, queued):
            with pytest.raises(Timeout) as caught:
                await call.result()
            assert caught.value.outcome is Outcome.NOT_SENT
        assert await asked(server) == []


async def test_leaving_request_many_withdraws_a_request_that_is_still_queued(autojump_clock):
    async with scripted(buffer_size=256) as (nc, server):
        call = server.spawn(survey, nc, [], timeout=100)
        await server.expect("SUB .*", "PING")
        await server.block_writer(nc)
        await server.pong()
        await wait_all_tasks_blocked()
        assert nc.statistics().pending_requests == 1
        call.cancel()
        await call.result()
        assert await server.lines() == ["PUB plug 257", "UNSUB 1", "PING"]


async def test_request_many_that_lost_its_link_before_asking_is_not_sent(autojump_clock):
    async with scripted() as (nc, server):
        call = server.spawn(survey, nc, [])
        await server.expect("SUB .*", "PING")
        server.cut()
        with pytest.raises(Disconnected) as caught:
            await call.result()
        assert caught.value.outcome is Outcome.NOT_SENT
        await nc.aclose()


async def test_a_scope_that_ran_out_behind_another_message_is_never_written(autojump_clock):
    class BlockTheLoop(trio.abc.Instrument):
        def before_task_step(self, task):
            if task.name == "moonlink.writer":
                autojump_clock.jump(2)
                trio.lowlevel.remove_instrument(self)

    async with scripted() as (nc, server):
        await wait_all_tasks_blocked()
        trio.lowlevel.add_instrument(BlockTheLoop())
        with trio.move_on_after(1):
            nc.publish_nowait("ahead")
            await nc.request("late", timeout=60)
        assert [op.args[0] for op in await server.read_available() if op.verb == "PUB"] == ["ahead"]
