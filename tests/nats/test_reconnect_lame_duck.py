"""Moving away from a server that says it is about to shut down."""

from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    Disconnected,
    Outcome,
    Reconnect,
    State,
    Unconfirmed,
)
from tests.nats.reconnecting import reconnecting
from tests.nats.scripted import msg, scripted


async def test_lame_duck_moves_behind_a_barrier_with_nothing_in_doubt(autojump_clock):
    policy = Reconnect(when_down="reject")  # A move is no outage: calls wait all the same.
    async with (
        reconnecting("one:1,two:2", reconnect=policy) as (nc, old),
        old.entering(nc.subscribe("a")) as (sub, sid),
    ):
        await old.info(ldm=True)
        new = await old.listener.accept()
        during_dial = await nc.publish("early")
        await new.handshake()
        await old.expect("PUB early 0", "PING")
        during_move = old.spawn(nc.publish, "late")
        await old.send(msg("a", sid, b"last"))
        assert await new.lines() == []
        old.serve()
        assert await new.lines() == [f"SUB a {sid}", "PING", "PUB late 0"]
        assert "PUB late 0" not in [op.line for op in old.seen]
        assert await old.read() is None
        new.serve()
        await nc.flush()
        assert during_dial.outcome is (await during_move.result()).outcome is Outcome.CONFIRMED
        assert (await sub.receive()).data == b"last"
        assert nc.statistics().server == "two:2"


async def test_lame_duck_lets_a_request_in_flight_have_its_reply(autojump_clock):
    async with reconnecting("one:1,two:2") as (nc, old):
        request = old.spawn(nc.request, "rpc")
        sid = (await old.expect("SUB .*")).args[-1]
        inbox = (await old.expect("PING", "PUB rpc .*")).args[1]
        old.serve()
        await old.pong()
        await old.info(ldm=True)
        await old.listener.greet()
        await trio.sleep(0.5)
        await old.send(msg(inbox, sid, b"just in time"))
        assert (await request.result()).data == b"just in time"


@pytest.mark.parametrize("others", ["none known", "none reachable", "no reconnect"])
async def test_lame_duck_stays_if_there_is_nowhere_to_go(others, autojump_clock):
    servers = "one:1" if others == "none known" else "one:1,two:2"
    policy = None if others == "no reconnect" else Reconnect(max_attempts=1)
    async with scripted(servers, reconnect=policy) as (nc, server):
        server.listener.refusing = others == "none reachable"
        server.serve()
        await server.info(ldm=True)
        await trio.sleep(60)
        await (await nc.publish("a")).confirmed()
        assert nc.statistics().server == "one:1"


async def test_lame_duck_is_remembered_until_another_server_appears(autojump_clock):
    async with reconnecting("one:1") as (nc, old):
        old.serve()
        old.listener.refusing = True
        await old.info(ldm=True)
        await trio.sleep(60)
        await old.info(connect_urls=["two:2"])
        old.listener.refusing = False
        while nc.statistics().reconnects == 0:
            await old.listener.greet()
            await wait_all_tasks_blocked()
        await wait_all_tasks_blocked()
        assert nc.statistics().server == "two:2"


async def test_a_lame_duck_that_ignores_the_barrier_is_left_after_close_timeout(autojump_clock):
    async with reconnecting("one:1,two:2", close_timeout=3) as (nc, old):
        ticket = await nc.publish("a")
        await old.info(ldm=True)
        (await old.listener.greet()).serve()
        with trio.fail_after(3.1):
            assert await ticket.wait() is Outcome.WRITTEN
        with pytest.raises(Unconfirmed):
            await nc.flush()


async def test_leaving_in_the_middle_of_a_move_closes_both_connections(autojump_clock):
    async with reconnecting("one:1,two:2", polite=False) as (nc, old):
        await old.info(ldm=True)
        new = await old.listener.greet()
        await nc.wait_state(State.RECONNECTING)
    assert await new.read() is None
    await old.read_available()
    assert await old.read() is None


