"""Publishing into streams and reading them in order."""

from collections.abc import Sequence
from datetime import datetime

from ..._common.content import HeadersLike, Payload, snapshot
from ..._common.options import require_count, require_seconds
from .config import ConsumerConfig, DeliverPolicy, checked_name
from .management import Management
from .ordered import OrderedFeed, OrderedMessages
from .publisher import Publisher
from .publishing import PubAck, publish_headers, require_ttl_kept, store
from .source import DEFAULT_BYTES, DEFAULT_HEARTBEAT


class Streams(Management):
    """The part of `JetStream` that knows streams and consumers, and on which the stores stand."""

    async def publish(
        self,
        subject: str,
        data: Payload = b"",
        *,
        msg_id: str | None = None,
        headers: HeadersLike | None = None,
        ttl: float | None = None,
        expected_stream: str | None = None,
        expected_last_seq: int | None = None,
        expected_last_subject_seq: int | None = None,
        expected_last_msg_id: str | None = None,
        timeout: float = 5.0,
    ) -> PubAck:
        """Store a message, and return the stream's acknowledgement.

        A stream stores each ``msg_id`` once within its ``duplicate_window``. ``ttl`` is rounded
        up to whole seconds, and `math.inf` outlasts the stream's ``max_age``. The message is
        refused unless every ``expected_`` value holds; a sequence of 0 expects no message.

        If no stream answers, as during an election, this tries twice more within half a second
        and then raises `NoResponders`. Nothing else is retried. After a cancellation, or an error
        with ``outcome_unknown``, the message may be stored: send it again under the same
        ``msg_id``.
        """
        telemetry = self._api.reports.telemetry
        if telemetry and (traced := telemetry.intercept(self.publish)):
            return await traced(
                subject,
                data,
                msg_id=msg_id,
                headers=headers,
                ttl=ttl,
                expected_stream=expected_stream,
                expected_last_seq=expected_last_seq,
                expected_last_subject_seq=expected_last_subject_seq,
                expected_last_msg_id=expected_last_msg_id,
                timeout=timeout,
            )
        require_seconds("timeout", timeout)
        data = snapshot(data)
        fields = publish_headers(
            headers,
            msg_id,
            ttl,
            expected_stream,
            expected_last_seq,
            expected_last_subject_seq,
            expected_last_msg_id,
        )
        if ttl is None:
            return await store(self._api.request, subject, data, fields, timeout)
        await self._api.require_level(1, "a message's ttl")
        ack = await store(self._api.request, subject, data, fields, timeout)
        await require_ttl_kept(self._api, ack.stream, ttl)
        return ack

    def publisher(self, *, window: int = 1024) -> Publisher:
        """Publish with up to ``window`` acknowledgements outstanding, in an ``async with``."""
        return Publisher(self._api, window)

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
        """Read a stream in order, with no gap and no repeat: ``async with js.ordered(...)``.

        Reading starts at the first message, or at ``opt_start_seq`` or ``opt_start_time``, or
        where ``deliver_policy`` says. After a reconnect, a restart or a lost message it resumes
        by sequence, so ``last_per_subject`` may then show a superseded message before its
        successor. It raises `StreamNotFound` once the stream is deleted, also if another has taken
        its name. The last three options are those of `Consumer.consume`.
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
            OrderedFeed(self._api, stream, config, max_messages, max_bytes, heartbeat)
        )
