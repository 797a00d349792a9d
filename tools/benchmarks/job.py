"""What the harness asks of a contestant's process, and what it gets back."""

import itertools
import random
import statistics
import string
import time
from dataclasses import dataclass, field
from pathlib import Path

STREAM = "BENCH"
WORKER_CONCURRENCY = 256
CONSUMER = "worker"
BUCKET = "bench"
STRIDES_AHEAD = 4
"""How far a feeder may run ahead of its consumer: never idle, and never a slow consumer."""


def headers_of(number):
    """No value repeats from one message to the next, so that caching by value gains nothing."""
    scrambled = f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}"
    return {"Trace-Id": scrambled, "Message-Id": f"m-{scrambled[::-1]}", "Tenant": scrambled[-6:]}


class TrialFailed(Exception):
    """A contestant raised, hung, or lost messages, so its figure would mean nothing."""


def expect(what, actual, expected):
    if actual != expected:
        raise TrialFailed(f"{what}: expected {expected}, found {actual}")


@dataclass(frozen=True)
class Job:
    scenario: str
    """The contestant's method to run."""
    count: int = 0
    size: int = 128
    tasks: int = 1
    batch: int = 1
    subjects: int = 1
    with_headers: bool = False
    tls: bool = False
    eager: bool = False
    """Whether a feeder sends everything without waiting for the consumer."""
    first_number: int = 0
    """Of its messages, so that no two runs in one process share a header or a reply subject."""
    may_repeat: bool = False
    """Whether the server may be sent more messages than were published."""

    # The counterpart fills in the rest.
    inbound: int = 0
    """How many messages the contestant must receive."""
    port: int = 0
    ca_file: str | None = None
    user: str = "bench"
    password: str = "bench"
    destination: str = "/queue/bench"

    @property
    def url(self):
        return f"{'tls' if self.tls else 'nats'}://127.0.0.1:{self.port}"

    @property
    def body(self):
        # Letters only, so that a counterpart can find frames by searching and need not parse.
        letters = string.ascii_lowercase.encode()
        return (letters * (self.size // len(letters) + 1))[: self.size]

    @property
    def numbers(self):
        return range(self.first_number, self.first_number + self.count)

    def mixture(self):
        """Return each message as its subject, body, and perhaps a reply subject and headers."""
        chance, subjects = random.Random(0), self.subject_names
        bodies = [bytes(round(16 * 256 ** chance.random())) for _ in range(1000)]
        return [
            (
                chance.choice(subjects),
                body,
                f"_INBOX.bench.{number}" if chance.random() < 0.25 else None,
                headers_of(number) if chance.random() < 0.5 else None,
            )
            for number, body in zip(self.numbers, itertools.cycle(bodies))
        ]

    @property
    def subject_names(self):
        return [f"bench.{number}" for number in range(self.subjects)]

    @property
    def stride(self):
        """How many messages a feeder sends for one credit."""
        return max(self.subjects, min(5000, 4 * 2**20 // self.size))


@dataclass
class Result:
    count: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def rate(self):
        return self.count / self.seconds


def memory(name):
    """Return this process's resident bytes: ``VmRSS`` now, or ``VmHWM`` at their peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) * 1024


class Meter:
    """Times the block it guards, counts what arrives, and gives the feeder credit for it."""

    def __init__(self, job, credit, profiler):
        self.figures = {}
        self._job = job
        self._credit = credit
        self._profiler = profiler
        self._messages = self._bytes = 0
        self._milestone = min(job.stride, job.count)

    def __enter__(self):
        if self._profiler:
            self._profiler.enable()
        self._started = time.perf_counter(), time.process_time()
        for _ in range(STRIDES_AHEAD):
            self._credit.release()

    def __exit__(self, *exc_info):
        self._seconds = time.perf_counter() - self._started[0]
        self._cpu_seconds = time.process_time() - self._started[1]
        if self._profiler:
            self._profiler.disable()

    def arrived(self, body):
        """Count one message, and return whether it was the last."""
        self._bytes += len(body)
        self._messages += 1
        if self._messages < self._milestone:
            return False
        self._credit.release()
        self._milestone = min(self._messages + self._job.stride, self._job.count)
        return self._messages >= self._job.count

    def arrived_with_headers(self, message):
        get = message.headers.get
        if not (get("Trace-Id") and get("Message-Id") and get("Tenant")):
            raise TrialFailed(f"a header is missing from {message.headers!r}")
        return self.arrived(message.data)

    def percentiles(self, seconds):
        cuts = statistics.quantiles(seconds, n=100, method="inclusive")
        self.figures.update(p50=cuts[49], p99=cuts[98])

    def result(self):
        job = self._job
        expect("messages received", self._messages, job.inbound)
        expect("bytes received", self._bytes, job.inbound * job.size)
        return Result(job.count, self._seconds, self._cpu_seconds, memory("VmHWM"), self.figures)
