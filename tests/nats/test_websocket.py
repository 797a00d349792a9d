import os
import sys

import pytest
import trio
from trio.testing import memory_stream_pair
from wsproto.events import AcceptConnection, BytesMessage, CloseConnection, Ping, Pong

from moonlink import (
    AuthenticationFailed,
    ConnectFailed,
    LinkRestored,
    Tls,
    TlsHandshakeFailed,
    nats,
)
from tests.engine.test_websocket import Server
from tests.support import eventually, real_nats_server

from .test_auth import EAGER, assert_connects, assert_works, next_event, token_config


def websocket(options="no_tls: true"):
    return f"websocket {{\n listen: $WEBSOCKET_ADDRESS\n {options}\n }}\n"


@pytest.fixture(params=["ws", "wss"])
async def endpoint(request, certificates):
    secure = request.param == "wss"
    config = websocket(certificates.nats_config()) if secure else websocket()
    async with real_nats_server(config=config + token_config("s3cret")) as server:
        assert server.websocket_url.startswith(f"{request.param}://")
        tls = Tls(ca_file=certificates.ca_file) if secure else None
        yield server, {"servers": server.websocket_url, "tls": tls, "token": "s3cret"}


def all_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return {task}.union(*map(all_tasks, children))


async def test_messages_of_any_size_cross_to_tcp_and_back(endpoint):
    server, options = endpoint
    payloads = [b"", b"\xff\r\n", *map(os.urandom, [125, 126, 2**16, 2**20]), *[b"small"] * 500]
    async with nats.connect(**options) as web, nats.connect(server.url, token="s3cret") as tcp:
        for sender, receiver in [(web, tcp), (tcp, web)]:
            async with receiver.subscribe("data") as sub:
                await sender.publish_many("data", payloads)
                assert [(await sub.receive()).data for _ in payloads] == payloads


async def test_a_websocket_adds_no_task(endpoint):
    before = all_tasks()
    async with nats.connect(**endpoint[1]) as nc:
        await assert_works(nc)
        names = sorted(task.name for task in all_tasks() - before)
        assert names == ["moonlink.reader", "moonlink.supervisor", "moonlink.writer"]
    assert all_tasks() <= before


async def test_a_refused_login(endpoint):
    with pytest.raises(AuthenticationFailed):
        await assert_connects(**endpoint[1] | {"token": "guess"})


async def test_subscriptions_survive_a_restart(endpoint):
    server, options = endpoint
    async with (
        nats.connect(**options, reconnect=EAGER) as nc,
        nc.events() as events,
        nc.subscribe("kept") as sub,
    ):
        await server.restart()
        await next_event(events, LinkRestored)
        await nc.publish("kept", b"still here")
        assert (await sub.receive()).data == b"still here"


@pytest.mark.nats_server(config=websocket())
async def test_the_wrong_port_or_scheme_is_named(nats_server):
    with pytest.raises(ConnectFailed, match="is this its WebSocket port"):
        await assert_connects(nats_server.url.replace("nats:", "ws:"))
    with pytest.raises(TlsHandshakeFailed, match="answered in plaintext"):
        await assert_connects(nats_server.websocket_url.replace("ws:", "wss:"))
    with pytest.raises(TlsHandshakeFailed, match="answered in plaintext"):
        await assert_connects(nats_server.websocket_url, tls=Tls())


async def test_wss_checks_the_name_and_sends_a_client_certificate(certificates):
    trust = {"ca_file": certificates.ca_file}
    identity = certificates.client._asdict()
    config = websocket(certificates.nats_config("verify: true"))
    async with real_nats_server(config=config) as server:
        url = server.websocket_url
        await assert_connects(url, tls=Tls(**trust, **identity))
        with pytest.raises(TlsHandshakeFailed, match=r"alert.*certificate"):
            await assert_connects(url, tls=Tls(**trust))
        with pytest.raises(TlsHandshakeFailed, match=r"other\.test"):
            await assert_connects(url, tls=Tls(**trust, **identity, server_name="other.test"))


@pytest.mark.nats_cluster(size=2, jetstream=False, config=websocket())
async def test_discovered_servers_are_reached_by_websocket_too(nats_cluster):
    first, second = nats_cluster.nodes
    async with (
        nats.connect(first.websocket_url, reconnect=EAGER) as nc,
        nc.events() as events,
    ):
        expected = second.websocket_url.removeprefix("ws://")
        await eventually(lambda: expected in nc.servers)
        await first.kill()
        assert (await next_event(events, LinkRestored)).server == expected
        await assert_works(nc)


class ScriptedServer(Server):
    def __init__(self):
        self._client_side, stream = memory_stream_pair()
        super().__init__(stream)

    async def dial(self, host, port):
        return self._client_side

    async def send(self, event):
        await self.stream.send_all(self.connection.send(event))

    async def greet(self):
        await self.events()
        await self.send(AcceptConnection())
        await self.send(BytesMessage(b"INFO {}\r\n"))


async def test_an_idle_client_answers_a_websocket_ping(nursery, autojump_clock):
    server = ScriptedServer()

    async def shake_hands():
        await server.greet()
        for _ in range(2):
            await server.events()
            await server.send(BytesMessage(b"PONG\r\n"))

    nursery.start_soon(shake_hands)
    async with nats.connect("ws://broker.test", dial=server.dial):
        await server.send(Ping(b"there?"))
        assert await server.events() == [Pong(b"there?")]
        assert trio.current_time() == 0


async def test_a_refusal_that_comes_only_in_the_close_frame(nursery):
    server = ScriptedServer()

    async def refuse():
        await server.greet()
        await server.events()
        await server.send(CloseConnection(1008, "Authentication Failure"))

    nursery.start_soon(refuse)
    with pytest.raises(AuthenticationFailed, match="Authentication Failure"):
        await assert_connects("ws://broker.test", dial=server.dial)


def test_a_missing_extra_is_reported_before_dialling(monkeypatch):
    monkeypatch.setitem(sys.modules, "wsproto", None)
    with pytest.raises(ImportError, match="pip install wsproto"):
        nats.connect("nats://127.0.0.1, wss://127.0.0.1")
