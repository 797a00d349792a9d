import json
import os
import shutil
import ssl
from contextlib import suppress
from functools import partial

import pytest
import trio
from trio.testing import memory_stream_pair

from moonlink import (
    AuthenticationFailed,
    ConnectFailed,
    Disconnected,
    LinkRestored,
    Reconnect,
    State,
    Tls,
    TlsHandshakeFailed,
    nats,
)
from tests.support import eventually, monitor, port_of, real_nats_cluster, real_nats_server

from .test_auth import EAGER, assert_connects, assert_works, next_event, user_config


@pytest.fixture
def trusting(certificates):
    return partial(Tls, ca_file=certificates.ca_file)


@pytest.fixture
async def server(certificates):
    async with real_nats_server(config=certificates.nats_config()) as server:
        yield server


async def is_encrypted(server):
    (connection,) = (await monitor(server, "/connz"))["connections"]
    return "tls_version" in connection


async def test_tls_follows_the_greeting_and_carries_large_messages(server, trusting):
    payload = os.urandom(2**20)
    async with nats.connect(server.url, tls=trusting()) as nc, nc.subscribe("big") as sub:
        assert await is_encrypted(server)
        await nc.publish("big", payload)
        assert (await sub.receive()).data == payload


async def test_a_ready_context(server, certificates):
    await assert_connects(server.url, tls=Tls(context=certificates.client_context()))


async def test_the_name_is_checked(server, trusting):
    await assert_connects(server.url, tls=trusting(server_name="localhost"))
    with pytest.raises(TlsHandshakeFailed, match=r"not valid for 'other\.test'"):
        await assert_connects(server.url, tls=trusting(server_name="other.test"))


async def test_the_systems_roots_count_only_without_ca_file(
    server, certificates, other_certificates, monkeypatch
):
    with pytest.raises(TlsHandshakeFailed, match="certificate was refused"):
        await assert_connects(server.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca_file))
    await assert_connects(server.url)
    await assert_connects(server.url.replace("nats:", "tls:"))
    with pytest.raises(TlsHandshakeFailed, match="certificate was refused"):
        await assert_connects(server.url, tls=Tls(ca_file=other_certificates.ca_file))


def test_a_missing_file_is_refused_before_dialling(tmp_path):
    with pytest.raises(ValueError, match=r"ca_file .* No such file"):
        nats.connect(tls=Tls(ca_file=tmp_path / "absent"))


@pytest.mark.parametrize("wanted", [True, False])
async def test_optional_tls_is_used_if_asked_for(certificates, trusting, wanted):
    async with (
        real_nats_server(config=certificates.nats_config() + "allow_non_tls: true") as server,
        nats.connect(server.url, tls=trusting() if wanted else None),
    ):
        assert await is_encrypted(server) == wanted


@pytest.mark.needs_nats(2, 10)
async def test_tls_before_the_greeting(certificates, trusting):
    config = certificates.nats_config("handshake_first: true, timeout: 1")
    async with real_nats_server(config=config) as server:
        await assert_connects(server.url, tls=trusting(handshake_first=True))
        with pytest.raises(TlsHandshakeFailed, match=r"other\.test"):
            await assert_connects(
                server.url, tls=trusting(handshake_first=True, server_name="other.test")
            )
        with pytest.raises(ConnectFailed, match=r"need Tls\(handshake_first=True\)"):
            await assert_connects(server.url, tls=trusting())


@pytest.mark.needs_nats(2, 10)
async def test_a_server_that_takes_both_orders(certificates, trusting):
    async with real_nats_server(config=certificates.nats_config("handshake_first: auto")) as server:
        await assert_connects(server.url, tls=trusting())


async def test_starting_with_tls_fails_where_the_server_greets_first(server, trusting):
    with pytest.raises(TlsHandshakeFailed, match="answered in plaintext"):
        await assert_connects(server.url, tls=trusting(handshake_first=True))


@pytest.mark.parametrize(("url", "tls"), [("tls://broker.test", None), ("broker.test", Tls())])
async def test_a_server_without_tls_is_sent_nothing(url, tls):
    ours, theirs = memory_stream_pair()
    await theirs.send_all(b"INFO {}\r\n")

    async def dial(host, port):
        return ours

    with pytest.raises(TlsHandshakeFailed, match="does not offer TLS"):
        await assert_connects(url, tls=tls, token="hunter2", dial=dial)
    assert await theirs.receive_some() == b""


async def test_plaintext_after_the_greeting_does_not_pass_for_the_servers_word(
    certificates, trusting, nursery
):
    ours, theirs = memory_stream_pair()

    async def dial(host, port):
        return ours

    async def refuse():
        await theirs.send_all(b'INFO {"tls_required":true}\r\nPONG\r\nPONG\r\n')
        secured = trio.SSLStream(theirs, certificates.server_context(), server_side=True)
        line = (await secured.receive_some()).splitlines()[0]
        assert json.loads(line.removeprefix(b"CONNECT"))["auth_token"] == "hunter2"
        await secured.send_all(b"-ERR 'Authorization Violation'\r\n")

    nursery.start_soon(refuse)
    with pytest.raises(AuthenticationFailed):
        await assert_connects("localhost", tls=trusting(), token="hunter2", dial=dial)


