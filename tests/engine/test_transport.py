import os
import socket
import ssl
import struct

import pytest
import trio
import trustme
from cryptography.hazmat.primitives import serialization
from trio.testing import (
    lockstep_stream_pair,
    memory_stream_pair,
    wait_all_tasks_blocked,
)

from moonlink._common.errors import ConnectFailed, TlsHandshakeFailed
from moonlink._common.options import Tls
from moonlink._net.addresses import Address
from moonlink._net.transport import SocketCarrier, StreamCarrier, Transport, tls_context

CA = trustme.CA()
SERVER = CA.issue_cert("broker.test")
CLIENT = CA.issue_cert("me@example.com")


def trusting(ca=CA):
    return ssl.create_default_context(cadata=ca.cert_pem.bytes().decode())


def server_context(*, wants_certificate=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    SERVER.configure_cert(context)
    if wants_certificate:
        CA.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


async def tls_pair(streams, context=None, *, server=None, name="broker.test"):
    transport = Transport(StreamCarrier(streams[0]))
    peer = trio.SSLStream(streams[1], server or server_context(), server_side=True)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(peer.do_handshake)
        await transport.start_tls(context or trusting(), name)
    return transport, peer


async def receive_exactly(source, size, max_bytes=2**16):
    data = bytearray()
    while len(data) < size:
        piece = await source.receive_some(max_bytes)
        assert 0 < len(piece) <= max_bytes
        data += piece
    return data


@pytest.fixture
async def tcp():
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        transport = await Transport.open(Address(*listener.socket.getsockname()), None)
        peer = await listener.accept()
    yield transport, peer
    await transport.aclose()
    await trio.aclose_forcefully(peer)


async def test_tcp_carries_bytes_both_ways_and_reports_the_end(tcp):
    transport, peer = tcp
    before = transport.last_progress
    await transport.send_all(b"")
    assert transport.last_progress == before
    await transport.send_all(b"up")
    assert await peer.receive_some() == b"up"
    await peer.send_all(b"down")
    await peer.send_eof()
    assert await transport.receive_some(3) == b"dow"
    assert await transport.receive_some(3) == b"n"
    assert await transport.receive_some(3) == b""
    assert not transport.secure


async def test_a_socket_shows_progress_in_the_middle_of_a_send(tcp, nursery, mock_clock):
    transport, peer = tcp
    data = os.urandom(2**20) * 32
    nursery.start_soon(transport.send_all, data)
    await wait_all_tasks_blocked()
    mock_clock.jump(10)
    assert transport.last_progress == 0
    received = await receive_exactly(peer, len(data) // 2)
    assert transport.last_progress == 10
    assert nursery.child_tasks
    assert received + await receive_exactly(peer, len(data) - len(received)) == data


async def test_a_reset_socket_is_broken_and_a_closed_one_is_closed(tcp):
    transport, peer = tcp
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    await peer.aclose()
    with pytest.raises(trio.BrokenResourceError):
        await transport.receive_some(1)
    with pytest.raises(trio.BrokenResourceError, match="broken pipe"):
        await transport.send_all(b"x")
    await transport.aclose()
    with pytest.raises(trio.ClosedResourceError):
        await transport.send_all(b"x")


async def test_closing_when_cancelled_wakes_a_stuck_sender_and_raises_nothing(tcp):
    transport, _ = tcp

    async def stuck():
        with pytest.raises(trio.ClosedResourceError):
            await transport.send_all(bytes(2**25))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stuck)
        await wait_all_tasks_blocked()
        with trio.CancelScope() as scope:
            scope.cancel()
            await transport.aclose()
        assert not scope.cancelled_caught


async def test_a_refused_connection_says_so():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectFailed, match=r"^connection refused$"):
            await Transport.open(Address(*not_listening.getsockname()), None)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (socket.gaierror(-2, "Name or service not known"), "^name or service not known$"),
        (OSError("no tunnel"), "^no tunnel$"),
        (trio.BrokenResourceError(), "^BrokenResourceError$"),
    ],
)
async def test_a_failed_dial_keeps_its_reason(error, reason):
    async def dial(host, port):
        assert (host, port) == ("broker.test", 1)
        raise error

    with pytest.raises(ConnectFailed, match=reason) as caught:
        await Transport.open(Address("broker.test", 1), dial)
    assert caught.value.__cause__ is error


