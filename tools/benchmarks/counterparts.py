"""The other end of each workload, which is the same for every contestant.

A counterpart is a context manager. It prepares, yields the job with its address filled in, and
on leaving checks that every message arrived. While the clock runs it only moves prepared bytes,
so that on a small machine the contestant is still what is measured.
"""

import http.client
import json
import re
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice, repeat

from .job import BUCKET, CONSUMER, STREAM, expect, headers_of
from .raw import RawNats, RawStomp, header_block, pub_frame, stomp_frame, whole_frames

_STORE = {"discard": "new", "allow_direct": True, "allow_rollup_hdrs": True}


@contextmanager
def _in_thread(function, *, stop):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function)
        try:
            yield
        finally:
            stop()
        running.result()


def _hang_up(sock):
    """Wake whichever thread is blocked on the socket."""
    with suppress(OSError):  # The other side may have hung up first.
        sock.shutdown(socket.SHUT_RDWR)


@contextmanager
def _feeding(job, credit, send_stride):
    """Call ``send_stride(count)`` once for each credit, until the job's messages are sent."""
    stopped = threading.Event()

    def feed():
        for sent in range(0, job.count, job.stride):
            if not (job.eager and sent):
                credit.acquire()
            if stopped.is_set():
                return
            send_stride(min(job.stride, job.count - sent))

    def stop():
        stopped.set()
        credit.release()

    with _in_thread(feed, stop=stop):
        yield


def _server_totals(broker):
    with closing(http.client.HTTPConnection("127.0.0.1", broker.monitor_port)) as monitor:
        monitor.request("GET", "/varz")
        totals = json.load(monitor.getresponse())
    return totals["in_msgs"], totals["in_bytes"]


