"""Entering, reading, overflowing and leaving a subscription, with the wire in view."""

import pytest
import trio
from trio.testing import assert_no_checkpoints, wait_all_tasks_blocked

from moonlink import (
    Disconnected,
    MailboxLimits,
    Reconnect,
    SendBudget,
    SlowConsumer,
    State,
    SubscriptionClosed,
    Timeout,
)
from tests.nats.scripted import msg, scripted


def numbered(sid, count, start=0):
    return b"".join(msg("a", sid, b"%d" % number) for number in range(start, start + count))


def unread(sub):
    return [int(sub.receive_nowait().data) for _ in range(sub.pending)]


async def hold(subscription):
    async with subscription:
        await trio.sleep_forever()


async def test_entry_returns_once_the_server_has_the_subscription(autojump_clock):
    async with scripted() as (nc, server):
        sub = nc.subscribe("a.*", queue="q", max_messages=3)
        assert isinstance(sub, trio.abc.ReceiveChannel)
        assert await server.lines() == []
        entry = server.spawn(sub.__aenter__)
        assert await server.lines() == ["SUB a.* q 1", "UNSUB 1 3", "PING"]
        await server.send(msg("a.b", 1, b"early"))
        await trio.sleep(100)
        assert not entry.done
        await server.pong()
        assert await entry.result() is sub
        assert repr(sub) == "<Subscription 'a.*', 1 unread>"
        assert sub.receive_nowait().data == b"early"


async def test_a_timeout_bounds_the_entry_alone(autojump_clock):
    async with scripted() as (nc, server):
        with pytest.raises(Timeout, match="'a'"):
            await hold(nc.subscribe("a", timeout=2))
        assert (trio.current_time(), nc.statistics().subscriptions) == (2, 0)
        assert await server.lines() == ["SUB a 1", "PING", "UNSUB 1", "PING"]
        server.serve()
        async with nc.subscribe("a", timeout=2) as sub:
            await trio.sleep(100)
            await server.send(msg("a", 2, b"late"))
            assert (await sub.receive()).data == b"late"


