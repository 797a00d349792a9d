"""A broker with no task and no socket, which does exactly what a test tells it to."""

import math

import trio
from trio.testing import MemoryReceiveStream

from moonlink import stomp
from moonlink.stomp import wire


class Line(trio.abc.Stream):
    """One connection, seen from the broker's end."""

    def __init__(self, script):
        self.frames = []
        self.data = b""
        self.beats = []
        """When each lone heart-beat came."""
        self.room = math.inf
        self.closed = False
        self.after_write = lambda: None
        self._script = script
        self._decoder = wire.Decoder()
        self._to_client = MemoryReceiveStream()
        self._writer = trio.lowlevel.ParkingLot()

    def allow(self, room=math.inf):
        """Take this many more bytes, and then block the client's writes."""
        self.room = room
        self._writer.unpark_all()

    def say(self, command, headers=(), body=b""):
        self.say_raw(wire.encode(command, headers, body))

    def say_raw(self, data):
        self._to_client.put_data(data)

    def deliver(self, subscription, *bodies, **headers):
        for body in bodies:
            name = body.decode()
            own = {"subscription": subscription.id, "message-id": f"m{name}", "ack": name}
            self.say("MESSAGE", own | headers, body)

    def confirm(self, frame):
        self.say("RECEIPT", {"receipt-id": frame.headers["receipt"]})

    def refuse(self, frame, reason="no"):
        self.say("ERROR", {"receipt-id": frame.headers["receipt"], "message": reason})

    def hang_up(self):
        self._to_client.put_eof()

    def of(self, command):
        return [frame for frame in self.frames if frame.command == command]

    @property
    def bodies(self):
        return [frame.body for frame in self.of("SEND")]

    async def send_all(self, data):
        await trio.lowlevel.checkpoint_if_cancelled()
        if data == b"\n":
            self.beats.append(trio.current_time())
        while data:
            while not self.room:
                await self._writer.park()
            taken = min(len(data), self.room)
            self.room -= taken
            self.data += data[:taken]
            for frame in self._decoder.feed(data[:taken]):
                self.frames.append(frame)
                self._script.react(self, frame)
            data = data[taken:]
        self.after_write()
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def wait_send_all_might_not_block(self):
        raise NotImplementedError

    async def receive_some(self, max_bytes=None):
        return await self._to_client.receive_some(max_bytes)

    async def aclose(self):
        self.closed = True
        await self._to_client.aclose()


class Script:
    """Answers CONNECT, and every receipt but those of the commands in `ignored`."""

    def __init__(self):
        self.lines = []
        self.connected = {"version": "1.2"}
        self.ignored = set()
        self.reactions = {}

    @property
    def line(self):
        return self.lines[-1]

    def connect(self, servers="broker", *, server=None, **options):
        """Connect, by default with no heart-beats. Those that are offered are agreed to."""
        if server is not None:
            self.connected["server"] = server
        return stomp.connect(servers, **{"heartbeat": None, "dial": self.dial, **options})

    async def dial(self, host, port):
        await trio.lowlevel.checkpoint()
        self.lines.append(Line(self))
        return self.line

    def react(self, line, frame):
        if frame.command in self.reactions:
            self.reactions[frame.command](frame)
        elif frame.command == "CONNECT":
            mirrored = ",".join(reversed(frame.headers["heart-beat"].split(",")))
            line.say("CONNECTED", {"heart-beat": mirrored} | self.connected)
        elif "receipt" in frame.headers and frame.command not in self.ignored:
            line.confirm(frame)


def nothing_is_scheduled():
    return trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf
