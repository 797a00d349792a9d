"""Publishing into streams and reading them in order."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Unpack

from ..._common.content import HeadersLike, Payload, snapshot
from ..._common.options import require_count, require_seconds
from ..._engine.reports import traceable
from .batch import Batch, open_batch
from .config import ConsumerConfig, DeliverPolicy, checked_name
from .errors import JetStreamError
from .inbox import DEFAULT_BYTES, DEFAULT_HEARTBEAT
from .management import Management
from .mapping import Json, require_aware, timestamp
from .message import StoredMsg
from .ordered import OrderedMessages, OrderedReader
from .publisher import Publisher
from .publishing import (
    PubAck,
    PublishOptions,
    add_to_counter,
    pub_ack,
    publish_headers,
    require_ttl_kept,
    schedule_headers,
    store_fields,
)
from .stored import MOST_SUBJECTS, get_many


class Streams(Management):
    """The part of `JetStream` that knows streams and consumers, and on which the stores stand."""

    @traceable
    async def publish(
        self,
        subject: str,
        data: Payload = b"",
        *,
        headers: HeadersLike | None = None,
        schedule: datetime | str | None = None,
        schedule_target: str | None = None,
        schedule_source: str | None = None,
        schedule_ttl: float | None = None,
        schedule_time_zone: str | None = None,
        timeout: float = 5.0,
        **options: Unpack[PublishOptions],
    ) -> PubAck:
        """Store a message, and return the stream's acknowledgement.

        ``options`` are ``msg_id``, ``ttl`` and the expectations of `PublishOptions`.

        With ``schedule``, an aware datetime or a pattern such as ``"@every 5m"``, the stream
        later copies the message to ``schedule_target``. A subject holds one schedule. The target
        is required, and is another subject of the same stream. A time in the past means now. A
        cron pattern has six fields, and is in UTC unless ``schedule_time_zone`` names a zone, such
        as ``"Europe/Oslo"``. From server 2.12; patterns and ``schedule_source`` from 2.14.

        It keeps trying until ``timeout`` while that cannot store the message twice: while no stream
        answers, as during an election, and with a ``msg_id`` also if the answer is lost. The
        acknowledgement may then say ``duplicate``. A subject that no stream stores raises
        `NoResponders` after half a second.

        After a cancellation, or an error with ``outcome_unknown``, the message may be stored: send
        it again under the same ``msg_id``.
        """
        self._api.require_own_thread()
        require_seconds("timeout", timeout)
        data = snapshot(data)
        fields = publish_headers(headers, options)
        timing = schedule, schedule_target, schedule_source, schedule_ttl, schedule_time_zone
        if timing != (None, None, None, None, None):
            fields = await schedule_headers(self._api, *timing) + (fields or [])
        if (ttl := options.get("ttl")) is not None:
            await self._api.require_level(1, "a message's ttl")
        ack = pub_ack(await store_fields(self._api, subject, data, fields, timeout))
        if ttl is not None:
            await require_ttl_kept(self._api, ack.stream, ttl)
        return ack

    @traceable
    async def increment(
        self, subject: str, by: int = 1, *, headers: HeadersLike | None = None, timeout: float = 5.0
    ) -> int:
        """Add to a counter in a stream with ``allow_msg_counter``, and return the new total.

        ``by`` may be negative, and of any size. After a cancellation, or an error with
        ``outcome_unknown``, it may have been added. From server 2.12.
        """
        return await add_to_counter(self._api, subject, by, headers, timeout)

    def batch(self, *, timeout: float = 5.0) -> AbstractAsyncContextManager[Batch]:
        """Store messages all together or not at all: ``async with js.batch() as batch``.

        It commits when the block ends normally. An exception or a cancellation in the block
        stores nothing. Only if the commit itself is cancelled, or fails with ``outcome_unknown``,
        may the whole batch be stored with no ``ack``. ``timeout`` is for each message, and for
        the commit. The stream needs ``allow_atomic``. From server 2.12.

        Core NATS subscribers to its subjects may see an empty message at its end.
        """
        return open_batch(self._api, timeout)

    def publisher(self, *, window: int = 1024) -> Publisher:
        """Publish with up to ``window`` acknowledgements outstanding, in an ``async with``."""
        return Publisher(self._api, window)

    async def get_messages(
        self,
        stream: str,
        seq: int | None = None,
        *,
        start_time: datetime | None = None,
        subject: str | None = None,
        max_messages: int = 1024,
        max_bytes: int = DEFAULT_BYTES,
    ) -> list[StoredMsg]:
        """Return stored messages in order, from the first, from ``seq`` or from ``start_time``.

        ``subject`` is a filter. The list ends at ``max_messages``, or with the message that
        reaches ``max_bytes``, so only an empty one says that there are no more. This is a direct
        get, as in `get_message`. From server 2.11. Safe to cancel.

        To read on, ask from the last ``seq`` plus one. ``max_bytes`` may be at most 32 MiB. From
        another account, the export needs ``response_type: stream``.
        """
        query: Json = {"next_by_subj": ">" if subject is None else _checked_filter(subject)}
        if start_time is None:
            query["seq"] = 1 if seq is None else seq
            require_count("seq", query["seq"])
        elif seq is None:
            require_aware("start_time", start_time)
            query["start_time"] = timestamp(start_time)
        else:
            raise ValueError("give either seq or start_time")
        messages, _ = await get_many(self._api, stream, query, max_messages, max_bytes)
        return messages

    async def get_last_messages(
        self,
        stream: str,
        subjects: str | Sequence[str],
        *,
        up_to_seq: int | None = None,
        up_to_time: datetime | None = None,
        max_bytes: int = DEFAULT_BYTES,
    ) -> list[StoredMsg]:
        """Return the last message of each subject that matches, all as of one moment.

        That is now, or ``up_to_seq``, or ``up_to_time``. It never returns only some: over
        ``max_bytes``, or 1,024 subjects, it raises `JetStreamError`. This is a direct get, as in
        `get_message`. From server 2.11. Safe to cancel.
        """
        filters = [subjects] if isinstance(subjects, str) else list(subjects)
        if not filters:
            raise ValueError("subjects must not be empty")
        query: Json = {"multi_last": list(map(_checked_filter, filters)), "up_to_seq": up_to_seq}
        if up_to_seq is not None:
            require_count("up_to_seq", up_to_seq)
            if up_to_time is not None:
                raise ValueError("give either up_to_seq or up_to_time")
        elif up_to_time is not None:
            require_aware("up_to_time", up_to_time)
            query["up_to_time"] = timestamp(up_to_time)
        messages, left_out = await get_many(self._api, stream, query, MOST_SUBJECTS, max_bytes)
        if up_to_seq is not None and not messages:
            # A file stream finds nothing up to a sequence that it has yet to reach.
            query["up_to_seq"] = None
            latest, left_out = await get_many(self._api, stream, query, MOST_SUBJECTS, max_bytes)
            if any(message.seq > up_to_seq for message in latest):
                return []
            messages = latest
        if left_out:
            raise JetStreamError(
                f"the last messages in {stream!r} pass max_bytes={max_bytes}: "
                f"{left_out} did not fit",
                code=413,
            )
        return messages

    def ordered(
        self,
        stream: str,
        *,
        filter_subjects: str | Sequence[str] = (),
        deliver_policy: DeliverPolicy | None = None,
        opt_start_seq: int | None = None,
        opt_start_time: datetime | None = None,
        headers_only: bool = False,
        max_messages: int = 1024,
        max_bytes: int = DEFAULT_BYTES,
        heartbeat: float = DEFAULT_HEARTBEAT,
    ) -> OrderedMessages:
        """Read a stream in order, each message once: ``async with js.ordered(...)``.

        Reading starts at the first message, or at ``opt_start_seq`` or ``opt_start_time``, or
        where ``deliver_policy`` says. After a reconnect, a restart or a lost message it resumes
        by sequence, so ``last_per_subject`` may then show a superseded message before its
        successor. It raises `StreamNotFound` once the stream is deleted, also if another has taken
        its name. The last three options are those of `Consumer.consume`.

        If the stream's limits remove messages before they are read, the next one has
        ``gap_before``. What a filter leaves out does not set it.
        """
        implied: DeliverPolicy | None = None
        if opt_start_seq is not None:
            require_count("opt_start_seq", opt_start_seq)
            implied = "by_start_sequence"
        elif opt_start_time is not None:
            implied = "by_start_time"
        filters = [filter_subjects] if isinstance(filter_subjects, str) else list(filter_subjects)
        if deliver_policy == "last_per_subject" and not filters:
            filters = [">"]  # the server insists on one
        config = ConsumerConfig(
            deliver_policy=deliver_policy or implied,
            opt_start_seq=opt_start_seq,
            opt_start_time=opt_start_time,
            filter_subject=filters[0] if len(filters) == 1 else None,
            filter_subjects=filters if len(filters) > 1 else None,
            headers_only=headers_only or None,
        )
        checked_name("stream", stream)
        return OrderedMessages(
            OrderedReader(self._api, stream, config, max_messages, max_bytes, heartbeat)
        )


def _checked_filter(subject: str) -> str:
    """To the server a malformed filter matches nothing, which would look like an empty stream."""
    if not isinstance(subject, str) or any(part.split() != [part] for part in subject.split(".")):
        raise ValueError(f"a filter must be a subject, and {subject!r} is not")
    return subject
