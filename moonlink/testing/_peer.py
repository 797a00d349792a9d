"""The base of the in-process brokers.

A broker subclasses `Peer`, sets ``_scheme``, writes ``_serve``, and is opened with::

    async with running(SomePeer(buffer_size=buffer_size)) as peer:
        yield peer
"""

import errno
import math
from abc import abstractmethod
from contextlib import suppress
from typing import ClassVar

import trio

from moonlink._common.options import require_count
from moonlink.testing._endpoint import Endpoint, Line
from moonlink.testing._memory import memory_connection

DEFAULT_BUFFER_SIZE = 64 * 1024


class Connection:
    """One client, as a broker sees it. Sending never waits, so no client holds up another."""

    def __init__(self, line: Line) -> None:
        self.is_eager = False
        """Whether to skip the writer where that can be done. Hours of heartbeats are cheaper so."""
        self.max_backlog = math.inf
        """How many bytes may wait for the client before it is dropped."""
        self._line = line
        self._backlog = bytearray()
        self._finished = False
        self._wake_writer = trio.lowlevel.ParkingLot()

    async def receive(self) -> bytes:
        """The next bytes from the client, or none once it has gone. Cancelling may lose some."""
        try:
            return await self._line.receive_some()
        except trio.BrokenResourceError:
            return b""

    def send(self, data: bytes) -> None:
        """Queue bytes for the client, and drop a client that has fallen too far behind."""
        if len(self._backlog) > self.max_backlog:
            self._line.cut()
        elif not self._finished:
            if self.is_eager and self._wake_writer and self._line.send_nowait(data):
                return
            self._backlog += data
            self._wake_writer.unpark()

    def finish(self) -> None:
        self._finished = True
        self._wake_writer.unpark()

    async def write(self) -> None:
        # After a failed write, what the client sent before it left is still read.
        with suppress(trio.BrokenResourceError):
            while self._backlog or not self._finished:
                if self._backlog:
                    data, self._backlog = self._backlog, bytearray()
                    await self._line.send_all(data)
                else:
                    await self._wake_writer.park()
        self.finish()


class Peer(Endpoint):
    """A broker inside the test's own process, reached by `url` or by `dial`."""

    _scheme: ClassVar[str]

    def __init__(self, *, buffer_size: int = DEFAULT_BUFFER_SIZE) -> None:
        require_count("buffer_size", buffer_size)
        super().__init__()
        self._buffer_size = buffer_size

    @abstractmethod
    async def _serve(self, connection: Connection) -> None:
        """Talk to one client. On return what was sent is delivered; a cut cancels the call."""

    @property
    def url(self) -> str:
        """The peer's address, on a random loopback port that is opened when first asked for."""
        return f"{self._scheme}://{self._address()}"

    async def dial(self, host: str, port: int) -> trio.abc.Stream:
        """Connect without a socket, whatever the address: pass this as ``connect(dial=...)``.

        A cancelled call has made no connection.
        """
        await trio.lowlevel.checkpoint()
        if self._refusing or not self._open:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        theirs, ours = memory_connection(self._buffer_size)
        self._admit(ours, ours.close)
        return theirs

    async def _handle(self, line: Line) -> None:
        connection = Connection(line)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(connection.write)
            await self._serve(connection)
            connection.finish()
