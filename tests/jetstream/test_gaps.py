"""An ordered reader's ``gap_before``, also when its link is slow, full or forbidden to pull."""

from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import moonlink
from moonlink import nats
from tests.jetstream.helpers import not_on_peer, sequences, store
from tests.jetstream.peer import PEER, connect_to
from tests.support import eventually, real_nats_server
from tests.support.streams import ForwardingStream

on_peer = pytest.mark.parametrize("series", [PEER])

_MAY_NOT_PULL = """authorization { users = [
    {user: u, password: p, permissions: {publish: {deny: ["$JS.API.CONSUMER.MSG.NEXT.>"]}}}
] }"""


class Valve(ForwardingStream):
    """A link whose writes can be held up, and whose requests for a stream's info can go astray."""

    def __init__(self, dial):
        super().__init__(None)  # Until it is dialled.
        self._dial = dial
        self.writing = trio.Lock()
        self.infos_to_lose = 0

    async def dial(self, host, port):
        self.stream = await self._dial(host, port)
        return self

    async def send_all(self, data):
        if self.infos_to_lose and b"$JS.API.STREAM.INFO" in (data := bytes(data)):
            self.infos_to_lose -= 1
            data = data.replace(b"$JS.API.STREAM.INFO", b"astray")
        async with self.writing:
            await self.stream.send_all(data)


def connect_with_little_room(link):
    return connect_to(link, budget=moonlink.SendBudget(max_items=1))


async def flood(nc):
    while True:
        await nc.publish("elsewhere")


@asynccontextmanager
async def without_room(nc, valve):
    async with valve.writing, trio.open_nursery() as nursery:
        nursery.start_soon(flood, nc)
        await wait_all_tasks_blocked()
        yield
        nursery.cancel_scope.cancel()


async def receive_into(received, messages):
    msg = await messages.receive()
    received.append((msg.metadata.stream_seq, msg.gap_before))


@asynccontextmanager
async def unable_to_pull(series):
    """Yield JetStream, with the stream S, for a user who is known to need pushing to."""
    async with (
        real_nats_server(series=series, jetstream=True, config=_MAY_NOT_PULL) as server,
        nats.connect(server.url, user="u", password="p") as nc,
    ):
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"], max_msgs=5))
        await js.publish("s.b")
        async with js.ordered("S") as messages:
            await messages.receive()
        yield js


@pytest.mark.parametrize("subjects", [(), "s.a"])
async def test_the_message_after_removed_ones_has_gap_before(js, subjects):
    async def publish(pairs):
        for subject in ["s.a", "s.b"] * pairs:
            await js.publish(subject)

    await js.update_stream(nats.StreamConfig(name="S", max_msgs=10))
    await publish(10)  # What was gone before reading began is no gap.
    async with js.ordered("S", filter_subjects=subjects, max_messages=2) as messages:
        received = [await messages.receive()]
        await publish(20)
        while received[-1].metadata.stream_seq < 59:
            received.append(await messages.receive())
    assert sequences(msg for msg in received if msg.gap_before) == [51]


@pytest.mark.parametrize(("start", "is_gap"), [(1, True), (6, False)])
async def test_a_gap_is_told_from_none_while_the_send_budget_is_used_up(js, server, start, is_gap):
    await js.update_stream(nats.StreamConfig(name="S", max_msgs=5))
    await store(js, 9, "s.b")
    await js.publish("s.a")
    async with connect_with_little_room(server) as nc, trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(flood, nc)
        ordered = nats.JetStream(nc).ordered("S", filter_subjects="s.a", opt_start_seq=start)
        async with ordered as messages:
            assert (await messages.receive()).gap_before == is_gap
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("is_gap", [True, False])
async def test_a_gap_is_told_from_none_across_an_outage(js, proxy, proxied, is_gap):
    await js.update_stream(nats.StreamConfig(name="S", max_msgs=10))
    await js.publish("s.a")
    async with proxied.ordered("S", filter_subjects="s.a") as messages:
        await messages.receive()
        proxy.refuse()
        proxy.cut()
        await store(js, 20 if is_gap else 5, "s.b")
        await js.publish("s.a")
        proxy.resume()
        assert (await messages.receive()).gap_before == is_gap


@pytest.mark.parametrize("subjects", [(), "s.a"])
@pytest.mark.parametrize(("start", "is_gap"), [(1, True), (5, True), (6, False)])
async def test_a_start_that_has_been_removed_is_a_gap(js, subjects, start, is_gap):
    await js.update_stream(nats.StreamConfig(name="S", max_msgs=5))
    await store(js, 10)
    async with js.ordered("S", filter_subjects=subjects, opt_start_seq=start) as messages:
        assert [msg.gap_before async for msg in messages.backlog()] == [is_gap] + [False] * 4


