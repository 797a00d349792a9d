"""Two JetStreams that are asked the same things, over bare sockets, and must answer alike."""

import itertools
import json
import re
import socket
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from queue import Queue
from threading import Thread

import trio

from moonlink import testing
from tests.support import port_of, real_nats_server

_DATE = re.compile(r"2\d{3}-\d\d-\d\dT[\d:.]+Z")
_ACK_STAMP = re.compile(r"\.\d{19}\.")
# What names the server, or tells a time.
_UNLIKE = {"leader", "_nats.ver", "last_active", "last_ts", "pause_remaining"}


class Difference(AssertionError):
    pass


def comparable(value, ignored):
    if isinstance(value, dict):
        return {key: comparable(item, ignored) for key, item in value.items() if key not in ignored}
    if isinstance(value, list):
        return [comparable(item, ignored) for item in value]
    return _ACK_STAMP.sub(".STAMP.", _DATE.sub("DATE", value)) if isinstance(value, str) else value


class Wire:
    """A blocking client that keeps what arrives, by the subject that it was sent to."""

    def __init__(self, url, patience):
        self._address, self._patience = ("127.0.0.1", port_of(url)), patience
        self.dates = {}
        self.keeps_counts = True
        self.received = defaultdict(list)
        self.finished, self.surplus = set(), []
        self.connect()

    def connect(self):
        self._socket = socket.create_connection(self._address, timeout=self._patience)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")
        self.send('CONNECT {"verbose":false,"pedantic":false,"headers":true,"no_responders":true}')

    def close(self):
        self._input.close()
        self._socket.close()

    def send(self, line):
        self._socket.sendall(f"{line}\r\n".encode())

    def publish(self, subject, reply, body, headers):
        for placeholder, date in self.dates.items():
            body = body.replace(placeholder, date)
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        block = f"NATS/1.0\r\n{fields}\r\n" if fields else ""
        self.send(f"HPUB {subject} {reply} {len(block)} {len(block + body)}\r\n{block}{body}")

    def read_until(self, is_enough):
        while not is_enough():
            self._read()

    def flush(self):
        self.send("PING")
        while self._read() != "PONG":
            pass

    def _read(self):
        verb, *fields = self._input.readline().decode().split()
        if verb == "PING":
            self.send("PONG")
        elif verb in ("MSG", "HMSG"):
            content = self._input.read(int(fields.pop()) + 2)[:-2].decode()
            split = int(fields.pop()) if verb == "HMSG" else 0
            subject, sid, reply = [*fields, ""][:3]
            headers, body = content[:split], content[split:]
            (self.surplus if sid in self.finished else self.received[sid]).append(
                {
                    "subject": subject,
                    "reply": reply if self.keeps_counts else re.sub(r"\d+$", "0", reply),
                    "headers": "503" if headers.startswith("NATS/1.0 503") else headers,
                    "body": json.loads(body) if body.startswith("{") else body,
                }
            )
        return verb


