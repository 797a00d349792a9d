import pytest
import trio

import moonlink
from moonlink import nats
from moonlink.nats import ConsumerLimits, JetStream, StreamConfig
from tests.jetstream.helpers import (
    newest_and_peer,
    read,
    sequences,
    span,
    store,
)
from tests.support import eventually


async def backlog(messages):
    return sequences([msg async for msg in messages.backlog()])


async def test_where_reading_starts(js):
    for _ in range(2):
        await store(js, 3, "s.{}")
    fourth = await js.get_message("S", 4)
    for options, expected in [
        ({}, span(1, 6)),
        ({"deliver_policy": "new"}, []),
        ({"deliver_policy": "last"}, [6]),
        ({"deliver_policy": "last_per_subject"}, [4, 5, 6]),
        ({"opt_start_seq": 5}, [5, 6]),
        ({"opt_start_time": fourth.time}, [4, 5, 6]),
        ({"filter_subjects": "s.1"}, [2, 5]),
        ({"filter_subjects": ["s.0", "s.2"]}, [1, 3, 4, 6]),
    ]:
        async with js.ordered("S", **options) as messages:
            assert await backlog(messages) == expected
    assert await js.consumer_names("S") == []


async def test_headers_only(js):
    await js.publish("s.a", b"12345")
    async with js.ordered("S", headers_only=True) as messages:
        msg = await messages.receive()
    assert (msg.data, msg.headers["Nats-Msg-Size"]) == (b"", "5")


async def test_live_messages_follow_the_backlog(js):
    await store(js, 3000)
    async with js.ordered("S") as messages:
        assert await backlog(messages) == span(1, 3000)
        await store(js, 1)
        assert await backlog(messages) == []
        assert await read(messages, 1) == [3001]


async def test_the_backlog_ends_although_its_last_messages_were_removed(js):
    await store(js, 3)
    async with js.ordered("S") as messages:
        await js.delete_message("S", 3)
        assert await backlog(messages) == [1, 2]


@pytest.mark.parametrize("max_bytes", [500, 5000])
async def test_last_per_subject_skips_nothing_at_a_byte_limit(js, max_bytes):
    for _ in range(2):
        await store(js, 30, "s.{}", size=1000)
    async with js.ordered("S", deliver_policy="last_per_subject", max_bytes=max_bytes) as messages:
        assert await backlog(messages) == span(31, 60)


async def test_last_per_subject_gets_past_messages_removed_before_their_turn(js):
    await store(js, 60, "s.gone.{}")
    await store(js, 3, "s.kept.{}")
    async with js.ordered("S", deliver_policy="last_per_subject", heartbeat=1000) as messages:
        await js.purge_stream("S", subject="s.gone.*")
        assert await read(messages, 3) == [61, 62, 63]


async def test_the_backlog_goes_on_when_its_consumer_is_lost(js):
    await store(js, 2)
    async with js.ordered("S", heartbeat=0.2) as messages:
        await js.purge_stream("S")
        await js.delete_consumer("S", *await js.consumer_names("S"))
        assert await backlog(messages) == []


@pytest.mark.parametrize("policy", ["new", "last_per_subject"])
async def test_an_outage_before_the_first_message_skips_nothing(js, proxy, proxied, policy):
    await store(js, 2, "s.other")
    async with proxied.ordered("S", deliver_policy=policy, filter_subjects="s.a") as messages:
        proxy.refuse()
        proxy.cut()
        await store(js, 3)
        proxy.resume()
        assert await read(messages, 3) == [3, 4, 5]


async def test_it_carries_on_across_a_restart(js, nc, server):
    await store(js, 100)
    async with js.ordered("S", max_messages=10, heartbeat=1000) as messages:
        assert await read(messages, 25) == span(1, 25)
        await server.restart()
        await nc.wait_state(moonlink.State.CONNECTED)
        assert await read(messages, 75) == span(26, 100)


@pytest.mark.parametrize("stolen", [1, 3])
async def test_a_gap_is_repaired(js, nc, stolen):
    await store(js, 3)
    async with js.ordered("S", heartbeat=0.05) as messages, nc.subscribe("thief") as thief:
        [name] = await js.consumer_names("S")
        await nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.S.{name}", b"%d" % stolen, reply="thief")
        for _ in range(stolen):
            await thief.receive()
        assert await read(messages, 3) == [1, 2, 3]

        async def replaced():
            return name not in await js.consumer_names("S")

        await eventually(replaced)


async def test_its_consumer_is_replaced_but_its_stream_is_not(js):
    await store(js, 4)
    async with js.ordered("S", max_messages=1, heartbeat=0.1) as messages:
        assert await read(messages, 1) == [1]
        await js.delete_consumer("S", *await js.consumer_names("S"))
        assert await read(messages, 3) == [2, 3, 4]
        await js.delete_stream("S")
        with pytest.raises(nats.StreamNotFound):
            await messages.receive()


async def test_a_stream_that_starts_over_is_not_mistaken_for_the_old_one(js):
    await store(js, 4)
    async with js.ordered("S", heartbeat=0.1) as messages:
        await read(messages, 4)
        await js.delete_stream("S")
        await js.create_stream(StreamConfig(name="S", subjects=["s.>"]))
        await store(js, 1)
        with pytest.raises(nats.StreamNotFound, match="replaced"):
            await messages.receive()


async def test_a_start_beyond_the_end_is_waited_for(js):
    async with js.ordered("S", opt_start_seq=3) as messages:
        await store(js, 4)
        assert await read(messages, 2) == [3, 4]


async def test_a_missing_stream_is_raised_on_entry(js):
    with pytest.raises(nats.StreamNotFound):
        async with js.ordered("T"):
            pass


async def test_a_streams_limit_on_inactivity_is_accepted(js):
    limits = ConsumerLimits(inactive_threshold=10)
    await js.update_stream(StreamConfig(name="S", consumer_limits=limits))
    await store(js, 1)
    async with js.ordered("S") as messages:
        assert await read(messages, 1) == [1]


@newest_and_peer
async def test_cancellation_at_any_step_leaves_nothing_behind(js, nc, server):
    async def read_on():
        async with JetStream(nc).ordered("S") as messages:
            async for _ in messages:
                pass

    await store(js, 3)
    before = await server.subscription_count()
    for steps in range(0, 120, 2):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_on)
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert await js.consumer_names("S") == []
    assert await server.subscription_count() == before


async def test_an_update_between_restarts_is_not_taken_for_a_new_stream(js, nc, server):
    async def restart():
        before = nc.statistics().reconnects
        await server.restart()
        await eventually(lambda: nc.statistics().reconnects > before)

    await store(js, 1)
    async with js.ordered("S") as messages:
        assert await read(messages, 1) == [1]
        await restart()
        await js.update_stream(StreamConfig(name="S", max_msgs=5))
        await restart()
        await store(js, 1)
        assert await read(messages, 1) == [2]
