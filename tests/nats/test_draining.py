"""Draining one subscription, and the whole client."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    ClientClosed,
    Disconnected,
    MailboxLimits,
    Outcome,
    Reconnect,
    SlowConsumer,
    State,
    SubscriptionClosed,
    nats,
    testing,
)
from tests.nats.scripted import msg, scripted


async def bodies(sub):
    return [message.data async for message in sub]


async def still_running(call):
    await trio.sleep(2)  # Less than close_timeout, however often a test asks.
    return not call.done


async def test_a_drain_accepts_until_the_pong_and_ends_when_the_consumer_has_seen_the_end(
    autojump_clock,
):
    async with scripted() as (nc, server):
        async with server.entering(nc.subscribe("a")) as (sub, sid):
            drains = [server.spawn(sub.drain) for _ in range(2)]
            assert await server.lines() == [f"UNSUB {sid}", "PING"]
            await server.send(msg("a", sid, b"in flight"))
            await server.pong()
            await server.send(msg("a", sid, b"after the PONG"))
            assert (await sub.receive()).data == b"in flight"
            assert await still_running(drains[0])
            with pytest.raises(SubscriptionClosed):
                await sub.receive()
            for drain in drains:
                await drain.result()
            await sub.drain()
        assert await server.lines() == []
        assert nc.state is State.CONNECTED


@pytest.mark.parametrize("answered", [False, True], ids=["before the PONG", "after the PONG"])
async def test_a_drain_also_ends_when_the_consumer_leaves_its_block(autojump_clock, answered):
    async with scripted() as (nc, server):
        async with server.entering(nc.subscribe("a")) as (sub, sid):
            drain = server.spawn(sub.drain)
            await server.expect(f"UNSUB {sid}", "PING")
            await server.send(msg("a", sid))
            if answered:
                await server.pong()
            assert await still_running(drain)
        await drain.result()
        assert await server.lines() == []


@pytest.mark.parametrize("patience", [0, 1])
async def test_a_drain_goes_on_when_its_caller_is_cancelled(autojump_clock, patience):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        with trio.move_on_after(patience):
            await sub.drain()
        await server.expect(f"UNSUB {sid}", "PING")
        await server.send(msg("a", sid, b"1"))
        await server.pong()
        assert await bodies(sub) == [b"1"]
        assert nc.statistics().subscriptions == 0


async def test_a_consumer_can_drain_its_own_subscription(autojump_clock):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        await server.send(msg("a", sid, b"stop"), msg("a", sid, b"more"))
        server.serve()
        received = []
        async for message in sub:
            received.append(message.data)
            await sub.drain()
        assert received == [b"stop", b"more"]
        assert [op.verb for op in server.seen].count("UNSUB") == 1


async def test_an_overflow_fails_the_drain(autojump_clock):
    async with (
        scripted(limits=MailboxLimits(max_messages=1)) as (nc, server),
        server.entering(nc.subscribe("a")) as (sub, sid),
    ):
        drain = server.spawn(sub.drain)
        await server.expect(f"UNSUB {sid}", "PING")
        await server.send(msg("a", sid) * 2)
        await server.pong()
        with pytest.raises(SlowConsumer):
            await drain.result()


@pytest.mark.parametrize("whole_client", [False, True])
@pytest.mark.parametrize("reconnect", [None, Reconnect()])
async def test_a_lost_link_aborts_a_drain_at_once(autojump_clock, whole_client, reconnect):
    async with (
        scripted(reconnect=reconnect) as (nc, server),
        server.entering(nc.subscribe("a")) as (sub, sid),
    ):
        drain = server.spawn(nc.drain if whole_client else sub.drain)
        await server.expect(f"UNSUB {sid}", "PING")
        await server.send(msg("a", sid, b"1"))
        server.cut()
        with pytest.raises(Disconnected):
            await drain.result()
        assert trio.current_time() == 0
        assert (await sub.receive()).data == b"1"
        with pytest.raises(Disconnected):
            await sub.receive()
        await nc.aclose()


async def test_a_client_drains_in_one_batch_and_closes_after_the_last_answers(autojump_clock):
    async with (
        scripted() as (nc, server),
        server.entering(nc.subscribe("a")) as (first, one),
        server.entering(nc.subscribe("b")) as (second, two),
    ):
        drain = server.spawn(nc.drain)
        assert await server.lines() == [f"UNSUB {one}", f"UNSUB {two}", "PING"]
        assert nc.state is State.DRAINING
        await server.send(msg("b", two, reply="r"))
        await server.pong()
        assert await bodies(first) == []
        request = await second.receive()
        assert await still_running(drain)

        answer = await request.respond(b"done")
        assert await bodies(second) == []
        assert await server.lines() == ["PUB r 4", "PING"]
        assert not drain.done
        await server.pong()
        await drain.result()
        assert (nc.state, answer.outcome) == (State.CLOSED, Outcome.CONFIRMED)
        assert await server.read() is None


async def test_a_draining_client_refuses_new_subscriptions(autojump_clock):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")):
        server.spawn(nc.drain)
        await server.expect("UNSUB 1", "PING")
        with pytest.raises(ClientClosed, match="draining"):
            await nc.subscribe("a").__aenter__()
        assert await server.lines() == []


@pytest.mark.parametrize("answered", [True, False])
async def test_a_request_in_flight_gets_a_last_chance(autojump_clock, answered):
    async with scripted() as (nc, server):
        ticket = await nc.submit_request("a", timeout=3600)
        inbox = (await server.expect("SUB .* 1", "PING", "PUB .*")).args[1]
        server.serve()
        drain = server.spawn(nc.drain)
        await trio.sleep(0.5)
        with pytest.raises(ClientClosed, match="draining"):
            await nc.request("a")
        if answered:
            await server.send(msg(inbox, 1))
        await drain.result()
        assert ticket.outcome is (Outcome.CONFIRMED if answered else Outcome.WRITTEN)
        assert trio.current_time() == (0.5 if answered else 1)


async def test_a_cancelled_client_drain_still_ends_the_subscriptions_and_can_be_resumed(
    autojump_clock,
):
    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        await server.send(msg("a", sid, b"unread"))
        server.serve()
        with trio.move_on_after(1):
            await nc.drain()
        assert await bodies(sub) == [b"unread"]
        assert nc.state is State.DRAINING
        await nc.drain()
        assert nc.state is State.CLOSED


async def test_a_drain_cancelled_in_its_last_round_trip_still_tries_to_send_the_answers(
    autojump_clock,
):
    async with scripted(buffer_size=64) as (nc, server):
        await server.block_writer(nc)
        answer = await nc.publish("answer")
        drain = server.spawn(nc.drain)
        await wait_all_tasks_blocked()
        drain.cancel()
        await trio.sleep(0.1)
        server.serve()
        await drain.result()
        assert (drain.cancelled, nc.state, answer.outcome) == (
            True,
            State.CLOSED,
            Outcome.CONFIRMED,
        )


async def test_two_tasks_may_drain_the_client_at_once(autojump_clock):
    async with scripted() as (nc, server):
        async with server.entering(nc.subscribe("a")) as (_, sid):
            await server.send(msg("a", sid))
            drains = [server.spawn(nc.drain) for _ in range(2)]
            server.serve()
            assert await still_running(drains[0])
        for drain in drains:
            await drain.result()
            assert nc.state is State.CLOSED


async def test_a_service_whose_handlers_make_requests_drains_its_subscription_first(autojump_clock):
    async def handle():
        async for request in sub:
            await request.respond((await nc.request("backend")).data)

    async def shut_down():
        await sub.drain()
        await nc.drain()

    async with scripted() as (nc, server), server.entering(nc.subscribe("a")) as (sub, sid):
        server.spawn(handle)
        shutdown = server.spawn(shut_down)
        await server.expect(f"UNSUB {sid}", "PING")
        await server.send(msg("a", sid, reply="r"))
        await server.pong()
        inbox = (await server.expect("SUB .* 2", "PING", "PUB backend .*")).args[1]
        await server.send(msg(inbox, 2, b"looked up"))
        assert (await server.expect("PUB r 9")).body == b"looked up"
        server.serve()
        await shutdown.result()


async def test_a_drain_waits_for_every_task_that_shares_a_subscription(autojump_clock):
    answers = []

    async def work(sub):
        async for job in sub:
            await trio.sleep(int(job.data))
            answers.append(await job.respond(b"done"))

    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial) as nc,
        nc.subscribe("jobs") as sub,
        trio.open_nursery() as nursery,
    ):
        for _ in range(3):
            nursery.start_soon(work, sub)
        for seconds in (b"1", b"3"):
            await nc.publish("jobs", seconds, reply="answers")
        await nc.drain()
        assert trio.current_time() == 3
    assert [ticket.outcome for ticket in answers] == [Outcome.CONFIRMED] * 2


async def test_the_only_consumer_may_drain_and_then_read_the_rest(autojump_clock):
    async with testing.nats_peer() as peer, nats.connect(dial=peer.dial) as nc:
        async with nc.subscribe("jobs") as sub:
            await nc.publish_many("jobs", [b"1", b"2", b"3"])
            await sub.receive()
            await sub.drain()
            with pytest.raises(RuntimeError, match="its own task to read the rest of 'jobs'"):
                await nc.drain()
            assert await bodies(sub) == [b"2", b"3"]
        await nc.drain()
        assert nc.state is State.CLOSED


async def test_a_consumer_that_has_read_everything_may_drain_the_client(autojump_clock):
    async with testing.nats_peer() as peer, nats.connect(dial=peer.dial) as nc:
        async with nc.subscribe("stop") as sub:
            await nc.publish("stop")
            async for _ in sub:
                await nc.drain()
        assert (nc.state, trio.current_time()) == (State.CLOSED, 0)
