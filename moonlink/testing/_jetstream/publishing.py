"""What a published message's headers ask of a stream, in the order in which the server looks."""

from .clock import SECOND
from .errors import NotModelled, forbid
from .fields import Json
from .formats import (
    header_fields,
    parse_count,
    parse_duration,
    with_fields,
    without_field,
    without_status,
)
from .stream import Stream

_UNMODELLED = (
    "Nats-Batch-",
    "Nats-Incr",
    "Nats-Counter-",
    "Nats-Schedule",
    "Nats-Trace-",
    "Nats-Stream-Source",
)


def publish(stream: Stream, subject: str, headers: bytes, body: bytes) -> Json:
    """Store a message, and return its acknowledgement."""
    config, headers = stream.config, without_status(headers)
    fields = header_fields(headers)
    for name in fields:
        if name.startswith(_UNMODELLED):
            raise NotModelled(f"the header {name!a}")
    fields = {name: value for name, value in fields.items() if value}
    forbid(config["sealed"], 10109, "invalid operation on sealed stream")
    is_too_large = 0 < config["max_msg_size"] < len(headers) + len(body)
    forbid(is_too_large, 10054, "message size exceeds maximum allowed")
    forbid(len(headers) >= 2**16, 10097, "header size exceeds maximum allowed of 64k")
    expected = fields.get("Nats-Expected-Stream", stream.name)
    forbid(expected != stream.name, 10060, "expected stream does not match")
    ttl = _ttl(fields["Nats-TTL"]) if "Nats-TTL" in fields else 0
    forbid(ttl and not config["allow_msg_ttl"], 10166, "per-message TTL is disabled")
    _check_sequences(stream, subject, fields)
    msg_id = fields.get("Nats-Msg-Id", "")
    if original := stream.seq_of_id(msg_id):
        return {"stream": stream.name, "seq": original, "duplicate": True}
    expected = fields.get("Nats-Expected-Last-Msg-Id", stream.last_id)
    forbid(expected != stream.last_id, 10070, f"wrong last msg ID: {stream.last_id}")
    if rollup := fields.get("Nats-Rollup", "").lower():
        forbid(not config["allow_rollup_hdrs"], 10111, "rollup not permitted", 500)
        forbid(rollup not in ("sub", "all"), 10111, f'rollup value invalid: "{rollup}"', 500)
    forbid(ttl is None and stream.keeps(subject), 10165, "invalid per-message TTL")
    least = config["subject_delete_marker_ttl"] // SECOND
    if ttl and 0 < ttl < least and config["max_msgs_per_subject"] != 1:
        ttl, headers = least, with_fields(without_field(headers, b"Nats-TTL"), {"Nats-TTL": least})
    seq = stream.store(subject, headers, body, (ttl or 0) * SECOND, msg_id, rollup)
    return {"stream": stream.name, "seq": seq}


def _ttl(text: str) -> int | None:
    """In seconds, with -1 for never, or `None` if it is not valid."""
    if text.lower() == "never":
        return -1
    if (duration := parse_duration(text)) is not None:
        return duration // SECOND if duration >= SECOND else None
    return None if (seconds := parse_count(text)) < 0 else seconds


def _check_sequences(stream: Stream, subject: str, fields: dict[str, str]) -> None:
    other = fields.get("Nats-Expected-Last-Subject-Sequence-Subject")
    if expected := fields.get("Nats-Expected-Last-Subject-Sequence"):
        last = stream.log.last([other or subject])
        _require_last(expected, last.seq if last else 0)
    else:
        forbid(other, 10193, "missing sequence for expected last sequence per subject")
    if expected := fields.get("Nats-Expected-Last-Sequence"):
        _require_last(expected, stream.log.last_seq)


def _require_last(expected: str, actual: int) -> None:
    forbid(parse_count(expected) != actual, 10071, f"wrong last sequence: {actual}")
