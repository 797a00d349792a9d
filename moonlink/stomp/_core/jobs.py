"""A STOMP subscription as a worker's source.

STOMP can neither delay a message nor change one. So a job that has to wait is copied, with its
record, to a queue of the worker's own, and the worker holds the first of each such queue until they
are due. The broker's ``redelivered`` header is what shows that a run may have crashed.
"""

import copy
import hashlib
import math
import re
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import trio

from ..._common.errors import Disconnected, MoonlinkError, Outcome, PermissionDenied
from ..._common.events import State
from ..._engine.connection import Connection
from ..._engine.lifecycle import STATES
from ..._engine.link import Link
from ..._engine.parcel import GRACE
from ..._engine.subscription import BaseSubscription, entered, registration_of, was_entered
from ..._engine.tasks import background_task, finish_despite_cancellation, open_bare_nursery
from ..._workers import records
from ..._workers.jobs import Job, JobChannel, Jobs, Options, StoredLetter
from .dialects import Dialect
from .job_queues import (
    ALONE,
    STEPS,
    JobQueues,
    Subscribe,
    canonical,
    copies_of,
    is_queue,
    list_dead_letters,
    reads,
    restore,
    source_name,
)
from .keyed import EXCLUSIVE_CONSUMER, RecordLog, require_fit_for_keys, take_lock
from .message import (
    Message,
    ack_state,
    header_block,
    may_hide_its_body,
    origin_of,
    require_copyable,
)
from .protocol import StompProtocol
from .session import MAX_PREFETCH, Registration, StompSession

_SECONDS_BETWEEN_TRIES = 30.0
_LONGEST_HOLD = 25 * 60.0
"""RabbitMQ closes the link of a consumer that holds a message for half an hour."""
_SECONDS_TO_FINISH_A_MOVE = 2.0
_MOST_RETURNS = 15
"""A quorum queue drops a message that has come back twenty times."""
_SENT_BACK_KEPT = 4096
_SECONDS_TO_COME_BACK = 10.0
"""A job that has not returned this long after its link was lost may have gone to another worker."""

_HOLD_UNTIL = "Moonlink-Hold-Until"
_COPY = "Moonlink-Copy"
_PUT_BACK = "Moonlink-Put-Back"
_SENT_BACK_TO = "Moonlink-Sent-Back-To"

_MESSAGE_ID = re.compile(rb"\nmessage-id:([^\r\n]*)")
_OF_ONE_DELIVERY = re.compile(
    rb"\n(?:ack|message-id|subscription|redelivered|x-(?:delivery|acquired)-count):[^\n]*"
)
_WHAT_TO_ALLOW = (
    "The worker keeps waiting jobs and dead letters in queues whose names begin with 'moonlink.'. "
    "Allow it to create, write and read those, and on RabbitMQ to write to amq.default."
)


def _may_be_queue(dialect: Dialect, source: Registration) -> bool:
    """On Artemis and on an unknown broker, a name alone does not say."""
    if dialect.is_known and not dialect.routes_by_header:
        return is_queue(dialect, source.name)
    default = "MULTICAST" if source.name.startswith("/topic/") else "ANYCAST"
    return bool(dict(source.settings["headers"]).get("subscription-type", default) == "ANYCAST")


