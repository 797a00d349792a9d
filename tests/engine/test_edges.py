"""Looking, Ctrl-C, other threads and loops, crowds of waiters, and what the public names show."""

import asyncio
import copy
import inspect
import itertools
import pickle
import re
import signal
import ssl
import sys
import threading
import traceback
import typing
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio
from trio.testing import MockClock, wait_all_tasks_blocked

import moonlink
from moonlink import (
    Later,
    MoonlinkError,
    Outcome,
    SendBudget,
    State,
    Timeout,
    Tls,
    nats,
    stomp,
    testing,
)
from tests import public_api
from tests.nats.scripted import scripted
from tests.stomp.scripted import Script
from tests.support import eventually, real_nats_server
from tests.support.pacing import pace_by_trios_clock

Q = "/queue/a"
CLASSES = {name: value for name, value in public_api.exports() if inspect.isclass(value)}


@asynccontextmanager
async def both_clients():
    async with (
        testing.nats_peer() as one,
        testing.stomp_peer() as other,
        nats.connect(dial=one.dial) as nc,
        stomp.connect(dial=other.dial) as client,
    ):
        yield nc, client


@pytest.mark.parametrize(
    "look", [repr, str, lambda t: (t.done, t.broker_receipt, t.local_write_complete)]
)
async def test_looking_at_a_failed_submit_does_not_silence_it(autojump_clock, look):
    script = Script()
    async with script.connect() as client:
        script.ignored.add("SEND")
        ticket = await client.submit(Q, b"", receipt=True, timeout=1)
        await trio.sleep(2)
        look(ticket)
        with pytest.raises(Timeout):
            await client.flush()


async def test_statistics_count_the_open_batch_and_leave_it_open(autojump_clock):
    async with scripted() as (nc, _):
        nc.publish_nowait("a", b"12345")
        last = nc.publish_nowait("a", b"12345")
        assert (nc.statistics().pending_sends, nc.statistics().pending_send_bytes) == (2, 32)
        assert nc.publish_nowait("a") is last


@pytest.mark.parametrize("way", ["normally", "by an exception", "by a cancellation"])
@pytest.mark.parametrize("protocol", ["nats", "stomp"])
def test_control_c_at_any_moment_of_the_exit_comes_out_bare(protocol, way):
    class Interrupter(trio.abc.Instrument):
        steps_left = None

        def before_task_step(self, task):
            if self.steps_left is not None:
                self.steps_left -= 1
                if not self.steps_left:
                    signal.raise_signal(signal.SIGINT)

    async def main(nth):
        interrupter, module = Interrupter(), {"nats": nats, "stomp": stomp}[protocol]
        trio.lowlevel.add_instrument(interrupter)
        async with getattr(testing, f"{protocol}_peer")() as peer:
            try:
                with trio.CancelScope() as scope, suppress(KeyError):
                    async with module.connect(dial=peer.dial) as client:
                        interrupter.steps_left = nth
                        if way == "by an exception":
                            raise KeyError
                        if way == "by a cancellation":
                            scope.cancel()
                was_in_time, interrupter.steps_left = interrupter.steps_left <= 0, None
                await trio.lowlevel.checkpoint()
            except KeyboardInterrupt:
                assert client.state is State.CLOSED
                return True
            assert not was_in_time
            return False

    for nth in itertools.count(1):
        if not trio.run(main, nth, clock=MockClock(autojump_threshold=0)):
            break
    assert nth > 5


async def in_another_thread(call):
    """Make the call there, and if it is async, run it under a trio loop of that thread's own."""

    async def run():
        if inspect.isawaitable(result := call()):
            await result

    await trio.to_thread.run_sync(trio.run, run)


async def test_another_thread_is_refused_and_changes_nothing():
    async with (
        both_clients() as (nc, client),
        nc.subscribe("a") as sub,
        client.subscribe(Q) as queue,
        nc.events() as events,
    ):
        for _ in range(2):
            await nc.publish("a", reply="b")
            await client.send(Q, b"", headers={"reply-to": "/queue/b"}, receipt=True)
        message, letter = await sub.receive(), await queue.receive()
        ticket = await nc.submit_request("a", timeout=60)
        await nc.flush()
        await client.flush()
        before = nc.statistics(), client.statistics(), sub.pending, queue.pending
        for call in [
            *(
                partial(f, "a")
                for f in (nc.publish_nowait, nc.publish, nc.request, nc.submit_request)
            ),
            *(partial(f, Q, b"") for f in (client.send, client.submit, client.request)),
            *(getattr(c, n) for c in (nc, client) for n in ("flush", "rtt", "drain", "aclose")),
            *(partial(c.wait_state, State.CLOSED) for c in (nc, client)),
            *(
                getattr(each, name)
                for each in (sub, queue)
                for name in ("receive_nowait", "receive", "__anext__", "drain", "unsubscribe")
            ),
            *(block.__aenter__ for block in (nc.subscribe("b"), client.subscribe(Q), nc.events())),
            *(events.receive, events.aclose, lambda: events.receive_nowait()),
            *(message.respond, letter.ack, letter.nack),
            *(ticket.cancel, ticket.wait, ticket.written, partial(letter.respond, b"")),
            *(partial(nc.publish_many, "a", [b""]), client.transaction().__aenter__),
        ]:
            with pytest.raises(RuntimeError, match="from_thread"):
                await in_another_thread(call)
        with pytest.raises(RuntimeError, match="from_thread"):
            await trio.to_thread.run_sync(nc.publish_nowait, "a")

        def look():
            assert (nc.state, ticket.outcome) == (State.CONNECTED, Outcome.WRITTEN)
            assert (message.subject, letter.destination) == ("a", Q)
            return nc.statistics(), client.statistics(), sub.pending, queue.pending

        assert await trio.to_thread.run_sync(look) == before
        await (await nc.publish("a")).confirmed()