async def test_an_entry_cancelled_while_queued_never_reaches_the_wire(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        with trio.move_on_after(0.01):
            await hold(nc.subscribe("a"))
        assert await server.lines() == ["PUB plug 65"]
        assert nc.statistics().subscriptions == 0


async def test_an_entry_cancelled_in_mid_write_is_finished_and_then_undone(autojump_clock):
    async with scripted(buffer_size=4) as (nc, server):
        with trio.move_on_after(1):
            await hold(nc.subscribe("a"))
        await trio.sleep(100)
        assert await server.lines() == ["SUB a 1", "PING", "UNSUB 1", "PING"]


async def test_subs_wait_for_room_behind_a_stuck_writer_and_all_get_through(autojump_clock):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        entries = [server.spawn(nc.subscribe(f"s.{n}").__aenter__) for n in range(1100)]
        await wait_all_tasks_blocked()
        assert nc.statistics().subscriptions == 1024
        server.serve()
        for entry in entries:
            await entry.result()
        assert nc.statistics().subscriptions == 1100


async def test_misuse_is_named(autojump_clock):
    async with scripted() as (nc, server):
        for option in ({"limits": 5}, {"max_messages": 0}, {"timeout": 0}, {"queue": "a b"}):
            with pytest.raises(ValueError, match=next(iter(option))):
                nc.subscribe("a", **option)
        sub = nc.subscribe("a")
        with pytest.raises(RuntimeError, match="async with"):
            sub.receive_nowait()
        for call in (sub.receive, sub.__anext__, sub.drain):
            with pytest.raises(RuntimeError, match="async with"):
                await call()
        async with server.entering(sub) as (_, sid):
            with pytest.raises(RuntimeError, match="only once"):
                await sub.__aenter__()
            await server.send(msg("a", sid))
            with pytest.raises(ValueError, match="no reply subject"):
                await (await sub.receive()).respond()


async def test_the_ways_to_receive(autojump_clock):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        with pytest.raises(trio.WouldBlock):
            sub.receive_nowait()
        batch = server.spawn(sub.receive_batch, 3)
        await server.send(numbered(sid, 7))
        assert [int(message.data) for message in await batch.result()] == [0, 1, 2]
        assert sub.pending == 4
        singles = [sub.receive_nowait(), await sub.receive(), await anext(sub)]
        assert [int(message.data) for message in singles] == [3, 4, 5]
        assert [int(message.data) for message in await sub.receive_batch(100)] == [6]


async def test_a_timeout_round_the_iterator_does_not_end_it(autojump_clock):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        with trio.move_on_after(1):
            await anext(sub)
        await server.send(numbered(sid, 1))
        assert (await anext(sub)).data == b"0"


async def test_tasks_that_share_a_subscription_get_each_message_once_and_all_see_the_end(
    autojump_clock,
):
    async def work():
        got = []
        async for message in sub:
            got.append(int(message.data))
            await trio.sleep(1)
        return got

    async with scripted() as (nc, server):
        async with server.entering(nc.subscribe("a", max_messages=30)) as (sub, sid):
            workers = [server.spawn(work) for _ in range(3)]
            await server.send(numbered(sid, 30))
            shares = [await worker.result() for worker in workers]
        assert [len(share) for share in shares] == [10, 10, 10]
        assert sorted(number for share in shares for number in share) == list(range(30))


@pytest.mark.parametrize("method", ["unsubscribe", "aclose"])
@pytest.mark.parametrize("cancelled", [False, True])
async def test_unsubscribe_stops_delivery_at_once_and_absorbs_what_is_in_flight(
    autojump_clock, method, cancelled
):
    async with scripted() as (nc, server):
        async with server.entering(nc.subscribe("a")) as (sub, sid):
            await server.send(numbered(sid, 2))
            await sub.receive()
            with trio.CancelScope(deadline=0 if cancelled else 1):
                await getattr(sub, method)()
            assert await server.lines() == [f"UNSUB {sid}", "PING"]
            await server.send(numbered(sid, 2000))
            await wait_all_tasks_blocked()
            with pytest.raises(SubscriptionClosed):
                sub.receive_nowait()
        assert await server.lines() == []
        assert (nc.state, nc.statistics().subscriptions, sub.dropped) == (State.CONNECTED, 0, 0)


async def test_leaving_never_waits_for_the_server_and_wakes_other_readers(autojump_clock):
    async with scripted(buffer_size=64, budget=SendBudget(max_items=1)) as (nc, server):
        async with server.entering(nc.subscribe("a")) as (sub, sid):
            reader = server.spawn(sub.receive)
            await server.block_writer(nc)
            with assert_no_checkpoints():
                await sub.__aexit__(None, None, None)
        with pytest.raises(SubscriptionClosed):
            await reader.result()
        assert await server.lines() == ["PUB plug 65", f"UNSUB {sid}", "PING"]


async def test_an_error_in_a_cancelled_block_is_not_replaced(autojump_clock):
    async def fail():
        with trio.CancelScope() as scope:
            async with nc.subscribe("a"):
                scope.cancel()
                raise KeyError("mine")

    async with scripted() as (nc, server):
        server.serve()
        with pytest.raises(KeyError, match="mine"):
            await fail()


async def test_an_overflow_unsubscribes_and_absorbs_what_is_in_flight(autojump_clock):
    async with (
        scripted(limits=MailboxLimits(max_messages=4)) as (nc, server),
        server.entering(nc.subscribe("a")) as (stuck, sid),
        server.entering(nc.subscribe("b")) as (neighbour, other),
    ):
        await server.send(numbered(sid, 100), msg("b", other))
        await neighbour.receive()
        assert trio.current_time() == pytest.approx(0.05)
        assert await server.lines() == [f"UNSUB {sid}", "PING"]
        assert unread(stuck) == [0, 1, 2, 3]
        for _ in range(2):
            with pytest.raises(SlowConsumer):
                await anext(stuck)


async def test_max_bytes_counts_raw_header_blocks_and_reading_gives_it_back(autojump_clock):
    block = b"NATS/1.0\r\nA:" + b" " * (2**19 - 17) + b"1\r\n\r\n"
    async with (
        scripted(limits=MailboxLimits(max_bytes=8 * 2**20)) as (nc, server),
        server.entering(nc.subscribe("a")) as (sub, sid),
    ):
        mebibyte = msg("a", sid, bytes(2**19), block=block)
        await server.send(mebibyte * 8)
        await trio.sleep(1)
        await sub.receive()
        await server.send(mebibyte)
        await trio.sleep(1)
        assert (sub.pending, sub.dropped) == (8, 0)
        await server.send(msg("a", sid, b"1"))
        await trio.sleep(1)
        assert len(await sub.receive_batch(100)) == 8
        with pytest.raises(SlowConsumer, match=rf"'a'.*{8 * 2**20} bytes.*max_bytes"):
            await sub.receive()


@pytest.mark.parametrize(
    ("policy", "kept"),
    [("drop_oldest", [(3, True), (4, False)]), ("drop_newest", [(0, False), (1, False)])],
)
async def test_drops_are_counted_marked_and_count_towards_max_messages(
    autojump_clock, policy, kept
):
    limits = MailboxLimits(max_messages=2, on_overflow=policy)
    async with (
        scripted() as (nc, server),
        server.entering(nc.subscribe("a", limits=limits, max_messages=6)) as (sub, sid),
    ):
        await server.send(numbered(sid, 5))
        await trio.sleep(1)
        assert [(int(each.data), each.gap_before) for each in await sub.receive_batch(9)] == kept
        await server.send(numbered(sid, 1, start=5))
        assert [each.gap_before async for each in sub] == [policy == "drop_newest"]
        assert sub.dropped == 3


async def test_one_read_of_many_mailboxes_full_does_not_overflow_a_consumer_that_keeps_up(
    autojump_clock,
):
    async with (
        scripted(buffer_size=2**20) as (nc, server),
        server.entering(nc.subscribe("a", max_messages=5000)) as (sub, sid),
    ):
        await server.send(numbered(sid, 5000))
        received = []
        async for message in sub:
            received.append(int(message.data))
            await trio.lowlevel.checkpoint()
        assert received == list(range(5000))
        assert trio.current_time() == 0


async def test_a_hot_consumer_lets_others_run_though_the_clock_is_frozen(autojump_clock):
    limits = MailboxLimits(max_messages=5000)
    async with (
        scripted(limits=limits) as (nc, server),
        server.entering(nc.subscribe("a")) as (sub, sid),
    ):
        await server.send(numbered(sid, 4096))
        await wait_all_tasks_blocked()
        for receive in (sub.receive, sub.__anext__):
            bystander = server.spawn(trio.lowlevel.checkpoint_if_cancelled)
            for _ in range(2048):
                await receive()
            assert bystander.done


async def test_leaving_frees_a_reader_that_waits_for_that_mailbox(autojump_clock):
    async with scripted(limits=MailboxLimits(max_messages=1)) as (nc, server):
        async with server.entering(nc.subscribe("a")) as (sub, sid):
            await server.send(numbered(sid, 3), "PING")
            assert await server.lines() == []
        assert "PONG" in await server.lines()
        assert sub.pending == sub.dropped == 0


async def test_accepted_messages_come_before_the_loss_of_the_link(autojump_clock):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        await server.send(numbered(sid, 2), b"MSG a 1 5\r\nto")
        server.cut()
        await nc.wait_state(State.CLOSED)
        assert unread(sub) == [0, 1]
        with pytest.raises(Disconnected):
            await anext(sub)
        await nc.aclose()


async def test_a_subscription_can_choose_to_end_with_its_link(autojump_clock):
    async with (
        scripted(reconnect=Reconnect()) as (nc, server),
        server.entering(nc.subscribe("a", resubscribe=False)) as (fleeting, sid),
        server.entering(nc.subscribe("b")) as (_, lasting),
    ):
        await server.send(numbered(sid, 1))
        server.cut()
        assert (await fleeting.receive()).data == b"0"
        with pytest.raises(Disconnected):
            await fleeting.receive()
        successor = await server.listener.greet()
        assert await successor.lines() == [f"SUB b {lasting}", "PING"]
