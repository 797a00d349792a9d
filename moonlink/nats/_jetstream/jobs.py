"""A JetStream consumer as a worker's source.

A job that has to wait is copied to the workers' own stream, whose consumer has no limit on
deliveries, on waiting jobs or on age, and waits there by a delayed NAK. Its record is a small
message of its own, so it also serves a job that waits on its source.
"""

import math
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import TypeAlias, cast

import trio

from ..._common.errors import Disconnected, MoonlinkError, NoResponders, Timeout
from ..._common.events import State
from ..._engine.tasks import background_task
from ..._workers import records
from ..._workers.jobs import Job, JobChannel, Jobs, Options
from .._core.jobs import is_servers
from .._wire.encoder import header_block
from .api import endpoint
from .config import ConsumerInfo, StreamInfo
from .consumer_watch import FRESH, SECONDS_BETWEEN_LOOKS, ConsumerWatch
from .errors import JetStreamError, understanding
from .job_store import STREAM, DeadLetterSubject, JobStore, Listing
from .keyed import Ack, ConsumerLock, Gaps, RecentAcks, require_fit_for_keys
from .mapping import load, nanoseconds
from .message import AckQueue, Delivery, Settlement, ack_tokens, count_in, term_body
from .reader import MessageChannel, Reader

OpenReader: TypeAlias = Callable[[ConsumerInfo], tuple[MessageChannel, Reader]]

_BEATS_PER_ACK_WAIT = 3
_SHORT_LIVED = 60.0
_EARLY = 0.1
"""A job that comes back so little ahead of its time is held, and not sent away again."""
_LONGEST_NAK = 86400.0

_ACK = "Moonlink-Ack"
_CONSUMER_CREATED = "Moonlink-Consumer-Created"
_LEFT_PENDING = "Moonlink-Left-Pending"
_LETTER_AFTER = "Moonlink-Letter-After"

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?)(ns|us|µs|ms|s|m|h|)")