class Twins:
    """The peer answers before its PONG. The server works in the background, and is waited for."""

    def __init__(self, peer, server, restart, patience):
        self.peer, self.server = self._both = peer, server
        self._restart, self._patience = restart, patience
        self.ignored = set(_UNLIKE)
        self._numbers = itertools.count()

    @contextmanager
    def ignoring_counts(self):
        """The server counts a new message in one thread, while another may be delivering."""
        for wire in self._both:
            wire.keeps_counts = False
        yield
        for wire in self._both:
            wire.keeps_counts = True

    def listen(self, inbox=None, group=""):
        inbox = inbox or f"inbox.{next(self._numbers):06}"
        for wire in self._both:
            wire.send(f"SUB {inbox} {group} {inbox}")
        return inbox

    def unsubscribe(self, inbox):
        for wire in self._both:
            wire.send(f"UNSUB {inbox}")
            wire.flush()

    def restart(self):
        """Restart both, which ends every subscription."""
        for wire in self._both:
            wire.close()
        self._restart()
        for wire in self._both:
            wire.connect()

    def date_of(self, seq):
        """What stands, in a request, for the time at which each stored this message of S."""
        self.send("$JS.API.STREAM.MSG.GET.S", inbox := self.listen(), {"seq": seq})
        if "error" in self.compare(inbox)[0]["body"]:
            return None
        placeholder = f"<date of {seq}>"
        for wire in self._both:
            wire.dates[placeholder] = wire.received[inbox][0]["body"]["message"]["time"]
        return placeholder

    def finish(self, inbox):
        """The peer has said all. If the server says more, a later comparison fails."""
        for wire in self._both:
            wire.finished.add(inbox)
            wire.received.pop(inbox, None)
            wire.flush()

    def send(self, subject, reply, body="", headers=None):
        for wire in self._both:
            wire.publish(
                subject, reply, body if isinstance(body, str) else json.dumps(body), headers or {}
            )

    def compare(self, inbox, count=None):
        """Return what has come to the peer's inbox, or the first ``count`` that will."""
        self.peer.flush()
        self.peer.read_until(lambda: len(self.peer.received[inbox]) >= (count or 0))
        ours, theirs = self.peer.received[inbox][:count], self.server.received[inbox]
        with suppress(TimeoutError):  # The comparison shows what is missing.
            self.server.read_until(lambda: len(theirs) >= len(ours))
        _require_alike(comparable(ours, self.ignored), comparable(theirs[:count], self.ignored))
        _require_alike(self.peer.surplus, self.server.surplus)
        return ours

    def ask(self, subject, body="", headers=None):
        inbox = self.listen()
        self.send(subject, inbox, body, headers)
        answers = self.compare(inbox)
        assert answers, "the peer did not answer"
        self.finish(inbox)
        return answers[0]["body"]

    def api(self, path, body=""):
        return self.ask(f"$JS.API.{path}", body)

    def settle(self, path, body="", until=lambda answer: True):
        """Ask what changes nothing, until the server has caught up."""
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            with suppress(Difference):
                if until(answer := self.api(path, body)):
                    return answer
            time.sleep(0.002)
        answer = self.api(path, body)
        assert until(answer)
        return answer


def _require_alike(ours, theirs):
    if ours != theirs:
        raise Difference("\n".join(_differences(ours, theirs, "answers")))


def _differences(ours, theirs, path):
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from _differences(ours.get(key, ...), theirs.get(key, ...), f"{path}.{key}")
    elif ours != theirs:
        yield f"{path}: the peer said {ours!r}, and the server {theirs!r}"


@contextmanager
def both_brokers():
    """Run the peer and a real server in a thread, and yield their addresses and a restart."""
    server_block, started = real_nats_server(series="2.15", jetstream=True), Queue()

    async def serve():
        async with testing.nats_peer(jetstream=True) as peer, server_block as server:

            async def restart():
                peer.restart()
                await server.restart()  # A kill would lose what it saves in the background.

            done = trio.Event()
            started.put((peer.url, server.url, restart, trio.lowlevel.current_trio_token(), done))
            await done.wait()

    thread = Thread(target=trio.run, args=(serve,))
    thread.start()
    *urls, restart, token, done = started.get(timeout=30)
    try:
        yield urls, lambda: trio.from_thread.run(restart, trio_token=token)
    finally:
        token.run_sync_soon(done.set)
        thread.join()


@contextmanager
def open_twins(brokers, patience=10):
    """Connect to both, and delete the streams S and T."""
    urls, restart = brokers
    with ExitStack() as stack:
        wires = [Wire(url, patience) for url in urls]
        for wire in wires:
            stack.callback(wire.close)
            wire.send("SUB reset reset")
            # With its last stream the server removes a folder, in a race with the next creation.
            wire.publish("$JS.API.STREAM.CREATE.KEPT", "reset", '{"name":"KEPT"}', {})
            for name in ("S", "T"):
                wire.publish(f"$JS.API.STREAM.DELETE.{name}", "reset", "", {})
            wire.read_until(lambda wire=wire: len(wire.received["reset"]) == 3)
        yield Twins(*wires, restart, patience)
