"""For the state machine: a trio loop that is run a step at a time, and a server with no tasks."""

import queue
import re

import trio
from trio.testing import MockClock

_OPERATION = re.compile(rb"PUB (\S+) (?:(\S+) )?\d+\r\n([^\r]*)\r\n|(?!PUB)([A-Z]+) ?(.*)\r\n")


class SteppedLoop:
    """Runs `main` under `MockClock` as trio's guest, and only while a call here waits for it."""

    def __init__(self, main):
        self._callbacks = queue.SimpleQueue()
        self._job = self._result = None
        self._leaving = False
        trio.lowlevel.start_guest_run(
            main,
            run_sync_soon_threadsafe=self._callbacks.put,
            done_callback=lambda result: setattr(self, "_result", result),
            host_uses_signal_set_wakeup_fd=True,
            clock=MockClock(autojump_threshold=0),
        )

    async def serve(self):
        """The body of `main`. It never sleeps of itself, so no time passes between jobs."""
        while not self._leaving:
            if self._job is not None:
                await self._job()
                self._job = None
            await trio.lowlevel.checkpoint()

    def run(self, function, *args):
        self._job = lambda: function(*args)
        while self._job is not None and self._result is None:
            self._callbacks.get()()
        if self._result is not None:
            self.finish()

    def finish(self):
        self._leaving = True
        while self._result is None:
            self._callbacks.get()()
        result, self._result = self._result, False
        if result:
            result.unwrap()


class Wire(trio.abc.Stream):
    """The client's end of a connection, and the server at the other.

    Once the handshake is over, a server that is not ``prompt`` reads and answers only when told.
    It denies the subject "denied", and replies to requests on "echo".
    """

    def __init__(self, number, capacity, prompt):
        self.number = number
        self.prompt = prompt
        self.offered = bytearray()
        """All that the client has tried to write."""
        self.accepted = 0
        """How much of that the connection has taken."""
        self.bodies = []
        """The publishes that the server has read."""
        self.subscriptions = {}
        self.broken = self.closed = False
        self._capacity = capacity
        self._parsed = self._pings = 0
        self._answers = bytearray()
        self._arrived = bytearray(b'INFO {"max_payload":1000,"headers":true}\r\n')
        self._changed = trio.lowlevel.ParkingLot()

    def read(self, operations=10**6):
        for _ in range(0 if self.broken else operations):
            match = _OPERATION.match(self.offered, self._parsed, self.accepted)
            if match is None:
                break
            self._parsed = match.end()
            self._obey(*(part and bytes(part) for part in match.groups()))
        self._changed.unpark_all()

    def answer(self, size=10**6):
        if not self.broken:
            self._arrived += self._answers[:size]
            del self._answers[:size]
            self._changed.unpark_all()

    def say(self, data):
        self._answers += data
        if self.prompt:
            self.answer()

    def deliver(self, subject, body):
        for sid, pattern in self.subscriptions.items():
            if subject == pattern or (pattern.endswith(b"*") and subject.startswith(pattern[:-1])):
                self.say(b"MSG %b %b %d\r\n%b\r\n" % (subject, sid, len(body), body))

    def cut(self):
        self.broken = True
        self._changed.unpark_all()

    def _obey(self, subject, reply, body, verb, arguments):
        if subject is not None:
            self.bodies.append(body)
            if subject == b"denied":
                self.say(b"-ERR 'Permissions Violation for Publish to \"denied\"'\r\n")
            elif subject == b"echo" and reply:
                self.deliver(reply, body)
        elif verb == b"PING":
            self._pings += 1
            self.say(b"PONG\r\n")
        elif verb == b"SUB" and arguments.startswith(b"denied "):
            self.say(b"-ERR 'Permissions Violation for Subscription to \"denied\"'\r\n")
        elif verb == b"SUB":
            pattern, sid = arguments.split()
            self.subscriptions[sid] = pattern
        elif verb == b"UNSUB" and b" " not in arguments:
            self.subscriptions.pop(arguments, None)

    async def send_all(self, data):
        self.offered += data
        await trio.lowlevel.checkpoint()
        while self.accepted < len(self.offered):
            if self.broken:
                raise trio.BrokenResourceError
            # The server holds the operation that it is in the middle of, whatever its length.
            room = self._parsed + self._capacity
            if not _OPERATION.match(self.offered, self._parsed, room):
                whole = _OPERATION.match(self.offered, self._parsed)
                room = whole.end() if whole else len(self.offered)
            self.accepted = min(len(self.offered), room)
            if self.prompt or self._pings < 2:
                self.read()
                self.answer()
            elif self.accepted < len(self.offered):
                await self._changed.park()

    async def wait_send_all_might_not_block(self):
        raise NotImplementedError

    async def receive_some(self, max_bytes=None):
        await trio.lowlevel.checkpoint()
        while not (self._arrived or self.broken):
            await self._changed.park()
        data = bytes(self._arrived[:max_bytes])
        del self._arrived[:max_bytes]
        return data

    async def aclose(self):
        self.closed = True
        await trio.lowlevel.checkpoint()
