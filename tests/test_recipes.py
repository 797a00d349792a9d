"""The programs of docs/recipes do what their pages say."""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import uuid
from base64 import b64encode
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from examples.recipes import blocking_publisher, http_proxy, ledger, stomp_router
from moonlink import (
    ConnectFailed,
    NoResponders,
    Reconnect,
    Reject,
    Tls,
    Worker,
    nats,
    stomp,
    testing,
)
from tests.stomp import brokers
from tests.support import eventually, monitor, port_of, real_nats_server

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "examples" / "recipes"
ORDERS = nats.StreamConfig(name="ORDERS", subjects=["orders"])
with_jetstream = pytest.mark.nats_server(jetstream=True)


class Program:
    def __init__(self, process):
        self.process = process
        self.output = ""

    async def says(self, text):
        while text not in self.output:
            chunk = await self.process.stdout.receive_some()
            assert chunk, self.output
            self.output += chunk.decode()

    async def exit_status(self):
        async for chunk in self.process.stdout:
            self.output += chunk.decode()
        return await self.process.wait()

    async def succeeds(self):
        assert await self.exit_status() == 0, self.output
        assert "Exception ignored" not in self.output
        return self.output.splitlines()


@asynccontextmanager
async def running(name, *arguments, pass_fds=(), cwd=None, **variables):
    process = await trio.lowlevel.open_process(
        [sys.executable, "-Werror", PROGRAMS / name, *arguments],
        env=os.environ | variables,
        cwd=cwd,
        pass_fds=pass_fds,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        yield Program(process)
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


async def output_of(name, *arguments, **variables):
    async with running(name, *arguments, **variables) as program:
        return await program.succeeds()


async def until_settled(consumer):
    while (info := await consumer.info()).num_pending or info.num_ack_pending:
        await trio.sleep(0.01)


def test_each_program_is_on_one_page_and_each_page_is_in_the_index():
    pages = {page.stem: page.read_text() for page in (ROOT / "docs" / "recipes").glob("*.md")}
    index = pages.pop("index")
    included = re.findall(r"\{literalinclude\} \S+/examples/recipes/(\S+)", "".join(pages.values()))
    assert sorted(included) == sorted(program.name for program in PROGRAMS.glob("*.py"))
    assert pages.keys() <= set(index.splitlines())


# A web app


@asynccontextmanager
async def web_app(url):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, number = listener.getsockname()[1], listener.fileno()

        def request(method, path, body=None):
            with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
                connection.request(method, path, body)
                with connection.getresponse() as response:
                    return response.status

        bind = f"fd://{number}"
        async with running("web_app.py", pass_fds=[number], NATS_URL=url, BIND=bind) as app:
            await app.says("Running on")
            yield app, partial(trio.to_thread.run_sync, request)


async def until_readiness_is(status, request):
    while await request("GET", "/ready") != status:
        await trio.sleep(0.01)


@with_jetstream
async def test_the_web_app_outlives_an_outage_and_finishes_its_job_on_sigterm(nats_server):
    async with web_app(nats_server.url) as (app, request):
        assert await request("GET", "/ready") == 200
        await nats_server.stop()
        await until_readiness_is(503, request)
        assert await request("GET", "/live") == 200
        assert await request("PUT", "/orders/1", b"teapot") == 503

        await nats_server.start()
        await until_readiness_is(200, request)
        assert await request("PUT", "/orders/1", b"teapot") == 202
        assert await request("PUT", "/orders/1", b"teapot") == 202
        await app.says("shipping teapot")
        app.process.send_signal(signal.SIGTERM)
        assert (await app.succeeds()).count("shipped teapot") == 1

    async with nats.connect(nats_server.url) as nc:
        info = await (await nats.JetStream(nc).consumer("ORDERS", "shipping")).info()
        assert (info.delivered.stream_seq, info.num_pending, info.num_ack_pending) == (1, 0, 0)


@with_jetstream
@pytest.mark.slow  # The drain waits for a link until its deadline.
async def test_the_web_app_stops_in_an_outage(nats_server):
    async with web_app(nats_server.url) as (app, request):
        await nats_server.stop()
        await until_readiness_is(503, request)
        app.process.send_signal(signal.SIGTERM)
        await app.succeeds()


@with_jetstream
async def test_the_web_app_exits_when_its_worker_cannot_go_on(nats_server):
    async with web_app(nats_server.url) as (app, _), nats.connect(nats_server.url) as nc:
        await nats.JetStream(nc).delete_consumer("ORDERS", "shipping")
        assert await app.exit_status() == 1
        assert "ConsumerNotFound" in app.output


# A handler that is safe to run twice


def payment(payment_id, cents):
    return json.dumps({"id": payment_id, "account": "ada", "cents": cents}).encode()


def balances(path):
    with closing(sqlite3.connect(path)) as database:
        return dict(database.execute("SELECT account, cents FROM balances"))


@with_jetstream
async def test_the_ledger_books_a_payment_once(nats_server, tmp_path):
    path = tmp_path / "ledger.db"
    ledger.create_tables(path)
    ledger.book(path, "a", "ada", 100)  # As by a process that died before its acknowledgement.
    async with nats.connect(nats_server.url) as nc:
        js = nats.JetStream(nc)
        await js.ensure_stream(nats.StreamConfig(name="PAYMENTS", subjects=["payments"]))
        consumer = await js.ensure_consumer("PAYMENTS", nats.ConsumerConfig(durable_name="ledger"))
        for body in payment("a", 100), payment("b", 20), b"[]", payment("b", 20), payment("c", 3):
            await js.publish("payments", body)
        async with running("ledger.py", cwd=tmp_path, NATS_URL=nats_server.url):
            await until_settled(consumer)
        async with Worker(ledger.handle).dead_letters(consumer) as letters:
            assert [letter.message.data async for letter in letters] == [b"[]"]
    assert balances(path) == {"ada": 123}


def test_a_payment_that_failed_half_way_is_not_taken_for_booked(tmp_path):
    path = tmp_path / "ledger.db"
    ledger.create_tables(path)
    with pytest.raises(sqlite3.IntegrityError, match="cents"):
        ledger.book(path, "a", "ada", None)
    ledger.book(path, "a", "ada", 100)
    assert balances(path) == {"ada": 100}


# Publishing with no event loop


@with_jetstream
async def test_threads_publish_over_one_connection_that_is_made_on_first_use(nats_server):
    await nats_server.stop()
    publisher = blocking_publisher.Publisher(nats_server.url)
    sequences = []

    async def publish(number, subject="orders"):
        call = partial(publisher.publish, subject, b"", msg_id=str(number))
        sequences.append((await trio.to_thread.run_sync(call)).seq)

    try:
        with pytest.raises(ConnectFailed):
            await publish(0)
        await nats_server.start()
        async with nats.connect(nats_server.url) as nc:
            await nats.JetStream(nc).ensure_stream(ORDERS)
            before = (await monitor(nats_server, "/varz"))["total_connections"]
            async with trio.open_nursery() as nursery:
                for number in [*range(8), 0]:
                    nursery.start_soon(publish, number)
        assert (len(sequences), set(sequences)) == (9, set(range(1, 9)))
        assert (await monitor(nats_server, "/varz"))["total_connections"] == before + 1
        with pytest.raises(NoResponders):
            await publish(8, "misspelt")
    finally:
        await trio.to_thread.run_sync(publisher.close)

    output = await output_of("blocking_publisher.py", NATS_URL=nats_server.url)
    assert output == ["stored as number 9"]


@with_jetstream
async def test_a_process_may_exit_without_closing_its_publisher(nats_server):
    async with nats.connect(nats_server.url) as nc:
        js = nats.JetStream(nc)
        await js.ensure_stream(ORDERS)
        code = (
            "from blocking_publisher import Publisher\n"
            f"Publisher({nats_server.url!r}).publish('orders', b'teapot', msg_id='1')"
        )
        command = [sys.executable, "-B", "-Werror", "-c", code]
        finished = await trio.run_process(command, cwd=PROGRAMS, capture_stderr=True)
        assert finished.stderr == b""
        assert (await js.get_message("ORDERS", subject="orders")).data == b"teapot"


# Replaying


@with_jetstream
async def test_a_stream_is_replayed_from_a_time(nats_server):
    async with nats.connect(nats_server.url) as nc:
        js = nats.JetStream(nc)
        await js.ensure_stream(ORDERS)
        for number in 1, 2, 3:
            await js.publish("orders", b'{"id": %d}' % number)
        async with js.ordered("ORDERS") as messages:
            times = [message.metadata.timestamp async for message in messages.backlog()]
    output = await output_of("replay.py", "--since", times[1].isoformat(), NATS_URL=nats_server.url)
    assert output == ["billed order 2", "billed order 3"]


@with_jetstream
async def test_only_the_dead_letters_that_now_succeed_are_removed(nats_server):
    async def broken(message):
        raise Reject("fraud") if b"2" in message.data else KeyError("price")

    worker = Worker(broken, retry=[], concurrency=1, on_error=lambda message, error: None)
    async with nats.connect(nats_server.url) as nc, trio.open_nursery() as nursery:
        js = nats.JetStream(nc)
        await js.ensure_stream(ORDERS)
        consumer = await js.ensure_consumer("ORDERS", nats.ConsumerConfig(durable_name="billing"))
        for body in b"garbage", b'{"id": 1}', b'{"id": 2}':
            await js.publish("orders", body)
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: worker.statistics().dead == 3)
        await worker.stop()

        output = await output_of("replay.py", "--dead", "KeyError", NATS_URL=nats_server.url)
        expected = ["billed order 1", "failed again: JSONDecodeError", "skipped: fraud"]
        assert sorted(output) == expected
        async with worker.dead_letters(consumer) as letters:
            assert {letter.message.data async for letter in letters} == {b"garbage", b'{"id": 2}'}


