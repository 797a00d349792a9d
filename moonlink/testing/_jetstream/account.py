"""The streams and consumers that exist, and the rules for making and removing them."""

from . import consumer_config, stream_config, subjects
from .bus import Bus
from .clock import Clock
from .consumer import Consumer
from .errors import ApiError, NotModelled, forbid
from .fields import Json
from .pull import PullConsumer
from .push import PushConsumer
from .stream import Stream

_DEFAULT_MAX_CONSUMERS = 1000
"""For each stream that sets no limit. The server enforces it, and reports it nowhere."""


class Account:
    def __init__(self, clock: Clock, bus: Bus) -> None:
        self.clock = clock
        self._bus = bus
        self.streams: dict[str, Stream] = {}
        self.consumers: dict[str, dict[str, Consumer]] = {}
        """By stream, and then by name."""

    def stream(self, name: str) -> Stream:
        if name not in self.streams:
            raise ApiError(404, 10059, "stream not found")
        return self.streams[name]

    def consumer(self, stream: str, name: str) -> Consumer:
        if name not in (consumers := self.consumers[self.stream(stream).name]):
            raise ApiError(404, 10014, "consumer not found")
        return consumers[name]

    def all_consumers(self) -> list[Consumer]:
        return [consumer for named in self.consumers.values() for consumer in named.values()]

    def streams_on(self, pattern: str) -> list[Stream]:
        return [
            stream
            for stream in self.streams.values()
            if any(subjects.collide(pattern, own) for own in stream.config["subjects"])
        ]

    def create_stream(self, config: Json) -> Stream:
        stream_config.complete(config)
        if stream := self.streams.get(name := config["name"]):
            in_use = "stream name already in use with a different configuration"
            forbid(stream.config != config, 10058, in_use)
        else:
            self._require_own_subjects(config)
            stream = self.streams[name] = Stream(config, self.clock)
            self.consumers[name] = {}
        return stream

    def update_stream(self, config: Json) -> Stream:
        stream_config.complete(config)
        stream = self.stream(config["name"])
        stream_config.complete_update(stream.config, config)
        self._require_own_subjects(config)
        beyond = ", ".join(
            name
            for name, consumer in self.consumers[stream.name].items()
            if any(
                0 < most < consumer.config[key] for key, most in config["consumer_limits"].items()
            )
        )
        forbid(beyond, 10069, f"change to limits violates consumers: {beyond}", 500)
        stream.update(config)
        return stream

    def _require_own_subjects(self, config: Json) -> None:
        owners = {stream.name for each in config["subjects"] for stream in self.streams_on(each)}
        forbid(owners - {config["name"]}, 10065, "subjects overlap with an existing stream")

    def delete_stream(self, stream: Stream) -> None:
        for consumer in self.consumers.pop(stream.name).values():
            consumer.stop("Consumer Deleted")
        self.streams.pop(stream.name).close()

    def put_consumer(self, stream: Stream, config: Json, action: str) -> Consumer:
        """``action`` is ``create``, ``update``, or empty for whichever applies."""
        consumers = self.consumers[stream.name]
        consumer = consumers.get(config["name"])
        consumer_config.pause(config, (consumer.config if consumer else config)["pause_until"])
        consumer_config.complete(config, stream.config, consumer.config if consumer else None)
        if (target := config["deliver_subject"]) and self.streams_on(target):
            raise NotModelled("a consumer that delivers into a stream")
        if consumer:
            forbid(
                action == "create" and config != consumer.config, 10148, "consumer already exists"
            )
            self._require_own_work(stream, config)
            is_bound = self._bus.is_heard(consumer.config["deliver_subject"])
            consumer_config.check_update(consumer.config, config, is_bound)
            consumer.update(config)
            return consumer
        forbid(action == "update", 10149, "consumer does not exist")
        most = max(stream.config["max_consumers"], 0) or _DEFAULT_MAX_CONSUMERS
        forbid(len(consumers) >= most, 10026, "maximum consumers limit reached")
        if stream.config["retention"] == "workqueue":
            _check_worker(config, bool(consumers))
        self._require_own_work(stream, config)
        kind = PushConsumer if target else PullConsumer
        consumer = consumers[config["name"]] = kind(stream, config, self._bus, self.delete_consumer)
        stream.followers.append(consumer)
        consumer.start()
        return consumer

    def _require_own_work(self, stream: Stream, config: Json) -> None:
        is_shared = stream.config["retention"] == "workqueue" and any(
            subjects.collide(ours, theirs)
            for name, other in self.consumers[stream.name].items()
            if name != config["name"]
            for ours in consumer_config.filters_of(config)
            for theirs in consumer_config.filters_of(other.config) or [">"]
        )
        forbid(is_shared, 10100, "filtered consumer not unique on workqueue stream")

    def delete_consumer(self, consumer: Consumer) -> None:
        self._forget(consumer)
        consumer.release_unneeded()

    def _forget(self, consumer: Consumer) -> None:
        consumer.stop("Consumer Deleted")
        del self.consumers[consumer.stream.name][consumer.name]
        consumer.stream.followers.remove(consumer)

    def restart(self) -> None:
        """Forget what was only in memory. The consumers are left stopped."""
        for consumer in self.all_consumers():
            consumer.restart()
            if consumer.config["mem_storage"]:
                self._forget(consumer)
        for stream in list(self.streams.values()):
            stream.restart()
            if not stream.log.in_file:
                self.delete_stream(stream)


def _check_worker(config: Json, has_others: bool) -> None:
    forbid(config["ack_policy"] != "explicit", 10098, "workqueue stream requires explicit ack")
    forbid(
        config["deliver_policy"] != "all", 10101, "consumer must be deliver all on workqueue stream"
    )
    forbid(
        has_others and not consumer_config.filters_of(config),
        10099,
        "multiple non-filtered consumers not allowed on workqueue stream",
    )