@pytest.mark.parametrize("module", [nats, stomp])
def test_under_asyncio_connect_says_that_it_needs_trio(module):
    async def main():
        async with module.connect(dial=pytest.fail):
            pass

    with pytest.raises(RuntimeError, match=r"needs trio.*docs/threads\.md"):
        asyncio.run(main())


async def test_no_connect_or_reconnect_builds_a_tls_context_on_the_loop(certificates, monkeypatch):
    def create(*args, **kwargs):
        threads.append(threading.current_thread())
        return real(*args, **kwargs)

    threads, real = [], ssl.create_default_context
    async with real_nats_server(config=certificates.nats_config("")) as server:
        monkeypatch.setattr(ssl, "create_default_context", create)
        async with nats.connect(server.url, tls=Tls(ca_file=certificates.ca_file)) as nc:
            await server.restart()
            await eventually(lambda: nc.statistics().reconnects)
        with pytest.raises(moonlink.TlsHandshakeFailed):
            await nats.connect(server.url).__aenter__()
        with pytest.raises(ValueError, match="ca_file"):
            await nats.connect(server.url, tls=Tls(ca_file="absent")).__aenter__()
    assert len(threads) >= 3
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("crowd", ["window", "budget", "mailbox", "drain", "ticket"])
def test_a_waiter_costs_the_same_in_a_crowd_of_any_size(crowd, monkeypatch):
    pace_by_trios_clock(monkeypatch)

    class Steps(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += task.name == "waiter"

    async def serve(requests):
        async for request in requests:
            await trio.sleep(0.001)
            await request.respond(b'{"stream":"S","seq":1}')

    async def main(size):
        async with (
            testing.nats_peer() as peer,
            nats.connect(dial=peer.dial, budget=SendBudget(max_items=2)) as nc,
            nc.subscribe("s") as requests,
            nc.subscribe("m") as mail,
            trio.open_nursery() as background,
            nats.JetStream(nc).publisher(window=2) as publisher,
        ):

            async def waiter(number):
                if crowd == "window":
                    await publisher.publish("s")
                elif crowd == "budget":
                    await nc.publish("nobody")
                elif crowd == "ticket":
                    await (await nc.publish(f"nobody.{number}")).confirmed()
                else:
                    await mail.receive()
                    await trio.sleep(1 + number)
                    if crowd == "drain":
                        await mail.drain()

            background.start_soon(serve, requests)
            async with trio.open_nursery() as nursery:
                for number in range(size):
                    nursery.start_soon(waiter, number, name="waiter")
                await wait_all_tasks_blocked()
                for _ in range(size if crowd in ("mailbox", "drain") else 0):
                    await nc.publish("m")
            await publisher.flush()
            await requests.drain()

    def steps_each(size):
        steps = Steps()
        trio.run(main, size, clock=MockClock(autojump_threshold=0), instruments=[steps])
        return steps.count / size

    assert steps_each(600) < 1.2 * steps_each(60)


def test_every_public_class_shows_its_public_path():
    assert [n for n, cls in CLASSES.items() if f"{cls.__module__}.{cls.__qualname__}" != n] == []
    assert traceback.format_exception_only(nats.KeyExists("a")) == ["moonlink.nats.KeyExists: a\n"]


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


@pytest.mark.parametrize("kind", sorted(subclasses(MoonlinkError), key=str))
@pytest.mark.parametrize("clone", [lambda e: pickle.loads(pickle.dumps(e)), copy.deepcopy])
def test_every_error_is_public_and_survives_pickling_and_copying(kind, clone):
    assert kind in CLASSES.values()
    error = kind(*{nats.ServiceError: (404, "why", b"data"), Later: (30,)}.get(kind, ("why",)))
    error.outcome = Outcome.WRITTEN
    error.add_note("a note")
    twin = clone(error)
    assert (type(twin), str(twin), vars(twin)) == (kind, str(error), vars(error))


def test_every_type_that_the_api_names_can_be_imported():
    exported = {name.rpartition(".")[2] for name, _ in public_api.exports()}
    ours = {
        name
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("moonlink.")
        for name, value in vars(module).items()
        if (inspect.isclass(value) and value.__module__.startswith("moonlink"))
        or typing.get_origin(value) is not None
    }
    named = set(re.findall(r"\w+", public_api.describe()))
    assert {"Dial", "AckMode", "Ticket"} <= named & ours
    assert named & ours - exported - set(dir(trio.abc)) == set()


def test_the_annotations_of_every_public_class_still_resolve():
    hints = {name: typing.get_type_hints(cls) for name, cls in CLASSES.items()}
    assert hints["moonlink.LinkLost"]["cause"] is MoonlinkError


@pytest.mark.parametrize("protocol", ["nats", "stomp"])
async def test_use_after_aclose_is_a_closed_resource_and_still_a_clean_end(
    autojump_clock, protocol
):
    async with both_clients() as (nc, client):
        sub = nc.subscribe("a") if protocol == "nats" else client.subscribe(Q)
        async with sub:
            await sub.drain()
            with pytest.raises(moonlink.SubscriptionClosed) as drained:
                await sub.receive()
            await sub.aclose()
            with pytest.raises(trio.ClosedResourceError) as closed:
                await sub.receive()
            with pytest.raises(trio.ClosedResourceError):
                sub.receive_nowait()
            assert [message async for message in sub] == []
    assert isinstance(closed.value, moonlink.SubscriptionClosed)
    assert not isinstance(drained.value, trio.ClosedResourceError)
