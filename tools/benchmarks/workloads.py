"""Everything that is measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from . import counterparts as facing
from .contestants import WITHOUT_C
from .job import Job, Result

KIB, MIB = 2**10, 2**20
TIMES = "\N{MULTIPLICATION SIGN}"
CORE_RIVALS = ("nats-py", "nats-core", "natsio")
JETSTREAM_RIVALS = ("nats-py", "nats-jetstream", "natsio")
STOMP_RIVALS = ("stomp.py", "stompman")


@dataclass(frozen=True)
class Arena:
    """Where a job runs, and against what."""

    protocol: str
    broker: str | None
    counterpart: Callable
    rivals: tuple[str, ...] = ()


@dataclass(frozen=True)
class Race:
    """A rate, beside the rivals'."""

    name: str
    title: str
    arena: Arena
    job: Job

    @property
    def contestants(self):
        return ("moonlink", WITHOUT_C, *self.arena.rivals)


@dataclass(frozen=True)
class Bound:
    """A figure of moonlink's alone, made from ``jobs`` run in one process, to stay in a limit."""

    name: str
    title: str
    arena: Arena
    jobs: tuple[Job, ...]
    figure: Callable[[list[Result]], float]
    limit: float
    unit: str
    is_long: bool = False
    """Whether it takes too long to repeat for a baseline."""

    contestants = ("moonlink",)


COUNTED = Arena("nats", "nats", facing.nats_counter, CORE_RIVALS)
FED = Arena("nats", "nats", facing.nats_feeder, CORE_RIVALS)
ANSWERED = Arena("nats", "nats", facing.nats_responder, CORE_RIVALS)
BOTH_ENDS = Arena("nats", "nats", facing.itself, CORE_RIVALS)
ALONE = Arena("nats", "nats", facing.nobody)
BUCKET = Arena("nats", "nats", facing.bucket, ("nats-py", "natsio"))
STORE = replace(BUCKET, counterpart=facing.object_store)
SINK = Arena("stomp", None, facing.stomp_sink, STOMP_RIVALS)
SOURCE = Arena("stomp", None, facing.stomp_source, STOMP_RIVALS)


def _both_ways(name, title, publishing="publish", **options):
    broker = "nats-tls" if options.get("tls") else "nats"
    counted, fed = replace(COUNTED, broker=broker), replace(FED, broker=broker)
    return [
        Race(
            f"publish-{name}",
            f"`publish`, {title}",
            counted,
            Job(publishing, **options),
        ),
        Race(f"consume-{name}", f"`async for`, {title}", fed, Job("consume", **options)),
    ]


RACES = [
    Race("publish", "`publish`, one subject", COUNTED, Job("publish")),
    Race("publish-mixed", "`publish`, mixed", COUNTED, Job("publish_mixed", subjects=1000)),
    Race(
        "publish-many",
        "`publish_many`, 500 a call",
        replace(COUNTED, rivals=("raw socket",)),
        Job("publish_many", batch=500),
    ),
    Race("consume", "`async for`", FED, Job("consume")),
    Race("consume-eager", "`async for`, eager feeder", FED, Job("consume", eager=True)),
    Race("request", "`request`, one at a time", ANSWERED, Job("request")),
    Race("request-tasks", "`request`, 100 tasks", ANSWERED, Job("request", tasks=100)),
    Race("service", "Service round trip, one at a time", BOTH_ENDS, Job("service")),
    Race("service-tasks", "Service round trip, 100 tasks", BOTH_ENDS, Job("service", tasks=100)),
    *_both_ways("16k", "16 KiB bodies", size=16 * KIB),
    *_both_ways("1m", "1 MiB bodies", size=MIB),
    *_both_ways("headers", "three headers", "publish_with_headers", with_headers=True),
    *_both_ways("tls", "TLS", tls=True),
    *_both_ways("subjects", "10,000 subjects", subjects=10_000),
    Race("publish-tasks", "`publish`, 100 tasks", COUNTED, Job("publish", tasks=100)),
    Race(
        "jetstream-publish",
        "JetStream pipelined publish",
        Arena("nats", "nats", facing.empty_stream, JETSTREAM_RIVALS),
        Job("jetstream_publish"),
    ),
    Race(
        "jetstream-consume",
        "JetStream consume with ack",
        Arena("nats", "nats", facing.full_stream, JETSTREAM_RIVALS),
        Job("jetstream_consume"),
    ),
    *(
        Race(
            name,
            f"`Worker`, against {title}",
            Arena("nats", "nats", facing.full_stream, (rival,)),
            Job("jetstream_worker"),
        )
        for name, title, rival in [
            ("worker", "a task for each job", "nats-py"),
            ("worker-bare", "`consume` with ack", "bare loop"),
        ]
    ),
    Race(
        "worker-batch",
        "`Worker` with `batch=500`, against `consume` with ack",
        Arena("nats", "nats", facing.full_stream, ("bare loop",)),
        Job("jetstream_batch_worker"),
    ),
    Race(
        "jetstream-push",
        "JetStream push consumer with ack",
        Arena("nats", "nats", facing.full_stream, ("nats-py",)),
        Job("push_consume"),
    ),
    Race("kv-put", "Key-value `put`", BUCKET, Job("kv_put")),
    Race("kv-get", "Key-value `get`", BUCKET, Job("kv_get")),
    # With only a few keys, nats-py may take the bucket for empty.
    Race("kv-keys", "Key-value `keys()`, by the key", BUCKET, Job("kv_keys", subjects=2000)),
    Race("object-put", "Object `put`, 1 MiB", STORE, Job("object_put", size=MIB)),
    Race("object-get", "Object `get`, 1 MiB", STORE, Job("object_get", size=MIB)),
    Race("stomp-submit", "STOMP `submit` loop", SINK, Job("submit")),
    Race("stomp-send", "STOMP `send`, one at a time", SINK, Job("send")),
    Race("stomp-consume", "STOMP `async for`", SOURCE, Job("consume")),
    Race(
        "activemq-send",
        "ActiveMQ send with receipt",
        Arena("stomp", "activemq", facing.empty_queue, STOMP_RIVALS),
        Job("send_with_receipt"),
    ),
    Race(
        "activemq-consume",
        "ActiveMQ consume with ack",
        Arena("stomp", "activemq", facing.full_queue, STOMP_RIVALS),
        Job("consume_with_ack"),
    ),
]


