"""Something to connect to that fails on demand: the base of the peers and the proxy."""

import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from typing import Self, TypeVar

import trio
from trio_util import AsyncValue

from moonlink.testing._memory import MemoryStream
from moonlink.testing._ports import LOOPBACK, reserved_port

_CHUNK_BYTES = 64 * 1024


class Line:
    """The accepted end of one connection. While it is paused nothing moves either way."""

    def __init__(
        self, stream: trio.abc.Stream, close: Callable[[], None], paused: AsyncValue[bool]
    ) -> None:
        self.stream = stream
        # Like a real broker, it goes on serving while a cancelled client cleans up.
        self.scope = trio.CancelScope(shield=True)
        self.reading = trio.CancelScope()
        self._close = close
        self._paused = paused

    async def wait_unpaused(self) -> None:
        while self._paused.value:
            await self._paused.wait_value(False)

    async def receive_some(self) -> bytes:
        while True:
            await self.wait_unpaused()
            # A pause cancels this read, so the bytes stay in the client's way.
            with trio.CancelScope() as self.reading:
                data = await self.stream.receive_some(_CHUNK_BYTES)
                break
        await self.wait_unpaused()
        await trio.lowlevel.checkpoint_if_cancelled()  # What was read before a cut is lost.
        return bytes(data)

    async def send_all(self, data: bytes | bytearray) -> None:
        for start in range(0, len(data), _CHUNK_BYTES):
            await self.wait_unpaused()
            await self.stream.send_all(data[start : start + _CHUNK_BYTES])

    def send_nowait(self, data: bytes) -> bool:
        """Send all of it if that takes no waiting, or else nothing."""
        stream = self.stream
        return (
            isinstance(stream, MemoryStream) and not self._paused.value and stream.send_nowait(data)
        )

    def cut(self) -> None:
        self.scope.cancel()
        self._close()


class Endpoint(ABC):
    """Accepts connections inside a `running` block, and has the four fault switches."""

    _nursery: trio.Nursery

    def __init__(self) -> None:
        self._paused = AsyncValue(False)
        self._refusing = False
        self._open = False
        self._lines: set[Line] = set()
        self._port: int | None = None
        self._listener: socket.socket | None = None
        self._reservation = ExitStack()

    @abstractmethod
    async def _handle(self, line: Line) -> None:
        """Serve one connection, which is closed afterwards."""

    def pause(self) -> None:
        """Go silent: read nothing and send nothing, on present and future connections.

        Nothing is lost. A client's writes block once the buffers on the way are full.
        """
        self._paused.value = True
        for line in self._lines:
            line.reading.cancel()

    def refuse(self) -> None:
        """Refuse new connections. Those already made are not affected."""
        self._refusing = True
        self._stop_listening()

    def resume(self) -> None:
        """End both `pause` and `refuse`."""
        self._paused.value = False
        self._refusing = False
        self._listen()

    def cut(self) -> None:
        """Drop every connection at once, with whatever it had not yet passed on."""
        self._accept_waiting()
        for line in self._lines:
            line.cut()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[Self]:
        """Serve for the length of the block. A lone exception comes out bare."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._open = True
                try:
                    yield self
                finally:
                    self._open = False
                    self.refuse()
                    self.cut()
                    self._reservation.close()
            return
        except BaseExceptionGroup as group:
            errors = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)]
            if len(errors) > 1:
                raise
            lone = (errors or group.exceptions)[0]
        context = lone.__context__
        try:
            raise lone
        finally:
            lone.__context__ = context

    def _address(self) -> str:
        """The ``host:port`` to connect to. No socket exists until this is first asked for."""
        if self._port is None:
            if not self._open:
                raise trio.ClosedResourceError("the async with block has ended")
            self._port = self._reservation.enter_context(reserved_port())
            self._listen()
        return f"{LOOPBACK}:{self._port}"

    def _listen(self) -> None:
        if self._open and not self._refusing and self._port and self._listener is None:
            self._listener = socket.create_server((LOOPBACK, self._port), backlog=1024)
            self._listener.setblocking(False)
            self._nursery.start_soon(self._accept, self._listener)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._accept_waiting()
            trio.lowlevel.notify_closing(self._listener)
            self._listener.close()
            self._listener = None

    async def _accept(self, listener: socket.socket) -> None:
        with trio.CancelScope(shield=True), suppress(trio.ClosedResourceError):
            while listener is self._listener:
                await trio.lowlevel.wait_readable(listener)
                self._accept_waiting()

    def _accept_waiting(self) -> None:
        # Synchronous, so that a switch reaches every connection that a client has already made.
        with suppress(BlockingIOError, ConnectionAbortedError):
            while self._listener is not None:
                accepted = trio.socket.from_stdlib_socket(self._listener.accept()[0])
                self._admit(trio.SocketStream(accepted), accepted.close)

    def _admit(self, stream: trio.abc.Stream, close: Callable[[], None]) -> None:
        line = Line(stream, close, self._paused)
        self._lines.add(line)
        self._nursery.start_soon(self._run_line, line)

    async def _run_line(self, line: Line) -> None:
        try:
            with line.scope:
                await self._handle(line)
                await line.wait_unpaused()  # A hang-up is news too.
        except* trio.ClosedResourceError:
            pass  # A cut closes the stream under calls that cancellation has not reached yet.
        finally:
            line.cut()
            self._lines.remove(line)


_EndpointT = TypeVar("_EndpointT", bound=Endpoint)


def running(endpoint: _EndpointT) -> AbstractAsyncContextManager[_EndpointT]:
    return endpoint._running()  # noqa: SLF001
