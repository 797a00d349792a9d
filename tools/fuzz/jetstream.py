"""Targets for JetStream's answers, which anybody who may reply on their subjects can shape."""

import json

from moonlink.nats import AccountInfo, ConsumerInfo, JetStreamError, StreamInfo
from moonlink.nats._jetstream.api import _parse
from moonlink.nats._jetstream.errors import is_transient
from moonlink.nats._jetstream.mapping import load
from moonlink.nats._jetstream.publishing import acknowledgement
from moonlink.nats._jetstream.stored import direct_message, stored_message

from .properties import only, target
from .wires import HEADERS, JSON, nats_message

TIME = "2026-01-01T00:00:00.123456789Z"
POINT = {"consumer_seq": 0, "stream_seq": 0}
COUNTS = "num_ack_pending", "num_redelivered", "num_waiting", "num_pending"
# A stream's and a consumer's at once. A field that the fuzzer adds takes the place of one here.
ANSWER = {
    "stream_name": "S",
    "name": "c",
    "created": TIME,
    "config": {"name": "c"},
    "state": dict.fromkeys(("messages", "bytes", "first_seq", "last_seq", "consumer_count"), 0),
    "delivered": POINT,
    "ack_floor": POINT,
    **dict.fromkeys(COUNTS, 0),
    "message": {"subject": "a", "seq": 1, "time": TIME},
    "stream": "S",
    "seq": 1,
}
OPEN_ANSWER = json.dumps(ANSWER).encode().removesuffix(b"}")


@target(
    *(f',"{name}":' for name in (*ANSWER, "error", "cluster", "sources")),
    *('{"err_code":', '{"code":', '"description":', "10057", '{"ack_wait":', '"hdrs":', *JSON),
)
def api_answers(data):
    for body in data, OPEN_ANSWER + data + b"}":
        reply = nats_message(b"", body)
        with only(JetStreamError):
            acknowledgement("subject", reply)
        try:
            document = _parse("INFO", reply)
        except JetStreamError as error:
            is_transient(error)
            continue
        for kind in StreamInfo, ConsumerInfo, AccountInfo:
            with only(JetStreamError):
                load(document, kind)
        with only(JetStreamError):
            stored_message(document)


@target(
    *("\r\nNats-Stream: S", "\r\nNats-Subject: a", "\r\nNats-Sequence: 1", " 404 ", "9"),
    *(f"\r\nNats-Time-Stamp: {TIME}", *HEADERS),
)
def direct_gets(data):
    with only(JetStreamError):
        direct_message("GET", nats_message(b"NATS/1.0%b\r\n\r\n" % data))
    # No header of the publisher's can pass for one of those that the server adds after them.
    added = f"Nats-Stream: S\r\nNats-Subject: real\r\nNats-Sequence: 7\r\nNats-Time-Stamp: {TIME}"
    block = b"NATS/1.0\r\n%b\r\n%b\r\n\r\n" % (data, added.encode())
    stored = direct_message("GET", nats_message(block))
    assert (stored.subject, stored.seq) == ("real", 7)
