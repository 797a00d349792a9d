"""Names with several addresses, processes that stand still, and home-made authorities."""

import socket
import ssl
import subprocess
import time
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    AuthenticationFailed,
    ConnectFailed,
    Disconnected,
    Outcome,
    Reconnect,
    Timeout,
    Tls,
    TlsHandshakeFailed,
    nats,
    stomp,
)
from moonlink._engine import timers
from moonlink._net import tls
from tests.nats.scripted import scripted
from tests.stomp.scripted import Script
from tests.support import port_of, real_nats_server

OTHER_IP = "127.0.0.2"


class Resolver(trio.abc.HostnameResolver):
    def __init__(self, *ips):
        self.ips = ips

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in self.ips]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


@asynccontextmanager
async def first_address(url, handle):
    """Serve ``handle`` on a name's first address, at the port of the server on its second."""
    trio.socket.set_custom_hostname_resolver(Resolver(OTHER_IP, "127.0.0.1"))
    async with trio.open_nursery() as nursery:
        await nursery.start(partial(trio.serve_tcp, handle, port_of(url), host=OTHER_IP))
        yield f"localhost:{port_of(url)}"
        nursery.cancel_scope.cancel()


async def hang_up(stream):
    pass


async def test_a_names_second_address_is_tried_when_the_first_says_nothing(nats_peer, mock_clock):
    accepted = trio.Event()

    async def say_nothing(stream):
        accepted.set()
        await trio.sleep_forever()

    async def run_out_of_time():
        await accepted.wait()
        await wait_all_tasks_blocked(0.05)
        mock_clock.jump(6)

    async with first_address(nats_peer.url, say_nothing) as name, trio.open_nursery() as nursery:
        nursery.start_soon(run_out_of_time)
        async with nats.connect(name) as nc:
            assert nc.statistics().server == name


async def test_the_second_address_is_verified_under_the_name(certificates):
    config = certificates.nats_config(identity=certificates.issue("localhost"))
    async with (
        real_nats_server(config=config) as server,
        first_address(server.url, hang_up) as name,
        nats.connect(name, tls=Tls(ca_file=certificates.ca_file)) as nc,
    ):
        await nc.flush()


async def test_stomp_tries_the_second_address_too(stomp_peer):
    async with first_address(stomp_peer.url, hang_up) as name, stomp.connect(name) as client:
        await client.send("/queue/a", b"", receipt=True)


async def test_a_refused_login_is_not_repeated_at_the_other_addresses(nats_peer, mock_clock):
    async def refuse(stream):
        await stream.send_all(b'INFO {"auth_required":true}\r\n')
        await stream.receive_some()
        await stream.send_all(b"-ERR 'Authorization Violation'\r\n")
        await trio.sleep_forever()

    async with first_address(nats_peer.url, refuse) as name:
        with pytest.raises(AuthenticationFailed):
            await nats.connect(name, token="wrong").__aenter__()


async def test_an_unused_address_does_not_hide_why_the_first_failed(nats_peer):
    async with first_address(nats_peer.url, hang_up) as name:
        trio.socket.set_custom_hostname_resolver(Resolver(OTHER_IP, "127.0.0.3"))
        with pytest.raises(ConnectFailed) as caught:
            await nats.connect(name).__aenter__()
    assert "refused" not in str(caught.value)


@pytest.fixture(params=["stopped", "suspended"])
def freeze(request, monkeypatch):
    """A stopped process sees both clocks jump, and a suspended machine only the wall's."""

    def freeze(seconds):
        if request.param == "stopped":
            trio.lowlevel.current_clock().jump(seconds)
        else:
            later = SimpleNamespace(time=lambda: time.time() + seconds, monotonic=time.monotonic)
            monkeypatch.setattr(timers, "time", later)

    return freeze


