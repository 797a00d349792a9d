"""Publishing into streams, with an acknowledgement for each message."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, TypedDict

import trio

from ..._common.content import HeadersLike, header_pairs
from ..._common.errors import Disconnected, MoonlinkError, NoResponders, Outcome, restate
from ..._common.options import require_seconds
from .._core.message import Msg
from .._core.requests import ReplyTicket, Request
from .api import Api, endpoint
from .config import StreamInfo, least_ttl, require_known_options
from .errors import JetStreamError, JetStreamNotEnabled, reported_error
from .mapping import Json, load, require_aware, timestamp

_RETRY_PAUSE = 0.25
_TRIES_BEFORE_LOOKUP = 3
"""A stream that has just been made may not have been heard of throughout a cluster."""
_LOOKUP_TIMEOUT = 1.0
_DUPLICATE_WINDOW = 120
"""The server's default. A copy that is sent later than this could be stored too."""

_MSG_ID = "Nats-Msg-Id"
_UNAVAILABLE = 10008
_FIRST_COPY_IN_FLIGHT = 10158
"""A cluster is still replicating a message with this ``msg_id``, and may yet store or drop it."""

_decode_json = json.JSONDecoder().raw_decode


class BatchPublishOptions(TypedDict, total=False):
    """Keywords of every JetStream ``publish``, including that of a `Batch`.

    A message is refused unless every ``expected_`` value holds. The refusal is a
    `JetStreamError`, and for a sequence `WrongLastSequence`.
    """

    msg_id: str | None
    """A stream stores each id once within its ``duplicate_window``."""
    expected_stream: str | None
    """The name of the stream that stores the subject."""
    expected_last_seq: int | None
    """The sequence of the stream's last message, or 0 for none."""
    expected_last_subject_seq: int | None
    """The sequence of the last message on this subject, or 0 for none."""


class PublishOptions(BatchPublishOptions, total=False):
    """Keywords of `JetStream.publish` and `Publisher.publish`: `BatchPublishOptions`, and more."""

    expected_last_msg_id: str | None
    """The ``msg_id`` of the stream's last message."""
    ttl: float | None
    """How long the message is kept, rounded up to whole seconds. `math.inf` outlasts the stream's
    ``max_age``. The stream needs ``allow_msg_ttl``. From server 2.11."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PubAck:
    """A stream's word that it has stored a message."""

    stream: str
    seq: int
    duplicate: bool = False
    """Whether the ``msg_id`` was known already. ``seq`` is then that of the first message."""
    domain: str | None = None


def read_ack(subject: str, reply: Msg) -> Json | JetStreamError:
    """Return a publish acknowledgement's fields, or the error that the reply amounts to."""
    try:
        fields = _decode_json(reply.data.decode())[0]
    except (ValueError, RecursionError):
        fields = None
    if isinstance(fields, dict):
        if isinstance(report := fields.get("error"), dict):
            is_in_doubt = report.get("err_code") == _FIRST_COPY_IN_FLIGHT
            outcome = Outcome.UNKNOWN if is_in_doubt else Outcome.REJECTED
            return reported_error(report, f"publish to {subject!r}", outcome)
        if "stream" in fields and type(fields.get("seq")) is int:
            return fields
    # A stream may have stored the message too, and merely answered second.
    return JetStreamError(
        f"publish to {subject!r}: a subscriber that is no stream answered {reply.data[:80]!r}",
        outcome=Outcome.WRITTEN,
    )


def read_answer(subject: str, request: Request | ReplyTicket) -> Json | MoonlinkError:
    """The same for a publish that was submitted, and is done."""
    if (reply := request.reply) is not None:
        return read_ack(subject, reply)
    assert request.error is not None
    return no_stream(subject) if isinstance(request.error, NoResponders) else request.error


def no_stream(subject: str) -> NoResponders:
    return NoResponders(
        f"no stream stores {subject!r}, or it has no leader", outcome=Outcome.REJECTED
    )


def pub_ack(fields: Json) -> PubAck:
    return PubAck(
        stream=fields["stream"],
        seq=fields["seq"],
        duplicate=fields.get("duplicate", False),
        domain=fields.get("domain"),
    )


def acknowledgement(subject: str, reply: Msg) -> PubAck:
    verdict = read_ack(subject, reply)
    if isinstance(verdict, JetStreamError):
        raise verdict
    return pub_ack(verdict)


