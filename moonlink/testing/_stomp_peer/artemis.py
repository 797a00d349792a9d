"""ActiveMQ Artemis 2.45 as ``artemis create`` sets it up, going by its source.

A destination is an address, and its prefix means nothing.
"""

import math
from functools import partial
from typing import ClassVar

import trio

from moonlink.stomp import wire
from moonlink.testing._peer import Connection
from moonlink.testing._stomp_peer.queues import (
    Consumer,
    Message,
    Queue,
    SweptQueue,
    seconds_until,
    wall_millis,
)
from moonlink.testing._stomp_peer.session import (
    Broker,
    Refusal,
    Session,
    Step,
    Wording,
    first_values,
    integer,
    nothing,
    refuse_unsupported,
    unsupported,
)

_DEFAULT_WINDOW = 10 * 1024
_MAX_DELIVERIES = 10
_DURABLE_NAMES = (
    "durable-subscription-name",
    "durable-subscriber-name",
    "activemq.subscriptionName",
)
_UNSUPPORTED_ADDRESSES = {
    r"(.*\.)?[*#](\..*)?": "wildcards",
    r".*::.*": "fully qualified queue names",
    r"activemq\.(management|notifications)": "management",
}


class Artemis(Broker):
    def __init__(self) -> None:
        super().__init__()
        self.anycast = {"DLQ": self.new_queue(), "ExpiryQueue": self.new_queue()}
        self.durables: dict[str, Queue] = {}
        self._restarts = 0

    def session(self, connection: Connection) -> Session:
        return _Session(self, connection)

    def new_queue(self) -> Queue:
        return SweptQueue(self.timers, partial(self.move, "ExpiryQueue"))

    def route(self, message: Message) -> None:
        """One that names no routing type goes to the queues of both."""
        address, routing_type = message.destination, message.header("destination-type")
        if routing_type != "MULTICAST" and address in self.anycast:
            self.anycast[address].put(message)
        if routing_type != "ANYCAST":
            self.topics.publish(address, message)

    def schedule(self, message: Message, due: float) -> None:
        restarts = self._restarts

        def route_unless_forgotten() -> None:
            if message.is_persistent or restarts == self._restarts:
                self.route(message)

        self.timers.call_at(due, route_unless_forgotten)

    def _forget_what_is_in_memory(self) -> None:
        self._restarts += 1
        for queue in (*self.anycast.values(), *self.durables.values()):
            queue.restart()

    def move(self, address: str, message: Message) -> None:
        headers = dict(message.headers) | {"expires": "0", "_AMQ_ORIG_ADDRESS": message.destination}
        headers.pop("destination-type", None)
        moved = list(headers.items())
        self.route(Message(next(self.numbers), address, moved, message.body, message.rank))


def _number(frame: wire.Frame, name: str, default: int) -> int:
    if (number := integer(frame.headers.get(name, str(default)))) is None:
        raise Refusal(f'For input string: "{frame.headers[name]}"')
    return number


