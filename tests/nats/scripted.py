"""A fake NATS server that the test drives line by line, in memory and under `MockClock`.

    async with scripted() as (nc, server):
        flush = server.spawn(nc.flush)
        await server.expect("PING")
        await server.pong()
        await flush.result()

The server reads only when the test says so. Until then the client can write ``buffer_size`` bytes
and then blocks, as on a socket. It shares no parsing with the client.
"""

import errno
import json
import re
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import nats
from moonlink.testing._memory import memory_connection

PATIENCE = 600
"""How long a read waits before it fails the test, on the test's clock."""


@dataclass
class Op:
    """One operation from the client: its control line, and a publish's header block and body."""

    line: str
    block: bytes = b""
    body: bytes = b""

    @property
    def verb(self):
        return self.line.split(" ")[0]

    @property
    def args(self):
        return self.line.split(" ")[1:]


class Call:
    """An async call in a task and cancel scope of its own. What it raises is kept for `result`."""

    def __init__(self, nursery, function):
        self.scope = trio.CancelScope()
        self.error = self._value = None
        self._finished = trio.Event()
        nursery.start_soon(self._run, function)

    async def _run(self, function):
        with self.scope:
            try:
                self._value = await function()
            except Exception as error:
                self.error = error
        self._finished.set()

    @property
    def done(self):
        return self._finished.is_set()

    @property
    def cancelled(self):
        return self.scope.cancelled_caught

    def cancel(self):
        self.scope.cancel()

    async def result(self):
        with trio.fail_after(PATIENCE):
            await self._finished.wait()
        if self.error is not None:
            raise self.error
        return self._value


def msg(subject, sid, body=b"", *, reply=None, block=None):
    """The bytes of a MSG, or of an HMSG if there is a raw header ``block``."""
    route = " ".join(str(part) for part in (subject, sid, reply) if part is not None).encode()
    if block is None:
        return b"MSG %b %d\r\n%b\r\n" % (route, len(body), body)
    return b"HMSG %b %d %d\r\n%b%b\r\n" % (route, len(block), len(block) + len(body), block, body)


class Server:
    """The server's end of one connection."""

    def __init__(self, listener, stream):
        self.listener = listener
        self.spawn = listener.spawn
        self.stream = stream
        self.seen = []
        """Every operation read since the handshake."""
        self.connect = None
        """The fields of the client's CONNECT."""
        self.unanswered = 0
        """PINGs read and not yet answered with `pong`."""
        self._input = bytearray()
        self._serving = None

    async def send(self, *items):
        """Send, in one piece, bytes as they are and each str as a line."""
        await self.stream.send_all(
            b"".join(item.encode() + b"\r\n" if isinstance(item, str) else item for item in items)
        )

    def send_nowait(self, data):
        """Put bytes within the client's reach, without letting any task run."""
        pipe = self.stream._outgoing
        assert len(pipe.data) + len(data) <= pipe.capacity
        pipe.data += data
        pipe.changed.unpark_all()

    async def info(self, **fields):
        await self.send(f"INFO {json.dumps(fields)} ")

    async def pong(self):
        self.unanswered -= 1
        await self.send("PONG")

    async def read(self):
        """The client's next operation, or None once it has hung up."""
        with trio.fail_after(PATIENCE):
            return await self._read()

    async def expect(self, *patterns):
        """Read one operation for each regular expression, and return the last."""
        for pattern in patterns:
            op = await self.read()
            assert op is not None, f"expected {pattern!r}, and the client hung up"
            assert re.fullmatch(pattern, op.line), f"expected {pattern!r}, got {op.line!r}"
        return op

    async def read_available(self):
        """Read until the client has nothing more to write. No time passes."""
        start = len(self.seen)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read_to_end)
            await wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        return self.seen[start:]

    async def lines(self):
        """The control lines of `read_available`."""
        return [op.line for op in await self.read_available()]

    async def handshake(self, **info):
        await self.info(**{"server_id": "SCRIPTED", "headers": True, "max_payload": 2**20, **info})
        self.connect = json.loads((await self.expect("CONNECT .*")).line.partition(" ")[2])
        for _ in range(2):
            await self.expect("PING")
            await self.pong()
        self.seen.clear()

    @asynccontextmanager
    async def entering(self, subscription):
        """Enter ``nc.subscribe(...)``, playing the server's part. Gives it and its sid."""

        async def accept():
            sid = (await self.expect("SUB .*")).args[-1]
            while (await self.expect(f"PING|UNSUB {sid} [0-9]+")).verb != "PING":
                pass
            await self.pong()
            return sid

        accepting = self.spawn(accept)
        async with subscription:
            yield subscription, await accepting.result()

    async def block_writer(self, nc):
        """Publish more than the buffer holds, so that all else queues. Gives that ticket."""
        ticket = nc.publish_nowait("plug", bytes(self.listener.buffer_size + 1))
        await wait_all_tasks_blocked()
        return ticket

    def serve(self):
        """From now on read everything into `seen`, and answer every PING, also those owed.

        Like a real server, it goes on while a cancelled client takes its leave.
        """
        if self._serving is None:
            self._serving = self.spawn(self._serve)
            self._serving.scope.shield = True
            self.listener.shielded.append(self._serving)

    def cut(self):
        """Hang up. The client can still read what was sent."""
        self.stream.close()

    async def _serve(self):
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while True:
                while self.unanswered > 0:
                    await self.pong()
                if await self._read() is None:
                    return

    async def _read_to_end(self):
        while await self._read() is not None:
            pass

    async def _read(self):
        while (op := self._parse()) is None:
            data = await self.stream.receive_some()
            if not data:
                return None
            self._input += data
        self.seen.append(op)
        self.unanswered += op.line == "PING"
        return op

    def _parse(self):
        if (end := self._input.find(b"\r\n")) < 0:
            return None
        op = Op(self._input[:end].decode("utf-8", "surrogateescape"))
        if op.verb in ("PUB", "HPUB"):
            start = end + 2
            end = start + int(op.args[-1])
            if len(self._input) < end + 2:
                return None
            assert self._input[end : end + 2] == b"\r\n", f"torn frame: {op.line!r}"
            split = start + (int(op.args[-2]) if op.verb == "HPUB" else 0)
            op.block, op.body = bytes(self._input[start:split]), bytes(self._input[split:end])
        del self._input[: end + 2]
        return op


