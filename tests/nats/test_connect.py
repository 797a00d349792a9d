"""The handshake, the list of addresses, and options that are refused before dialling."""

import json

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import ConnectFailed, MessageTooLarge, State, nats
from tests.nats.scripted import listening, scripted
from tests.support import eventually, monitor, port_of, real_nats_cluster


async def visit(listener, servers="one", **options):
    async with nats.connect(servers, dial=listener.dial, **options) as nc:
        return nc.statistics().server


async def test_connect_asks_for_headers_and_no_responders(autojump_clock):
    async with scripted(name='a "name"\r\n', echo=False) as (_, server):
        wanted = {"headers": True, "no_responders": True, "verbose": False, "pedantic": False}
        wanted |= {"protocol": 1, "echo": False, "name": 'a "name"\r\n'}
        assert server.connect.items() >= wanted.items()
        assert await server.lines() == []


async def test_the_body_waits_for_the_pong_whatever_comes_between(autojump_clock):
    async with listening() as listener:
        client = listener.spawn(visit, listener)
        server = await listener.accept()
        assert await server.lines() == []
        await server.info(max_payload=100)
        await server.expect("CONNECT .*", "PING")
        await server.send("+OK", "PING", 'INFO {"server_name":"late"}')
        assert await server.lines() == ["PONG"]
        assert not client.done
        server.serve()
        assert await client.result() == "one:4222"


async def test_an_accounts_own_max_payload_is_known_before_the_body_runs(autojump_clock):
    async def greet():
        server = await listener.accept()
        await server.info(max_payload=1000, version="2.15.1", jetstream=True, api_lvl=5)
        await server.expect("CONNECT .*", "PING")
        await server.pong()
        await trio.sleep(1)
        await server.info(max_payload=10)
        server.serve()

    async with listening() as listener:
        listener.spawn(greet)
        async with nats.connect(dial=listener.dial) as nc:
            assert nc.server_info == nats.ServerInfo(
                version="2.15.1", max_payload=10, jetstream=True, api_level=5
            )
            with pytest.raises(MessageTooLarge):
                nc.publish_nowait("a", bytes(11))
        assert listener.dialled == [("127.0.0.1", 4222)]


async def test_what_arrives_with_the_last_pong_is_not_lost(autojump_clock):
    async def greet():
        server = await listener.accept()
        await server.info()
        await server.expect("CONNECT .*", "PING")
        await server.pong()
        await server.expect("PING")
        server.unanswered -= 1
        await server.send("PONG", "PING", b'INFO {"max_pay')
        await server.expect("PONG")
        await server.send('load":7}')
        server.serve()

    async with listening() as listener:
        greeting = listener.spawn(greet)
        async with nats.connect(dial=listener.dial) as nc:
            await greeting.result()
            await nc.flush()
            assert nc.max_payload == 7


async def test_addresses_are_tried_in_order_until_one_finishes_the_handshake(autojump_clock):
    async with listening() as listener:
        client = listener.spawn(visit, listener, "mute:1, rude:2, full:3, good:4, spare:5")
        mute, rude = await listener.accept(), await listener.accept()
        assert trio.current_time() == 5
        assert await mute.read() is None
        rude.cut()
        full = await listener.accept()
        await full.send("INFO {}", "-ERR 'maximum connections exceeded'")
        (await listener.greet()).serve()
        assert await client.result() == "good:4"
        assert listener.dialled == [("mute", 1), ("rude", 2), ("full", 3), ("good", 4)]


async def test_connect_failed_names_each_address_and_its_reason(autojump_clock):
    async with listening() as listener:
        client = listener.spawn(visit, listener, ["a:1", "b:2", "c:3", "d:4"], connect_timeout=2)
        await (await listener.accept()).send("HTTP/1.1 400 Bad Request")
        await (await listener.accept()).send("PONG")
        await listener.accept()
        listener.refusing = True
        reasons = r"a:1: .*HTTP/1\.1.*b:2: .*INFO.*c:3: .*connect_timeout=2.*d:4: .*refused"
        with pytest.raises(ConnectFailed, match=reasons):
            await client.result()
        assert trio.current_time() == 2


async def test_a_cancelled_handshake_closes_its_socket(autojump_clock):
    async with listening() as listener:
        client = listener.spawn(visit, listener, "a, b")
        server = await listener.accept()
        await server.info()
        await server.expect("CONNECT .*", "PING")
        client.cancel()
        await client.result()
        assert client.cancelled
        assert await server.read() is None
        assert len(listener.dialled) == 1


async def test_the_address_list_is_copied(autojump_clock):
    addresses = ["a:1", "b:2"]
    async with scripted(addresses) as (nc, _):
        addresses.clear()
        nc.servers.clear()
        assert nc.servers == ["a:1", "b:2"]


async def test_an_error_in_the_body_is_not_retried_on_another_server(autojump_clock):
    runs = []

    async def body():
        async with nats.connect("a, b", dial=listener.dial):
            runs.append(1)
            raise ConnectFailed("the body's own")

    async with listening() as listener:
        client = listener.spawn(body)
        (await listener.greet()).serve()
        with pytest.raises(ConnectFailed, match="the body's own"):
            await client.result()
        assert (runs, listener.dialled) == ([1], [("a", 4222)])


async def test_discovered_addresses_follow_the_configured_and_are_replaced(autojump_clock):
    async with scripted("a:1, b:2", info={"connect_urls": ["x:7", "a:1"]}) as (nc, server):
        assert nc.servers == ["a:1", "b:2", "x:7"]
        await server.info(connect_urls=["y:8", "not an address", "[::1]:9"])
        await server.info(server_name="an INFO that lists none")
        await wait_all_tasks_blocked()
        assert nc.servers == ["a:1", "b:2", "y:8", "[::1]:9"]


async def test_a_cluster_announces_its_nodes_and_a_configured_one_is_never_removed():
    async with real_nats_cluster(2, jetstream=False) as cluster:
        first, second = (f"127.0.0.1:{port_of(url)}" for url in cluster.urls)
        async with nats.connect(first) as discovering, nats.connect([first, second]) as told:
            assert discovering.servers == told.servers == [first, second]
            await cluster.nodes[1].stop()
            await eventually(lambda: discovering.servers == [first])
            await told.flush()
            assert told.servers == [first, second]
            assert discovering.state is told.state is State.CONNECTED


async def test_the_real_server_knows_the_client_by_its_name(nats_server):
    async with nats.connect(nats_server.url, name="billing"):
        assert '"billing"' in json.dumps(await monitor(nats_server, "/connz"))


@pytest.mark.parametrize(
    "option",
    [
        {"name": 5},
        {"name": "x" * 5000},
        {"inbox_prefix": "a b"},
        {"inbox_prefix": "a.*"},
        {"inbox_prefix": "a."},
        {"ping_interval": 0},
        {"max_missed_pings": 0},
        {"connect_timeout": -1},
        {"close_timeout": float("nan")},
        {"reconnect": True},
        {"budget": 100},
        {"limits": None},
        {"tls": True},
    ],
    ids=lambda option: next(iter(option)),
)
async def test_a_bad_option_is_named_before_anything_is_dialled(option):
    async with listening() as listener:
        with pytest.raises(ValueError, match=next(iter(option))):
            await visit(listener, **option)
        assert listener.dialled == []