class _Session(Session):
    server = "ActiveMQ-Artemis/2.45 (moonlink-peer)"
    shortest_heartbeat = 500
    has_selectors = True
    wording = Wording(
        no_message="AMQ339025: failed to ack because no message with id: {name}",
        no_subscription="Cannot unsubscribe as no subscription exists for id: {name}",
        no_transaction="No transaction started: {name}",
        subscription_exists="There already is a subscription for: {name}",
        transaction_exists="Transaction already started: {name}",
    )
    unsupported_headers: ClassVar = {
        "SEND": {
            r"(JMSXGroupID|_AMQ_GROUP_ID):.*": "message groups",
            r"_AMQ_DUPL_ID:.*": "duplicate detection",
            r"_AMQ_LVQ_NAME:.*": "last-value queues",
        },
        "SUBSCRIBE": {
            r"(no-local|activemq\.noLocal):(?i:true)": "no-local",
        },
    }

    def __init__(self, broker: Artemis, connection: Connection) -> None:
        super().__init__(broker, connection)
        self._broker = broker
        self._client_id: str | None = None
        self._consumer_numbers: dict[Consumer, int] = {}
        self._before_begin: dict[str, list[Step]] = {}

    def _admit(self, frame: wire.Frame) -> None:
        self._client_id = frame.headers.get("client-id")

    def _refuse(self, frame: wire.Frame, refusal: Refusal) -> None:
        if frame.command == "SUBSCRIBE":
            self._send_error(refusal, [])
        else:
            super()._refuse(frame, refusal)

    def _now_or_at_commit(self, frame: wire.Frame, step: Step) -> Step:
        if frame.command != "SEND":
            return step
        # A name stands for a session of its own, which takes SENDs whether or not it has begun.
        if (name := frame.headers.get("transaction")) and name not in self._transactions:
            self._before_begin.setdefault(name, []).append(step)
            return nothing
        return super()._now_or_at_commit(frame, step)

    def _begin(self, transaction: str) -> None:
        super()._begin(transaction)
        self._transactions[transaction] += self._before_begin.pop(transaction, ())

    def _destination_of(self, frame: wire.Frame) -> str:
        refuse_unsupported(address := super()._destination_of(frame), _UNSUPPORTED_ADDRESSES)
        return address

    def _create(self, frame: wire.Frame, address: str, header: str) -> None:
        routing_type = frame.headers.get(header, "MULTICAST")
        if routing_type not in ("ANYCAST", "MULTICAST"):
            raise Refusal(f"No enum constant RoutingType.{routing_type}")
        if routing_type == "ANYCAST" and address not in self._broker.anycast:
            self._broker.anycast[address] = self._broker.new_queue()

    def _check_send(self, frame: wire.Frame) -> Step:
        address, headers, now = self._destination_of(frame), first_values(frame), wall_millis()
        self._create(frame, address, "destination-type")
        priority, expires = _number(frame, "priority", 4), _number(frame, "expires", 0)
        if not 0 <= priority <= 9:
            raise unsupported("priorities other than 0 to 9")
        delay = max(0, _number(frame, "AMQ_SCHEDULED_DELAY", 0))
        if (due := _number(frame, "AMQ_SCHEDULED_TIME", 0)) > 0:
            delay = due - now
        for name in ("destination", "AMQ_SCHEDULED_DELAY", "AMQ_SCHEDULED_TIME"):
            headers.pop(name, None)
        if delay:
            headers["_AMQ_SCHED_DELIVERY"] = str(now + delay)
        headers |= {"expires": str(expires), "priority": str(priority), "timestamp": str(now)}
        headers["persistent"] = str(headers.get("persistent", "").lower() == "true").lower()
        expires_at = trio.current_time() + seconds_until(expires) if expires else math.inf
        number, pairs = next(self._broker.numbers), list(headers.items())
        message = Message(number, address, pairs, frame.body, priority, expires_at)
        return partial(self._broker.schedule, message, trio.current_time() + delay / 1000)

    def _check_settlement(self, frame: wire.Frame, name: str) -> Step:
        consumer = self._holder_of(frame, name)
        consumer.release(consumer.covered_by(name))  # A NACK is only another word for it.
        return consumer.queue.dispatch

    def _durable_name(self, frame: wire.Frame) -> str | None:
        return next((frame.headers[each] for each in _DURABLE_NAMES if each in frame.headers), None)

    def _new_consumer(self, frame: wire.Frame, id: str, destination: str, mode: str) -> Consumer:
        window = _number(frame, "activemq.prefetchSize", -1 if mode == "auto" else _DEFAULT_WINDOW)
        window = _number(frame, "consumer-window-size", window)
        self._create(frame, destination, "subscription-type")
        # Once an address has that queue, even a MULTICAST subscription reads from it.
        queue = self._broker.anycast.get(destination) or self._multicast_queue(frame, destination)
        credit = math.inf if window == -1 else window or 1
        consumer = Consumer(id, destination, mode, queue, credit, self._deliver)
        self._consumer_numbers[consumer] = next(self._broker.numbers)
        return consumer

    def _multicast_queue(self, frame: wire.Frame, address: str) -> Queue:
        broker = self._broker
        if (name := self._durable_name(frame)) is None:
            return broker.topics.bind(address, broker.new_queue())
        if self._client_id is None:
            raise Refusal(
                "AMQ339027: Cannot create a subscriber on the durable subscription if the "
                "client-id of the connection is not set"
            )
        if (name := f"{self._client_id}.{name}") not in broker.durables:
            broker.durables[name] = broker.topics.bind(address, broker.new_queue())
        return broker.durables[name]

    def _check_unsubscribe(self, frame: wire.Frame) -> Step:
        if (name := self._durable_name(frame)) is None or self._client_id is None:
            return super()._check_unsubscribe(frame)
        if (id := frame.headers.get("id")) in self._consumers:
            self._unsubscribe(id)
        if (queue := self._broker.durables.get(name := f"{self._client_id}.{name}")) is not None:
            if queue.consumers:
                raise Refusal(f"AMQ339017: Error unsubscribing {id}", f"{name} has consumers")
            self._broker.topics.delete(self._broker.durables.pop(name))
        return nothing

    def _deliver(self, consumer: Consumer, message: Message) -> None:
        id = f"{self._consumer_numbers[consumer]},{message.number}"
        redelivered = ("redelivered", "true" if message.returns else "false")
        headers = [*self._envelope(consumer, message, id, id), redelivered, *message.headers]
        is_text = message.header("content-length") is None
        size = self._send("MESSAGE", headers, message.body, text=is_text)
        if consumer.mode == "auto":
            consumer.spent += size  # Only an ACK gives credit back, so a window ends in a stall.
        else:
            consumer.hold(id, message, size)

    def _let_go(self, consumer: Consumer, *, is_closing: bool) -> None:
        broker, queue, messages = self._broker, consumer.queue, consumer.release_all()
        del self._consumer_numbers[consumer]
        if messages and is_closing:  # Only then, and only the oldest, counts as delivered.
            messages[0] = messages[0].returned()
            if messages[0].returns >= _MAX_DELIVERIES:
                broker.move("DLQ", messages.pop(0))
        queue.put_back(messages)
        if broker.topics.topic_of(queue) is not None and queue not in broker.durables.values():
            broker.topics.delete(queue)