def _scaling(name, title, arena, job, grown):
    """Do the same amount of work with the field ``grown`` at 1,000, then at 10,000."""
    small, large = replace(job, **{grown: 1000}), replace(job, **{grown: 10_000})
    return Bound(
        f"scale-{name}",
        f"Time per {title}, at 10,000 against 1,000",
        arena,
        (replace(small, count=2000), small, large),
        lambda results: results[2].cpu_seconds / results[1].cpu_seconds,
        1.5,
        TIMES,
    )


def _flat_memory(way, arena):
    return Bound(
        f"memory-{way}",
        f"Growth of peak memory over ten million messages, {way}",
        arena,
        (Job(way, 1_000_000), Job(way, 10_000_000)),
        lambda results: (results[1].peak_bytes - results[0].peak_bytes) / MIB,
        8,  # Less than a byte for each message.
        " MiB",
        is_long=True,
    )


def _timer(way, arena):
    return Bound(
        f"timer-{way}",
        f"Lateness of a 1 ms timer at p99, {way} at full speed",
        arena,
        (Job(f"{way}_beside_timer", 1_000_000),),
        lambda results: results[0].figures["p99"] * 1000,
        10,
        " ms",
    )


def _idle(name, arena):
    return Bound(
        f"idle-{name.lower()}",
        f"Wake-ups of an idle {name} client in 5 s between keep-alives",
        arena,
        (Job("idle"),),
        lambda results: results[0].figures["wake-ups"],
        0,
        "",
        is_long=True,
    )


def _slow_link(name, title, figure, scale, limit, unit):
    return Bound(
        f"slow-{name}",
        f"On a link of 4 MB/s: {title}",
        Arena("nats", None, facing.slow_link),
        (Job("publish_until_cut", size=16 * KIB),),
        lambda results: results[0].figures[figure] / scale,
        limit,
        unit,
    )


BOUNDS = [
    _scaling(
        "subscribe",
        "subscription made and left",
        ALONE,
        Job("subscribe_and_leave", 10_000),
        "subjects",
    ),
    _scaling(
        "deliver",
        "message to many subscriptions",
        FED,
        Job("consume_in_tasks", 100_000),
        "subjects",
    ),
    _scaling("requests", "request with many in flight", ANSWERED, Job("request", 50_000), "tasks"),
    Bound(
        "memory-subscription",
        "Memory of an idle subscription",
        ALONE,
        (Job("idle_subscriptions", subjects=2000),),
        lambda results: results[0].figures["bytes"] / KIB,
        4,
        " KiB",
    ),
    _flat_memory("publish", COUNTED),
    _flat_memory("consume", FED),
    Bound(
        "memory-worker",
        "Growth of a worker's peak memory over 250,000 jobs",
        Arena("nats", "nats", facing.full_stream),
        (Job("jetstream_worker", 50_000), Job("jetstream_worker", 250_000)),
        lambda results: (results[1].peak_bytes - results[0].peak_bytes) / MIB,
        4,
        " MiB",
        is_long=True,
    ),
    Bound(
        "memory-object",
        "Peak memory above idle to put and read a 1 GiB object",
        ALONE,
        (Job("large_object", 1024, size=MIB),),
        lambda results: results[0].figures["bytes"] / MIB,
        64,
        " MiB",
        is_long=True,
    ),
    _idle("NATS", ALONE),
    _idle("STOMP", SINK),
    _timer("publish", COUNTED),
    _timer("consume", FED),
    _slow_link("unknown", "left `UNKNOWN` by a cut", "unknown", KIB, 64, " KiB"),
    _slow_link("doubt", "left `UNKNOWN` or `WRITTEN`", "in_doubt", KIB, 768, " KiB"),
    _slow_link("pong", "a PONG's wait, at p50", "p50", 0.001, 50, " ms"),
]

WORKLOADS = [*RACES, *BOUNDS]
