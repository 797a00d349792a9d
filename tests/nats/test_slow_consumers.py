"""A slow consumer harms only itself, and a burst harms nobody."""

import logging
from contextlib import AsyncExitStack

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import MailboxLimits, MessageTooLarge, SendBudget, SlowConsumer, nats, stomp, testing
from tests.nats.scripted import msg, scripted
from tests.support.pacing import pace_by_trios_clock

MIB = 2**20


@pytest.fixture(autouse=True)
def _quiet_log(caplog):
    caplog.set_level(logging.ERROR, logger="moonlink")


async def read_slowly(sub, pause, received):
    async for message in sub:
        received.append(message)
        await trio.sleep(pause)


@pytest.mark.parametrize(
    ("limits", "has_reader", "size", "held"),
    [
        ({}, False, 0, 1024),
        ({}, False, MIB, 8),
        ({}, True, 0, 65536),
        ({}, True, MIB, 64),
        ({"limits": MailboxLimits(on_overflow="close")}, False, 0, 1024),
        ({"limits": MailboxLimits(on_overflow="close")}, True, 0, 65536),
        ({"limits": MailboxLimits(max_messages=100)}, True, 0, 100),
        ({"limits": MailboxLimits(max_messages=100)}, True, MIB, 64),
        ({"limits": MailboxLimits(max_bytes=8 * MIB)}, True, MIB, 8),
        ({"limits": MailboxLimits(max_bytes=8 * MIB)}, True, 0, 65536),
    ],
)
async def test_the_default_is_roomy_once_read_and_given_limits_are_exact(
    autojump_clock, limits, has_reader, size, held
):
    async with scripted(**limits) as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        if has_reader:
            with trio.move_on_after(1):
                await sub.receive()
        await server.send(msg("a", sid, bytes(size)) * (held + 1))
        await trio.sleep(1)
        assert len(await sub.receive_batch(10**6)) == held
        with pytest.raises(SlowConsumer, match=f"limit of {held * size or held} "):
            await sub.receive()


async def test_what_a_subscriptions_limits_leave_out_is_the_clients(autojump_clock):
    limits = MailboxLimits(on_overflow="drop_newest")
    async with (
        scripted(limits=MailboxLimits(max_messages=2000)) as (nc, server),
        server.entering(nc.subscribe("a", limits=limits)) as (sub, sid),
    ):
        await server.send(msg("a", sid) * 2003)
        await trio.sleep(1)
        assert (sub.pending, sub.dropped) == (2000, 3)


async def test_a_burst_waits_for_a_handler_that_awaits_and_delays_nothing(autojump_clock):
    received = []
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        server.spawn(read_slowly, sub, 0.001, received)
        await server.send(msg("a", sid) * 5000, "PING")
        await server.expect("PONG")
        assert trio.current_time() == 0
        await trio.sleep(6)
        assert (len(received), sub.dropped) == (5000, 0)


async def test_a_stomp_auto_subscription_gets_a_whole_queue(autojump_clock):
    received = []
    async with testing.stomp_peer() as peer, stomp.connect(dial=peer.dial) as client:
        for number in range(3000):
            await client.submit("/queue/a", b"%d" % number)
        async with client.subscribe("/queue/a", ack="auto") as sub:
            with trio.move_on_after(4):
                await read_slowly(sub, 0.001, received)
    assert [int(message.data) for message in received] == list(range(3000))


