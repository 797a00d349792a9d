"""A TCP relay that fails on demand."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import trio

from moonlink.testing._endpoint import Endpoint, Line, running


class FaultProxy(Endpoint):
    """A running `fault_proxy`."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._target = urlsplit(url if "://" in url else f"//{url}")
        if not self._target.hostname or not self._target.port:
            raise ValueError("fault_proxy needs one address with a host and a port")
        self._upstream = (self._target.hostname, self._target.port)

    @property
    def url(self) -> str:
        """The target's URL, with the proxy's loopback host and port in place of its own."""
        user, at, _ = self._target.netloc.rpartition("@")
        return self._target._replace(netloc=user + at + self._address()).geturl().lstrip("/")

    async def _handle(self, line: Line) -> None:
        await line.wait_unpaused()
        try:
            upstream = await trio.open_tcp_stream(*self._upstream)
        except OSError:
            return  # The client learns it as from any proxy: by being hung up on.
        with upstream.socket:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_relay, line, line, upstream, nursery.cancel_scope)
                nursery.start_soon(_relay, line, upstream, line, nursery.cancel_scope)


async def _relay(
    line: Line,
    source: Line | trio.SocketStream,
    sink: Line | trio.SocketStream,
    both_directions: trio.CancelScope,
) -> None:
    # A failed write ends this direction alone, so the sink's last words still get through.
    with suppress(trio.BrokenResourceError):
        while True:
            try:
                data = await source.receive_some()
            except trio.BrokenResourceError:
                both_directions.cancel()
                return
            if not data:
                break
            await sink.send_all(bytes(data))
        await line.wait_unpaused()
        stream = sink.stream if isinstance(sink, Line) else sink
        assert isinstance(stream, trio.SocketStream)
        await stream.send_eof()


@asynccontextmanager
async def fault_proxy(url: str) -> AsyncIterator[FaultProxy]:
    """Relay a loopback port to the broker at ``url``, with switches to break the way there.

    Bytes pass unread, so TLS and WebSocket work through it. Leaving the block, also by
    cancellation, closes the port and every connection.
    """
    async with running(FaultProxy(url)) as proxy:
        yield proxy
