"""A connection without a socket.

trio's own memory streams buffer either without limit or not at all. A socket takes a little and
then blocks, and that is what a test of backpressure needs.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import trio


class _Pipe:
    """One direction of a connection."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.data = bytearray()
        self.open = True
        self.changed = trio.lowlevel.ParkingLot()

    def close(self) -> None:
        self.open = False
        self.changed.unpark_all()


class MemoryStream(trio.abc.Stream):
    """One end of a connection. As on a socket, a cancelled send may have sent a part."""

    def __init__(self, incoming: _Pipe, outgoing: _Pipe) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._closed = False
        self._busy: set[str] = set()

    @contextmanager
    def _alone(self, activity: str) -> Iterator[None]:
        if activity in self._busy:
            raise trio.BusyResourceError(f"another task is {activity} on this stream")
        self._busy.add(activity)
        try:
            yield
        finally:
            self._busy.remove(activity)

    def _require_open(self) -> None:
        if self._closed:
            raise trio.ClosedResourceError("this stream is closed")

    async def _room(self) -> int:
        pipe = self._outgoing
        while pipe.open and len(pipe.data) == pipe.capacity:
            await pipe.changed.park()
        self._require_open()
        if not pipe.open:
            raise trio.BrokenResourceError("the other end closed the connection")
        return pipe.capacity - len(pipe.data)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with self._alone("sending"):
            await trio.lowlevel.checkpoint_if_cancelled()
            self._require_open()
            sent = 0
            while sent < len(data):
                room = await self._room()
                self._outgoing.data += data[sent : sent + room]
                self._outgoing.changed.unpark_all()
                sent += room
            await trio.lowlevel.cancel_shielded_checkpoint()

    def send_nowait(self, data: bytes) -> bool:
        """Send all of it if there is room, or else nothing."""
        pipe = self._outgoing
        if fits := pipe.open and len(pipe.data) + len(data) <= pipe.capacity:
            pipe.data += data
            pipe.changed.unpark_all()
        return fits

    async def wait_send_all_might_not_block(self) -> None:
        with self._alone("sending"):
            await trio.lowlevel.checkpoint()
            await self._room()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be at least 1")
        pipe = self._incoming
        with self._alone("receiving"):
            await trio.lowlevel.checkpoint_if_cancelled()
            is_ready = bool(pipe.data) or not pipe.open
            while pipe.open and not pipe.data:
                await pipe.changed.park()
            self._require_open()
            data = bytes(pipe.data[:max_bytes])
            del pipe.data[:max_bytes]
            pipe.changed.unpark_all()
            if is_ready:  # Otherwise it has yielded already.
                await trio.lowlevel.cancel_shielded_checkpoint()
            return data

    def close(self) -> None:
        """Hang up. The other end can still read what was sent."""
        self._closed = True
        self._incoming.close()
        self._outgoing.close()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()


def memory_connection(buffer_size: int) -> tuple[MemoryStream, MemoryStream]:
    """Both ends of a connection that holds ``buffer_size`` unread bytes in each direction."""
    there, back = _Pipe(buffer_size), _Pipe(buffer_size)
    return MemoryStream(back, there), MemoryStream(there, back)
