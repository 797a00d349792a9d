"""Reading stored messages without a consumer: through the API, and directly."""

import base64
from collections.abc import Iterator
from datetime import datetime

from .errors import ApiError, forbid_request
from .fields import UNMODELLED, Count, Json, Schema, parse, present
from .formats import format_date, status, with_fields
from .log import Log, Stored
from .stream import Stream

SCHEMA: Schema = {
    **dict.fromkeys(("seq", "batch", "max_bytes", "up_to_seq"), Count),
    **dict.fromkeys(("last_by_subj", "next_by_subj"), str),
    **dict.fromkeys(("start_time", "up_to_time"), datetime),
    "multi_last": list[str],
    "no_hdr": UNMODELLED,
}
_STARTS = ("seq", "last_by_subj", "next_by_subj", "start_time")
_EXCLUSIVE = (
    *({"last_by_subj", other} for other in ("seq", "start_time", "next_by_subj")),
    *({"last_by_subj", other} for other in ("batch", "multi_last")),
    {"seq", "start_time"},
    {"next_by_subj", "multi_last"},
    {"up_to_seq", "up_to_time"},
)
_MOST_SUBJECTS = 1024
_MOST_BYTES = 64 * 2**20

Reply = tuple[bytes, bytes]
"""Headers and a body."""


def _is_contradictory(query: Json) -> bool:
    return any(pair <= present(query).keys() for pair in _EXCLUSIVE)


def _found(log: Log, query: Json) -> Iterator[Stored]:
    seq = log.seq_at(query["start_time"]) if query["start_time"] else query["seq"]
    if query["next_by_subj"] or query["batch"]:
        return log.scan(seq, [query["next_by_subj"] or ">"])
    message = log.messages.get(seq) if seq else log.last([query["last_by_subj"]])
    return iter([message] if message else [])


def check(query: Json) -> None:
    forbid_request(query["batch"] or query["max_bytes"] or _is_contradictory(query))
    forbid_request(not any(query[name] for name in _STARTS))


def get(stream: Stream, query: Json) -> Json:
    if (message := next(_found(stream.log, query), None)) is None:
        raise ApiError(404, 10037, "no message found")
    parts = present({"hdrs": message.headers, "data": message.body})
    encoded = {name: base64.b64encode(part).decode() for name, part in parts.items()}
    time = format_date(message.stamp)
    return {"message": {"subject": message.subject, "seq": message.seq, "time": time, **encoded}}


def get_directly(stream: Stream, subject: str, body: bytes) -> list[Reply]:
    """``subject`` is what the request's own subject ends in, if anything."""
    query = parse(body, SCHEMA)
    if _is_contradictory(query) or (subject and present(query)):
        return [(status("408 Bad Request"), b"")]
    query["last_by_subj"] = subject or query["last_by_subj"]
    if query["multi_last"]:
        return _last_of_each(stream, query)
    if not any(query[name] for name in _STARTS):
        return [(status("408 Empty Request"), b"")]
    found = _found(stream.log, query)
    if (first := next(found, None)) is None:
        return [(status("404 Message Not Found"), b"")]
    if query["batch"]:
        return _batch(stream, query, [first, *found], {})
    return [_described(stream, first, {})]


def _last_of_each(stream: Stream, query: Json) -> list[Reply]:
    log = stream.log
    up_to = query["up_to_seq"] or log.last_seq
    if query["up_to_time"]:
        up_to = log.seq_at(query["up_to_time"]) - 1
    is_out_of_range = not up_to or (log.in_file and up_to > log.last_seq)
    found = [] if is_out_of_range else log.last_of_each(query["multi_last"], up_to)
    if not found:
        return [(status("404 No Results"), b"")]
    if len(found) > _MOST_SUBJECTS:
        return [(status("413 Too Many Results"), b"")]
    found = [message for message in found if message.seq >= query["seq"]]
    return _batch(stream, query, found, {"Nats-UpTo-Sequence": up_to})


def _batch(stream: Stream, query: Json, found: list[Stored], ending: Json) -> list[Reply]:
    replies = []
    place = {"Nats-Num-Pending": len(found), "Nats-Last-Sequence": 0}
    room = query["max_bytes"] or _MOST_BYTES
    for message in found[: query["batch"] or None]:
        place["Nats-Num-Pending"] -= 1
        replies.append(_described(stream, message, place))
        place["Nats-Last-Sequence"] = message.seq
        if (room := room - message.length) <= 0:
            break
    return [*replies, (status("204 EOB", place | ending), b"")]


def _described(stream: Stream, message: Stored, more: Json) -> Reply:
    fields = {
        "Nats-Stream": stream.name,
        "Nats-Subject": message.subject,
        "Nats-Sequence": message.seq,
        "Nats-Time-Stamp": format_date(message.stamp),
    }
    return with_fields(message.headers, fields | more), message.body
