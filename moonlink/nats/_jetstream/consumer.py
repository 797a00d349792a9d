"""Reading from a named consumer: in batches, or as a flow."""

import logging
import math
from collections import deque
from types import TracebackType

import trio

from ..._common.errors import (
    Disconnected,
    MessageTooLarge,
    MoonlinkError,
    SubscriptionClosed,
)
from ..._common.events import State
from ..._common.options import require_count, require_seconds
from ..._workers.jobs import Jobs
from .._wire.encoder import encode_subject
from .api import Api, endpoint
from .consumer_feed import ConsumerFeed, PacedFeed, PushedFeed
from .errors import JetStreamError
from .feed import check_window
from .fetching import fill_batch
from .info import ConsumerInfo
from .jobs import ConsumerJobs
from .mapping import Json, load
from .message import JetStreamMsg
from .pulling import GRACE, Puller
from .pushing import NamedPusher
from .reading import Reader
from .source import DEFAULT_BYTES, DEFAULT_HEARTBEAT, Ending
from .window import WIDEST

_logger = logging.getLogger("moonlink")

_SLOWEST_HEARTBEAT = 30.0


class Messages(Reader):
    """A consumer's messages as a `trio.abc.ReceiveChannel`. Made by `Consumer.consume`.

    Several tasks may share it. Leaving its block hands unread messages back to the server, which
    costs each one of its ``max_deliver`` attempts. If some have none left, a normal exit raises
    `JetStreamError` with their sequences, and an exit by an exception or a cancellation logs
    that. They stay with the `Consumer` object, for its next `Consumer.fetch` or `Consumer.consume`.
    """

    _feed: ConsumerFeed

    @property
    def pinned(self) -> bool:
        """Whether this reader held its priority group's pin when it last heard from the server."""
        return self._feed.source.pin is not None

    async def aclose(self) -> None:
        """Stop reading. Tasks that wait for a message see the end.

        If nothing is fetched ahead, a task first gets the message that is already on its way to
        it. This finishes even if it is cancelled, in about a second at most.
        """
        self._home.require()
        await self._feed.serve_waiters()
        await super().aclose()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._feed.leave()
        if kind is None and self._feed.stranded is not None:
            raise JetStreamError(self._feed.stranded)
        _log_stranded(self._feed.stranded)


def _log_stranded(report: str | None) -> None:
    if report is not None:
        _logger.warning("%s", report)


