"""A base for the streams that tests put between a client and its server."""

import trio


class ForwardingStream(trio.abc.Stream):
    """Passes every call on to ``stream``. A subclass overrides those that it disturbs."""

    def __init__(self, stream):
        self.stream = stream

    async def send_all(self, data):
        await self.stream.send_all(data)

    async def wait_send_all_might_not_block(self):
        await self.stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes=None):
        return await self.stream.receive_some(max_bytes)

    async def aclose(self):
        await self.stream.aclose()
