"""Moving away from a server that says it is about to shut down."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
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