class ConsumerJobs(Jobs[Delivery]):
    waits_hold_up_others = False

    def __init__(self, info: ConsumerInfo, open_reader: OpenReader, options: Options) -> None:
        self._messages, self._reader = open_reader(info)
        self.api = self._reader.api
        self._nc = self.api.nc
        super().__init__(self.api.connection)
        self.channel = self._channel(self._messages, self._reader, are_copies=False)
        self.redelivers = info.config.ack_policy != "none"
        self.watch = ConsumerWatch(self._reader, self._note_change)
        self.acks = AckQueue(self.api.internals, self.watch.may_repeat, self.warn)
        self.store = JobStore(self.api, info)
        named = options.dead_letter
        self.named = DeadLetterSubject(self.api, info, named) if named else None
        self.is_keyed = options.key is not None
        self.lock = ConsumerLock(self.store, self.stand_by, self._lifecycle.close_timeout)
        self._recent_acks = RecentAcks()
        self.gaps = Gaps(self._has_all_pending)
        self.most_held_by_key = (info.config.max_ack_pending or 0) + options.most_running
        self.held: dict[object, _Job] = {}
        """By their sequences as text, except for copies."""
        self.cut_short: list[_Job] = []
        self._open_reader = open_reader
        self.max_attempts = self._most_attempts()
        self._until_beat = trio.CancelScope()
        self._waiting: ConsumerInfo | None = None
        self._has_waiting = trio.Event()
        self._declaring = trio.Lock()

    @property
    def info(self) -> ConsumerInfo:
        return self._reader.info

    def _channel(
        self, messages: MessageChannel, reader: Reader, *, are_copies: bool
    ) -> JobChannel[Delivery]:
        deliveries = cast(trio.abc.ReceiveChannel[Delivery], messages)
        return JobChannel(deliveries, reader, partial(_Job, self, are_copies))

    def _most_attempts(self) -> float:
        return (self.redelivers and self._reader.inbox.attempts) or math.inf

    def _note_change(self, former_ack_wait: float) -> None:
        self.max_attempts = self._most_attempts()
        if self._reader.inbox.ack_wait < former_ack_wait:
            self._until_beat.cancel()

    @property
    def keeps_records(self) -> bool:
        """Whether the consumer outlives its worker, so that a later one could use them."""
        config = self.info.config
        lasts = bool(config.durable_name) or (config.inactive_threshold or 0) > _SHORT_LIVED
        return self.redelivers and lasts

    @property
    def keeps_order(self) -> bool:
        return self.info.config.max_ack_pending == 1

    @property
    def has_lost_lock(self) -> bool:
        return self.lock.is_lost

    def exclusively(self, on_standby: Callable[[], None]) -> AbstractAsyncContextManager[object]:
        if not self.is_keyed:
            return nullcontext()
        require_fit_for_keys(self.info.config, lasts=self.keeps_records)
        return self.lock.hold(self._reader.inbox.ack_wait, on_standby)

    async def _has_all_pending(self) -> bool:
        path = endpoint("CONSUMER.INFO", self.info.stream_name, self.info.name)
        info = load(await self.api.call(path), ConsumerInfo)
        # The server may have a finished job's ack, and then that job would pass for a lost one.
        held = [
            job
            for job in self.held.values()
            if not (job.is_copy or job.is_settled or job.is_finished)
        ]
        return (
            sum(job.position <= info.delivered.stream_seq for job in held) >= info.num_ack_pending
        )

    async def confirm_ack(self, message: Delivery, position: int) -> None:
        """Return once the server has recorded it, or no later job of this run can depend on it."""
        recent, watch, has_failed = self._recent_acks, self.watch, False
        while self._nc.state is not State.CLOSED and await watch.may_repeat(message.received_at):
            await self._repeat(recent.take_in_doubt(self._nc.statistics().reconnects, position))
            # A server that has forgotten the delivery is silent until a pull has repeated it.
            if has_failed and self._reader.is_stopped:
                return
            with suppress(Disconnected, NoResponders, Timeout):
                await self.api.request(message.ack_subject, b"+ACK", timeout=self.api.timeout)
                message.note_settled("ack")
                recent.note_confirmed(Ack(position, message.ack_subject, message.received_at))
                return
            has_failed = True
            recent.note_unanswered()
            await trio.sleep(FRESH)
            await watch.refresh()

    async def _repeat(self, acks: list[Ack]) -> None:
        for position, subject, arrived_at in acks:
            # The stream may have lost its last messages, and given that sequence to a new job.
            if str(position) not in self.held and self.watch.is_current(arrived_at):
                self.acks.send(subject, b"+ACK", arrived_at)
        await self.acks.wait_until_confirmed()

    @asynccontextmanager
    async def dead_letters(self) -> AsyncIterator[Listing]:
        listing = Listing(self.api, self.info, self.store)
        await listing.find_places(self.named)
        yield listing

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        if self.named is not None and self._nc.state is State.CONNECTED:
            with suppress(MoonlinkError):  # It is checked again before each letter.
                await self.named.check()
        async with (
            background_task(self._keep_alive, "moonlink.keep-alive"),
            background_task(self._follow_consumer, "moonlink.consumer-info"),
            background_task(self.acks.run, "moonlink.acks"),
        ):
            try:
                async with self._messages:
                    yield
            finally:
                # Only now, or this worker's own pull would take them again, at one delivery more.
                for job in self.cut_short:
                    job.nak()
            with trio.move_on_after(self._reader.inbox.ack_wait):  # Then they come again anyway.
                await self.acks.wait_until_confirmed()
            if self.acks:
                self.warn(f"{len(self.acks)} finished job(s) were not settled, and may come again")

    # The jobs that wait in the workers' stream.

    async def read_waiting(self, serve: Callable[[JobChannel[Delivery]], Awaitable[None]]) -> None:
        while self.keeps_records and not self._reader.is_stopped:
            with suppress(MoonlinkError):
                # Another worker may have set jobs aside, and then have gone.
                if info := self._waiting or await self.store.find_consumer():
                    self._waiting = info
            if self._waiting is not None:
                try:
                    messages, reader = self._open_reader(self._waiting)
                    async with messages:
                        await serve(self._channel(messages, reader, are_copies=True))
                except MoonlinkError as error:
                    self.warn_of_unread_retries(error)
                finally:
                    self._waiting, self._has_waiting = None, trio.Event()
            with trio.move_on_after(SECONDS_BETWEEN_LOOKS):
                await self._has_waiting.wait()

    async def declare_waiting(self) -> None:
        ack_wait = self._reader.inbox.ack_wait
        async with self._declaring:
            if self._waiting is None or self._waiting.config.ack_wait != ack_wait:
                self._waiting = await self.store.declare_consumer(ack_wait)
                self._has_waiting.set()

    async def _follow_consumer(self) -> None:
        if self.redelivers:
            await self.watch.follow(self.held)

    async def _keep_alive(self) -> None:
        with suppress(MoonlinkError):  # Only a closed client raises, which the source tells of.
            while self.redelivers:
                ack_wait = self._reader.inbox.ack_wait
                if self._waiting is not None:
                    ack_wait = min(ack_wait, self._waiting.config.ack_wait or ack_wait)
                # A lost link may have taken the last ones with it, so the next link gets more.
                with trio.move_on_after(ack_wait / _BEATS_PER_ACK_WAIT) as self._until_beat:
                    await self._nc.wait_state(State.RECONNECTING)
                await self._nc.wait_state(State.CONNECTED, State.DRAINING)
                for job in list(self.held.values()):
                    for subject in job.unsettled():
                        await self.acks.keep_alive(subject)
                # A push consumer's unread messages wait here, with their ack_wait running.
                for message in list(self._reader.unread):
                    if message.settlement is None:
                        await self.acks.keep_alive(message.ack_subject)

    async def source_stream(self) -> tuple[StreamInfo, datetime] | None:
        """Return the source's stream and the server's time, if this user may see them."""
        with suppress(MoonlinkError):
            path = endpoint("STREAM.INFO", self.info.stream_name)
            if reply := await self.api.call_if_permitted(path):
                with understanding(path):
                    return load(reply, StreamInfo), datetime.fromisoformat(reply["ts"])
        return None


