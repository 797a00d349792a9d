"""A NATS client of bare bytes, so that the kit is tested apart from moonlink's own client."""

import json
from contextlib import asynccontextmanager

import trio

from tests.support import port_of

OPTIONS = {"verbose": False, "pedantic": False, "headers": True, "no_responders": True}


async def open_socket(url):
    return await trio.open_tcp_stream("127.0.0.1", port_of(url))


async def read_to_end(stream):
    data = b""
    try:
        async for chunk in stream:
            data += chunk
    except trio.BrokenResourceError:
        pass  # A reset is an end too.
    return data


class RawNats:
    def __init__(self, stream):
        self.stream = stream
        self.send = stream.send_all
        self._buffer = b""

    @classmethod
    @asynccontextmanager
    async def open(cls, url, **options):
        async with await open_socket(url) as stream:
            yield await cls.greet(stream, **options)

    @classmethod
    async def greet(cls, stream, **options):
        client = cls(stream)
        client.info = json.loads((await client.read_until(b"\r\n")).removeprefix(b"INFO"))
        connect = json.dumps({"protocol": 1} | OPTIONS | options).encode()
        await client.exchange(b"CONNECT %b\r\n" % connect)
        await client.exchange(b"")  # A second INFO may follow the first PONG.
        return client

    async def read_until(self, marker):
        while marker not in self._buffer:
            chunk = await self.stream.receive_some()
            if not chunk:
                raise EOFError(self._buffer)
            self._buffer += chunk
        before, _, self._buffer = self._buffer.partition(marker)
        return before.replace(b"PING\r\n", b"") + marker

    async def exchange(self, data):
        """Send, and return all that the server says before it answers a PING."""
        await self.send(data + b"PING\r\n")
        return (await self.read_until(b"PONG\r\n")).removesuffix(b"PONG\r\n")
