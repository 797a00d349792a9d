"""Declaring streams and consumers: creating them, or else changing what differs."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, TypeVar

import trio

from ..._common.errors import Timeout
from ..._common.options import require_instance
from .api import Api, endpoint, has_leader, no_leader
from .config import (
    ConsumerConfig,
    ConsumerInfo,
    StreamConfig,
    StreamInfo,
    covers,
    filters_of,
    require_stated_lifetime,
)
from .consumer import Consumer
from .errors import (
    AlreadyExists,
    ConsumerNotFound,
    JetStreamError,
    JetStreamNotEnabled,
    NotFound,
    StreamNotFound,
    is_transient,
    understanding,
)
from .management import Management
from .mapping import differing_fields, load

_T = TypeVar("_T")

_PAUSES = (0.05, 0.25, 1.0)
_MOST_SUBJECTS_LISTED = 100_000  # The server lists so many in one reply.
_MOST_SUBJECTS_LISTED_REMOTELY = 1000  # A leaf node closes its link on a reply over max_payload.

_logger = logging.getLogger("moonlink")


class Declaring(Management):
    """The part of `JetStream` with which a program states what it needs."""

    async def ensure_stream(self, config: StreamConfig) -> StreamInfo:
        """Create a stream, or else change the fields that ``config`` sets.

        It never deletes a message. A limit that is lower than what the stream holds is left as it
        is, with a warning in the log, and the result has the real configuration. `update_stream`
        lowers it on purpose.

        It writes nothing if no field differs, and may be called by many replicas at once. A change
        that the server forbids is a `JetStreamError` that names the field. While JetStream has no
        leader it tries again, for at least the ``timeout``. If it is cancelled, it is carried out
        whole or not at all.
        """
        require_instance("config", config, StreamConfig)
        return await declare_stream(self, self._api, config, config)

    async def ensure_consumer(self, stream: str, config: ConsumerConfig) -> Consumer:
        """Declare the consumer that ``config`` names, in the way of `ensure_stream`.

        While an interest stream holds messages, a filter gains subjects and loses none, since
        their messages would be deleted. `update_consumer` narrows it on purpose.

        If it is cancelled, it is carried out whole or not at all, but for a change of its pause.
        """
        require_instance("config", config, ConsumerConfig)
        name = config.durable_name or config.name
        if name is None:
            raise ValueError("config needs a durable_name or name, or each call would make another")
        require_stated_lifetime(config)

        async def declare() -> Consumer:
            try:
                found = await self.consumer_info(stream, name)
            except ConsumerNotFound:
                return await self.create_consumer(stream, config)
            applied = await _with_safe_filter(self._api, config, found)
            if not (changes := differing_fields(applied, found.config)):
                return Consumer(self._api, found)
            with _naming(changes, f"consumer {name!r} of {stream!r}"):
                return await self.update_consumer(stream, applied)

        return await _despite_rivals(self._api, declare)


async def declare_stream(
    js: Management,
    api: Api,
    given: StreamConfig,
    new: StreamConfig,
    *,
    vet: Callable[[StreamConfig], None] = lambda found: None,
    update_call: str = "update_stream",
    option_names: Mapping[str, str] = MappingProxyType({}),
) -> StreamInfo:
    """Create ``new``, or apply ``given`` to the stream that exists, unless ``vet`` raises.

    ``update_call`` and ``option_names`` put a warning in the caller's words.
    """

    async def declare() -> StreamInfo:
        try:
            reply = await api.call(endpoint("STREAM.INFO", given.name))
        except StreamNotFound:
            return await js.create_stream(new)
        found = load(reply, StreamInfo)
        vet(found.config)
        if not has_leader(found) and differing_fields(given, found.config):
            raise no_leader(given.name)  # A replica may not know all that a change would delete.
        with understanding("STREAM.INFO"):  # The server's clock is the one that ages messages.
            now = datetime.fromisoformat(reply["ts"]) if "ts" in reply else datetime.now(UTC)
        deleting = await _deleting_fields(api, given, found, now)
        for name in deleting:
            _logger.warning(
                "stream %r keeps its %s, since the one given could delete stored messages: "
                "to change it on purpose, call %s()",
                given.name,
                option_names.get(name, name),
                update_call,
            )
        left_out: dict[str, Any] = dict.fromkeys(deleting)
        if "max_msgs_per_subject" in deleting and (found.config.max_msgs_per_subject or 0) <= 0:
            left_out["discard_new_per_subject"] = None  # The server refuses it with no limit.
        return await change_stream(js, replace(given, **left_out), found)

    return await _despite_rivals(api, declare)


async def change_stream(js: Management, given: StreamConfig, found: StreamInfo) -> StreamInfo:
    """Apply the fields in which ``given`` differs, if there are any."""
    if not (changes := differing_fields(given, found.config)):
        return found
    with _naming(changes, f"stream {given.name!r}"):
        updated = await js.update_stream(given)
    if kept := [name for name in differing_fields(given, updated.config) if name in changes]:
        raise JetStreamError(
            f"stream {given.name!r} differs in {', '.join(kept)}, which the server leaves as "
            "it is, as on a sealed stream"
        )
    return updated


async def _deleting_fields(
    api: Api, given: StreamConfig, found: StreamInfo, now: datetime
) -> list[str]:
    """Name the fields of ``given`` that leave no room for all that the stream holds."""
    config, state = found.config, found.state
    if not state.messages:
        return []

    def lowered(name: str) -> bool:
        wanted, present = getattr(given, name) or 0, getattr(config, name) or 0
        return wanted > 0 and not 0 < present <= wanted

    age = (now - (state.first_ts or now)).total_seconds()
    stored = {"max_msgs": state.messages, "max_bytes": state.bytes, "max_age": age}
    deleting = [name for name in stored if lowered(name) and getattr(given, name) < stored[name]]
    if lowered("max_msgs_per_subject") and await _may_exceed_per_subject(
        api, found, given.max_msgs_per_subject or 0
    ):
        deleting.append("max_msgs_per_subject")
    # A stream that discards new messages may be over a limit that was lowered earlier.
    if (config.discard, given.discard) == ("new", "old"):
        for name in ("max_msgs", "max_bytes"):
            applies = given if getattr(given, name) is not None and name not in deleting else config
            if 0 < getattr(applies, name) < stored[name]:
                deleting.append("discard")
                break
    if (config.retention, given.retention) == ("limits", "interest"):
        deleting.append("retention")  # What no consumer waits for would go at once.
    return deleting


async def _may_exceed_per_subject(api: Api, found: StreamInfo, limit: int) -> bool:
    """Count each subject's messages only if the totals do not tell, and the list is not long."""
    state = found.state
    if state.messages - (state.num_subjects - 1) <= limit:
        return False
    most_listed = _MOST_SUBJECTS_LISTED_REMOTELY if api.is_remote else _MOST_SUBJECTS_LISTED
    if state.messages > state.num_subjects * limit or state.num_subjects > most_listed:
        return True
    counts = (await api.leaders_info(found.config.name, subjects_filter=">")).state.subjects
    return any(count > limit for count in counts.values())


