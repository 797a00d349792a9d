"""Heart-beats in both directions, against a script and a mock clock."""

import math
from itertools import pairwise

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import HeartbeatBackpressure, HeartbeatTimeout, Outcome, State
from moonlink.stomp import Heartbeat
from moonlink.stomp._core import parcels as _receipts
from tests.stomp.scripted import nothing_is_scheduled

Q = "/queue/a"
SENDING = Heartbeat(send=1, receive=0)
LISTENING = Heartbeat(send=0, receive=1)


async def test_an_idle_client_beats_twice_an_interval_and_a_busy_one_never(script, clock):
    async with script.connect(heartbeat=SENDING) as client:
        await trio.sleep(2.1)
        for _ in range(10):
            await client.send(Q, b"")
            await trio.sleep(0.4)
    assert script.line.beats == [0.5, 1, 1.5, 2]


async def test_beats_go_on_while_sends_wait_for_outstanding_receipts(script, clock, monkeypatch):
    monkeypatch.setattr(_receipts, "MAX_PENDING", 2)
    script.ignored = {"SEND"}
    async with script.connect(heartbeat=SENDING) as client:
        for _ in range(3):
            await client.submit(Q, b"", receipt=True)
            await wait_all_tasks_blocked()
        await trio.sleep(2.1)
        assert (script.line.beats, len(script.line.bodies)) == ([0.5, 1, 1.5, 2], 2)
        script.ignored = set()
        for frame in script.line.of("SEND"):
            script.line.confirm(frame)
    assert len(script.line.bodies) == 3


async def test_the_brokers_longer_interval_counts(script, clock):
    script.connected["heart-beat"] = "0,30000"
    async with script.connect(heartbeat=Heartbeat()) as client:
        await trio.sleep(100)
        assert client.state is State.CONNECTED
    assert script.line.frames[0].headers["heart-beat"] == "10000,10000"
    assert {later - earlier for earlier, later in pairwise(script.line.beats)} == {15}


async def test_without_heart_beats_an_idle_client_never_wakes(script, clock):
    async with script.connect(heartbeat=None):
        await wait_all_tasks_blocked()
        assert nothing_is_scheduled()


async def test_a_slow_write_is_neither_torn_nor_taken_for_blocked(script, clock):
    async with script.connect(heartbeat=SENDING) as client:
        script.line.allow(0)
        ticket = await client.submit(Q, b"x" * 300_000, timeout=100)
        while not ticket.done:
            await trio.sleep(0.9)
            script.line.allow(20_000)
        script.line.allow()
        assert trio.current_time() > 10
    assert script.line.bodies == [b"x" * 300_000]


async def test_a_blocked_socket_closes_the_link_before_the_sends_deadline(script, clock):
    async with script.connect(heartbeat=SENDING) as client:
        script.line.allow(10)
        with pytest.raises(HeartbeatBackpressure, match="close_when_blocked") as caught:
            await client.send(Q, b"", timeout=100)
        assert caught.value.outcome is Outcome.UNKNOWN
        assert 1 <= trio.current_time() < 1.1
        await client.aclose()


async def test_a_blocked_beat_closes_the_link_too(script, clock):
    async def idle():
        async with script.connect(heartbeat=SENDING):
            script.line.allow(0)
            await trio.sleep_forever()

    with pytest.raises(HeartbeatBackpressure):
        await idle()


async def test_a_client_may_choose_to_wait_for_a_blocked_socket(script, clock):
    async with script.connect(
        heartbeat=Heartbeat(send=1, receive=0, close_when_blocked=False)
    ) as c:
        script.line.allow(10)
        ticket = await c.submit(Q, b"", timeout=100)
        await trio.sleep(50)
        script.line.allow()
        assert await ticket.wait() is Outcome.WRITTEN
        await wait_all_tasks_blocked()
        assert script.line.beats == []


@pytest.mark.parametrize("writer_is_blocked", [False, True])
async def test_a_silent_broker_is_found_within_three_intervals(script, clock, writer_is_blocked):
    script.ignored = {"SEND"}
    async with script.connect(heartbeat=LISTENING) as client:
        script.line.allow(10 if writer_is_blocked else math.inf)
        with pytest.raises(HeartbeatTimeout) as caught:
            await client.send(Q, b"", receipt=True, timeout=100)
        assert caught.value.outcome is (Outcome.UNKNOWN if writer_is_blocked else Outcome.WRITTEN)
        assert 2.5 < trio.current_time() < 3
        await client.aclose()


async def test_a_late_first_beat_and_a_slow_frame_are_no_alarm(script, clock):
    async with script.connect(heartbeat=LISTENING) as client:
        for byte in b"\n\nRECEIPT\n\n\0":
            await trio.sleep(2.5)
            script.line.say_raw(bytes([byte]))
        assert client.state is State.CONNECTED


async def test_a_blocked_loop_is_no_alarm_in_either_direction(script, clock):
    async def keep_beating():
        while True:
            await trio.sleep(1)
            script.line.say_raw(b"\n")

    heartbeat = Heartbeat(send=1, receive=1)
    async with script.connect(heartbeat=heartbeat) as client, trio.open_nursery() as nursery:
        nursery.start_soon(keep_beating)
        for number in range(200):
            await client.submit(Q, b"", timeout=1000)
            for _ in range(number % 4):
                await trio.lowlevel.checkpoint()
            clock.jump(10)
            await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    assert len(script.line.bodies) == 200


async def test_nothing_follows_disconnect(script, clock):
    script.ignored = {"DISCONNECT"}
    async with script.connect(heartbeat=SENDING, close_timeout=3):
        pass
    assert (trio.current_time(), script.line.beats) == (3, [])


@pytest.mark.parametrize("bad", [-1, math.inf, math.nan, None, True])
def test_a_bad_interval_is_refused(bad):
    with pytest.raises(ValueError, match="receive"):
        Heartbeat(receive=bad)


def test_close_when_blocked_must_be_a_bool():
    with pytest.raises(ValueError, match="close_when_blocked"):
        Heartbeat(close_when_blocked="false")