@asynccontextmanager
async def moving_member(**options):
    """A member of a queue group, whose SUB the new server has read and not yet confirmed."""
    async with (
        reconnecting("one:1,two:2", **options) as (nc, old),
        old.entering(nc.subscribe("a", queue="q")) as (sub, sid),
    ):
        await old.info(ldm=True)
        new = await old.listener.greet()
        await old.expect("PING")
        await old.pong()
        await new.expect(f"SUB a q {sid}", "PING")
        yield nc, old, new, sub, sid


async def take(sub, count):
    return [((m := await sub.receive()).data, m.gap_before) for _ in range(count)]


async def test_a_queue_member_is_on_the_new_link_before_it_drains_the_old(autojump_clock):
    async with moving_member() as (nc, old, new, sub, sid):
        await trio.sleep(1)
        assert await old.lines() == []
        confirmed_at = trio.current_time()
        await new.send(msg("a", sid, b"early"))
        new.serve()
        await old.expect(f"UNSUB {sid}")
        assert trio.current_time() - confirmed_at == pytest.approx(0.1)
        await old.send(msg("a", sid, b"in flight"))
        old.serve()
        await nc.flush()
        await new.send(msg("a", sid, b"later"))
        assert await take(sub, 3) == [(b"early", False), (b"in flight", False), (b"later", False)]
        assert [op.verb for op in new.seen].count("SUB") == 1


async def test_a_member_that_drains_in_a_move_takes_what_both_links_bring(autojump_clock):
    async with moving_member() as (_, old, new, sub, sid):
        draining = old.spawn(sub.drain)
        await old.expect(f"UNSUB {sid}")
        await old.send(msg("a", sid, b"old"))
        old.serve()
        await wait_all_tasks_blocked()
        await new.send(msg("a", sid, b"new"))
        new.serve()
        assert [message.data async for message in sub] == [b"old", b"new"]
        await draining.result()
        assert f"UNSUB {sid}" in [op.line for op in new.seen]


async def test_a_member_that_unsubscribes_in_a_move_leaves_both_links(autojump_clock):
    async with moving_member() as (nc, old, new, sub, sid):
        await sub.unsubscribe()
        for server in old, new:
            server.serve()
        await nc.flush()
        assert all(f"UNSUB {sid}" in [op.line for op in server.seen] for server in (old, new))


async def test_a_member_is_told_of_a_gap_if_the_old_link_is_lost_in_a_move(autojump_clock):
    async with moving_member() as (nc, old, new, sub, sid):
        old.cut()
        new.serve()
        await nc.flush()
        await new.send(msg("a", sid, b"next"))
        assert await take(sub, 1) == [(b"next", True)]


async def test_losing_the_new_link_in_a_move_is_an_ordinary_outage(autojump_clock):
    async with moving_member(reconnect=Reconnect(when_down="reject")) as (nc, old, new, sub, sid):
        new.cut()
        await old.expect(f"UNSUB {sid}")
        await old.send(msg("a", sid, b"in flight"))
        old.serve()
        await wait_all_tasks_blocked()
        with pytest.raises(Disconnected):
            await nc.publish("b")
        third = await old.listener.greet()
        await third.expect(f"SUB a q {sid}")
        await third.send(msg("a", sid, b"next"))
        third.serve()
        assert (await sub.receive()).data == b"in flight"
        assert await take(sub, 1) == [(b"next", True)]


@pytest.mark.parametrize("options", [{}, {"queue": "q", "max_messages": 5}])
async def test_other_subscriptions_are_told_of_the_gap(options, autojump_clock):
    async with (
        reconnecting("one:1,two:2") as (nc, old),
        old.entering(nc.subscribe("a", **options)) as (sub, sid),
    ):
        await old.info(ldm=True)
        new = await old.listener.greet()
        old.serve()
        new.serve()
        await trio.sleep(1)
        await new.send(msg("a", sid, b"next"))
        assert await take(sub, 1) == [(b"next", True)]
