"""ActiveMQ Classic 5.17, with ``schedulerSupport`` and no destination policy.

So it passes a priority on, and does not act on it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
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
    HangUp,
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

_DEAD_LETTERS = "/queue/ActiveMQ.DLQ"
_TEMPORARY = "/remote-temp-queue/"
_DURABLE_NAME = "activemq.subscriptionName"
_NOT_PASSED_ON = ("destination", "receipt", "transaction", "message-id", "redelivered")
_UNSUPPORTED_DESTINATIONS = {
    r".*[*>].*": "wildcards",
    r".*,.*": "composite destinations",
    r".*\?.*": "destination options",
    r"/(remote-)?temp-topic/.*": "temporary topics",
    r"/queue/Consumer\.[^.]*\.VirtualTopic\..*": "virtual topics",
    r"/topic/ActiveMQ\.(Advisory|Scheduler)\..*": "advisories and management",
}


class ActiveMq(Broker):
    def __init__(self) -> None:
        super().__init__()
        self.queues: dict[str, Queue] = {}
        self.durables: dict[tuple[str, str], Queue] = {}
        self.client_ids: set[str] = set()
        self._buried: set[int] = set()

    def session(self, connection: Connection) -> Session:
        return _Session(self, connection)

    def new_queue(self) -> Queue:
        return SweptQueue(self.timers, self._expire)

    def queue(self, destination: str) -> Queue:
        if destination not in self.queues:
            self.queues[destination] = self.new_queue()
        return self.queues[destination]

    def route(self, message: Message) -> None:
        if message.destination.startswith("/topic/"):
            self.topics.publish(message.destination, message)
        elif message.destination.startswith("/queue/") or message.destination in self.queues:
            self.queue(message.destination).put(message)

    def schedule(self, message: Message, delay: float) -> None:
        """Its time to live starts when it is due."""
        later = replace(message, expires_at=message.expires_at + delay)
        self.timers.call_at(trio.current_time() + delay, partial(self.route, later))

    def bury(self, message: Message, **notes: str) -> None:
        # It takes a message once, so one that is rejected there too is gone.
        if not message.is_persistent or message.number in self._buried:
            return
        self._buried.add(message.number)
        headers = dict(message.headers) | notes | {"original-destination": message.destination}
        headers |= {"originalExpiration": headers["expires"], "expires": "0"}
        self.route(Message(message.number, _DEAD_LETTERS, list(headers.items()), message.body))

    def _forget_what_is_in_memory(self) -> None:
        """That includes which messages were delivered. The scheduler stores all that it holds."""
        for queue in (*self.queues.values(), *self.durables.values()):
            stored = [each for each in queue.remove(lambda _: True) if each.is_persistent]
            queue.put_back(replace(each, returns=0) for each in stored)

    def _expire(self, message: Message) -> None:
        cause = f"java.lang.Throwable: Message Expired. Expiration:{message.header('expires')}"
        self.bury(message, dlqDeliveryFailureCause=cause)


def _number(headers: Mapping[str, str], name: str, default: int) -> int:
    if (number := integer(headers.get(name, str(default)))) is None:
        raise HangUp
    return number


class _Session(Session):
    server = "ActiveMQ/5.17 (moonlink-peer)"
    has_selectors = True
    wording = Wording(
        no_header="{command} received without a {name} specified!",
        no_message="Unexpected ACK received for message-id [{name}]",
        no_subscription="No subscription matched.",
        no_transaction="Invalid transaction id: {name}",
        transaction_exists="The transaction was already started: {name}",
    )
    unsupported_headers: ClassVar = {
        "SEND": {
            r"JMSXGroupID:.*": "message groups",
            r"AMQ_SCHEDULED_(PERIOD|REPEAT|CRON):.*": "repeating schedules",
            r"transformation:.*": "transformations",
        },
        "SUBSCRIBE": {
            r"browser:true": "queue browsers",
            r"transformation:.*": "transformations",
            r"activemq\.(?!(prefetchSize|subscriptionName|exclusive):).*": (
                "activemq.* consumer options"
            ),
        },
    }

    def __init__(self, broker: ActiveMq, connection: Connection) -> None:
        super().__init__(broker, connection)
        self._broker = broker
        self._client_id = f"ID:peer:{self._number}"
        self._temporary: dict[str, str] = {}  # This client's own name for each.
        self._put_back: set[str] = set()  # Settling one of these does nothing, and is no mistake.
        self._extended: dict[str, list[Consumer]] = {}  # By transaction, once for each message.

    def _admit(self, frame: wire.Frame) -> None:
        client_id = frame.headers.get("client-id", self._client_id)
        if client_id in self._broker.client_ids:
            reason = f"Broker: peer - Client: {client_id} already connected from another connection"
            self._send_error(Refusal(reason, f"javax.jms.InvalidClientIDException: {reason}"), [])
            raise HangUp
        self._broker.client_ids.add(client_id)
        self._client_id = client_id

    def _close(self) -> None:
        super()._close()
        self._broker.client_ids.discard(self._client_id)
        for destination in self._temporary:
            self._broker.queues.pop(destination).delete()

    def _resolve(self, name: str) -> str:
        """Return what all clients call it. A temporary queue is made at its first mention."""
        if not name.startswith("/temp-queue/"):
            return name
        destination = f"{_TEMPORARY}ID:peer:{self._number}:{name.removeprefix('/temp-queue/')}"
        self._temporary[destination] = name
        self._broker.queue(destination)
        return destination

    def _destination_of(self, frame: wire.Frame) -> str:
        name = super()._destination_of(frame)
        refuse_unsupported(name, _UNSUPPORTED_DESTINATIONS)
        name = self._resolve(name)
        return name if name.startswith(("/queue/", "/topic/", _TEMPORARY)) else f"/queue/{name}"

    def _check_send(self, frame: wire.Frame) -> Step:
        destination, headers = self._destination_of(frame), first_values(frame)
        if destination.startswith(_TEMPORARY) and destination not in self._broker.queues:
            name = f"temp-queue://{destination.removeprefix(_TEMPORARY)}"
            fault = "org.apache.activemq.DestinationDoesNotExistException"
            raise Refusal(name, f"{fault}: The destination {name} does not exist.")
        for name in _NOT_PASSED_ON:
            headers.pop(name, None)
        if headers.pop("persistent", None) == "true":
            headers["persistent"] = "true"
        if "reply-to" in headers:
            headers["reply-to"] = self._resolve(headers["reply-to"])
        number, expires = next(self._broker.numbers), _number(headers, "expires", 0)
        delay = max(0, _number(headers, "AMQ_SCHEDULED_DELAY", 0))
        if headers.pop("AMQ_SCHEDULED_DELAY", None) is not None:
            headers["scheduledJobId"] = f"ID:peer:{number}"
        headers["expires"] = str(expires and expires + delay)
        headers["priority"] = str(min(max(_number(headers, "priority", 4), 0), 9))
        headers.setdefault("timestamp", str(wall_millis()))
        expires_at = trio.current_time() + seconds_until(expires) if expires else math.inf
        message = Message(number, destination, list(headers.items()), frame.body, 0, expires_at)
        return partial(self._broker.schedule, message, delay / 1000)

    def _check_settlement(self, frame: wire.Frame, name: str) -> Step:
        if name in self._put_back and not any(
            name in each.unacknowledged for each in self._consumers.values()
        ):
            self._put_back.remove(name)
            return nothing
        consumer = self._holder_of(frame, name)
        names = consumer.covered_by(name) if frame.command == "ACK" else [name]
        numbers = {consumer.unacknowledged[each][0].number for each in names}

        def settle() -> None:
            for message in consumer.release(names):
                if frame.command == "NACK" and self._outlasts(consumer):
                    self._broker.bury(message)
            if self._consumers.get(consumer.id) is not consumer:  # It left before the COMMIT.
                consumer.queue.remove(lambda each: each.number in numbers)
            consumer.queue.dispatch()

        if (transaction := frame.headers.get("transaction")) in self._transactions:
            # Or a transaction could never take more messages than the prefetch.
            self._extended.setdefault(transaction, []).extend([consumer] * len(names))
            consumer.window += len(names)
            consumer.queue.dispatch()
        return settle

    def _finish(self, transaction: str, steps: list[Step]) -> None:
        for consumer in self._extended.pop(transaction, ()):
            consumer.window -= 1
        super()._finish(transaction, steps)

    def _id_in_use(self, id: str) -> Refusal:
        return unsupported("two subscriptions with one id")

    def _new_consumer(self, frame: wire.Frame, id: str, destination: str, mode: str) -> Consumer:
        prefetch = _number(first_values(frame), "activemq.prefetchSize", 1000)
        if (durable := frame.headers.get(_DURABLE_NAME)) is not None:
            queue = self._durable_queue(durable, destination)
        elif destination.startswith("/topic/"):
            queue = self._broker.topics.bind(destination, self._broker.new_queue())
        elif destination.startswith(_TEMPORARY) and destination not in self._temporary:
            raise unsupported("reading the temporary queue of another connection")
        else:
            queue = self._broker.queue(destination)
        exclusive = frame.headers.get("activemq.exclusive", "").lower() == "true"
        return Consumer(
            id, destination, mode, queue, prefetch, self._deliver, is_exclusive=exclusive
        )

    def _durable_queue(self, name: str, topic: str) -> Queue:
        broker, key = self._broker, (self._client_id, name)
        if not topic.startswith("/topic/"):
            raise Refusal("Invalid Subscription: cannot durably subscribe to a Queue destination!")
        if (queue := broker.durables.get(key)) is not None:
            if queue.consumers:
                raise Refusal(
                    f"Durable consumer is in use for client: {key[0]} and subscriptionName: {name}"
                )
            if broker.topics.topic_of(queue) == topic:
                return queue
            broker.topics.delete(queue)
        queue = broker.durables[key] = broker.topics.bind(topic, broker.new_queue())
        return queue

    def _check_unsubscribe(self, frame: wire.Frame) -> Step:
        if (name := frame.headers.get(_DURABLE_NAME)) is None:
            return super()._check_unsubscribe(frame)
        if (queue := self._broker.durables.get((self._client_id, name))) is None:
            raise Refusal(
                f"No durable subscription exists for clientID: {self._client_id} "
                f"and subscriptionName: {name}"
            )
        if queue.consumers:
            raise Refusal("Durable consumer is in use")
        self._broker.topics.delete(self._broker.durables.pop((self._client_id, name)))
        return nothing

    def _deliver(self, consumer: Consumer, message: Message) -> None:
        name = id = f"ID:peer:{message.number}"
        if consumer.mode != "auto":
            if self._version == "1.2":
                name = f"ID:peer:{next(self._broker.numbers)}"
            consumer.hold(name, message)
        headers = dict(message.headers) | dict(self._envelope(consumer, message, id, name))
        for each in headers.keys() & {"destination", "reply-to"}:
            headers[each] = self._temporary.get(headers[each], headers[each])
        if message.returns:
            headers["redelivered"] = "true"
        is_text = "content-length" not in headers and headers.get("amq-msg-type") != "bytes"
        self._send("MESSAGE", list(headers.items()), message.body, text=is_text)

    def _outlasts(self, consumer: Consumer) -> bool:
        """Whether its queue stays when it leaves."""
        is_topic = consumer.destination.startswith("/topic/")
        return not is_topic or consumer.queue in self._broker.durables.values()

    def _let_go(self, consumer: Consumer, *, is_closing: bool) -> None:
        self._put_back.update(consumer.unacknowledged)
        messages = consumer.release_all()
        if not self._outlasts(consumer):
            self._broker.topics.delete(consumer.queue)
        elif consumer.destination.startswith("/topic/"):
            consumer.queue.put_back(messages)  # With nothing to show that they were delivered.
        else:
            consumer.queue.put_back(each.returned() for each in messages)