class SubscriptionJobs(Jobs[Message]):
    def __init__(
        self,
        connection: Connection[StompProtocol],
        subscription: BaseSubscription[Message],
        registration: Registration,
        subscribe: Subscribe,
        options: Options,
    ) -> None:
        super().__init__(connection)
        self.dead_letter = options.dead_letter
        self.source = registration
        self.sent_back: OrderedDict[str, None] = OrderedDict()
        self.moves: set[trio.Event] = set()
        """One for each job that is being copied, and whose ACK has yet to follow."""
        self._connection = connection
        self._subscription = subscription
        self._subscribe = subscribe
        self._options = options
        dialect, durable = self.dialect, registration.durable_name(self.dialect)
        client_id = cast(StompSession, connection.session).client_id
        owner = client_id if durable and dialect.durables != "queue" else None
        name = source_name(dialect, registration.name, [owner, durable, registration.selector])
        self.queues = JobQueues(connection, name)
        self._lasts = durable is not None or _may_be_queue(dialect, registration)
        self.will_unsubscribe = not was_entered(subscription)
        self.log: RecordLog | None = None
        """With ``key``, under which jobs wait in place."""
        self._locked_link: Link[StompProtocol] | None = None
        self._is_queue_new = False
        # Each subscriber of a topic or a stream has all its messages, and in order.
        if options.key is not None and self._lasts and not registration.position.is_declared:
            self.log = RecordLog(self.queues, subscribe, self.warn)
            self._subscription = self._subscribe_exclusively(
                registration.name, **self._keyed_settings()
            )
            self.source = cast(Registration, registration_of(self._subscription))
        self.channel = JobChannel(self._subscription, self.source, partial(_Job, self, False))
        self._refusal: MoonlinkError | ValueError | None = None
        self._has_tried, self._is_wanted = trio.Event(), trio.Event()

    @property
    def dialect(self) -> Dialect:
        return self._connection.link.protocol.sender.dialect

    @property
    def redelivers(self) -> bool:  # type: ignore[override]
        return self._lasts and self.source.mode != "auto" and not self.source.is_stream

    @property
    def has_lost_lock(self) -> bool:
        return self._locked_link is not None and self._locked_link.cause is not None

    def _keyed_settings(self) -> dict[str, Any]:
        settings = self.source.settings
        self.most_held_by_key = settings["prefetch"] or self.most_held_by_key
        if self.dialect.locks == "exclusive consumer" and is_queue(self.dialect, self.source.name):
            settings["headers"] += (EXCLUSIVE_CONSUMER,)
        return settings | {"prefetch": self.most_held_by_key}

    def _subscribe_exclusively(self, *args: Any, **kwargs: Any) -> BaseSubscription[Message]:
        subscription = self._subscribe(*args, **kwargs)
        cast(Registration, registration_of(subscription)).is_exclusive = True
        return subscription

    @asynccontextmanager
    async def exclusively(self, on_standby: Callable[[], None]) -> AsyncIterator[None]:
        if self.log is None:
            yield
            return

        async def cancel_with_the_link() -> None:
            await self._lifecycle.wait_for(lambda _: self.has_lost_lock)
            block.cancel()  # Another worker may be running these jobs by now.

        is_entered, is_acknowledged = not self.will_unsubscribe, self.source.mode != "auto"
        require_fit_for_keys(self.dialect, is_entered=is_entered, is_acknowledged=is_acknowledged)
        async with AsyncExitStack() as stack:
            await self.stand_by(0)
            link = self._connection.link
            if self.dialect.locks == "exclusive queue":
                await self._require_classic_queue()
                subscribe = self._subscribe_exclusively
                link = await take_lock(self.queues, subscribe, stack, self, on_standby)
            self._locked_link = link
            try:
                with trio.CancelScope() as block:
                    async with background_task(cancel_with_the_link, "moonlink.lock"):
                        yield
            except Disconnected:
                if not self.has_lost_lock:
                    raise

    async def _require_classic_queue(self) -> None:
        name = canonical(self.dialect, self.source.name)[0].removeprefix("/queue/")
        kind = await self.queues.describe(self.source.durable_name(self.dialect) or name)
        self._is_queue_new = kind == "missing"
        if kind == "stream":  # Each run would begin at its end, and skip what came in between.
            raise ValueError("with key=, a stream's subscription needs an x-stream-offset header")
        if kind == "quorum":
            raise ValueError(
                "key= cannot be used on a quorum queue, which counts each restart as a delivery "
                "of every job that waits for its turn, and drops those at its limit: "
                "use a classic queue"
            )

    def dead_letters(self) -> AbstractAsyncContextManager[AsyncIterator[StoredLetter[Message]]]:
        named = self.dead_letter or None
        return list_dead_letters(
            self.dialect, self.queues, self._subscribe, self.source.name, named
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        if self.will_unsubscribe and self.source.mode != "auto":
            self.source.suggest_prefetch(min(self._options.most_running, MAX_PREFETCH))
        if self.dead_letter:
            self.require_elsewhere(self.dead_letter)
            await self.queues.is_known_to_keep(self.dead_letter)
        try:
            async with entered(self._subscription):
                if self._is_queue_new:  # Subscribing has made it, of the broker's default kind.
                    await self._require_classic_queue()
                yield
        finally:
            await self.queues.aclose()
        if self._connection.link.outbox.accepting:
            # So that whoever has waited for the worker finds its acknowledgements read.
            with (
                trio.move_on_after(self._connection.lifecycle.close_timeout),
                suppress(MoonlinkError),
            ):
                await self._connection.link.protocol.round_trip()

    async def flush_acks(self) -> None:
        """Call this before a run that may kill the process.

        A copy can arrive before its original is acknowledged. If that came back too, with its
        lower count, the job would never be given up.
        """
        for is_moved in list(self.moves):
            await is_moved.wait()
        with trio.move_on_after(_SECONDS_TO_FINISH_A_MOVE), suppress(MoonlinkError):
            if self._connection.link.outbox.accepting:
                await self._connection.link.protocol.round_trip()

    def require_elsewhere(self, destination: str) -> None:
        if reads(self.dialect, self.source.name, destination):
            raise ValueError(
                f"{destination} would keep nothing: the worker's own source, "
                f"{self.source.name}, takes what is sent there"
            )

    async def wait_until_out_of_reach(self) -> None:
        endings = (State.CLOSED, State.RECONNECTING) if self.redelivers else (State.CLOSED,)
        await self._lifecycle.wait_for(lambda phase: STATES[phase] in endings)

    async def read_waiting(self, serve: Callable[[JobChannel[Message]], Awaitable[None]]) -> None:
        while self.redelivers:
            try:
                await self._read_waiting(serve)
            except (MoonlinkError, ValueError) as error:
                self._refusal = error
                if isinstance(error, PermissionDenied):
                    error.add_note(_WHAT_TO_ALLOW)
            self._has_tried.set()
            await trio.sleep(_SECONDS_BETWEEN_TRIES)
            if isinstance(self._refusal, PermissionDenied | ValueError):  # Each try is logged.
                self._is_wanted = trio.Event()
                await self._is_wanted.wait()
                self._has_tried = trio.Event()

    async def _read_waiting(self, serve: Callable[[JobChannel[Message]], Awaitable[None]]) -> None:
        prefetches = {self.queues.waiting(ALONE): 1}
        prefetch = min(self._options.batch or self._options.concurrency, MAX_PREFETCH)
        prefetches |= {self.queues.waiting(step): prefetch for step in STEPS}
        if not self.dialect.gives_receipts:
            raise ValueError("a client with receipts=False cannot know that a copy is stored")
        for destination in prefetches:
            self.require_elsewhere(destination)
        await self.queues.try_subscribing(list(prefetches))

        async def serve_one(channel: JobChannel[Message]) -> None:
            await serve(channel)
            for each in channels:  # If its queue was deleted, they all begin again.
                each.source.stop()

        async with AsyncExitStack() as stack:
            channels = []
            for destination, prefetch in prefetches.items():
                headers = self.queues.subscription_headers(destination)
                queue = self._subscribe(destination, prefetch=prefetch, headers=headers)
                await stack.enter_async_context(queue)
                channels.append(
                    JobChannel(queue, registration_of(queue), partial(_Job, self, True))
                )
            self._refusal = None
            self._has_tried.set()
            async with open_bare_nursery() as nursery:
                for channel in channels:
                    nursery.start_soon(serve_one, channel)

    async def require_wait_queues(self) -> None:
        """No job is put where this worker could not fetch it from."""
        await self._has_tried.wait()
        if (refusal := self._refusal) is not None:
            self._is_wanted.set()
            raise copy.copy(refusal)


class _Job(Job[Message]):
    """A delivery from the source, or of a copy from a wait queue."""

    def __init__(self, jobs: SubscriptionJobs, is_copy: bool, message: Message) -> None:
        super().__init__(message, is_copy)
        self._jobs = jobs
        self._dialect = dialect = jobs.dialect
        self._log = None if is_copy else jobs.log
        self._is_redelivered = self._is_counted_as_crash = False
        self._copy_id: str | None = None
        self._has_own_id = dialect.keeps_message_ids or (is_copy and _COPY in message.headers)
        self._block = block = header_block(message)
        if not jobs.redelivers:
            return
        if dialect.keeps_message_ids and (found := _MESSAGE_ID.search(block)):
            # A message that was sent to several queues has one id in them all.
            digest = hashlib.sha256(b"%b\n%a" % (found[1], message.destination))
        else:  # Then like messages share it, which is why `finish` is so careful.
            digest = hashlib.sha256(_OF_ONE_DELIVERY.sub(b"", block))
            digest.update(message.data)
        self.id = digest.hexdigest()[:32]
        self._is_redelivered = b"\nredelivered:true" in block
        self.is_repeat = is_copy or self._is_redelivered or _SENT_BACK_TO.encode() in block
        if dialect.limits_holding:
            self.held_until = trio.current_time() + _LONGEST_HOLD

    @property
    def origin(self) -> str:
        return self.message.destination

    @property
    def is_settled(self) -> bool:
        return ack_state(self.message).verdict is not None

    @property
    def is_open(self) -> bool:
        return not self._jobs.redelivers or (
            origin_of(self.message).is_open and not self.is_settled
        )

    @property
    def is_near_delivery_limit(self) -> bool:
        returns = self.message.headers.get("x-delivery-count", "")[:9]
        return self._is_redelivered and returns.isdecimal() and int(returns) >= _MOST_RETURNS

    async def recall(self) -> None:
        message, headers = self.message, self.message.headers
        if self.is_copy or headers.get(_SENT_BACK_TO) == self._jobs.queues.name:
            if records.ID not in headers or records.PARTS in headers:
                raise ValueError(f"{message!r} is not a job that a worker has set aside")
            self.record, self._copy_id = records.Record.read(headers), headers[records.ID]
            self.wakes_at = min(float(headers.get(_HOLD_UNTIL, "0")), records.now() + STEPS[-1])
            if not self.is_copy and self._jobs.sent_back.pop(self._copy_id, True):
                # Somebody may have taken it from the broker's dead letters, to have it run again.
                self.record = replace(self.record, reason=None, code=None)
            self._block = restore(message, self._dialect)
        if self._log is not None and (record := await self._log.get(self.id)) is not None:
            self.record = record
        elif self.is_copy and _PUT_BACK in headers:
            self.must_move = True
        elif self._is_redelivered and self.wakes_at <= records.now():  # Or it was only being held.
            self.record = replace(self.record, crashes=self.record.crashes + 1)
            self.must_move = True

    async def save(self, record: records.Record) -> None:
        if self._log is not None:
            self._is_counted_as_crash = record.crashes > self.record.crashes
            await self._log.put(self.id, record)
        elif record.crashes > self.record.crashes > 0:
            await self._jobs.flush_acks()

    async def set_aside(self, *more: tuple[str, str]) -> bool:
        jobs, record, now = self._jobs, self.record, records.now()
        if not (jobs.redelivers and self.is_open):
            return False
        if jobs.dead_letter is False and self._dialect.declares_queues and not self._way_back():
            raise ValueError(
                "with dead_letter=False, a job that came through an exchange stays on its queue, "
                "whose dead-letter exchange needs its routing key"
            )
        delay = min(record.due - now, STEPS[-1])
        step = ALONE if record.runs_alone else next(each for each in STEPS if delay <= each)
        notes = [*record.headers(), (_HOLD_UNTIL, f"{now + delay:.3f}"), *more]
        copies = self._copies([*notes, (_COPY, records.new_id())], is_waiting=True)
        await jobs.require_wait_queues()
        await self._move([jobs.queues.waiting(step)], copies)
        return True

    async def expiry(self) -> float:
        headers, name = self.message.headers, self._dialect.expiry_header
        if self.is_near_delivery_limit and not self.is_copy:
            return records.now()
        millis = headers.get(name, "") if name and self._jobs.redelivers else ""
        if self.is_copy or not millis.isdecimal() or (name == "expires" and int(millis) == 0):
            return math.inf
        return int(millis) / 1000 + (0 if name == "expires" else records.now())

    async def store_dead_letter(self) -> str:
        jobs, named = self._jobs, self._jobs.dead_letter
        if may_hide_its_body(self.message) and self._brokers_queue_keeps_it:
            await self._settle(partial(self.message.nack, requeue=False))
            return "the broker's own dead-letter queue"
        notes = self.record.dead_letter_headers(self.origin, Source=jobs.queues.name)
        copies = self._copies(notes, is_waiting=False)
        # A job that came from there would go round for ever.
        places = [named] if named and not reads(self._dialect, self.origin, named) else []
        if not (places and await jobs.queues.is_known_to_keep(places[0])):
            jobs.require_elsewhere(jobs.queues.dead)
            places.insert(0, jobs.queues.dead)
        # If the link breaks before the commit, ActiveMQ delivers it after later jobs of its key.
        await self.save(self.record)
        await self._move(places, copies)
        return " and ".join(places)

    @property
    def _brokers_queue_keeps_it(self) -> bool:
        is_persistent = self.message.headers.get("persistent") == "true"
        return is_persistent and self._jobs.redelivers and not self._dialect.nack_discards

    async def discard(self) -> bool:
        jobs = self._jobs
        if not (self.is_copy and (source := self._way_back())):
            await self._settle(partial(self.message.nack, requeue=False))
            return True
        # Only its source knows where the broker's dead letters go.
        notes = [*self.record.headers(), (_SENT_BACK_TO, jobs.queues.name)]
        jobs.sent_back[self._copy_id or ""] = None
        if len(jobs.sent_back) > _SENT_BACK_KEPT:
            jobs.sent_back.popitem(last=False)
        await self._move([source], self._copies(notes, is_waiting=False))
        return False

    def _way_back(self) -> str | None:
        dialect, origin = self._dialect, self.origin
        if not (origin.startswith("/queue/") and reads(dialect, self._jobs.source.name, origin)):
            return None
        return f"/amq{origin}" if dialect.declares_queues else origin

    def _copies(self, notes: records.Pairs, *, is_waiting: bool) -> list[records.Copy]:
        require_copyable(self.message)
        self._copy_id = self._copy_id or self.id or records.new_id()
        copies = copies_of(
            self.message, self._block, self._dialect, self._copy_id, notes, is_waiting=is_waiting
        )
        if is_waiting and len(copies) > 1:
            raise ValueError(f"{self._dialect.title} takes no frame as large as this job")
        return copies

    async def _move(self, destinations: list[str], copies: list[records.Copy]) -> None:
        """A deploy that came between the copy and the ACK would leave the job there twice."""
        await trio.lowlevel.checkpoint_if_cancelled()
        move = partial(self._store_and_ack, destinations, copies)
        self._jobs.moves.add(is_moved := trio.Event())
        try:
            await finish_despite_cancellation(move, _SECONDS_TO_FINISH_A_MOVE)
        finally:
            self._jobs.moves.remove(is_moved)
            is_moved.set()

    async def _store_and_ack(self, destinations: list[str], copies: list[records.Copy]) -> None:
        jobs = self._jobs
        try:
            await jobs.queues.store(destinations, copies, self.message if jobs.redelivers else None)
        except PermissionDenied as error:
            if any(each.startswith("/queue/moonlink.") for each in destinations):
                error.add_note(_WHAT_TO_ALLOW)
            raise
        # With a log, `finish` follows, and waits for the receipt.
        if self._log is None and not self.is_settled:
            self.is_replaced = await self.finish()

    async def finish(self) -> bool:
        failure = await self._settle(partial(self.message.ack, receipt=self._log is not None))
        if self._log is not None and failure is None:
            await self._log.put(self.id, None)
        if self._has_own_id:
            return self._jobs.redelivers
        # A like message must never be taken for this one, unless this one is sure to come too.
        self.known_until = trio.current_time() + _SECONDS_TO_COME_BACK
        return self._jobs.redelivers and failure is not None and failure.outcome is Outcome.NOT_SENT

    async def put_back(self) -> None:
        jobs = self._jobs
        if not (jobs.redelivers and self.is_open):
            return
        is_due = self.record.due <= records.now()
        if self._log is not None:  # It goes back with all the others, when the subscription ends.
            if self._is_counted_as_crash:
                await self.save(self.record)
        elif self.record.crashes and is_due and self.is_copy:
            # As it is, it would come back marked as redelivered, which counts as one crash more.
            await self.set_aside((_PUT_BACK, "true"))
        elif self._dialect.can_requeue and not (
            jobs.source.is_stopped and (self.is_copy or jobs.will_unsubscribe)
        ):
            await self._settle(partial(self.message.nack, requeue=True))

    async def _settle(self, settle: Callable[..., Awaitable[Any]]) -> MoonlinkError | None:
        """Return why the broker may not have been told."""
        if origin_of(self.message).mode == "auto" or self.is_settled:
            return None
        try:
            await settle(timeout=math.inf)
        except MoonlinkError as error:
            if self._jobs.redelivers:
                self._jobs.warn(
                    f"a job from {self.origin!r} was not settled, and may come again: {error}"
                )
            return error
        except trio.Cancelled:
            with trio.move_on_after(GRACE, shield=True), suppress(MoonlinkError):
                await settle()
            raise
        return None