@pytest.mark.parametrize("turns", [0, 20])
async def test_the_first_send_after_a_freeze_goes_to_a_live_link(freeze, autojump_clock, turns):
    script = Script()
    async with script.connect(heartbeat=stomp.Heartbeat(), reconnect=Reconnect()) as client:
        await client.send("/queue/a", b"before", receipt=True)
        await wait_all_tasks_blocked()
        dead = script.line
        # As after a NAT has forgotten it, only a write shows that the link is gone.
        script.reactions["SEND"] = script.reactions["ABORT"] = lambda frame: (
            dead.hang_up() if script.line is dead else script.line.confirm(frame)
        )
        freeze(600)
        for _ in range(turns):  # Enough for the heart-beat to go first.
            await trio.lowlevel.checkpoint()
        await client.send("/queue/a", b"after", receipt=True)
    assert [line.bodies for line in script.lines] == [[b"before"], [b"after"]]


async def test_a_link_that_has_survived_a_freeze_is_proved_once(freeze, mock_clock):
    async with scripted(ping_interval=20) as (nc, server):
        await wait_all_tasks_blocked()
        freeze(600)
        first = server.spawn(nc.publish, "a", b"")
        await wait_all_tasks_blocked()
        await server.read_available()
        assert {op.verb for op in server.seen} == {"PING"}
        while server.unanswered:
            await server.pong()
        await first.result()
        await server.expect("PUB a 0")
        await nc.publish("b", b"")
        await server.expect("PUB b 0")


async def test_a_call_that_gives_up_during_the_proof_was_not_sent(freeze, autojump_clock):
    async with scripted(ping_interval=20) as (nc, server):
        freeze(600)
        with pytest.raises(Timeout) as caught:
            await nc.request("a", b"", timeout=1)
        assert caught.value.outcome is Outcome.NOT_SENT
        await server.read_available()
        while server.unanswered:
            await server.pong()


async def test_without_reconnecting_the_first_send_is_known_not_to_be_sent(freeze, autojump_clock):
    script = Script()
    script.reactions["ABORT"] = lambda frame: script.line.hang_up()

    async def send():
        async with script.connect(heartbeat=stomp.Heartbeat()) as client:
            freeze(600)
            await client.send("/queue/a", b"", receipt=True)

    with pytest.raises(Disconnected) as caught:
        await send()
    assert (caught.value.outcome, script.line.bodies) == (Outcome.NOT_SENT, [])


async def test_a_client_that_was_only_idle_proves_nothing(autojump_clock):
    script = Script()
    async with script.connect(heartbeat=stomp.Heartbeat(receive=0)) as client:
        await trio.sleep(600)
        await client.send("/queue/a", b"", receipt=True)
        assert [frame.command for frame in script.line.frames] == ["CONNECT", "SEND"]


async def test_a_root_from_plain_openssl_is_trusted(tmp_path, other_certificates, monkeypatch):
    def strict_as_from_python_3_13(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(tls.ssl, "create_default_context", strict_as_from_python_3_13)
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout"
    sign = "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -copy_extensions copy"
    for command in (
        f"req -x509 {key} ca.key -out ca.pem -subj /CN=root",
        f"req {key} server.key -out server.csr -subj /CN=s -addext subjectAltName=IP:127.0.0.1",
        f"{sign} -out server.pem",
        f"{sign} -out expired.pem -days -1",
    ):
        await trio.run_process(
            ["openssl", *command.split()], cwd=tmp_path, stderr=subprocess.DEVNULL
        )

    def config(name):
        return f'tls {{ cert_file: "{tmp_path}/{name}.pem", key_file: "{tmp_path}/server.key" }}'

    async def connect(**options):
        async with nats.connect(server.url, tls=Tls(**{"ca_file": tmp_path / "ca.pem"} | options)):
            pass

    async with real_nats_server(config=config("server")) as server:
        await connect()
        with pytest.raises(TlsHandshakeFailed, match="mismatch"):
            await connect(server_name="elsewhere.test")
        with pytest.raises(TlsHandshakeFailed, match="issuer"):
            await connect(ca_file=other_certificates.ca_file)
    async with real_nats_server(config=config("expired")) as server:
        with pytest.raises(TlsHandshakeFailed, match="expired"):
            await connect()