async def store_fields(
    api: Api,
    subject: str,
    data: bytes,
    fields: list[tuple[str, str]] | None,
    timeout: float,
) -> Json:
    """Return the stream's acknowledgement, trying again while that cannot store a message twice."""
    began = trio.current_time()
    deadline = began + timeout
    has_id = fields is not None and _has_id(fields)
    unanswered, is_in_doubt = 0, False
    while True:
        verdict: Json | MoonlinkError
        try:
            if has_id:
                verdict = await _send_copies(api, subject, data, fields, timeout)
            else:
                reply = await api.request(subject, data, headers=fields, timeout=timeout)
                verdict = read_ack(subject, reply)
        except NoResponders:
            verdict = no_stream(subject)
        except MoonlinkError as error:
            if is_in_doubt:
                raise _in_doubt(error) from error
            raise
        if isinstance(verdict, dict):
            return verdict
        if verdict.outcome_unknown:
            is_in_doubt, deadline = True, min(deadline, began + _DUPLICATE_WINDOW)
        if isinstance(verdict, NoResponders):
            unanswered += 1
            may_pass = unanswered != _TRIES_BEFORE_LOOKUP or await _may_be_stored(
                api, subject, deadline
            )
        else:
            may_pass = has_id and _is_interruption(verdict)
        timeout = deadline - trio.current_time() - _RETRY_PAUSE
        if not may_pass or timeout < _RETRY_PAUSE:
            raise _in_doubt(verdict) if is_in_doubt else verdict
        await trio.sleep(_RETRY_PAUSE)


def _has_id(fields: list[tuple[str, str]]) -> bool:
    """The server reads a name's first value, and ignores a blank one."""
    for name, value in fields:
        if name == _MSG_ID:
            return isinstance(value, str) and bool(value.strip())
    return False


async def _send_copies(
    api: Api,
    subject: str,
    data: bytes,
    fields: list[tuple[str, str]] | None,
    timeout: float,
) -> Json | MoonlinkError:
    """Send a message that has an id, and again after 1, 3, 7 ... seconds without an answer.

    What goes to a leader that has just died is never answered. Every copy stays open, because the
    stream may only be slow.
    """
    began = trio.current_time()
    copies = [await api.submit_request(subject, data, headers=fields, timeout=timeout)]
    try:
        while True:
            with trio.move_on_after(_RETRY_PAUSE):
                await copies[-1].wait()
            for copy in copies:
                if copy.done:
                    verdict = read_answer(subject, copy)
                    if isinstance(verdict, dict) or len(copies) == 1:
                        return verdict
                    return _in_doubt(verdict)
            age = trio.current_time() - began
            is_due = 2 ** len(copies) - 1 <= age < min(timeout, _DUPLICATE_WINDOW)
            if is_due and copies[-1].local_write_complete:
                # If this one cannot be sent, the earlier ones still have their own fates to tell.
                with trio.move_on_after(_RETRY_PAUSE), suppress(MoonlinkError):
                    copies.append(
                        await api.submit_request(
                            subject, data, headers=fields, timeout=timeout - age
                        )
                    )
    finally:
        for copy in copies:
            if not copy.done:
                copy.cancel()


async def _may_be_stored(api: Api, subject: str, deadline: float) -> bool:
    """Whether an election could be why no stream answers: only a clear "no" rules that out."""
    own_subject = subject.removeprefix(f"{api.prefix}.")  # as a bucket in another domain knows it
    with trio.move_on_at(min(deadline, trio.current_time() + _LOOKUP_TIMEOUT)):
        try:
            names = await api.call_if_permitted("STREAM.NAMES", subject=own_subject)
        except JetStreamNotEnabled:
            # Another domain may be out of reach for now, and an import may leave this call out.
            return not api.is_default
        except MoonlinkError:
            return True
        return names is None or bool(names.get("streams"))
    return True


def _is_interruption(error: MoonlinkError) -> bool:
    """Whether a lost link or a change of leader explains it. A full stream says 503 too."""
    if isinstance(error, JetStreamError):
        is_leaderless = error.code == 503 and error.err_code in (None, _UNAVAILABLE)
        return is_leaderless or error.err_code == _FIRST_COPY_IN_FLIGHT
    return isinstance(error, Disconnected)


def _in_doubt(error: MoonlinkError) -> MoonlinkError:
    """Restate the failure of one copy of a message, when another copy may have been stored."""
    if error.outcome_unknown:
        return error
    if isinstance(error, JetStreamError):  # Not its subclass: that could say "not stored".
        return JetStreamError(
            f"{error}, but another attempt may have been stored",
            code=error.code,
            err_code=error.err_code,
            outcome=Outcome.UNKNOWN,
        )
    return restate(error, Outcome.UNKNOWN)


