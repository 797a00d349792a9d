import itertools
from contextlib import suppress

import pytest
import trio

import moonlink
from moonlink import Outcome, nats
from moonlink.nats import ConsumerConfig, JetStream, StreamConfig
from tests.jetstream.helpers import SERIES
from tests.support import eventually, real_nats_cluster

KILLS = 3
ROWS_BETWEEN_KILLS = 500


async def insist(call):
    """Repeat a management call that an election can leave unanswered."""

    async def attempt():
        with suppress(moonlink.Timeout, moonlink.Disconnected, nats.JetStreamError):
            return await call()

    return await eventually(attempt, timeout=60)


@pytest.mark.timeout(240)
@pytest.mark.slow
async def test_killing_the_leader_loses_and_doubles_nothing():
    async def on(series):
        try:
            await survive_kills(series)
        except Exception as error:
            error.add_note(f"on nats-server {series}")
            raise

    # Side by side, since nearly all the time goes on elections, which wait 4 to 9 s each.
    async with trio.open_nursery() as nursery:
        for series in SERIES:
            nursery.start_soon(on, series)


async def survive_kills(series):
    stored, processed, replayed = set(), set(), []
    resent = 0
    killing = True

    async def import_rows(js):
        nonlocal resent
        numbers, again = itertools.count(), []
        while killing or again:
            rows = again or list(itertools.islice(numbers, 100))
            tickets = {}
            with suppress(nats.PublishFailed, moonlink.Timeout):
                async with js.publisher(window=32) as publisher:
                    for row in rows:
                        tickets[row] = await publisher.publish(
                            "s.a", b"%d" % row, msg_id=str(row), timeout=1.0
                        )
            stored.update(row for row in tickets if tickets[row].outcome is Outcome.CONFIRMED)
            again = [row for row in rows if row not in stored]
            resent += len(again)
            await trio.sleep(0.05)

    async def work(messages):
        async for msg in messages:
            processed.add(int(msg.data))
            await msg.ack()

    async def replay(messages):
        async for msg in messages:
            replayed.append(int(msg.data))

    async def kill_leaders(js, cluster):
        nonlocal killing
        for kill in range(KILLS):
            goal = len(stored) + ROWS_BETWEEN_KILLS
            await eventually(lambda goal=goal: len(stored) >= goal, timeout=60)

            async def is_whole(of_consumer=kill == 1):
                info = await (js.consumer_info("S", "c") if of_consumer else js.stream_info("S"))
                return all(peer.current for peer in info.cluster.replicas) and info.cluster.leader

            await insist(is_whole)
            victim = await cluster.leader("S", "c" if kill == 1 else None)
            await victim.kill()
            await victim.start()
        killing = False

    async with (
        real_nats_cluster(series=series) as cluster,
        nats.connect(cluster.urls) as nc,
    ):
        js = JetStream(nc, timeout=1.0)
        stream = StreamConfig(name="S", subjects=["s.>"], num_replicas=3, duplicate_window=600)
        await insist(lambda: js.create_stream(stream))
        config = ConsumerConfig(durable_name="c", ack_wait=1)
        consumer = await insist(lambda: js.create_consumer("S", config))
        async with (
            consumer.consume(heartbeat=0.5) as messages,
            JetStream(nc).ordered("S", heartbeat=0.5) as in_order,
            trio.open_nursery() as readers,
        ):
            for _ in range(4):
                readers.start_soon(work, messages)
            readers.start_soon(replay, in_order)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(import_rows, js)
                nursery.start_soon(kill_leaders, js, cluster)
            await eventually(lambda: processed >= stored <= set(replayed), timeout=60)
            readers.cancel_scope.cancel()
        info = await insist(lambda: js.stream_info("S"))
        with suppress(moonlink.Unconfirmed):  # acks that a kill cut off
            await nc.flush()

    assert resent
    assert info.state.messages == len(stored)
    assert sorted(replayed) == sorted(processed) == list(range(len(stored)))
