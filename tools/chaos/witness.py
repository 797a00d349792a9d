"""A bare socket to the broker, round the proxy, which shares no code with the client.

It books every stamp that the broker delivers. It also publishes numbered ticks, by which the
client's subscriptions can tell what they have missed.
"""

import itertools
from contextlib import asynccontextmanager

import trio
from trio_util import AsyncValue

from tools.chaos.ledger import STAMP, stamp

_ITSELF = 0
_LONGEST_STAMP = 24
_TICK_SECONDS = 0.005


class Witness:
    def __init__(self, broker, book, queue=None):
        """``book`` is given the sender and the number of each stamp.

        With a ``queue``, it reads that in place of the broker's usual one, and does not tick.
        """
        self._watched = queue or broker.watched
        self._ticks_too = queue is None
        self._broker = broker
        self._book = book
        self._ticks = itertools.count(1)
        self._markers = itertools.count(1)
        self._marker_seen = AsyncValue(0)
        self._writing = trio.Lock()

    @asynccontextmanager
    async def watching(self):
        """Connect for the length of the block, at whose end it has seen all there is to see."""
        self._stream = await trio.open_tcp_stream("127.0.0.1", self._broker.port)
        async with self._stream, trio.open_nursery() as nursery:
            nursery.start_soon(self._read)
            await self._write(self._broker.greeting(self._watched))
            await self._catch_up()
            if self._ticks_too:
                nursery.start_soon(self._tick)
            yield
            await self._catch_up()
            nursery.cancel_scope.cancel()

    async def _catch_up(self):
        marker = next(self._markers)
        await self._write(self._broker.frame(self._watched, stamp(_ITSELF, marker)))
        await self._marker_seen.wait_value(marker)

    async def _write(self, data):
        async with self._writing:
            await self._stream.send_all(data)

    async def _tick(self):
        while True:
            await self._write(self._broker.frame(self._broker.ticks, b"%d" % next(self._ticks)))
            await trio.sleep(_TICK_SECONDS)

    async def _read(self):
        rest = b""
        while data := await self._stream.receive_some(2**18):
            data = rest + data
            for sender, number in STAMP.findall(data):
                if int(sender) == _ITSELF:
                    self._marker_seen.value = int(number)
                else:
                    self._book(int(sender), int(number))
            rest = data[-_LONGEST_STAMP:].rpartition(b">")[2]
        raise RuntimeError("the broker hung up on the witness")