class Consumer:
    """A consumer on the server. Made by `JetStream.create_consumer` or `JetStream.consumer`.

    On a consumer with priority groups, `fetch` and `consume` take the ``group`` to pull in,
    which may be left out if there is only one. Under the ``overflow`` policy, ``min_pending`` and
    ``min_ack_pending`` hold a reader back until the backlog reaches either. Under
    ``prioritized``, a lower ``priority`` (0 to 9) is served first, from server 2.12.
    """

    def __init__(self, api: Api, info: ConsumerInfo) -> None:
        self._api = api
        self._info = info
        self._fetch_pins: dict[str | None, str | None] = {}
        # Unread messages that the server would not deliver again. The next reader gets them.
        self._spare: deque[JetStreamMsg] = deque()

    @property
    def name(self) -> str:
        """The consumer's name."""
        return self._info.name

    @property
    def stream(self) -> str:
        """The name of its stream."""
        return self._info.stream_name

    async def info(self) -> ConsumerInfo:
        """Ask the server for the consumer's configuration and progress. Safe to cancel."""
        reply = await self._api.call(endpoint("CONSUMER.INFO", self.stream, self.name))
        self._info = load(reply, ConsumerInfo)
        return self._info

    async def fetch(
        self,
        max_messages: int = 1,
        *,
        min_messages: int | None = None,
        timeout: float = 5.0,
        max_bytes: int | None = None,
        no_wait: bool = False,
        group: str | None = None,
        min_pending: int | None = None,
        min_ack_pending: int | None = None,
        priority: int | None = None,
    ) -> list[JetStreamMsg]:
        """Return up to ``max_messages``: all of them, or those that came within ``timeout``.

        With ``min_messages`` it returns as soon as it has that many, with whatever else is ready.
        ``max_bytes`` limits their subjects, headers and bodies together; if not even the first
        fits, that is `MessageTooLarge`. With ``no_wait``, only what is there now is returned.
        A reconnect ends the batch early, and a call that finds no link within ``timeout`` raises
        `Timeout`. An error that follows some messages is left for the next call to meet.

        Each call costs a round trip more than its pull, so `consume` is faster.

        Cancelling it hands the messages that had arrived back to the server. Any that the server
        would not deliver again are logged, and kept for this object's next `fetch` or `consume`.
        """
        require_count("max_messages", max_messages)
        require_seconds("timeout", timeout)
        if min_messages is not None:
            require_count("min_messages", min_messages)
            if min_messages > max_messages or no_wait:
                raise ValueError("min_messages must not exceed max_messages, nor go with no_wait")
        if self._is_push:
            raise JetStreamError(
                f"consumer {self.name!r} is push based, so it cannot be fetched from: "
                "read it with consume() or a Worker",
                code=409,
            )
        if max_bytes is not None:
            require_count("max_bytes", max_bytes)
        selector = self._selector(group, min_pending, min_ack_pending, priority)
        puller = self._puller(max_messages, max_bytes or DEFAULT_BYTES, DEFAULT_HEARTBEAT, selector)
        self._api.require_home()
        await trio.lowlevel.checkpoint()
        if self._spare:
            puller.adopt(self._spare)
            return self._batch(puller, max_bytes)
        deadline = trio.current_time() + timeout
        await puller.subscribe(max(timeout, GRACE), drains=True)
        puller.pin = self._fetch_pins.get(selector.get("group"))
        try:
            try:
                # Time for the server's last word, and then to ask why there was none.
                with trio.move_on_at(deadline + 2 * GRACE):
                    await fill_batch(puller, deadline, max_bytes, min_messages, wait=not no_wait)
            except MoonlinkError as error:
                may_mend = (
                    isinstance(error, Disconnected) and self._api.nc.state is not State.CLOSED
                )
                if not (puller.messages or may_mend or isinstance(error, SubscriptionClosed)):
                    raise
            finally:
                await puller.finish()
                self._info = puller.info
                self._fetch_pins[selector.get("group")] = puller.pin
        except BaseException:
            _log_stranded(puller.give_up_unread(self._spare))
            raise
        return self._batch(puller, max_bytes)

    def _batch(self, puller: Puller, max_bytes: int | None) -> list[JetStreamMsg]:
        """Take what fits. More may be held, since not every pull can be limited in bytes."""
        batch, room = [], max_bytes or math.inf
        while puller.messages and (room := room - puller.messages[0]._cost) >= 0:
            batch.append(puller.take())
        too_large = not batch and (bool(puller.messages) or puller.ending is Ending.TOO_LARGE)
        _log_stranded(puller.give_up_unread(self._spare))
        if too_large and max_bytes is not None:
            raise MessageTooLarge(f"the next message is larger than max_bytes={max_bytes} allows")
        return batch

    def consume(
        self,
        *,
        max_messages: int | None = None,
        max_bytes: int = DEFAULT_BYTES,
        heartbeat: float = DEFAULT_HEARTBEAT,
        group: str | None = None,
        min_pending: int | None = None,
        min_ack_pending: int | None = None,
        priority: int | None = None,
    ) -> Messages:
        """Read continuously: ``async with consumer.consume() as messages``.

        At most ``max_messages`` and ``max_bytes`` are fetched ahead of the readers; a larger
        message comes alone. A server that misses two of its ``heartbeat`` is asked afresh.

        With ``max_messages`` left out, only what the readers will begin well within ``ack_wait``
        is fetched ahead, going by their pace: from nothing up to 512. With 0 nothing is, and each
        task that waits gets one message. That is also the default if the consumer has a
        ``max_deliver``, or ``ack_policy="none"``, as an unread message uses up a delivery.

        A push consumer sends what its ``max_ack_pending`` and flow control allow. That is answered
        once fewer than half of ``max_messages`` are unread. Their ``ack_wait`` is renewed for as
        long as you receive messages or call ``in_progress``. A repeat takes the place of one that
        is still unread.

        Reading carries on across reconnects, restarts and elections. It raises
        `ConsumerNotFound` or `StreamNotFound` once either is deleted.
        """
        if max_messages is not None:
            require_count("max_messages", max_messages, minimum=0)
        check_window(max_messages or WIDEST, max_bytes, heartbeat)
        selector = self._selector(group, min_pending, min_ack_pending, priority)
        if self._is_push:
            pusher = self._pusher(max_messages or WIDEST, max_bytes, heartbeat)
            return Messages(PushedFeed(pusher, self._spare))
        puller = self._puller(max_messages or WIDEST, max_bytes, heartbeat, selector)
        if max_messages is None and puller.attempts is None:
            return Messages(PacedFeed(puller, self._spare))
        return Messages(ConsumerFeed(puller, self._spare, fetches_ahead=bool(max_messages)))

    def _jobs(self, concurrency: int, dead_letter: str | None) -> Jobs[JetStreamMsg]:
        if dead_letter is not None:
            encode_subject(dead_letter, role="dead_letter")
        if self._info.config.ack_policy == "all":
            raise ValueError(
                "with ack_policy='all', one job's ack would cover others that are running or are "
                "to be retried: use a consumer with ack_policy='explicit'"
            )
        if self._is_push:
            pusher = self._pusher(concurrency, DEFAULT_BYTES, DEFAULT_HEARTBEAT)
            feed = ConsumerFeed(pusher, self._spare, fetches_ahead=True)
        else:
            selector = self._selector(None, None, None, None)
            # Jobs that may wait out a long ack_wait need no quicker watch on a silent server.
            patient = min((self._info.config.ack_wait or 0) / 6, _SLOWEST_HEARTBEAT)
            heartbeat = max(DEFAULT_HEARTBEAT, patient)
            puller = self._puller(concurrency, DEFAULT_BYTES, heartbeat, selector)
            feed = ConsumerFeed(puller, self._spare, fetches_ahead=False)
        return ConsumerJobs(Messages(feed), feed)

    @property
    def _is_push(self) -> bool:
        return bool(self._info.config.deliver_subject)

    def _pusher(self, max_messages: int, max_bytes: int, heartbeat: float) -> NamedPusher:
        return NamedPusher(
            self._api,
            self._info,
            max_messages=max_messages,
            max_bytes=max_bytes,
            heartbeat=heartbeat,
        )

    def _puller(
        self, max_messages: int, max_bytes: int, heartbeat: float, selector: Json
    ) -> Puller:
        return Puller(
            self._api,
            self._info,
            max_messages=max_messages,
            max_bytes=max_bytes,
            heartbeat=heartbeat,
            selector=selector,
        )

    def _selector(
        self,
        group: str | None,
        min_pending: int | None,
        min_ack_pending: int | None,
        priority: int | None,
    ) -> Json:
        """Check the priority options here, since a server ignores those it has no use for."""
        groups, policy = self._info.config.priority_groups or [], self._info.config.priority_policy
        selector: Json = {}
        if group is None and len(groups) == 1:
            group = groups[0]
        if group is not None or groups:
            if group not in groups:
                raise ValueError(f"group must be one of the consumer's {groups}, not {group!r}")
            selector["group"] = group
        for name, value, needed in (
            ("min_pending", min_pending, "overflow"),
            ("min_ack_pending", min_ack_pending, "overflow"),
            ("priority", priority, "prioritized"),
        ):
            if value is not None:
                if policy != needed:
                    raise ValueError(f"{name} needs a consumer with priority_policy={needed!r}")
                selector[name] = value
        return selector

    def __repr__(self) -> str:
        return f"<Consumer {self.name!r} of {self.stream!r}>"