def _numbers_in(id: str) -> tuple[int, int]:
    seq, _, stored_at = id.partition("-")
    return count_in(seq) or 0, count_in(stored_at) or 0


class _Job(Job[Delivery]):
    """A delivery from the source, or of a copy from the workers' stream."""

    deliveries: str
    """As an ack subject gives it. A stall may have brought more since this one."""
    _original: str | None = None
    """The ack subject of a copy's original, while it is known to be the same consumer's."""
    _is_original_pending = False
    """Whether that was left unacknowledged, so that the next job in order has to wait."""
    _is_counted_as_crash = False
    _record_seq: int | None = None
    _other_seqs: tuple[int, ...] = ()
    _saved: tuple[records.Record, int | None] | None = None
    _letter_after: int | None = None
    """Where the named place ended before its dead letter was first sent there."""

    def __init__(self, jobs: ConsumerJobs, is_copy: bool, message: Delivery) -> None:
        _, _, _, deliveries, seq, delivery_seq, stored_at, _ = ack_tokens(message.ack_subject)
        # The time tells it from the same sequence of a stream that was deleted and made again.
        id = message.subject.rpartition(".")[2] if is_copy else f"{seq}-{stored_at}"
        Job.__init__(self, message, is_copy, id)
        self._jobs = jobs
        self._delivery = message
        self.deliveries = deliveries
        self._name = self if is_copy else seq
        if not jobs.redelivers:
            return
        if (held := jobs.held.setdefault(self._name, self)) is not self:
            if held.id == id:
                self.is_duplicate, held.deliveries = True, deliveries
            else:
                for job in list(jobs.held.values()):
                    job.note_sequence_reused(self)
                jobs.held[seq] = self
        if not jobs.watch.is_busy:
            jobs.watch.note_busy()
        if is_copy or deliveries != "1" or jobs.max_attempts == 1:
            self.is_repeat, self.must_move = bool(seq), not is_copy
        if jobs.is_keyed and not is_copy and seq:
            self.position = int(seq)
            self.is_after_gap = jobs.gaps.note_delivery(int(delivery_seq))

    @property
    def origin(self) -> str:
        return self.message.subject

    @property
    def is_settled(self) -> bool:
        return self._jobs.redelivers and self.message.settlement is not None

    @property
    def is_open(self) -> bool:
        return not self.is_settled

    def note_sequence_reused(self, by: "_Job") -> None:
        """The stream has lost its messages from that sequence on, which may include this one."""
        (seq, stored_at), (new_seq, new_time) = _numbers_in(self.id), _numbers_in(by.id)
        if not self.is_copy and (seq == new_seq or (seq > new_seq and stored_at < new_time)):
            # As if older than any consumer, so that no answer for it is sent.
            self._delivery.received_at = -math.inf
            self._let_go()

    def unsettled(self) -> list[str]:
        """Return the ack subjects that are to be kept alive."""
        subjects = [] if self.is_settled else [self._delivery.ack_subject]
        if self._is_original_pending and self._original is not None:
            subjects.append(self._original)
        return subjects

    async def wait_for_earlier_jobs(self) -> None:
        await self._jobs.gaps.wait_until_closed()

    async def recall(self) -> None:
        jobs = self._jobs
        if self.is_copy:
            self._other_seqs = (self._delivery.metadata.stream_seq,)
            stored = await jobs.store.read_record(self.id)
        else:
            # Its last run may have ended with the process, and a first run is not written down.
            self.record = records.Record(crashes=int(self._delivery.metadata.num_delivered > 1))
            stored = None
            with suppress(MoonlinkError):  # In doubt, it runs again.
                stored = await jobs.store.read_record(self.id) if jobs.keeps_records else None
        if stored is not None:
            self.record, self._record_seq = records.Record.read(stored.headers), stored.seq
            self._letter_after = count_in(stored.headers.get(_LETTER_AFTER, ""))
            self._saved = self.record, self._letter_after
        if self.record.due <= records.now() + _EARLY:
            self.wakes_at = self.record.due
        if self.is_copy:
            await self._restore()

    async def _restore(self) -> None:
        copy, headers = self._delivery, self._delivery.headers
        if records.PARTS in headers:
            parts = await self._jobs.store.read_parts("wait", self.id, headers)
            self._other_seqs += tuple(part.seq for part in parts)
            block, data = records.joined(headers, (part.data for part in parts))
        else:
            block, data = header_block(records.restored(headers, is_servers)), copy.data
        original = headers.get(_ACK, "")
        if ack_tokens(original)[1:3] != [self._jobs.info.stream_name, self._jobs.info.name]:
            raise ValueError(f"{copy!r} is not a job that a worker has set aside")
        if headers.get(_CONSUMER_CREATED) == self._jobs.watch.created.isoformat():
            self._original, self._is_original_pending = original, _LEFT_PENDING in headers
        self.message = copy.as_original(
            original, records.origin_of(headers), block, data, self.record.failures + 1
        )

    async def save(self, record: records.Record) -> None:
        if self._jobs.keeps_records:
            with suppress(MoonlinkError):
                await self._save(record)

    async def _save(self, record: records.Record) -> None:
        if self._saved == (record, self._letter_after):
            return
        self._saved, headers = None, record.headers()
        if self._letter_after is not None:
            headers.append((_LETTER_AFTER, str(self._letter_after)))
        self._is_counted_as_crash = record.crashes > self.record.crashes
        self._record_seq = await self._jobs.store.save_record(self.id, headers)
        self._saved = record, self._letter_after

    async def set_aside(self) -> bool:
        jobs, message = self._jobs, self.message
        if not jobs.keeps_records or self._is_original_pending:
            return False
        if self.is_copy:
            await self._save(self.record)
            return self.postpone(self.record.due - records.now())
        await jobs.watch.refresh()
        if jobs.keeps_order and not self._is_last_delivery:
            return False
        await self._require_whole()
        await jobs.declare_waiting()
        await self._save(self.record)
        notes = [(_ACK, message.ack_subject), (_CONSUMER_CREATED, jobs.watch.created.isoformat())]
        # With an id it is sent again after a lost link. A copy in doubt would run beside this one.
        notes.append(("Nats-Msg-Id", secrets.token_hex(8)))
        if jobs.keeps_order:
            # Whoever runs the copy keeps the original alive, and acknowledges it in the end.
            await jobs.store.store("wait", self.id, message.raw, [*notes, (_LEFT_PENDING, "true")])
            self._let_go()
        else:
            await jobs.store.store("wait", self.id, message.raw, notes)
            self._settle("ack", b"+ACK")
        return True

    @property
    def _is_last_delivery(self) -> bool:
        return not self.is_copy and int(self.deliveries or 1) >= self._jobs.max_attempts

    async def _require_whole(self) -> None:
        if self._jobs.info.config.headers_only:
            found = await self._jobs.source_stream()
            if found is None or found[0].config.retention != "limits":
                raise ValueError(
                    "a consumer with headers_only delivers no body, so a copy would lack it"
                )

    def postpone(self, delay: float) -> bool:
        if not self._jobs.redelivers or self._is_last_delivery or self._is_original_pending:
            return False
        delay = min(delay, _LONGEST_NAK)
        if not self.is_copy and (backoff := self._jobs.info.config.backoff):
            # The server adds this to any delay.
            deliveries = self._delivery.metadata.num_delivered
            delay -= backoff[min(deliveries, len(backoff)) - 1] - backoff[0]
        elif delay <= 0:
            self._settle("nak", b"-NAK")
            return True
        self._settle("nak", b'-NAK {"delay":%d}' % nanoseconds(delay))
        return True

    async def expiry(self) -> float:
        if self.is_copy or not self._jobs.redelivers:
            return math.inf
        if (found := await self._jobs.source_stream()) is None:
            return math.inf
        (stream, server_time), ttl = found, self.message.headers.get("Nats-TTL", "")
        if not stream.config.allow_msg_ttl:
            ttl = ""
        lifetime = sum(float(count) * _UNITS[unit] for count, unit in _DURATION.findall(ttl))
        lifetimes = [] if ttl.lower() == "never" else [lifetime, stream.config.max_age or 0]
        age = (server_time - self.message.metadata.timestamp).total_seconds()
        return records.now() - age + min(filter(None, lifetimes), default=math.inf)

    async def store_dead_letter(self) -> str:
        jobs, message, named = self._jobs, self.message, self._jobs.named
        await self._require_whole()
        metadata = message.metadata
        notes = self.record.dead_letter_headers(
            message.subject,
            Stream=metadata.stream,
            Consumer=metadata.consumer,
            Sequence=metadata.stream_seq,
        )
        # A job that came from there would go round for ever.
        if named is None or named.subject == message.subject:
            await self.save(self.record)  # So that it does not run again, whatever happens next.
            await jobs.store.store("dead", self.id, message.raw, notes)
            return f"the stream {STREAM}, under {jobs.store.subject('dead', self.id)}"
        stream = None
        with suppress(JetStreamError):  # The subject may belong to another domain or account.
            stream = await named.check()
        if stream is not None and self._letter_after is not None:
            if await named.holds(self.id, stream, self._letter_after):
                return repr(named.subject)
        elif stream is not None:
            self._letter_after = stream.state.last_seq
        await self.save(self.record)
        await named.store(self.id, message.raw, notes, stream)
        return repr(named.subject)

    async def discard(self) -> bool:
        verdict = term_body(self.record.reason)
        if self._original is not None:  # For the server's advisory, which names the job.
            self._answer_original(verdict)
        elif not self.is_copy:
            await self._check_consumer()
            self._settle("term", verdict)
        return True

    def finish_nowait(self) -> bool:
        jobs, message = self._jobs, self.message
        is_plain = not (self.is_repeat or jobs.is_keyed) and jobs.held.get(self._name) is self
        if not (is_plain and jobs.watch.is_surely_current(self._delivery.received_at)):
            return False
        del jobs.held[self._name]
        if message.settlement is None:
            message.settlement = "ack"
            jobs.acks.send(message.ack_subject, b"+ACK", self._delivery.received_at)
        return True

    async def finish(self) -> bool:
        jobs = self._jobs
        if not jobs.redelivers:
            return False
        try:
            if not jobs.watch.is_surely_current(self._delivery.received_at):
                await self._check_consumer()
            if jobs.is_keyed and not self.is_copy:
                with suppress(MoonlinkError):
                    await jobs.confirm_ack(self.message, self.position)
        finally:
            self._settle("ack", b"+ACK")
            if self._is_original_pending:
                self._answer_original(b"+ACK")
            if self._other_seqs or self._record_seq is not None:
                await self._delete_stored()
        return True

    async def _check_consumer(self) -> None:
        if not self.is_copy or self._is_original_pending:
            with trio.move_on_after(2 * FRESH):
                await self._jobs.watch.refresh()

    async def _delete_stored(self) -> None:
        """The record goes last, as a job that still came back without it would run again."""
        store = self._jobs.store
        seqs = [*self._other_seqs, *filter(None, [self._record_seq])]
        try:
            with suppress(MoonlinkError):
                while seqs:
                    await store.delete(seqs[0])
                    del seqs[0]
        finally:
            for seq in seqs:
                self._jobs.acks.send(*store.deletion(seq))

    async def put_back(self) -> None:
        jobs = self._jobs
        if not jobs.redelivers:
            return
        if self.is_settled:
            await self.finish()
            return
        if self._is_last_delivery:
            with trio.move_on_after(2 * FRESH), suppress(MoonlinkError, ValueError):
                if await self.set_aside():
                    return
            jobs.warn(
                f"{self.message!r} was cut short on its last delivery, and stays in its stream"
            )
        jobs.cut_short.append(self)
        if self._is_counted_as_crash:
            await self._save(self.record)

    def nak(self) -> None:
        # A worker with keys starts nothing until it has all the jobs, and holds this one itself.
        if self._jobs.is_keyed or not self.postpone(self.record.due - records.now()):
            self._settle("nak", b"-NAK")

    def _settle(self, how: Settlement, body: bytes) -> None:
        jobs, message = self._jobs, self.message
        if not jobs.redelivers:
            return
        self._let_go()
        if message.settlement is None:
            message.note_settled(how)
            arrived_at = math.inf if self.is_copy else self._delivery.received_at
            if self.is_copy or jobs.watch.is_current(arrived_at):
                jobs.acks.send(message.ack_subject, body, arrived_at)

    def _let_go(self) -> None:
        if self._jobs.held.get(self._name) is self:
            del self._jobs.held[self._name]

    def _answer_original(self, body: bytes) -> None:
        arrived_at, self._is_original_pending = self._delivery.received_at, False
        if self._original is not None and self._jobs.watch.is_current(arrived_at):
            self._jobs.acks.send(self._original, body, arrived_at)
