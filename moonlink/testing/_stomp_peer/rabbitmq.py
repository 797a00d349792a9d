"""RabbitMQ 4.2, whose STOMP plugin passes each frame on to one AMQP channel.

What the plugin itself refuses leaves the connection open. What the channel refuses closes it.
"""

import itertools
import math
import re
from functools import partial
from typing import ClassVar

import trio

from moonlink.stomp import wire
from moonlink.testing._peer import Connection
from moonlink.testing._stomp_peer.queues import Consumer, Message, Queue
from moonlink.testing._stomp_peer.rabbitmq_queues import (
    ARGUMENTS,
    OFFSET,
    ClassicQueue,
    Settings,
    Stream,
    VirtualHost,
    channel_error,
    is_count,
)
from moonlink.testing._stomp_peer.session import (
    Broker,
    HangUp,
    Refusal,
    Session,
    Step,
    Wording,
    first_values,
    nothing,
    unsupported,
)

_DESTINATION = re.compile(r"/(queue|amq/queue|reply-queue|topic|exchange|temp-queue)/(.*)", re.S)
_MESSAGE_ID = re.compile(r"T_(.*)@@session-[0-9]+@@([0-9]{1,18})", re.S)
_DIRECT_REPLIES = "amq.rabbitmq.reply-to"
_CONSUMER_TIMEOUT = 30 * 60
_TICK = 60  # A channel looks for overdue acknowledgements this often.
_UNSUPPORTED = {
    r"x-stream-(?!offset:).*|x-max-age:.*": "the limits and filters of streams",
    r"x-queue-type:(?!(classic|quorum|stream)$).*": "other queue types",
    r"x-(max-length(-bytes)?|overflow|expires):.*": "queue limits",
    r"x-dead-letter-exchange:(?!(amq\.topic)?$).*": "exchanges",
}


class RabbitMq(Broker):
    def __init__(self) -> None:
        super().__init__()
        self.host = VirtualHost(self.timers, self.topics)

    def session(self, connection: Connection) -> Session:
        return _Session(self, connection)

    def _forget_what_is_in_memory(self) -> None:
        self.host.restart()


def _parse(frame: wire.Frame, destination: str) -> tuple[str, str]:
    """Return its kind and its name."""
    if not destination.startswith("/"):
        return "queue", destination.replace("%2F", "/")
    if (found := _DESTINATION.fullmatch(destination)) is None:
        raise Refusal("Unknown destination", f"'{destination}' is not a valid destination.\n")
    kind, name = found.groups()
    if kind == "exchange":
        if frame.command == "SEND" and not name.startswith("amq."):
            return kind, name.partition("/")[0]  # No client can have declared it.
        raise unsupported("exchanges")
    if kind == "temp-queue" or not name or ("/" in name and kind != "reply-queue"):
        reason = f"'{destination}' is not a valid destination for '{frame.command}'\n"
        raise Refusal("Invalid destination", reason)
    return kind, name.replace("%2F", "/")


def _flag(frame: wire.Frame, *names: str, default: bool) -> bool:
    values = (value for name, value in frame.headers.items() if name in names)
    return next(values, str(default)).lower() == "true"


def _is_durable(frame: wire.Frame, *, default: bool = False) -> bool:
    return _flag(frame, "durable", "persistent", default=default)


def _settings(frame: wire.Frame, *, for_topic: bool) -> Settings:
    durable = _is_durable(frame, default=not for_topic)
    return {
        "durable": durable,
        "exclusive": _flag(frame, "exclusive", default=not (durable or for_topic)),
        "auto_delete": _flag(frame, "auto-delete", default=for_topic or not durable),
        **{name: frame.headers[name] for name in ARGUMENTS if name in frame.headers},
    }


def _require_count(frame: wire.Frame, name: str) -> None:
    if not is_count(frame.headers.get(name, "0")):
        raise Refusal("Processing error", f"Processing error: {name} is not a number")