async def require_ttl_kept(api: Api, stream: str, ttl: float) -> None:
    """Nothing in an acknowledgement says that the stream has raised it."""
    if stream not in api.least_ttls:
        with suppress(MoonlinkError):  # The message is stored, whatever becomes of this.
            if reply := await api.call_if_permitted(endpoint("STREAM.INFO", stream)):
                api.least_ttls[stream] = least_ttl(load(reply, StreamInfo).config)
    if ttl != math.inf and math.ceil(ttl) < (least := api.least_ttls.get(stream, 0)):
        del api.least_ttls[stream]  # Whoever hears of this may change the stream.
        raise JetStreamError(
            f"{stream!r} has stored a message, but for {least:g} s and not {ttl:g}: "
            "that is its subject_delete_marker_ttl",
            outcome=Outcome.CONFIRMED,
        )


def publish_headers(
    headers: HeadersLike | None, options: Mapping[str, Any], known: type = PublishOptions
) -> list[tuple[str, str]] | None:
    """Put JetStream's headers before the user's, since the server reads a name's first value."""
    pairs = []
    if options:
        require_known_options("publish", options, known)
        for option, value in options.items():
            if value is not None:
                header, as_text = _HEADERS[option]
                pairs.append((header, as_text(option, value)))
    if headers is not None:
        pairs += header_pairs(headers)
    return pairs or None


def ttl_text(name: str, seconds: float) -> str:
    require_seconds(name, seconds)
    return "never" if seconds == math.inf else f"{math.ceil(seconds)}s"


def header_text(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    if not value.strip():
        raise ValueError(f"{name} must not be blank: the server would ignore it")
    return value


def _sequence(name: str, value: int) -> str:
    # The server takes what it cannot parse for "no expectation", and would store the message.
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{name} must be a whole number of at least 0, not {value!r}")
    return str(value)


_HEADERS: dict[str, tuple[str, Callable[[str, Any], str]]] = {
    "msg_id": (_MSG_ID, header_text),
    "ttl": ("Nats-TTL", ttl_text),
    "expected_stream": ("Nats-Expected-Stream", header_text),
    "expected_last_seq": ("Nats-Expected-Last-Sequence", _sequence),
    "expected_last_subject_seq": ("Nats-Expected-Last-Subject-Sequence", _sequence),
    "expected_last_msg_id": ("Nats-Expected-Last-Msg-Id", header_text),
}


# Counters: subjects whose last message is a total, to which the server adds.


async def add_to_counter(
    api: Api, subject: str, by: int, headers: HeadersLike | None, timeout: float
) -> int:
    if isinstance(by, bool) or not isinstance(by, int):
        raise TypeError(f"by must be an int, not {type(by).__name__}")
    require_seconds("timeout", timeout)
    # Through Decimal, since int refuses text of more than 4,300 digits.
    fields = [("Nats-Incr", f"{Decimal(by):+f}")]
    fields += publish_headers(headers, {}) or []
    await api.require_level(2, "a counter")
    ack = await store_fields(api, subject, b"", fields, timeout)
    total = ack.get("val")
    if not isinstance(total, str) or not total.removeprefix("-").isdecimal():
        reason = "it was a duplicate" if ack.get("duplicate") else "it is no counter"
        raise JetStreamError(
            f"{ack['stream']!r} took an increment of {subject!r} and gave no total: {reason}",
            outcome=Outcome.CONFIRMED,
        )
    return int(Decimal(total))


# The headers that make a stored message a schedule.


async def schedule_headers(
    api: Api,
    when: datetime | str | None,
    target: str | None,
    source: str | None,
    ttl: float | None,
    time_zone: str | None,
) -> list[tuple[str, str]]:
    """Check the options, and that the server knows them: an old one would just store them."""
    if when is None or target is None:
        raise ValueError("a scheduled message needs both schedule and schedule_target")
    if isinstance(when, str):
        pattern = header_text("schedule", when)
    else:
        require_aware("schedule", when)
        pattern = f"@at {timestamp(when)}"
    pairs = [
        ("Nats-Schedule", pattern),
        ("Nats-Schedule-Target", header_text("schedule_target", target)),
    ]
    if source is not None:
        pairs.append(("Nats-Schedule-Source", header_text("schedule_source", source)))
    if ttl is not None:
        pairs.append(("Nats-Schedule-TTL", ttl_text("schedule_ttl", ttl)))
    if time_zone is not None:
        if pattern.startswith(("@at ", "@every ")):
            raise ValueError("schedule_time_zone is only for a cron pattern")
        pairs.append(("Nats-Schedule-Time-Zone", header_text("schedule_time_zone", time_zone)))
    if source is None and pattern.startswith("@at "):
        await api.require_level(2, "a scheduled message")
    else:
        await api.require_level(4, "a schedule that repeats or has a source")
    return pairs
