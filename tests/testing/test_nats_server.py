import os
import socket

import pytest
import trio

from moonlink import testing
from tests.support import eventually, monitor, port_of, real_nats_server
from tests.testing.raw import RawNats, open_socket


def assert_gone(server):
    assert not server.running
    with pytest.raises(ProcessLookupError):
        os.kill(server.pid, 0)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port_of(server.url)))


async def test_it_serves_on_loopback_only(nats_server):
    async with RawNats.open(nats_server.url) as client:
        assert client.info["host"] == "127.0.0.1"
        assert client.info["version"].startswith("{}.{}.{}".format(*nats_server.version))
        assert "jetstream" not in client.info
    varz = await monitor(nats_server, "/varz")
    assert nats_server.monitor_url == "http://{http_host}:{http_port}".format(**varz)
    assert varz["http_host"] == "127.0.0.1"


async def test_an_error_comes_out_bare_and_nothing_is_left():
    with pytest.raises(KeyError):
        async with real_nats_server() as server:
            raise KeyError
    assert_gone(server)
    assert not server._directory.exists()


async def test_cancellation_leaves_no_process():
    with trio.CancelScope() as scope:
        async with real_nats_server() as server:
            scope.cancel()
            await trio.sleep_forever()
    assert_gone(server)


@pytest.mark.nats_server(jetstream=True)
async def test_a_restart_keeps_the_port_and_the_store(nats_server):
    url, pid = nats_server.url, nats_server.pid
    async with RawNats.open(url) as client:
        await client.send(b'SUB r 1\r\nPUB $JS.API.STREAM.CREATE.KEPT r 15\r\n{"name":"KEPT"}\r\n')
        await client.read_until(b'"created"')
    await nats_server.restart()
    assert nats_server.pid != pid
    async with RawNats.open(url) as client:
        await client.send(b"SUB r 1\r\nPUB $JS.API.STREAM.NAMES r 0\r\n\r\n")
        assert b'["KEPT"]' in await client.read_until(b"}\r\n")


@pytest.mark.parametrize(("ending", "orderly"), [("stop", True), ("kill", False)])
async def test_it_can_be_ended_and_started(nats_server, ending, orderly):
    with pytest.raises(RuntimeError, match="already running"):
        await nats_server.start()
    for _ in range(2):
        await getattr(nats_server, ending)()
        assert_gone(nats_server)
    assert ("Server Exiting" in nats_server.log) == orderly
    with pytest.raises(RuntimeError, match="not running"):
        await nats_server.reload("")
    await nats_server.start()
    async with RawNats.open(nats_server.url) as client:
        assert await client.exchange(b"") == b""


async def test_a_reload_takes_effect_and_a_refused_one_does_not(nats_server):
    await nats_server.reload("max_payload: 100")
    assert (await monitor(nats_server, "/varz"))["max_payload"] == 100
    with pytest.raises(ValueError, match="no_such_option"):
        await nats_server.reload("no_such_option: 1")
    await nats_server.restart()
    assert (await monitor(nats_server, "/varz"))["max_payload"] == 100


async def test_lame_duck_mode_is_announced_and_can_be_cut_short(nats_server):
    async with RawNats.open(nats_server.url) as client:
        await nats_server.lame_duck()
        await client.read_until(b'"ldm":true')
        await nats_server.stop()
    assert_gone(nats_server)


async def test_subscription_count_is_that_of_the_clients(nats_server):
    assert await nats_server.subscription_count() == 0
    async with RawNats.open(nats_server.url) as one, RawNats.open(nats_server.url) as two:
        await one.exchange(b"SUB a 1\r\nSUB b 2\r\n")
        await two.exchange(b"SUB a 1\r\n")
        assert await nats_server.subscription_count() == 3


@pytest.mark.nats_server(config="websocket { listen: $WEBSOCKET_ADDRESS, no_tls: true }")
async def test_the_websocket_port_survives_a_restart(nats_server):
    url = nats_server.websocket_url
    assert url.startswith("ws://127.0.0.1:")
    await nats_server.restart()
    async with await open_socket(url) as stream:
        await stream.send_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 400")
    with pytest.raises(LookupError, match="no cluster block"):
        _ = nats_server.cluster_url


@pytest.mark.nats_server(config="cluster { name: pair, listen: $CLUSTER_ADDRESS }")
async def test_another_server_can_join_at_cluster_url(nats_server):
    route = nats_server.cluster_url
    config = f'cluster {{ name: pair, listen: $CLUSTER_ADDRESS, routes: ["{route}"] }}'

    async def routes():
        return (await monitor(nats_server, "/routez"))["routes"]

    async with real_nats_server(config=config) as other:
        found = await eventually(routes)
        assert found[0]["remote_id"] == (await monitor(other, "/varz"))["server_id"]


async def test_a_bad_config_is_explained_in_the_servers_words():
    with pytest.raises(RuntimeError, match=r"(?s)did not start.*no_such_option"):
        async with real_nats_server(config="no_such_option: 1"):
            pass


async def test_a_missing_program_comes_with_advice(monkeypatch, tmp_path):
    monkeypatch.setenv("NATS_SERVER", str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match=r"absent.*apt install nats-server"):
        async with testing.nats_server():
            pass


async def test_a_file_that_cannot_run_raises_the_systems_error(tmp_path):
    program = tmp_path / "empty"
    program.touch(mode=0o700)
    with pytest.raises(OSError, match="Exec format error"):
        async with testing.nats_server(executable=program):
            pass