@pytest.mark.parametrize("kind", [OSError, RuntimeError])
async def test_a_dialled_stream_raises_only_stream_errors(kind):
    class Unplugged:
        async def fail(self, *args):
            raise kind("unplugged")

        send_all = receive_some = aclose = fail

    transport = Transport(StreamCarrier(Unplugged()))
    with pytest.raises(trio.BrokenResourceError, match="unplugged"):
        await transport.send_all(b"x")
    with pytest.raises(trio.BrokenResourceError, match="unplugged"):
        await transport.receive_some(1)
    await transport.aclose()


async def test_progress_is_measured_beneath_tls(nursery, mock_clock):
    ours, theirs = lockstep_stream_pair()
    transport, _ = await tls_pair((ours, theirs))
    nursery.start_soon(transport.send_all, bytes(2**17))
    for second in (1, 2, 3):
        await wait_all_tasks_blocked()
        mock_clock.jump(1)
        assert transport.last_progress == second - 1
        await theirs.receive_some(2**14)
    assert nursery.child_tasks


async def test_tls_carries_large_data_both_ways_within_max_bytes():
    transport, peer = await tls_pair(memory_stream_pair())
    assert transport.secure
    data = os.urandom(600_000)
    await transport.send_all(data)
    assert await receive_exactly(peer, len(data)) == data
    await peer.send_all(data)
    assert await receive_exactly(transport, len(data), 5000) == data


async def test_tls_receives_can_be_cancelled_at_every_byte(autojump_clock):
    ours, theirs = memory_stream_pair()
    transport, peer = await tls_pair((ours, theirs))
    theirs.send_stream.send_all_hook = None
    await peer.send_all(b"one")
    await peer.send_all(b"two")
    received = b""
    for byte in theirs.send_stream.get_data_nowait():
        ours.receive_stream.put_data(bytes([byte]))
        for patience in (0, 1, 0):
            with trio.move_on_after(patience):
                received += await transport.receive_some(2)
    assert received + await transport.receive_some(2) == b"onetwo"


async def test_a_tls_send_cancelled_beforehand_spoils_nothing():
    transport, peer = await tls_pair(memory_stream_pair())
    with trio.move_on_after(0):
        await transport.send_all(b"never")
    await transport.send_all(b"")
    await transport.send_all(b"later")
    assert await peer.receive_some() == b"later"


@pytest.mark.parametrize("close_notify", [True, False])
async def test_tls_ends_after_the_last_data(close_notify):
    transport, peer = await tls_pair(memory_stream_pair())
    await peer.send_all(b"last")
    await (peer.aclose() if close_notify else peer.transport_stream.aclose())
    assert [await transport.receive_some(1000) for _ in range(3)] == [b"last", b"", b""]


async def test_a_damaged_record_breaks_the_stream_after_the_good_data():
    transport, peer = await tls_pair(memory_stream_pair())
    await peer.send_all(b"good")
    await peer.transport_stream.send_all(b"\x17\x03\x03\x00\x20" + bytes(32))
    assert await transport.receive_some(2**16) == b"good"
    with pytest.raises(trio.BrokenResourceError, match="TLS failed") as caught:
        await transport.receive_some(2**16)
    assert isinstance(caught.value.__cause__, ssl.SSLError)


@pytest.mark.parametrize(
    ("context", "name", "reason"),
    [
        (trusting(), "other.test", "not valid for 'other.test'"),
        (trusting(trustme.CA()), "broker.test", "unable to get local issuer"),
        (trusting(), "a..b", "cannot start for 'a..b'"),
    ],
)
async def test_an_untrusted_server_is_refused(context, name, reason):
    with pytest.RaisesGroup(pytest.RaisesExc(TlsHandshakeFailed, match=reason)):
        await tls_pair(memory_stream_pair(), context, name=name)


@pytest.mark.parametrize(
    ("answer", "reason"), [(b"INFO {}\r\n", "answered in plaintext"), (b"", "hung up")]
)
async def test_a_server_without_tls_is_refused(answer, reason):
    ours, theirs = memory_stream_pair()
    await theirs.send_all(answer)
    await theirs.send_eof()
    transport = Transport(StreamCarrier(ours))
    with pytest.raises(TlsHandshakeFailed, match=reason):
        await transport.start_tls(trusting(), "broker.test")
    assert not transport.secure


