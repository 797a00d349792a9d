"""A server that misbehaves without end gets a quick error, or costs bounded memory."""

import gc
import logging
import sys
import tracemalloc
from contextlib import contextmanager, suppress

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    ConnectFailed,
    MailboxLimits,
    Outcome,
    ProtocolError,
    Reconnect,
    State,
    Timeout,
    nats,
)
from moonlink._speedups import twin
from tests.nats.scripted import listening, msg, scripted


async def send_endlessly(server, start, filler):
    """Return how many bytes it took until the client hung up."""
    sent = 0
    with suppress(trio.BrokenResourceError):
        await server.send(start)
        while sent < 2**24:
            await server.send(filler)
            sent += len(filler)
    return sent


async def allocated_blocks():
    # trio keeps spent cancel scopes until it has a thousand. Make it drop those that it has now.
    for _ in range(2000):
        # Later than any live deadline, so that they pile up.
        with trio.move_on_after(10**9):  # noqa: ASYNC100
            pass
    await wait_all_tasks_blocked()
    # The interpreter's attribute cache keeps name strings alive, a few more with every round.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    return sys.getallocatedblocks()


async def assert_levels_off(action, *, slack=500):
    """Once an action has filled whatever it can fill, doing it again must keep nothing more."""
    await action()
    before = await allocated_blocks()
    await action()
    growth = await allocated_blocks() - before
    assert growth < slack


@pytest.fixture
def small_caches(monkeypatch):
    """Then however full earlier tests have left a cache, it varies by less than the slack."""
    monkeypatch.setattr(twin, "CACHED", 32)


@contextmanager
def allocating_less_than(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "start",
    [
        b"",
        b"MSG ",
        b"-ERR '",
        b'INFO {"',
        b"MSG a 1 99999999999\r\n",
        b"MSG a 1 " + b"9" * 5000 + b"\r\n",
        b"HMSG a 1 99999999999 99999999999\r\n",
        b"MSG a 1 -1\r\n",
        b"MSG a 1 5\r\n",
        b"INFO " + b"[" * 50_000 + b"\r\n",
        b'INFO {"a":' + b"[" * 50_000 + b"]" * 50_000 + b"}\r\n",
    ],
    ids=lambda start: start[:24].decode().strip() or "bare",
)
async def test_an_endless_line_or_a_huge_length_is_a_quick_protocol_error(start, autojump_clock):
    async with scripted(reconnect=Reconnect()) as (nc, server), nc.events() as events:
        with allocating_less_than(2**21):
            assert await send_endlessly(server, start, b"x" * 4096) < 2**19
        assert isinstance((await events.receive()).cause, ProtocolError)
        (await server.listener.greet()).serve()
        await nc.flush()


async def test_a_declared_length_costs_nothing_until_its_bytes_come(autojump_clock):
    async with scripted() as (nc, server):
        with allocating_less_than(2**20):
            await server.send("MSG a 1 60000000", b"x" * 1000)
            await wait_all_tasks_blocked()
        assert nc.state is State.CONNECTED
        await nc.aclose()


async def test_an_endless_greeting_fails_the_connect(autojump_clock):
    async def greet():
        return await send_endlessly(await listener.accept(), b"INFO {", b" " * 4096)

    async with listening() as listener:
        greeting = listener.spawn(greet)
        with pytest.raises(ConnectFailed, match="control line"):
            await nats.connect(dial=listener.dial).__aenter__()
        assert await greeting.result() < 2**19


async def test_a_ping_flood_from_a_server_that_does_not_read_is_only_counted(autojump_clock):
    async def flood():
        for _ in range(30):
            await server.send(b"PING\r\n" * 1000)
            await wait_all_tasks_blocked()

    async with scripted(buffer_size=6000) as (nc, server):
        await assert_levels_off(flood)
        assert 1000 < len(await server.lines()) < 4000
        server.serve()
        await (await nc.publish("a")).confirmed()


async def test_each_of_a_few_pings_gets_its_pong(autojump_clock):
    async with scripted() as (_, server):
        await server.send(*["PING"] * 100)
        assert await server.lines() == ["PONG"] * 100