# Routing on STOMP


@pytest.fixture(params=["peer", pytest.param("activemq", marks=brokers.marks("activemq"))])
def real_broker(request):
    try:
        return brokers.shared("activemq") if request.param == "activemq" else None
    except brokers.BrokerMissing as missing:
        pytest.skip(str(missing))


@pytest.fixture
async def stomp_url(real_broker):
    if real_broker:
        yield real_broker.url
    else:
        async with testing.stomp_peer(dialect="activemq") as peer:
            yield peer.url


async def test_the_router_moves_the_matching_orders_that_came_while_it_was_stopped(stomp_url):
    async with (
        stomp.connect(stomp_url) as client,
        client.subscribe("/queue/orders.eu", ack="auto") as moved,
    ):

        async def send(body, region):
            await client.send("/topic/orders", body, headers={"region": region}, receipt=True)

        async with running("stomp_router.py", STOMP_URL=stomp_url) as router:
            await router.says("routing")
            await send(b"first", "eu")
            assert (await moved.receive()).data == b"first"
            router.process.send_signal(signal.SIGTERM)
            await router.succeeds()

        await send(b"second", "us")
        await send(b"third", "eu")
        async with running("stomp_router.py", STOMP_URL=stomp_url):
            order = await moved.receive()
            assert (order.data, order.headers["region"]) == (b"third", "eu")