async def _with_safe_filter(api: Api, given: ConsumerConfig, found: ConsumerInfo) -> ConsumerConfig:
    """An interest stream drops at once what a consumer's new filter leaves out."""
    present, wanted = filters_of(found.config), filters_of(given)
    if not (kept := [each for each in present if not covers(wanted, each)]):
        return given
    # The consumer's own counts lag behind a publish, and leave out what has passed max_deliver.
    if reply := await api.call_if_permitted(endpoint("STREAM.INFO", found.stream_name)):
        stream = load(reply, StreamInfo)
        if stream.config.retention != "interest" or (
            has_leader(stream) and not stream.state.messages
        ):
            return given
    _logger.warning(
        "consumer %r keeps %s in its filter, since leaving that out could delete stored messages: "
        "to do so on purpose, call update_consumer()",
        found.name,
        ", ".join(kept),
    )
    both = kept + [each for each in wanted if not covers(kept, each)]
    changed = None if set(both) == set(present) else both
    return replace(given, filter_subject=None, filter_subjects=changed)


async def _despite_rivals(api: Api, declare: Callable[[], Awaitable[_T]]) -> _T:
    """Look again if another has just created it, or what that one created has no leader yet."""
    api.require_own_thread()
    pauses, deadline = list(_PAUSES), trio.current_time() + api.timeout
    while pauses or trio.current_time() < deadline:
        try:
            with suppress(AlreadyExists, Timeout):
                return await declare()
        except JetStreamError as error:
            if isinstance(error, JetStreamNotEnabled) or not is_transient(error):
                raise
        await trio.sleep(pauses.pop(0) if pauses else _PAUSES[-1])
    return await declare()


@contextmanager
def _naming(changes: list[str], what: str) -> Iterator[None]:
    """The server's refusals are prose, which does not spell a field as the caller does."""
    try:
        yield
    except JetStreamError as error:
        if error.err_code is None or isinstance(error, NotFound) or is_transient(error):
            raise
        raise JetStreamError(
            f"{what} differs in {', '.join(changes)}, and the server refuses the change: {error}",
            code=error.code,
            err_code=error.err_code,
        ) from None