async def test_what_a_filter_leaves_out_is_no_gap_even_once_it_is_removed(js):
    async def follow():
        async for msg in messages:
            received.append(msg)
            if len(received) == 2:
                break

    async def is_pulling():
        return (await js.list_consumers("S"))[0].num_waiting

    await js.update_stream(nats.StreamConfig(name="S", max_msgs=3))
    received = []
    async with js.ordered("S", filter_subjects="s.a") as messages, trio.open_nursery() as nursery:
        nursery.start_soon(follow)
        await js.publish("s.a")
        await eventually(lambda: received)
        await eventually(is_pulling)
        await store(js, 10, "s.b")
        await js.publish("s.a")
    assert [(msg.metadata.stream_seq, msg.gap_before) for msg in received] == [
        (1, False),
        (12, False),
    ]


@not_on_peer
@pytest.mark.parametrize(("start", "is_gap"), [(1, True), (6, False)])
async def test_a_message_pushed_before_the_first_receive_is_checked(series, start, is_gap):
    async with unable_to_pull(series) as js:
        await store(js, 8, "s.b")
        await js.publish("s.a")
        async with js.ordered("S", filter_subjects="s.a", opt_start_seq=start) as messages:
            await eventually(lambda: messages.pending)
            assert (await messages.receive()).gap_before == is_gap


@not_on_peer
async def test_what_is_removed_once_a_pushed_message_has_come_is_no_gap(series):
    async with unable_to_pull(series) as js, js.ordered("S", filter_subjects="s.a") as messages:
        await js.stream_info("S")  # This queues behind the same request from the reader.
        await js.publish("s.b")
        await js.publish("s.a")
        await eventually(lambda: messages.pending)
        await store(js, 6, "s.b")
        assert not (await messages.receive()).gap_before


@on_peer
async def test_a_gap_is_seen_when_the_next_pull_had_to_wait_for_room(js, server):
    await js.update_stream(nats.StreamConfig(name="S", max_msgs=5))
    valve, received = Valve(server.dial), []
    async with (
        connect_with_little_room(valve) as nc,
        nats.JetStream(nc).ordered("S", filter_subjects="s.a") as messages,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(receive_into, received, messages)
        await trio.sleep(29)  # A pull expires after 30 seconds.
        async with without_room(nc, valve):
            await trio.sleep(3)
            await store(js, 20)
    assert received == [(16, True)]


@on_peer
async def test_a_gap_is_seen_when_nobody_was_there_to_renew_the_pull(js):
    await js.update_stream(nats.StreamConfig(name="S", max_msgs=5))
    async with js.ordered("S", filter_subjects="s.a") as messages:
        with trio.move_on_after(1):
            await messages.receive()
        await trio.sleep(60)
        await store(js, 20)
        msg = await messages.receive()
    assert (msg.metadata.stream_seq, msg.gap_before) == (16, True)


@on_peer
async def test_a_pull_that_is_renewed_at_once_leaves_no_gap(js):
    await js.update_stream(nats.StreamConfig(name="S", max_msgs=5))
    received = []
    async with js.ordered("S", filter_subjects="s.a") as messages, trio.open_nursery() as nursery:
        nursery.start_soon(receive_into, received, messages)
        await trio.sleep(29)  # After the last heartbeat of the first pull.
        await store(js, 20, "s.b")
        await trio.sleep(2)
        await js.publish("s.a")
    assert received == [(21, False)]


@on_peer
@pytest.mark.parametrize(("delay", "is_gap"), [(1, True), (100, False)])
async def test_a_lost_answer_counts_as_a_gap_until_the_next_one(js, nc, server, delay, is_gap):
    valve, received = Valve(server.dial), []
    async with (
        nc.subscribe("astray.S"),
        connect_to(valve) as other,
        nats.JetStream(other).ordered("S", filter_subjects="s.a") as messages,
    ):
        valve.infos_to_lose = 1
        with trio.move_on_after(0.5):
            await messages.receive()
        await trio.sleep(delay)
        await store(js, 3, "s.b")
        await js.publish("s.a")
        await receive_into(received, messages)
    assert received == [(4, is_gap)]


@on_peer
async def test_a_reader_that_breaks_off_while_it_waits_for_room_starts_again(js, nc, server):
    valve, received = Valve(server.dial), []
    async with (
        nc.subscribe("$JS.API.CONSUMER.MSG.NEXT.>") as pulls,
        connect_with_little_room(valve) as other,
        nats.JetStream(other).ordered("S", filter_subjects="s.a") as messages,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(receive_into, received, messages)
        inbox = (await pulls.receive()).reply
        await trio.sleep(29)
        async with without_room(other, valve):
            await trio.sleep(3)
            await nc.publish(inbox, headers={"Nats-Last-Consumer": "7"})  # It has had none.
            await wait_all_tasks_blocked()
        await js.publish("s.a")
        await trio.sleep(3)
        assert received == [(1, False)]