async def test_a_stream_that_breaks_fails_the_handshake():
    ours, theirs = lockstep_stream_pair()
    await theirs.aclose()
    with pytest.raises(TlsHandshakeFailed):
        await Transport(StreamCarrier(ours)).start_tls(trusting(), "broker.test")


@pytest.fixture
def files(tmp_path):
    contents = {
        "ca_file": CA.cert_pem.bytes(),
        "cert_file": CLIENT.cert_chain_pems[0].bytes(),
        "key_file": CLIENT.private_key_pem.bytes(),
    }
    for option, data in contents.items():
        (tmp_path / option).write_bytes(data)
    return {option: tmp_path / option for option in contents}


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda pem: pem.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(lambda pem: b"\xef\xbb\xbf" + pem, id="bom"),
        pytest.param(lambda pem: pem.rstrip(), id="no final newline"),
        pytest.param(lambda pem: "# Café\n\n".encode() + pem + b"\n\n", id="comment"),
    ],
)
async def test_pem_files_work_as_people_save_them(files, save):
    for path in files.values():
        path.write_bytes(save(path.read_bytes()))
    server = server_context(wants_certificate=True)
    _, peer = await tls_pair(memory_stream_pair(), tls_context(Tls(**files)), server=server)
    assert peer.getpeercert()["subjectAltName"] == (("email", "me@example.com"),)


def test_ca_file_replaces_the_systems_roots(files, tmp_path, monkeypatch):
    trustme.CA(organization_name="system").cert_pem.write_to_path(tmp_path / "system")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system"))
    assert "'system'" in str(tls_context(Tls()).get_ca_certs())
    assert tls_context(Tls(**files)).get_ca_certs() == trusting().get_ca_certs()


@pytest.mark.parametrize("option", ["ca_file", "cert_file", "key_file"])
def test_a_bad_file_is_named_with_its_cause(files, option):
    pem = files[option].read_text()
    files[option].write_text(pem, encoding="utf-16")
    with pytest.raises(ValueError, match=f"{option} '.*PEM form, saved as ASCII or UTF-8"):
        tls_context(Tls(**files))
    files[option].unlink()
    with pytest.raises(ValueError, match=f"^{option} '.*No such file"):
        tls_context(Tls(**files))
    with pytest.raises(ValueError, match=f"^{option} '' cannot be read"):
        tls_context(Tls(**{**files, option: ""}))
    with pytest.raises(
        ValueError, match=f"^{option} must be the path of a file, not its contents$"
    ):
        tls_context(Tls(**{**files, option: pem}))


def test_someone_elses_key_is_named(files):
    SERVER.private_key_pem.write_to_path(files["key_file"])
    with pytest.raises(ValueError, match="does not belong to the certificate"):
        tls_context(Tls(**files))


def test_an_encrypted_key_never_prompts(files):
    key = serialization.load_pem_private_key(files["key_file"].read_bytes(), None)
    files["key_file"].write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"phrase"),
        )
    )
    with pytest.raises(ValueError, match="encrypted key"):
        tls_context(Tls(**files))


def test_a_context_that_has_stopped_verifying_is_refused():
    tls = Tls(context=trusting())
    assert tls_context(tls) is tls.context
    tls.context.check_hostname = False
    with pytest.raises(ValueError, match="must verify"):
        tls_context(tls)


@pytest.mark.parametrize("through", [SocketCarrier, StreamCarrier])
async def test_parts_arrive_whole_and_in_order_however_little_the_socket_takes(through):
    sizes = [0, 5, 300_000, 0, *[3000] * 1500, 0]  # More parts than one system call takes.
    parts = [bytes([number % 251]) * size for number, size in enumerate(sizes)]
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        near, far = (
            await trio.testing.open_stream_to_socket_listener(listener),
            await listener.accept(),
        )
    transport = Transport(through(near))

    async def send():
        await transport.send_parts(parts)
        await transport.aclose()

    async with far, trio.open_nursery() as nursery:
        nursery.start_soon(send)
        assert b"".join([chunk async for chunk in far]) == b"".join(parts)