class _Session(Session):
    server = "RabbitMQ/4.2 (moonlink-peer)"
    shortest_heartbeat = 1000
    wording = Wording(
        no_header="Missing {name}\n\"{command}\" must include a '{name}' header",
        no_subscription="No subscription found\nUNSUBSCRIBE must refer to an existing subscription",
        no_transaction='Bad transaction\nInvalid transaction identifier: "{name}"',
    )
    unsupported_headers: ClassVar = {
        "SEND": _UNSUPPORTED | {r"user-id:.*": "user-id"},
        "SUBSCRIBE": _UNSUPPORTED | {r"x-priority:.*": "consumer priorities"},
    }

    def __init__(self, broker: RabbitMq, connection: Connection) -> None:
        super().__init__(broker, connection)
        self._numbers = broker.numbers
        self._host = broker.host
        self._host.on_deleted.append(self._cancel_consumers_of)
        self._prefetch = math.inf
        self._tags = itertools.count(1)
        self._holders: dict[str, Consumer] = {}  # By delivery tag. Some have unsubscribed.
        self._delivered_at: dict[str, float] = {}  # By delivery tag, oldest first.
        self._is_tick_due = False
        self._declared: set[str] = set()  # It declares none twice, even one that has gone since.
        self._reply_queues: dict[str, str] = {}
        self._awaiting_disk: list[wire.Frame] = []
        self._failure: Refusal | None = None  # Of a SEND. The plugin hears of it late.

    def _close(self) -> None:
        self._host.on_deleted.remove(self._cancel_consumers_of)
        super()._close()
        self._settle(list(self._holders), "requeue")
        for queue in list(self._host.queues.values()):
            if queue.owner == self._number:
                self._host.delete(queue)

    def _carry_out(self, frame: wire.Frame, step: Step) -> None:
        if frame.command != "SEND":  # That alone waits for the result.
            self._confirm(frame)
        step()

    def _caught_up(self) -> None:
        self._report_failure()
        for frame in self._awaiting_disk:
            self._confirm(frame)
        self._awaiting_disk.clear()

    def _report_failure(self) -> None:
        if self._failure is not None:
            self._send_error(self._failure, [])
            raise HangUp

    def _refuse(self, frame: wire.Frame, refusal: Refusal) -> None:
        self._send_error(refusal, [])
        if frame.command == "SUBSCRIBE" and refusal.closes:
            self._confirm(frame)

    def _begin(self, transaction: str) -> None:
        self._transactions[transaction] = []

    def _check_send(self, frame: wire.Frame) -> Step:
        kind, name = _parse(frame, self._destination_of(frame))
        if "message-id" in frame.headers:
            raise Refusal("Invalid header", "'message-id' is not allowed on 'SEND'.\n")
        _require_count(frame, "priority")
        return partial(self._publish, frame, kind, name)

    def _publish(self, frame: wire.Frame, kind: str, name: str) -> None:
        if kind == "exchange" and self._failure is None:
            reason = f"no exchange '{name}' in vhost '/': {unsupported('exchanges')}"
            self._failure = channel_error("not_found", reason)
        if self._failure is not None:  # The channel has closed.
            return
        if kind == "queue":
            self._declare_once(frame, name)
        headers = first_values(frame)
        if not is_count(expiration := headers.get("expiration", "0")):
            raise channel_error("precondition_failed", f"invalid expiration '{expiration}'")
        for each in ("destination", "content-length"):
            headers.pop(each, None)
        if "reply-to" in headers:
            headers["reply-to"] = self._reply_to(headers["reply-to"])
        message = Message(next(self._numbers), "", list(headers.items()), frame.body)
        self._host.route("amq.topic" if kind == "topic" else "", name, message)
        if headers.get("persistent") == "true":
            self._awaiting_disk.append(frame)  # So later frames are answered first.
        else:
            self._confirm(frame)

    def _declare_once(self, frame: wire.Frame, name: str) -> None:
        if name not in self._declared:
            self._host.declare(name, _settings(frame, for_topic=False), self._number)
            self._declared.add(name)

    def _reply_to(self, given: str) -> str:
        if not given.startswith("/temp-queue/"):
            return given if _DESTINATION.match(given) else f"/reply-queue/{given}"
        if given not in self._reply_queues:
            name = self._reply_queues[given] = f"amq.gen-{next(self._numbers)}"
            settings = {"durable": False, "exclusive": True, "auto_delete": True}
            queue = self._host.declare(name, settings, self._number)
            self._consumers[given] = Consumer(given, given, "auto", queue, 1, self._deliver)
            queue.attach(self._consumers[given])
        return f"/reply-queue/{self._reply_queues[given]}"

    def _check_settlement(self, frame: wire.Frame, name: str) -> Step:
        if (found := _MESSAGE_ID.fullmatch(name)) is None:
            raise Refusal("Invalid header", f'"{frame.command}" must include a valid "id" header\n')
        id, tag = found.groups()  # The session in between is not looked at.
        if id not in self._consumers:
            raise Refusal("Subscription not found", f'Message with id "{name}" has no subscription')
        is_cumulative = self._consumers[id].mode == "client"
        fate = "bury" if frame.headers.get("requeue") == "false" else "requeue"

        def settle() -> None:
            if tag not in self._holders:
                raise channel_error("precondition_failed", f"unknown delivery tag {tag}")
            # The tags are the channel's, whichever subscription they went to.
            earlier = itertools.takewhile(tag.__ne__, self._holders) if is_cumulative else ()
            self._settle([*earlier, tag], "consume" if frame.command == "ACK" else fate)

        return settle

    def _settle(self, tags: list[str], fate: str) -> None:
        released: dict[Queue, list[Message]] = {}
        for tag in tags:
            holder = self._holders.pop(tag)
            del self._delivered_at[tag]
            released.setdefault(holder.queue, []).extend(holder.release([tag]))
        for queue, messages in released.items():
            if not isinstance(queue, ClassicQueue):  # A stream's reader, which only gains room.
                queue.dispatch()
                continue
            for message in messages if fate == "bury" else ():
                self._host.bury(queue, "rejected", message)
            queue.requeue(messages if fate == "requeue" else ())

    def _watch_oldest_delivery(self) -> None:
        if self._delivered_at and not self._is_tick_due:
            self._is_tick_due = True
            overdue_at = next(iter(self._delivered_at.values())) + _CONSUMER_TIMEOUT
            self._host.timers.call_at((overdue_at // _TICK + 1) * _TICK, self._tick)

    def _tick(self) -> None:
        self._is_tick_due = False
        oldest = next(iter(self._delivered_at.values()), math.inf)
        if oldest + _CONSUMER_TIMEOUT > trio.current_time():
            self._watch_oldest_delivery()
            return
        reason = (
            "delivery acknowledgement on channel 1 timed out. "
            f"Timeout value used: {_CONSUMER_TIMEOUT * 1000} ms."
        )
        self._send_error(channel_error("precondition_failed", reason), [])
        self.close()

    def _id_in_use(self, id: str) -> Refusal:
        reason = f"A subscription identified by 'T_{id}' already exists."
        return Refusal("Duplicated subscription identifier", reason, closes=True)

    def _new_consumer(self, frame: wire.Frame, id: str, destination: str, mode: str) -> Consumer:
        self._report_failure()
        kind, name = _parse(frame, destination)
        if (kind, name) == ("amq/queue", _DIRECT_REPLIES):
            if mode != "auto" or any(
                each.destination == destination for each in self._consumers.values()
            ):
                raise channel_error("precondition_failed", "only one reply consumer, with no acks")
            return Consumer(id, destination, mode, Queue(), 0, self._deliver)
        _require_count(frame, "prefetch-count")
        if (prefetch := frame.headers.get("prefetch-count")) is not None:
            self._prefetch = int(prefetch) or math.inf
        if kind == "queue":
            self._declare_once(frame, name)
        if kind != "topic":
            queue = self._host.find(name, self._number)
        elif {"*", "#"} & set(name.split(".")):
            raise unsupported("wildcards")
        else:
            unique = (name, id) if _is_durable(frame) else next(self._numbers)
            settings = _settings(frame, for_topic=True)
            own_name = frame.headers.get("x-queue-name", f"stomp-subscription-{unique}")
            queue = self._host.declare(own_name, settings, self._number)
            self._host.topics.bind(name, queue)
        source: Queue = queue
        if isinstance(queue, Stream):
            if mode == "auto":
                raise Refusal("Processing error", "Processing error")
            source = queue.open_reader(frame.headers.get(OFFSET, "next"))
        elif OFFSET in frame.headers:
            reason = f"invalid arg '{OFFSET}' for queue '{queue.name}' in vhost '/'"
            kind = str(queue.settings.get("x-queue-type", "classic"))
            raise channel_error(
                "precondition_failed", f"{reason} of queue type rabbit_{kind}_queue"
            )
        return Consumer(id, destination, mode, source, self._prefetch, self._deliver)

    def _check_unsubscribe(self, frame: wire.Frame) -> Step:
        unsubscribe = super()._check_unsubscribe(frame)
        consumer = self._consumers[frame.headers["id"]]
        unsubscribe()
        if consumer.destination.startswith("/topic/") and _is_durable(frame):
            assert isinstance(consumer.queue, ClassicQueue)
            self._host.delete(consumer.queue)
        return nothing

    def _let_go(self, consumer: Consumer, *, is_closing: bool) -> None:
        """Its messages stay with the channel."""
        queue = consumer.queue
        if (
            isinstance(queue, ClassicQueue)
            and queue.settings["auto_delete"]
            and not queue.consumers
        ):
            self._host.delete(queue)

    def _cancel_consumers_of(self, queue: ClassicQueue) -> None:
        for consumer in [each for each in self._consumers.values() if each.queue is queue]:
            self._unsubscribe(consumer.id)
            reason = "The server has canceled a subscription.\n"
            self._send_error(
                Refusal("Server cancelled subscription", reason), [("subscription", consumer.id)]
            )

    def _deliver(self, consumer: Consumer, message: Message) -> None:
        tag = str(next(self._tags))
        if consumer.mode != "auto":
            consumer.hold(tag, message)
            self._holders[tag] = consumer
            self._delivered_at[tag] = trio.current_time()
            self._watch_oldest_delivery()
        id = f"T_{consumer.id}@@session-{self._number}@@{tag}"
        redelivered = ("redelivered", "true" if message.returns else "false")
        headers = [*self._envelope(consumer, message, id, id), redelivered, *message.headers]
        self._send("MESSAGE", headers, message.body)