async def test_the_router_moves_each_order_once_across_a_lost_link(stomp_url):
    name = uuid.uuid4().hex
    topic, queue = f"/topic/{name}", f"/queue/{name}"
    bodies = [b"%d" % number for number in range(20)]
    async with (
        testing.fault_proxy(stomp_url) as proxy,
        stomp.connect(proxy.url, client_id=name, reconnect=Reconnect()) as router,
        stomp.connect(stomp_url) as client,
        client.subscribe(queue, ack="auto") as moved,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(stomp_router.route, router, topic, queue)
        async with client.transaction() as transaction:
            for body in bodies:
                await transaction.send(topic, body, headers={"region": "eu"})
        seen = [(await moved.receive()).data]
        proxy.cut()
        await client.send(topic, b"last", headers={"region": "eu"}, receipt=True)
        while (body := (await moved.receive()).data) != b"last":
            seen.append(body)
        assert seen == bodies
        nursery.cancel_scope.cancel()


# An HTTP proxy


@asynccontextmanager
async def connect_proxy(port, answer=b"HTTP/1.1 200 OK\r\nVia: test\r\n\r\n", server_greets=True):
    """A proxy that notes each request, and leads only to one port on loopback, or to none."""

    async def relay(source, sink, scope):
        with suppress(trio.BrokenResourceError):
            async for chunk in source:
                await sink.send_all(chunk)
        scope.cancel()

    async def serve(client):
        request = b""
        while not request.endswith(b"\r\n\r\n") and (chunk := await client.receive_some()):
            request += chunk
        proxy.requests.append(request.decode().splitlines())
        if port is None:
            await client.send_all(answer)
            return
        async with await trio.open_tcp_stream("127.0.0.1", port) as server:
            # The greeting shares a packet with the answer, where a careless reader would lose it.
            await client.send_all(answer + (await server.receive_some() if server_greets else b""))
            async with trio.open_nursery() as relays:
                relays.start_soon(relay, client, server, relays.cancel_scope)
                relays.start_soon(relay, server, client, relays.cancel_scope)

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
        address = f"127.0.0.1:{listener.socket.getsockname()[1]}"
        dial = partial(http_proxy.dial_through, f"http://{address}")
        proxy = SimpleNamespace(address=address, dial=dial, requests=[])
        yield proxy
        nursery.cancel_scope.cancel()


async def test_the_proxy_is_given_its_login_and_the_unresolved_name(nats_server):
    port = port_of(nats_server.url)
    async with connect_proxy(port) as proxy:
        [line] = await output_of(
            "http_proxy.py",
            NATS_URL=f"nats://localhost:{port}",
            PROXY_URL=f"http://ada:p%40ss@{proxy.address}",
        )
    assert line.startswith("a round trip through the proxy took")
    [request] = proxy.requests
    assert request[0] == f"CONNECT localhost:{port} HTTP/1.1"
    assert f"Proxy-Authorization: Basic {b64encode(b'ada:p@ss').decode()}" in request


async def test_tls_and_reconnects_go_through_the_proxy(certificates):
    tls = Tls(ca_file=certificates.ca_file)
    async with (
        real_nats_server(config=certificates.nats_config()) as server,
        connect_proxy(port_of(server.url)) as proxy,
        nats.connect(server.url, tls=tls, dial=proxy.dial) as nc,
    ):
        await nc.reconnect()
        await nc.flush()
        assert len(proxy.requests) == 2


async def test_stomp_goes_through_the_proxy(stomp_peer):
    async with (
        connect_proxy(port_of(stomp_peer.url), server_greets=False) as proxy,
        stomp.connect(stomp_peer.url, dial=proxy.dial) as client,
    ):
        await client.send("/queue/orders", b"teapot", receipt=True)
        assert len(proxy.requests) == 1


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n", "407 Proxy Authentication"),
        (b"HTTP/1.1 200 OK\r\n", "the proxy closed the connection"),
        (b"x" * 101, "too long"),
    ],
    ids=["refused", "cut short", "endless"],
)
async def test_a_bad_answer_of_the_proxy_is_named(answer, reason, nats_peer, monkeypatch):
    monkeypatch.setattr(http_proxy, "MAX_HEAD_BYTES", 100)
    async with connect_proxy(None, answer) as proxy:
        with pytest.raises(ConnectFailed, match=reason):
            async with nats.connect(nats_peer.url, dial=proxy.dial):
                pass