async def test_pongs_that_nobody_asked_for_confirm_nothing(autojump_clock):
    async with scripted() as (nc, server):
        ticket = await nc.publish("a")
        await ticket.written()
        await server.send(*["PONG"] * 1000)
        await server.expect("PUB a 0", "PING")
        assert ticket.outcome is Outcome.WRITTEN


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(lambda n: msg(f"subject.{n}", 1), id="subjects"),
        pytest.param(lambda n: msg("a", f"{n}"), id="unknown sids"),
        pytest.param(lambda n: msg("a", 1, block=b"NATS/1.0\r\nH%d: x\r\n\r\n" % n), id="headers"),
        pytest.param(
            lambda n: f"-ERR 'Permissions Violation for Publish to \"{n}\"'", id="denials"
        ),
        pytest.param(lambda n: f'INFO {{"f{n}": 1, "connect_urls": ["h{n}:1"]}}', id="news"),
    ],
)
async def test_endless_distinct_input_levels_off(line, small_caches, caplog, autojump_clock):
    caplog.set_level(logging.ERROR, logger="moonlink")
    numbers = iter(range(10**6, 10**7))

    async def flood():
        await server.send(*(line(next(numbers)) for _ in range(5000)))
        await trio.sleep(1)

    limits = MailboxLimits(max_messages=10, on_overflow="drop_oldest")
    async with scripted(limits=limits) as (nc, server), nc.events():
        async with server.entering(nc.subscribe(">")):
            await assert_levels_off(flood)
        assert nc.state is State.CONNECTED


async def test_publishing_to_endless_distinct_subjects_levels_off(small_caches, autojump_clock):
    numbers = iter(range(10**6, 10**7))

    async def flood():
        for _ in range(5000):
            await nc.publish(f"subject.{next(numbers)}")
        await nc.flush()
        server.seen.clear()

    async with scripted() as (nc, server):
        server.serve()
        await assert_levels_off(flood)


async def swallow(server):
    while await server.stream.receive_some():
        pass


async def test_a_server_that_reads_and_never_answers_brings_publishers_to_a_halt(autojump_clock):
    published, body = 0, bytes(2**20)
    async with scripted(buffer_size=2**22, polite=False) as (nc, server):
        swallowing = server.spawn(swallow, server)
        with trio.move_on_after(60):
            while published < 200:
                last = await nc.publish("a", body)
                published += 1
        assert published < 80
        assert last.outcome is Outcome.PENDING

        swallowing.cancel()
        await wait_all_tasks_blocked()
        await server.send("PING")
        with trio.fail_after(1):
            assert await server.stream.receive_some() == b"PONG\r\n"
        assert last.outcome is Outcome.PENDING

        swallowing = server.spawn(swallow, server)
        await server.send(*["PONG"] * 20)
        with trio.fail_after(1):
            await last.written()
        swallowing.cancel()
        await nc.aclose()


async def test_calls_given_up_behind_a_blocked_writer_leave_nothing(autojump_clock):
    async def give_up_often():
        for _ in range(500):
            for call in (nc.flush, nc.rtt, nc.subscribe("a").__aenter__):
                with trio.move_on_after(0.001):
                    await call()
            with pytest.raises(Timeout):
                await nc.request("a", bytes(1000), timeout=0.001)

    async with scripted(polite=False) as (nc, _):
        await nc.publish("a", bytes(100_000))
        # They are cleared out by the hundred. Kept, each of the 2,000 would cost five blocks.
        await assert_levels_off(give_up_often, slack=5000)
        assert nc.statistics().pending_sends == 1
        await nc.aclose()


async def test_endless_reconnects_leave_nothing(caplog, autojump_clock):
    caplog.set_level(logging.ERROR, logger="moonlink")

    async def flap():
        for _ in range(100):
            await (await nc.submit_request("a")).written()
            listener.latest.cut()
            await listener.greet()
        listener.dialled.clear()

    async with scripted(reconnect=Reconnect()) as (nc, server), server.entering(nc.subscribe("a")):
        listener = server.listener
        await assert_levels_off(flap, slack=100)
