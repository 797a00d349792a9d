"""What a client tells about itself: events, statistics, round-trip time and the log."""

import logging

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    BrokerComplaint,
    BrokerError,
    ClientClosed,
    Disconnected,
    LameDuck,
    LinkLost,
    LinkRestored,
    MailboxLimits,
    MessagesDropped,
    Reconnect,
    State,
    Statistics,
)
from tests.nats.scripted import msg, scripted

DROPPING = MailboxLimits(max_messages=1, on_overflow="drop_newest")


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, logger="moonlink")
    return caplog


async def test_each_listener_and_the_log_get_every_kind_of_event(log, autojump_clock):
    async with (
        scripted("one:1", reconnect=Reconnect()) as (nc, server),
        nc.events() as first,
        nc.events() as second,
        server.entering(nc.subscribe("a.*", limits=DROPPING)) as (_, sid),
    ):
        await server.send("-ERR 'Something New'", *[msg("a.b", sid)] * 4)
        await trio.sleep(1)
        await server.info(ldm=True)
        await server.info(ldm=True)
        await (await nc.publish_many("a", [b"1", b"2"])).written()
        await nc.publish("torn", bytes(100_000))
        await nc.publish("queued")
        await wait_all_tasks_blocked()
        server.cut()
        (await server.listener.greet()).serve()
        await nc.wait_state(State.CONNECTED)
        await nc.aclose()
        events = [event async for event in first]
        assert [event async for event in second] == events

    complaint, dropped, lame_duck, lost, restored = events
    assert isinstance(complaint, BrokerComplaint)
    assert isinstance(complaint.error, BrokerError)
    assert dropped == MessagesDropped("a.*", 3)
    assert lame_duck == LameDuck("one:1")
    assert lost == LinkLost("one:1", lost.cause, not_sent=1, in_doubt=3)
    assert isinstance(lost.cause, Disconnected)
    assert restored == LinkRestored("one:1")
    levels = [logging.WARNING] * 4 + [logging.INFO]
    assert log.record_tuples == [
        ("moonlink", level, str(event)) for level, event in zip(levels, events, strict=True)
    ]


async def test_an_uneventful_life_has_no_event_and_no_log_line(log, autojump_clock):
    async with scripted() as (nc, server), nc.events() as events:
        server.serve()
        await nc.publish("a")
        await nc.drain()
        assert [event async for event in events] == []
    assert log.messages == []


async def test_events_end_after_the_loss_that_closed_the_client(autojump_clock):
    async with scripted() as (nc, server), nc.events() as events:
        server.cut()
        assert [type(event) async for event in events] == [LinkLost]
        async with nc.events() as too_late:
            assert [event async for event in too_late] == []
        await nc.aclose()


async def test_a_listener_that_never_reads_keeps_the_latest_and_holds_up_nobody(autojump_clock):
    async with scripted() as (nc, server), nc.events() as stuck, nc.events() as reading:
        for number in range(1000):
            await server.send(f"-ERR '{number}'")
            assert str((await reading.receive()).error) == str(number)
        server.serve()
        await nc.aclose()
        kept = [int(str(event.error)) async for event in stuck]
        assert kept == list(range(1000 - 256, 1000))
        assert nc.statistics().events_dropped == 1000 - 256


async def test_a_listener_may_close_its_channel_early(autojump_clock):
    async with scripted() as (nc, server), nc.events() as closed, nc.events() as reading:
        await closed.aclose()
        await server.send("-ERR 'Something New'")
        assert isinstance(await reading.receive(), BrokerComplaint)


async def test_drops_cannot_flood_the_log_and_are_all_counted(log, autojump_clock):
    async with scripted() as (nc, server), nc.events() as events:
        async with server.entering(nc.subscribe("a", limits=DROPPING)) as (sub, sid):
            await server.send(msg("a", sid))
            announced = 0
            for _ in range(1000):
                await server.send(msg("a", sid))
                announced += (await events.receive()).count
        assert announced == sub.dropped == nc.statistics().messages_dropped == 1000
        assert len(log.messages) == 10
    assert log.messages[10:] == ["990 more MessagesDropped line(s) were left out"]