@pytest.mark.parametrize("pause", [None, 0.004], ids=["stuck", "slow"])
@pytest.mark.parametrize("policy", ["close", "drop_oldest"])
async def test_any_number_together_delay_a_pong_by_100_ms_a_second(autojump_clock, pause, policy):
    limits = MailboxLimits(max_messages=2, on_overflow=policy)
    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial, limits=limits) as nc,
        AsyncExitStack() as stack,
        trio.open_nursery() as nursery,
    ):
        subs = [await stack.enter_async_context(nc.subscribe(f"s.{n}")) for n in range(120)]
        if pause and policy != "close":
            for sub in subs:
                nursery.start_soon(read_slowly, sub, pause, [])
        delay = 0
        while trio.current_time() < 0.9:
            for sub in subs:
                await nc.publish_many(sub.subject, [b""] * 8)
            delay += await nc.rtt()
            await trio.sleep(0.2)
        assert 0 < delay <= 0.1
        assert all(sub.dropped for sub in subs)
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("max_messages", [1, 10, 1024])
@pytest.mark.parametrize("blocks", [False, True], ids=["awaiting", "computing"])
async def test_a_dropping_mailbox_with_a_slow_reader_drops(
    autojump_clock, monkeypatch, max_messages, blocks
):
    async def read():
        async for _ in sub:
            autojump_clock.jump(0.001) if blocks else await trio.sleep(0.001)

    pace_by_trios_clock(monkeypatch)
    limits = MailboxLimits(max_messages=max_messages, on_overflow="drop_oldest")
    async with (
        scripted(limits=limits) as (nc, server),
        server.entering(nc.subscribe("a")) as (sub, sid),
    ):
        server.spawn(read)
        await server.send(msg("a", sid) * 4000, "PING")
        await server.expect("PONG")
        assert trio.current_time() <= 0.1
        assert sub.dropped >= 3900 - max_messages


async def test_many_handlers_that_compute_do_not_each_get_a_look(autojump_clock, monkeypatch):
    async def compute(sub):
        async for _ in sub:
            autojump_clock.jump(0.0011)

    pace_by_trios_clock(monkeypatch)
    limits = MailboxLimits(max_messages=10, on_overflow="drop_oldest")
    async with scripted(limits=limits, buffer_size=2**20) as (nc, server):
        server.serve()
        subs = [await nc.subscribe("a").__aenter__() for _ in range(50)]
        for sub in subs:
            server.spawn(compute, sub)
        await wait_all_tasks_blocked()
        await server.send(*(msg("a", sid) * 50 for sid in range(1, 51)))
        while nc.statistics().messages_received < 2500:
            await trio.lowlevel.checkpoint()
        assert trio.current_time() < 0.1 + 50 * 0.0011  # This task waits for one turn of each.


async def test_stuck_neighbours_do_not_cost_a_tight_loop_its_flood(autojump_clock):
    async def count():
        return sum([1 async for _ in quick])

    async with scripted(limits=MailboxLimits(max_messages=10)) as (nc, server):
        server.serve()
        for _ in range(50):
            await nc.subscribe("stuck").__aenter__()
        async with nc.subscribe("quick", max_messages=20_000) as quick:
            counting = server.spawn(count)
            await wait_all_tasks_blocked()
            await server.send(*(msg("stuck", sid) * 11 for sid in range(1, 51)))
            await server.send(msg("quick", 51) * 20_000)
            assert await counting.result() == 20_000


@pytest.mark.nats_server(config="max_payload: 16MB")
async def test_the_servers_largest_message_needs_no_option(nats_server):
    async with nats.connect(nats_server.url) as nc, nc.subscribe("a") as sub:
        body = bytes(nc.max_payload)
        for data in (b"before", body, b"after"):
            nc.publish_nowait("a", data)
        await nc.flush()
        assert [len(each.data) for each in await sub.receive_batch(9)] == [6, 16 * MIB, 5]
    async with nats.connect(nats_server.url, budget=SendBudget(max_bytes=8 * MIB)) as nc:
        with pytest.raises(MessageTooLarge, match="SendBudget"):
            await nc.publish("a", body)


async def test_the_largest_stomp_frame_needs_no_other_option(stomp_peer):
    async with (
        stomp.connect(stomp_peer.url, max_frame_bytes=11 * MIB) as client,
        client.subscribe("/queue/a", ack="auto") as sub,
    ):
        await client.send("/queue/a", bytes(10 * MIB), receipt=True, timeout=30)
        assert len((await sub.receive()).data) == 10 * MIB