async def test_a_reconnect_never_falls_back_to_plaintext(
    server, nats_server, certificates, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca_file))

    async def run():
        urls = [server.url, nats_server.url]
        async with nats.connect(urls, reconnect=Reconnect(max_attempts=1)) as nc:
            await server.kill()
            await nc.wait_state(State.CLOSED)

    with pytest.raises(Disconnected, match="does not offer TLS"):
        await run()


async def test_a_client_certificate_is_a_login(certificates, other_certificates, trusting):
    config = certificates.nats_config("verify_and_map: true")
    config += user_config(f'user: "{certificates.CLIENT_NAME}"')
    async with real_nats_server(config=config) as server:
        await assert_connects(server.url, tls=trusting(**certificates.client._asdict()))
        for untrusted in ({}, other_certificates.client._asdict()):
            with pytest.raises(TlsHandshakeFailed, match=r"alert.*(certificate|unknown ca)"):
                await assert_connects(server.url, tls=trusting(**untrusted))
        stranger = certificates.issue("stranger@example.com")
        with pytest.raises(AuthenticationFailed):
            await assert_connects(server.url, tls=trusting(**stranger._asdict()))


async def test_a_rotated_client_certificate_is_picked_up(certificates, trusting, tmp_path):
    def install(identity):
        (tmp_path / "both.pem").write_bytes(b"".join(file.read_bytes() for file in identity))

    tls_block = certificates.nats_config("verify_and_map: true")
    install(certificates.issue("old@example.com"))
    async with (
        real_nats_server(config=tls_block + user_config('user: "old@example.com"')) as server,
        nats.connect(server.url, tls=trusting(cert_file=tmp_path / "both.pem")) as nc,
        nc.events() as events,
    ):
        install(certificates.issue("new@example.com"))
        await server.reload(tls_block + user_config('user: "new@example.com"'))
        await next_event(events, LinkRestored)
        await assert_works(nc)


async def test_a_file_that_is_missing_for_a_while_only_delays_a_reconnect(
    server, certificates, tmp_path, caplog
):
    caplog.set_level("INFO", "moonlink")
    ca_file = tmp_path / "ca.pem"
    shutil.copy(certificates.ca_file, ca_file)
    async with nats.connect(server.url, tls=Tls(ca_file=ca_file)) as nc:
        ca_file.unlink()
        await server.restart()
        await eventually(lambda: "No such file" in caplog.text)
        shutil.copy(certificates.ca_file, ca_file)
        await assert_works(nc)


async def test_discovered_ips_are_verified_under_the_announcers_name(certificates, trusting):
    async def dial(host, port):
        return await trio.open_tcp_stream(host.replace("broker.test", "127.0.0.1"), port)

    config = certificates.nats_config(identity=certificates.issue("broker.test"))
    async with real_nats_cluster(2, jetstream=False, config=config) as cluster:
        first, second = cluster.nodes
        with pytest.raises(TlsHandshakeFailed, match=r"not valid for '127\.0\.0\.1'"):
            await assert_connects(second.url, tls=trusting())
        url = f"tls://broker.test:{port_of(first.url)}"
        async with (
            nats.connect(url, tls=trusting(), dial=dial, reconnect=EAGER) as nc,
            nc.events() as events,
        ):
            await first.kill()
            restored = await next_event(events, LinkRestored)
            assert restored.server == f"127.0.0.1:{port_of(second.url)}"
            await assert_works(nc)
            assert await is_encrypted(second)


@pytest.mark.parametrize(
    ("announced", "certified", "is_followed"),
    [
        ("in plaintext", "other.test", False),
        ("in plaintext", "home.test", True),
        ("over TLS", "other.test", True),
    ],
)
async def test_the_name_under_which_an_announced_server_is_verified(
    certificates, trusting, nursery, announced, certified, is_followed
):
    news, heard = b'"connect_urls":["other.test:1"]', {"home.test": b"", "other.test": b""}

    async def serve(stream, host):
        extra = b"," + news if announced == "in plaintext" else b""
        await stream.send_all(b'INFO {"tls_required":true,"headers":true%b}\r\n' % extra)
        identity = certificates.issue(host if host == "home.test" else certified)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(identity.cert_file, identity.key_file)
        stream = trio.SSLStream(stream, context, server_side=True)
        with suppress(trio.BrokenResourceError):
            if announced == "over TLS":
                await stream.send_all(b"INFO {%b}\r\n" % news)
            async for data in stream:
                heard[host] += data
                await stream.send_all(b"PONG\r\n" * data.count(b"PING\r\n"))

    async def dial(host, port):
        ours, theirs = memory_stream_pair()
        nursery.start_soon(serve, theirs, host)
        return ours

    async with nats.connect("tls://home.test:1", token="secret", tls=trusting(), dial=dial) as nc:
        await nc.reconnect()
    assert (b"secret" in heard["other.test"]) == is_followed