async def test_a_flood_of_one_kind_neither_hides_another_nor_silences_its_own_for_ever(
    log, autojump_clock
):
    async with scripted() as (_, server):
        await server.send(*["-ERR 'Permissions Violation for Publish to \"a\"'"] * 1000)
        await server.info(ldm=True)
        await trio.sleep(60)
        await server.send("-ERR 'Something New'")
        await wait_all_tasks_blocked()
        assert log.messages[10:] == [
            "scripted:4222 is about to shut down",
            "990 more BrokerComplaint line(s) were left out",
            "the broker complained: Something New",
        ]


async def test_a_long_outage_cannot_flood_the_log(log, autojump_clock):
    policy = Reconnect(min_delay=0.01, max_delay=0.01)
    async with scripted(reconnect=policy) as (_, server):
        server.listener.refusing = True
        server.cut()
        await trio.sleep(9)
        assert len(server.listener.dialled) > 800
        assert len(log.messages) == 11
        assert "connection refused" in log.messages[-1]


async def test_leaving_by_an_exception_logs_what_it_abandons(log, autojump_clock):
    async def fail():
        async with scripted(polite=False) as (nc, _):
            await nc.publish_many("a", [b"1", b"2"])
            raise KeyError

    with pytest.raises(KeyError):
        await fail()
    [line] = log.messages
    assert "0 message(s) not sent and 2 in doubt" in line


async def test_statistics_count_across_links(autojump_clock):
    async with scripted("one:1", reconnect=Reconnect(), buffer_size=1000) as (nc, server):
        async with server.entering(nc.subscribe("a")) as (_, sid):
            await nc.publish_many("a", [b"x", b"y"])
            await server.expect("PUB a 1", "PUB a 1", "PING")
            await server.pong()
            await server.send(msg("a", sid, b"z"))
            await wait_all_tasks_blocked()
            counted = {
                "messages_sent": 2,
                "messages_received": 1,
                "bytes_sent": len(f"SUB a {sid}\r\nPING\r\n" + "PUB a 1\r\nx\r\n" * 2 + "PING\r\n"),
                "bytes_received": len(b"PONG\r\n" * 2 + msg("a", sid, b"z")),
                "subscriptions": 1,
                "messages_dropped": 0,
                "events_dropped": 0,
            }
            idle = {"pending_sends": 0, "pending_send_bytes": 0, "pending_requests": 0}
            assert nc.statistics() == Statistics(server="one:1", reconnects=0, **counted, **idle)

            await nc.publish("a", bytes(2000))
            busy = nc.statistics()
            assert (busy.pending_sends, busy.pending_send_bytes) == (1, 2014)
            await nc.submit_request("rpc")
            assert nc.statistics().pending_requests == 1

            server.cut()
            await nc.wait_state(State.RECONNECTING)
            assert nc.statistics() == Statistics(server=None, reconnects=0, **counted, **idle)
            (await server.listener.greet()).serve()
            await nc.wait_state(State.CONNECTED)
            after = nc.statistics()
            assert (after.server, after.reconnects, after.messages_sent) == ("one:1", 1, 2)
        await nc.aclose()
    assert (nc.statistics().server, nc.statistics().subscriptions) == (None, 0)


async def test_rtt_times_its_own_pong_and_not_that_of_a_cancelled_call(autojump_clock):
    async with scripted() as (nc, server):
        with trio.move_on_after(1):
            await nc.rtt()
        rtt = server.spawn(nc.rtt)
        await server.expect("PING", "PING")
        for _ in range(2):
            await trio.sleep(0.25)
            await server.pong()
        assert await rtt.result() == pytest.approx(0.5)


async def test_rtt_leaves_out_the_wait_for_a_link_and_keeps_a_loss_for_flush(autojump_clock):
    async with scripted(reconnect=Reconnect(min_delay=2)) as (nc, server):
        await (await nc.publish("a")).written()
        server.cut()
        await nc.wait_state(State.RECONNECTING)
        rtt = server.spawn(nc.rtt)
        (await server.listener.greet()).serve()
        assert await rtt.result() == 0
        with pytest.raises(Disconnected):
            await nc.flush()


async def test_wait_state_raises_if_the_client_closes_first(autojump_clock):
    async with scripted() as (nc, server):
        server.serve()
        assert await nc.wait_state(State.CLOSED, State.CONNECTED) is State.CONNECTED
        in_vain = server.spawn(nc.wait_state, State.RECONNECTING)
        await nc.aclose()
        with pytest.raises(ClientClosed):
            await in_vain.result()
        with pytest.raises(ValueError, match="state"):
            await nc.wait_state("closed")