def _eventually(what, read, expected):
    """Allow for counters that the server brings up to date just after it has answered."""
    deadline = time.monotonic() + 5
    while (actual := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    expect(what, actual, expected)


@contextmanager
def nobody(job, broker, credit):
    yield job


@contextmanager
def itself(job, broker, credit):
    yield replace(job, inbound=job.count)


@contextmanager
def nats_counter(job, broker, credit):
    """Count at the server, because a subscriber would compete for the processor."""

    def messages_read():
        read = _server_totals(broker)[0] - messages_before
        return min(read, job.count) if job.may_repeat else read

    messages_before, bytes_before = _server_totals(broker)
    yield job
    _eventually("messages read", messages_read, job.count)
    # The space after a header's colon is optional.
    headers = len(header_block(headers_of(0)).replace(b": ", b":"))
    if job.scenario == "publish_mixed":
        size = sum(len(body) + headers * bool(fields) for _, body, _, fields in job.mixture())
    else:
        size = job.count * (job.size + headers * job.with_headers)
    missing = size - (_server_totals(broker)[1] - bytes_before)
    expect("bytes missing", max(missing, 0), 0)


@contextmanager
def nats_feeder(job, broker, credit):
    body, subjects = job.body, job.subject_names
    if job.with_headers:
        frames = (pub_frame(subjects[0], body, header_block(headers_of(n))) for n in job.numbers)
        strides = iter([b"".join(islice(frames, job.stride)) for _ in job.numbers[:: job.stride]])
    else:
        frames = [pub_frame(subject, body) for subject in subjects] * (job.stride // len(subjects))
        whole, rest = divmod(job.count, job.stride)
        strides = chain(repeat(b"".join(frames), whole), [b"".join(frames[:rest])])

    def send_stride(count):
        raw.sock.sendall(next(strides))

    with closing(RawNats(job)) as raw, _feeding(job, credit, send_stride):
        yield replace(job, inbound=job.count)


@contextmanager
def nats_responder(job, broker, credit):
    def echo():
        for lines in whole_frames(raw.sock, b"\n"):
            # Without its first words, a delivery is already a publish to its reply subject.
            raw.sock.sendall(lines.replace(b"MSG rpc 1 ", b"PUB ").replace(b"PING\r", b"PONG\r"))

    with closing(RawNats(job, headers=False)) as raw:
        raw.sock.sendall(b"SUB rpc 1\r\n")
        raw.flush()
        raw.sock.settimeout(None)  # A timeout would add a poll to every read and write.
        with _in_thread(echo, stop=lambda: _hang_up(raw.sock)):
            yield replace(job, inbound=job.count)


@contextmanager
def _stream(job, name=STREAM, subjects=("stored",), **more):
    config = {"name": name, "subjects": subjects, "storage": "memory", **more}
    with closing(RawNats(job)) as raw:
        raw.request(f"$JS.API.STREAM.CREATE.{name}", json.dumps(config).encode())
        try:
            yield raw
        finally:
            raw.request(f"$JS.API.STREAM.DELETE.{name}")


@contextmanager
def empty_stream(job, broker, credit):
    with _stream(job) as raw:
        yield job
        state = raw.request(f"$JS.API.STREAM.INFO.{STREAM}")["state"]
        expect("messages stored", state["messages"], job.count)


@contextmanager
def full_stream(job, broker, credit):
    def progress():
        info = raw.request(f"$JS.API.CONSUMER.INFO.{STREAM}.{CONSUMER}")
        return info["delivered"]["consumer_seq"], info["ack_floor"]["stream_seq"]

    config = {"durable_name": CONSUMER, "ack_policy": "explicit", "max_ack_pending": -1}
    if job.scenario == "push_consume":
        config |= {"deliver_subject": "pushed", "flow_control": True, "idle_heartbeat": 5 * 10**9}
    with _stream(job) as raw:
        # A stream drops what it cannot queue, so wait for an ack now and then.
        for sent in range(0, job.count, 2000):
            raw.sock.sendall(pub_frame("stored", job.body) * (min(2000, job.count - sent) - 1))
            raw.request("stored", job.body)
        creation = json.dumps({"stream_name": STREAM, "config": config}).encode()
        raw.request(f"$JS.API.CONSUMER.CREATE.{STREAM}.{CONSUMER}", creation)
        yield replace(job, inbound=job.count)
        _eventually("messages delivered and acknowledged", progress, (job.count, job.count))


@contextmanager
def bucket(job, broker, credit):
    name = f"KV_{BUCKET}"
    with _stream(job, name, [f"$KV.{BUCKET}.>"], max_msgs_per_subject=1, **_STORE) as raw:
        for number in range(0 if job.scenario == "kv_put" else job.count):
            subject = f"$KV.{BUCKET}.key.{number}"
            if number % 1000 and number < job.count - 1:
                raw.sock.sendall(pub_frame(subject, job.body))
            else:
                raw.request(subject, job.body)
        yield replace(job, inbound=job.count * (job.scenario == "kv_get"))
        expect("keys", raw.request(f"$JS.API.STREAM.INFO.{name}")["state"]["messages"], job.count)


@contextmanager
def object_store(job, broker, credit):
    name, is_put = f"OBJ_{BUCKET}", job.scenario == "object_put"
    with _stream(job, name, [f"$O.{BUCKET}.C.>", f"$O.{BUCKET}.M.>"], **_STORE) as raw:
        yield replace(job, inbound=0 if is_put else job.count)
        stored = raw.request(f"$JS.API.STREAM.INFO.{name}")["state"]["bytes"]
        expect("objects stored", stored // job.size, job.count if is_put else 1)


@contextmanager
def slow_link(job, broker, credit):
    """Be a NATS server behind a link of 4 MB/s, which is cut after two seconds.

    It pings ten times a second, and tells the client how long each PONG took.
    """

    def serve():
        sock, _ = listener.accept()
        with sock:
            sock.sendall(b'INFO {"headers":true,"max_payload":1048576}\r\n')
            began = pinged_at = time.monotonic()
            received, tail, is_pinging = 0, b"", False
            while (now := time.monotonic()) < began + 2:
                time.sleep(max(began + received / 4e6 - now, 0))
                data = sock.recv(2**14)
                received, fresh, tail = received + len(data), tail + data, data[-5:]
                sock.sendall(b"PONG\r\n" * fresh.count(b"PING\r\n"))
                if b"PONG\r\n" in fresh:
                    sock.sendall(b"MSG waits 1 8\r\n%8.6f\r\n" % (time.monotonic() - pinged_at))
                    is_pinging = False
                if not is_pinging and now > pinged_at + 0.1:
                    sock.sendall(b"PING\r\n")
                    pinged_at, is_pinging = time.monotonic(), True

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
        with _in_thread(serve, stop=lambda: _hang_up(listener)):
            yield replace(job, port=listener.getsockname()[1])


class _StompEndpoint:
    """Takes one connection, answers what must be answered, and counts the bodies it is sent."""

    def __init__(self, job):
        self.bodies = 0
        self._job = job
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sock = None
        self._subscribed = threading.Event()
        self._message = b""

    @contextmanager
    def serving(self):
        with self._listener, _in_thread(self._serve, stop=self._stop):
            yield replace(self._job, port=self._listener.getsockname()[1])

    def deliver(self, count):
        expect("a SUBSCRIBE", self._subscribed.wait(5), True)
        self._sock.sendall(self._message * count)

    def _stop(self):
        _hang_up(self._sock or self._listener)

    def _serve(self):
        self._sock, _ = self._listener.accept()
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ending = b"\n" + self._job.body + b"\0"
        with self._sock, suppress(ConnectionError):  # Some clients leave without a goodbye.
            for frames in whole_frames(self._sock, b"\0"):
                self.bodies += frames.count(ending)
                if b"accept-version:" in frames:
                    greeting = {"version": "1.2", "heart-beat": "0,0", "server": "bench"}
                    self._sock.sendall(stomp_frame("CONNECTED", greeting))
                for receipt in re.findall(rb"\nreceipt:(.*)", frames):
                    self._sock.sendall(stomp_frame("RECEIPT", {"receipt-id": receipt.decode()}))
                if not self._message and b"SUBSCRIBE\n" in frames:
                    self._subscribe(re.search(rb"\nid:(.*)", frames)[1].decode())

    def _subscribe(self, subscription):
        headers = {
            "subscription": subscription,
            "message-id": "message-1",
            "destination": self._job.destination,
            "content-length": self._job.size,
        }
        self._message = stomp_frame("MESSAGE", headers, self._job.body) + b"\n"
        self._subscribed.set()


@contextmanager
def stomp_sink(job, broker, credit):
    endpoint = _StompEndpoint(job)
    with endpoint.serving() as job:
        yield job
    expect("messages read", endpoint.bodies, job.count)


@contextmanager
def stomp_source(job, broker, credit):
    endpoint = _StompEndpoint(job)
    with endpoint.serving() as job, _feeding(job, credit, endpoint.deliver):
        yield replace(job, inbound=job.count)


def _with_new_queue(job):
    return replace(job, destination=f"/queue/bench.{uuid.uuid4().hex[:8]}")


@contextmanager
def empty_queue(job, broker, credit):
    job = _with_new_queue(job)
    yield job
    with closing(RawStomp(job)) as raw:
        expect("messages queued", raw.empty(), job.count)


@contextmanager
def full_queue(job, broker, credit):
    job = _with_new_queue(job)
    with closing(RawStomp(job)) as raw:
        raw.fill(job.count)
        yield replace(job, inbound=job.count)
        expect("messages left unacknowledged", raw.empty(), 0)
