"""Small things that the tests against brokers share."""

from contextlib import asynccontextmanager, suppress
from urllib.parse import unquote, urlsplit

import trio

from moonlink import MoonlinkError, stomp
from moonlink.stomp import wire
from tests.stomp.brokers import LOGIN

DIALECTS = ("activemq", "rabbitmq", "artemis")


def on(*names, real=False):
    """Run a test that takes `broker` on these only, and unless ``real`` also on their peers."""

    def narrow(test):
        test.brokers, test.needs_real_broker = names, real
        return test

    return narrow


on_real_brokers = on("activemq", "rabbitmq", real=True)
on_dialects = on(*DIALECTS)


def connect(where, **options):
    url = getattr(where, "url", where)
    return stomp.connect(url, **(options if "@" in url else LOGIN | options))


async def fill(broker, queue, count):
    """Put numbered messages on a queue, and return their bodies."""
    bodies = [b"%d" % number for number in range(count)]
    async with connect(broker, close_timeout=60) as client:
        for body in bodies:
            await client.submit(queue, body, receipt=True, timeout=60)
    return bodies


async def take(subscription, count):
    return [await subscription.receive() for _ in range(count)]


async def leftovers(broker, queue, expected=0):
    """Empty a queue, up to a sentinel that is sent after the first ``expected``, and return it.

    A broker takes a moment to put back what a consumer left, so those are waited for.
    """
    found = []
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        while b"sentinel" not in found[-1:]:
            if len(found) == expected:
                await client.send(queue, b"sentinel")
            message = await subscription.receive()
            found.append(message.data)
            await message.ack()
    return found[:-1]


async def until_deleted(rabbitmq, queue_name):
    while True:
        try:
            async with connect(rabbitmq) as client, client.subscribe(f"/amq/queue/{queue_name}"):
                pass
        except MoonlinkError as error:
            if "NOT_FOUND" in str(error):
                return


class Line:
    """A connection with no client, for frames that moonlink would not send."""

    def __init__(self, stream):
        self._stream = stream
        self._decoder = wire.Decoder()
        self._messages, self._answers = [], []

    async def send(self, *frames):
        """Write these at once. Each is a command and its headers, and perhaps a body."""
        await self._stream.send_all(b"".join(wire.encode(*frame) for frame in frames))

    async def ask(self, command, headers, body=b""):
        await self.send((command, {**headers, "receipt": "r"}, body))
        return await self.answer()

    async def do(self, command, headers, body=b""):
        answer = await self.ask(command, headers, body)
        assert answer.command == "RECEIPT", (answer.headers, answer.body)

    async def answer(self):
        """The next frame that is no MESSAGE, or None once the broker has closed."""
        return await self._next_of(self._answers)

    async def message(self):
        return await self._next_of(self._messages)

    async def _next_of(self, frames):
        while not frames:
            data = b""
            with suppress(trio.BrokenResourceError):
                data = await self._stream.receive_some()
            if not data:
                return None
            for frame in self._decoder.feed(data):
                (self._messages if frame.command == "MESSAGE" else self._answers).append(frame)
        return frames.pop(0)


@asynccontextmanager
async def open_line(broker, version="1.2"):
    url = urlsplit(broker.login_url)
    login = {"login": unquote(url.username or ""), "passcode": unquote(url.password or "")}
    async with await trio.open_tcp_stream(url.hostname, url.port or 61613) as stream:
        line = Line(stream)
        await line.send(("CONNECT", {"accept-version": version, "host": "/", **login}))
        assert (await line.answer()).command == "CONNECTED"
        yield line
