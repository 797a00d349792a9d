import os
import struct
import sys

import pytest
import trio
import wsproto
from trio.testing import memory_stream_pair
from wsproto.events import AcceptConnection, BytesMessage, Pong

from moonlink._common.errors import ConnectFailed, ProtocolError
from moonlink._net.addresses import Address
from moonlink._net.transport import StreamCarrier, Transport, require_websocket

from .test_transport import receive_exactly, tls_pair

ADDRESS = Address("::1", 8080, websocket=True, path="/ws?token=hunter2")
CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10


def frame(opcode, payload=b"", *, fin=True):
    return bytes([fin << 7 | opcode, len(payload)]) + payload


class Server:
    def __init__(self, stream):
        self.stream = stream
        self.connection = wsproto.WSConnection(wsproto.ConnectionType.SERVER)

    async def events(self):
        self.connection.receive_data(await self.stream.receive_some())
        return list(self.connection.events())

    async def accept(self, first_frames):
        (self.request,) = await self.events()
        answer = self.connection.send(AcceptConnection(subprotocol="v12.stomp"))
        await self.stream.send_all(answer + first_frames)


async def websocket_pair(first_frames=b"", *, tls=False):
    ours, theirs = memory_stream_pair()
    transport, stream = (
        await tls_pair((ours, theirs)) if tls else (Transport(StreamCarrier(ours)), theirs)
    )
    server = Server(stream)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(server.accept, first_frames)
        await transport.start_websocket(ADDRESS, ["v12.stomp"])
    return transport, server


async def test_the_request_names_host_path_and_subprotocol():
    _, server = await websocket_pair()
    assert server.request.host == "[::1]:8080"
    assert server.request.target == "/ws?token=hunter2"
    assert server.request.subprotocols == ["v12.stomp"]


@pytest.mark.parametrize("tls", [False, True])
async def test_a_send_is_one_binary_message(tls):
    transport, server = await websocket_pair(tls=tls)
    data = os.urandom(2**19)
    await transport.send_all(data)
    events = []
    while not (events and events[-1].message_finished):
        events += await server.events()
    assert all(isinstance(event, BytesMessage) for event in events)
    assert b"".join(event.data for event in events) == data


@pytest.mark.parametrize("tls", [False, True])
async def test_frames_that_come_with_the_handshake_are_kept(tls):
    transport, _ = await websocket_pair(frame(BINARY, b"INFO"), tls=tls)
    assert await receive_exactly(transport, 4, max_bytes=3) == b"INFO"


async def test_any_frames_make_one_stream_however_often_receives_are_cancelled(autojump_clock):
    transport, server = await websocket_pair()
    frames = [
        frame(TEXT, "é".encode()),
        frame(TEXT, b"\xff\x00\xc3", fin=False),
        frame(PING, b"in between"),
        frame(CONTINUATION, b"\xfe"),
        frame(PONG, b"unasked"),
        frame(BINARY),
        frame(BINARY, b"end"),
    ]
    received = b""
    for byte in b"".join(frames):
        await server.stream.send_all(bytes([byte]))
        for patience in (0, 1):
            with trio.move_on_after(patience):
                received += await transport.receive_some(100)
    assert received == "é".encode() + b"\xff\x00\xc3\xfeend"


@pytest.mark.parametrize("data", [b"", b"data"])
async def test_only_the_latest_ping_is_answered_and_only_by_the_sender(data, autojump_clock):
    transport, server = await websocket_pair()
    owed = trio.Event()
    transport.on_reply_owed = owed.set
    pings = b"".join(frame(PING, b"%d" % number) for number in range(1000))
    await server.stream.send_all(pings + frame(BINARY, b"x"))
    assert await transport.receive_some(100) == b"x"
    assert owed.is_set()
    with pytest.raises(trio.TooSlowError), trio.fail_after(1):
        await server.events()

    await transport.send_all(data)
    await transport.send_all(b"")
    assert await server.events() == [Pong(b"999"), *([BytesMessage(data)] if data else [])]


async def test_a_huge_frame_is_passed_on_as_it_arrives():
    transport, server = await websocket_pair(struct.pack("!BBQ", 0x80 | BINARY, 127, 2**62))
    for piece in (b"first", b"second"):
        await server.stream.send_all(piece)
        assert await transport.receive_some(100) == piece


@pytest.mark.parametrize("payload", [b"", struct.pack("!H", 1000)])
async def test_a_normal_close_is_the_end(payload):
    transport, _ = await websocket_pair(frame(BINARY, b"last") + frame(CLOSE, payload))
    assert [await transport.receive_some(100) for _ in range(3)] == [b"last", b"", b""]


@pytest.mark.parametrize(
    ("ending", "error", "reason"),
    [
        (frame(CLOSE, b"\x03\xf0Go away"), trio.BrokenResourceError, "1008 'Go away'"),
        (frame(3), ProtocolError, "Invalid opcode"),
        (frame(PING, fin=False), ProtocolError, "fragment control frame"),
    ],
)
async def test_a_failure_comes_after_the_data_before_it_and_stays(ending, error, reason):
    transport, _ = await websocket_pair(frame(BINARY, b"last") + ending + frame(BINARY, b"late"))
    assert await transport.receive_some(100) == b"last"
    for _ in range(2):
        with pytest.raises(error, match=reason):
            await transport.receive_some(100)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (b"HTTP/1.1 404 Not Found\r\nContent-Length: 3\r\n\r\nno!", "at /ws: HTTP 404$"),
        (b"HTTP/1.1 101 \r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n", "Bad accept"),
        (b"HTTP/1.1 nonsense\r\n\r\n", "broken"),
        (b"HTTP/1.1 101 " + b"x" * 2**17, "headers pass 65536 bytes"),
        (b"INFO {}\r\n", "is this its WebSocket port"),
        (b"HTTP/1.1", "hung up"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_failed_upgrade_names_the_cause(answer, reason):
    ours, theirs = memory_stream_pair()
    await theirs.send_all(answer)
    await theirs.send_eof()
    with pytest.raises(ConnectFailed, match=reason):
        await Transport(StreamCarrier(ours)).start_websocket(ADDRESS)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "wsproto", None)
    with pytest.raises(ImportError, match="pip install wsproto"):
        require_websocket()
