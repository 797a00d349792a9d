"""Publishing into streams, with an acknowledgement for each message."""

import json
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import trio

from ..._common.content import HeadersLike, header_pairs
from ..._common.errors import MoonlinkError, NoResponders
from ..._common.options import require_seconds
from ..._common.outcome import Outcome
from .._core.message import Msg
from .api import Api, endpoint
from .config import least_ttl
from .errors import JetStreamError, reported_error
from .info import StreamInfo
from .mapping import Json, load

_RETRIES = 2
_RETRY_PAUSE = 0.25
_FIRST_COPY_IN_FLIGHT = 10158
"""A cluster is still replicating a message with this ``msg_id``, and may yet store or drop it."""

_decode_json = json.JSONDecoder().raw_decode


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
    return pub_ack(_accepted(subject, reply))


def _accepted(subject: str, reply: Msg) -> Json:
    verdict = read_ack(subject, reply)
    if isinstance(verdict, JetStreamError):
        raise verdict
    return verdict


async def store(
    request: Callable[..., Awaitable[Msg]],
    subject: str,
    data: bytes,
    fields: HeadersLike | None,
    timeout: float,
) -> PubAck:
    return pub_ack(await store_fields(request, subject, data, fields, timeout))


async def store_fields(
    request: Callable[..., Awaitable[Msg]],
    subject: str,
    data: bytes,
    fields: HeadersLike | None,
    timeout: float,
) -> Json:
    """Return the stream's acknowledgement, trying again only if no stream has answered."""
    deadline = trio.current_time() + timeout
    retries = _RETRIES
    while True:
        try:
            reply = await request(subject, data, headers=fields, timeout=timeout)
        except NoResponders:
            timeout = deadline - trio.current_time() - _RETRY_PAUSE
            if not retries or timeout < _RETRY_PAUSE:
                raise no_stream(subject) from None
        else:
            return _accepted(subject, reply)
        retries -= 1
        await trio.sleep(_RETRY_PAUSE)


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
    headers: HeadersLike | None,
    msg_id: str | None,
    ttl: float | None,
    stream: str | None,
    last_seq: int | None,
    last_subject_seq: int | None,
    last_msg_id: str | None,
) -> list[tuple[str, str]] | None:
    """Put JetStream's headers before the user's, since the server reads a name's first value."""
    pairs = []
    if msg_id is not None:
        pairs.append(("Nats-Msg-Id", header_text("msg_id", msg_id)))
    if ttl is not None:
        pairs.append(("Nats-TTL", ttl_text("ttl", ttl)))
    if stream is not None:
        pairs.append(("Nats-Expected-Stream", header_text("expected_stream", stream)))
    if last_seq is not None:
        pairs.append(("Nats-Expected-Last-Sequence", _sequence("expected_last_seq", last_seq)))
    if last_subject_seq is not None:
        sequence = _sequence("expected_last_subject_seq", last_subject_seq)
        pairs.append(("Nats-Expected-Last-Subject-Sequence", sequence))
    if last_msg_id is not None:
        pairs.append(
            ("Nats-Expected-Last-Msg-Id", header_text("expected_last_msg_id", last_msg_id))
        )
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
