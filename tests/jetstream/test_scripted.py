"""Statuses that a real server gives only at rare moments, from a test that plays the server."""

import json

import pytest
import trio

from moonlink import nats, testing
from tests.jetstream.helpers import read, sequences, span

INFO = {
    "stream_name": "S",
    "name": "c",
    "created": "2026-01-01T00:00:00Z",
    "config": {"ack_policy": "explicit"},
    "delivered": {"consumer_seq": 0, "stream_seq": 0},
    "ack_floor": {"consumer_seq": 0, "stream_seq": 0},
    "num_ack_pending": 0,
    "num_redelivered": 0,
    "num_waiting": 0,
    "num_pending": 0,
}


class Server:
    def __init__(self, stream, pulls, consumer):
        self.stream, self.pulls, self.consumer = stream, pulls, consumer

    async def deliver(self, pull, seq):
        await self.stream.send_all(
            f"PUB {pull.reply} $JS.ACK.S.c.1.{seq}.{seq}.0.0 0\r\n\r\n".encode()
        )

    async def end(self, pull, status, unserved=None):
        count = "" if unserved is None else f"Nats-Pending-Messages: {unserved}\r\n"
        block = f"NATS/1.0 {status}\r\n{count}\r\n"
        await self.stream.send_all(
            f"HPUB {pull.reply} {len(block)} {len(block)}\r\n{block}\r\n".encode()
        )


@pytest.fixture
async def scripted(nursery):
    async def inform(inquiries):
        async for inquiry in inquiries:
            await inquiry.respond(json.dumps(INFO).encode())

    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial) as nc,
        nc.subscribe("$JS.API.CONSUMER.INFO.S.c") as inquiries,
        nc.subscribe("$JS.API.CONSUMER.MSG.NEXT.S.c") as pulls,
        await peer.dial("127.0.0.1", 4222) as stream,
    ):
        await stream.send_all(b'CONNECT {"headers":true,"verbose":false}\r\n')
        nursery.start_soon(inform, inquiries)
        yield Server(stream, pulls, await nats.JetStream(nc).consumer("S", "c"))


async def test_a_status_may_overtake_its_messages(scripted, nursery, autojump_clock):
    async def serve():
        pull = await scripted.pulls.receive()
        await trio.sleep(1)
        await scripted.end(pull, "408 Request Timeout", unserved=3)
        await trio.sleep(0.5)
        await scripted.deliver(pull, 1)
        await scripted.deliver(pull, 2)

    nursery.start_soon(serve)
    assert sequences(await scripted.consumer.fetch(5, timeout=1)) == [1, 2]


@pytest.mark.parametrize(
    ("status", "delay"),
    [("409 Leadership Change", 0), ("409 Server Shutdown", 0), ("503", 0), (None, 10)],
)
async def test_when_the_server_is_asked_again(scripted, nursery, autojump_clock, status, delay):
    async def serve():
        first = await scripted.pulls.receive()
        if status is not None:
            await scripted.end(first, status)
        await scripted.deliver(await scripted.pulls.receive(), 1)

    nursery.start_soon(serve)
    start = trio.current_time()
    async with scripted.consumer.consume() as messages:
        assert await read(messages, 1) == [1]
        assert trio.current_time() - start == pytest.approx(delay, abs=0.1)


async def test_a_long_outage_is_paced_and_warned_of_once(scripted, nursery, autojump_clock, caplog):
    async def serve():
        for _ in range(65):
            await scripted.end(await scripted.pulls.receive(), "503")
        await scripted.deliver(await scripted.pulls.receive(), 1)

    nursery.start_soon(serve)
    start = trio.current_time()
    async with scripted.consumer.consume() as messages:
        assert await read(messages, 1) == [1]
    assert 55 < trio.current_time() - start < 65
    assert caplog.messages == ["waiting for consumer c of S: 503"]


async def test_a_look_at_pending_does_not_leave_a_waiting_worker_asleep(scripted, autojump_clock):
    async def work(messages):
        assert await read(messages, 20) == span(1, 20)
        finished.set()

    finished = trio.Event()
    start = trio.current_time()
    async with (
        scripted.consumer.consume(max_messages=1) as messages,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(work, messages)
        for seq in span(1, 20):
            await scripted.deliver(await scripted.pulls.receive(), seq)
            for _ in range(20):
                assert messages.pending <= 1
                await trio.lowlevel.checkpoint()
            assert trio.current_time() == start
        await finished.wait()
    assert trio.current_time() == start


@pytest.mark.parametrize("kind", ["streams", "consumers"])
async def test_a_listing_with_holes_is_an_error(nursery, kind):
    async def answer(requests):
        async for request in requests:
            page = {"total": 1, kind: None, "missing": ["away"]}
            await request.respond(json.dumps(page).encode())

    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial) as nc,
        nc.subscribe("$JS.API.>") as requests,
    ):
        nursery.start_soon(answer, requests)
        js = nats.JetStream(nc)
        with pytest.raises(nats.JetStreamError, match="away"):
            await (js.list_streams() if kind == "streams" else js.list_consumers("S"))


async def test_leaving_lets_a_young_pull_with_last_attempts_finish(
    scripted, nursery, autojump_clock, monkeypatch
):
    async def serve():
        pull = await scripted.pulls.receive()
        await trio.sleep(0.05)
        await scripted.deliver(pull, 1)

    monkeypatch.setitem(INFO["config"], "max_deliver", 1)
    await scripted.consumer.info()
    nursery.start_soon(serve)
    with pytest.raises(nats.JetStreamError, match=r"sequences \[1\]"):  # noqa: PT012
        async with scripted.consumer.consume() as messages:
            with trio.move_on_after(0.01):
                await messages.receive()
