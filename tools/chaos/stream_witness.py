"""JetStream on a bare socket, round the proxies. It shares no code with the client."""

import base64
import itertools
import json
import secrets
from contextlib import asynccontextmanager, suppress

import trio

from tools.chaos.ledger import STAMP

_WORKERS_STREAM = "MOONLINK_JOBS"
_BATCH = 20_000
_MOST_SILENCES = 20


class NoAnswer(Exception):
    pass


@asynccontextmanager
async def open_witness(port):
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        witness = StreamWitness(stream)
        await stream.send_all(b'CONNECT {"verbose":false}\r\nSUB %b.* 1\r\n' % witness.inbox)
        yield witness


class StreamWitness:
    def __init__(self, stream):
        self.inbox = b"witness." + secrets.token_hex(8).encode()
        self._stream = stream
        self._unread = b""
        self._numbers = itertools.count()

    async def ask(self, path, seconds=1, **fields):
        with trio.move_on_after(seconds):
            inbox = await self._send(path, fields)
            while True:
                for subject, _, body in await self._receive():
                    if subject == inbox:
                        if "error" in (answer := json.loads(body)):
                            raise NoAnswer(f"{path}: {answer['error']}")
                        return answer
        raise NoAnswer(path)

    async def insist(self, path, **fields):
        for _ in range(30):
            with suppress(NoAnswer):
                return await self.ask(path, 2, **fields)
            await trio.sleep(0.2)
        return await self.ask(path, 2, **fields)

    async def is_whole(self, path):
        """Whether a stream or a consumer has a leader, and replicas that keep up."""
        try:
            group = (await self.ask(path, 0.3)).get("cluster", {"leader": "alone"})
        except NoAnswer:
            return False
        return "leader" in group and all(peer["current"] for peer in group.get("replicas", ()))

    async def consumers(self, stream):
        """The first 1,024 names, which is enough to tell whether any are left."""
        return set((await self.insist(f"CONSUMER.NAMES.{stream}"))["consumers"] or ())

    async def has_no_jobs(self, stream, consumer):
        """Whether none is left on a consumer, and none of its jobs waits in the workers' stream."""
        state = await self.insist(f"CONSUMER.INFO.{stream}.{consumer}")
        if state["num_pending"] or state["num_ack_pending"]:
            return False
        if not await self._has_workers_stream():
            return True
        waiting = f"$MOONLINK._.wait.{stream}.{consumer}.*"
        info = await self.insist(f"STREAM.INFO.{_WORKERS_STREAM}", subjects_filter=waiting)
        if not info["state"].get("subjects"):
            return True
        # A copy whose job is finished stays behind if its worker dies before it has deleted it.
        for other in await self.consumers(_WORKERS_STREAM):
            if other.startswith(f"{stream}-{consumer}-"):
                state = await self.insist(f"CONSUMER.INFO.{_WORKERS_STREAM}.{other}")
                return not (state["num_pending"] or state["num_ack_pending"])
        return False

    async def read_dead_letters(self, stream, consumer, book):
        """Call ``book(job)`` for each of a consumer's dead letters.

        It asks the leader, as a worker does. `read` would want a replica to deliver as many
        messages as the leader counts, including the records that workers delete.
        """
        if not await self._has_workers_stream():
            return
        dead = f"$MOONLINK._.dead.{stream}.{consumer}.*"
        info = await self.insist(f"STREAM.INFO.{_WORKERS_STREAM}", subjects_filter=dead)
        for subject, copies in info["state"].get("subjects", {}).items():
            found = await self.insist(f"STREAM.MSG.GET.{_WORKERS_STREAM}", last_by_subj=subject)
            for _ in range(copies):
                book(int(STAMP.match(base64.b64decode(found["message"]["data"]))[2]))

    async def _has_workers_stream(self):
        return _WORKERS_STREAM in (await self.insist("STREAM.NAMES"))["streams"]

    async def read(self, stream, book):
        """Call ``book(sequence, subject, body)`` for all that a stream holds, in order.

        Any replica may deliver, and one that has been down may hold more than the leader counts.
        """
        left = (await self.insist(f"STREAM.INFO.{stream}"))["state"]["messages"]
        own = f"witness-{secrets.token_hex(4)}"
        name = f"{stream}.{own}"
        config = {"name": own, "ack_policy": "none", "num_replicas": 1, "mem_storage": True}
        config["inactive_threshold"] = 600 * 10**9
        await self.insist(f"CONSUMER.CREATE.{name}", stream_name=stream, config=config)
        owed = silences = 0
        while left > 0:
            if owed <= 0:
                owed = min(left, _BATCH)
                await self._send(f"CONSUMER.MSG.NEXT.{name}", {"batch": owed})
            with trio.move_on_after(1) as waiting:
                for subject, reply, body in await self._receive():
                    if reply:
                        _, sequence, _, _, pending = reply.rsplit(b".", 4)
                        owed, left, silences = owed - 1, max(left - 1, int(pending)), 0
                        book(int(sequence), subject, body)
            if waiting.cancelled_caught:  # A pull is lost if it overtakes the news of its consumer.
                owed, silences = 0, silences + 1
                if silences == _MOST_SILENCES:
                    state = await self.insist(f"CONSUMER.INFO.{name}")
                    raise NoAnswer(f"{stream} lacks {left} of the messages that it counts: {state}")
        await self.insist(f"CONSUMER.DELETE.{name}")

    async def _send(self, path, fields):
        inbox = b"%b.%d" % (self.inbox, next(self._numbers))
        body = json.dumps(fields).encode() if fields else b""
        head = b"PUB $JS.API.%b %b %d" % (path.encode(), inbox, len(body))
        await self._stream.send_all(b"%b\r\n%b\r\n" % (head, body))
        return inbox

    async def _receive(self):
        """Return some messages as subject, reply and body. The server leaves the headers out."""
        if not (arrived := await self._stream.receive_some(2**20)):
            raise RuntimeError("the server hung up on the witness")
        data, at, messages, pings = self._unread + arrived, 0, [], 0
        while (end := data.find(b"\r\n", at)) >= 0:
            words = data[at:end].split()
            if words[0] == b"MSG":
                start, end = end + 2, end + 2 + int(words[-1])
                if end + 2 > len(data):
                    break
                messages.append((words[1], words[3] if len(words) == 5 else b"", data[start:end]))
            pings += words[0] == b"PING"
            at = end + 2
        self._unread = data[at:]
        if pings:
            with trio.CancelScope(shield=True):  # Or the messages would be lost.
                await self._stream.send_all(b"PONG\r\n")
        return messages