class Listener:
    """What a client dials, with ``dial=listener.dial``. Each dial makes a `Server` to `accept`."""

    def __init__(self, nursery, buffer_size):
        self.dialled = []
        """The host and port of every dial."""
        self.refusing = False
        self.latest = None
        """The server that was accepted last."""
        self.shielded = []
        self._nursery = nursery
        self.buffer_size = buffer_size
        self._arrive, self._arrivals = trio.open_memory_channel(1000)

    def spawn(self, function, /, *args, **kwargs):
        """Start an async call in the background. It is cancelled when `listening` ends."""
        return Call(self._nursery, partial(function, *args, **kwargs))

    async def dial(self, host, port):
        self.dialled.append((host, port))
        await trio.lowlevel.checkpoint()
        if self.refusing:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        near, far = memory_connection(self.buffer_size)
        self._arrive.send_nowait(Server(self, far))
        return near

    async def accept(self):
        """The next connection, on which nothing has been said yet."""
        with trio.fail_after(PATIENCE):
            self.latest = await self._arrivals.receive()
        return self.latest

    async def greet(self, **info):
        """The next connection, after the handshake."""
        server = await self.accept()
        await server.handshake(**info)
        return server


@asynccontextmanager
async def listening(*, buffer_size=2**16):
    """Give a `Listener`. The block's exception comes out bare."""
    failure = None
    async with trio.open_nursery() as nursery:
        listener = Listener(nursery, buffer_size)
        try:
            yield listener
        except BaseException as error:
            failure = error
        for call in listener.shielded:
            call.cancel()
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


@asynccontextmanager
async def scripted(
    servers="nats://scripted", *, info=(), buffer_size=2**16, polite=True, **options
):
    """Give a connected client and its `Server`. The options go to `nats.connect`.

    Unless they say otherwise the client does not reconnect, and sends no keep-alive. If ``polite``,
    the latest server answers the client's goodbye.
    """
    options = {"reconnect": None, "ping_interval": 1e6, **options}
    async with listening(buffer_size=buffer_size) as listener:
        greeting = listener.spawn(listener.greet, **dict(info))
        async with nats.connect(servers, dial=listener.dial, **options) as nc:
            try:
                yield nc, await greeting.result()
            finally:
                if polite:
                    listener.latest.serve()
