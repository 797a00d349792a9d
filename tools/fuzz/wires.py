"""Targets for what a broker sends, and for the log of what is sent to it."""

from contextlib import suppress
from functools import partial

from moonlink import ProtocolError
from moonlink._net.addresses import Address
from moonlink.nats._core import errors as nats_parsing
from moonlink.nats._core import frame_log as nats_log
from moonlink.nats._core.auth import proof
from moonlink.nats._core.protocol import ServerInfo, updated_info
from moonlink.nats._wire import decoder as nats_wire
from moonlink.nats._wire import encoder as nats_encoder
from moonlink.stomp import wire as stomp_wire
from moonlink.stomp._core import errors as stomp_parsing
from moonlink.stomp._core import frame_log as stomp_log
from moonlink.stomp._core.dialects import _BY_NAME as DIALECTS
from moonlink.stomp._core.headers import decode_text, encode_text
from moonlink.stomp._wire.encoder import Session

from .properties import decode_however_split, only, parts, target, text_of
from .settings import require_dialable

JSON = "{", "}", "[", "]", '"', ":", ",", "null", "true", "-1", "1e999", '"a"', "\\ud800", "\\u0000"
HEADERS = "NATS/1.0", "NATS/1.0 503 ", "\r\n", "\r\n\r\n", "\n", "a: b", ":", " ", "\t", "é"


def nats_message(block, data=b"", reply=None):
    return nats_wire.Msg("inbox", "1", reply, block, data, len(block) + len(data))


def describe_nats(event):
    if not isinstance(event, nats_wire.Msg):
        return repr(event)
    return event.subject, event.sid, event.reply, event._block, event.data, event.size


@target(
    *("MSG a 1 ", "HMSG a 1 ", "b ", "0\r\n\r\n", "2\r\nhi\r\n", "12 12\r\nNATS/1.0\r\n\r\n\r\n"),
    *("PING\r\n", "PONG\r\n", "+OK\r\n", "-ERR '", "INFO {}", "\r\n", " ", "\t"),
)
def nats_decoder(data):
    events = decode_however_split(nats_wire.Decoder, describe_nats, data)
    assert [*nats_log.log_received("server", iter(events))] == events


@target(*HEADERS)
def nats_headers(data):
    headers = nats_message(data).headers
    if headers and not headers.malformed:
        # Whatever was received can be sent on.
        again = nats_message(nats_encoder.header_block(headers)).headers
        assert again == headers


@target(*JSON, '"nonce":"', '"max_payload":', '"version":', '"connect_urls":["', '"]', "[::1%")
def nats_info(data):
    with only(ProtocolError):
        for info in nats_wire.Decoder().feed(b"INFO {%b}\r\n" % data.replace(b"\n", b" ")):
            updated_info(ServerInfo(), info.fields)
            if isinstance(nonce := info.fields.get("nonce"), str):
                with suppress(StopIteration):
                    proof(lambda _: bytes(64), nonce).send(None)
            if isinstance(announced := info.fields.get("connect_urls"), list):
                for text in announced:
                    with only(ValueError):
                        require_dialable(Address("seed", 4222).sibling(str(text), over_tls=True))


@target(
    *('Permissions Violation for Publish to "', "Permissions Violation for Subscription to "),
    *('(sid "1")', "Authorization Violation", "the server closed the WebSocket with 1"),
    *('"', "\\", "\\xff", "\\ud800", "\\U00110000", " ", "1"),
)
def nats_errors(data):
    text = data.decode(errors="replace")
    assert str(nats_parsing.parse_err(text).error) == text
    nats_parsing.refuses_login(text)


def describe_stomp(frame):
    return frame.command, frame.headers.items(), frame.headers.malformed, frame.body


@target(
    *("MESSAGE\n", "CONNECTED\n", "ERROR\r\n", "version:1.1\n", "version:1.2\n", "heart-beat:1,"),
    *("content-length:", "content-length:1\n", "a:b\n", "\n\n\0", "\r\n", "\n", "\0", "\\c", "\\"),
)
def stomp_decoder(data):
    tight = {"max_inbound_bytes": 48, "max_inbound_line_bytes": 20, "max_inbound_headers": 3}
    make = partial(stomp_wire.Decoder, **tight if len(data) % 2 else {})
    frames = decode_however_split(make, describe_stomp, data)
    for frame in stomp_log.log_received("server", iter(frames)):
        with only(ProtocolError):
            Session.agree(frame, send=1, receive=1)


@target("a:b\n", ":", "\n", "\r\n", "\r", "\\c", "\\n", "\\r", "\\\\", "\\", "é")
def stomp_headers(data):
    for version in "1.1", "1.2":
        pairs = stomp_wire.Frame("SEND", b"\n%b\n" % data, b"", version).headers.items()
        with only(ValueError):
            sent = stomp_wire.encode("SEND", pairs, version=version)
            roomy = stomp_wire.Decoder(version=version, max_inbound_headers=2**20)
            [frame] = roomy.feed(sent)
            assert frame.headers.items() == pairs


@target(
    *("|", "User ", " is not authorized", "java.lang.SecurityException: ", "Broker: ", "\n\tat "),
    *("The destination temp-queue://", " does not exist", "Bad CONNECT: ", "access refused"),
    *("password", "Security Error occurred", "'", '"', "[", "/", "a", "a.", " "),
)
def stomp_errors(data):
    label, body = parts(data, 2)
    frame = stomp_wire.Frame("ERROR", b"\nmessage:%b\n" % label, body)
    for dialect in DIALECTS.values():
        error = stomp_parsing.error_of(frame, dialect)
        assert 0 < len(str(error)) <= 500
    stomp_parsing._REQUESTER_GONE.match(str(error))
    stomp_parsing.refusal_of(frame, gave_login=len(data) % 2, named_dialect=False)


@target(b"\xc0\x80", b"\xed\xa0\xbd", b"\xed\xb8\x80", "\0", "\ufeff", "\ufffe", "\U0001f600", "é")
def java_text(data):
    java = DIALECTS["activemq"]
    with only(UnicodeDecodeError):
        decode_text(java, data).encode()
    text = data.decode(errors="ignore")
    sent = encode_text(java, text)
    assert b"\0" not in sent
    assert decode_text(java, sent) == decode_text(java, text.encode()) == text


@target("|", "a", "a.b", ":", "a:b\n", ":\n", "\n", "\r\n", "\r", " ", "\0", "PUB a 1", "CONNECT ")
def wire_log(data):
    """The log takes apart what the encoders have made, so it may refuse none of that."""
    name, lines, body = parts(data, 3)
    name = text_of(name)
    pairs = [line.partition(":")[::2] for line in text_of(lines).split("\n") if line]
    to_nats, to_stomp = [nats_encoder.encode_connect({"name": name})], []
    with suppress(ValueError):
        to_nats.append(nats_encoder.encode_pub(name, body, reply=name, headers=pairs))
        to_nats.append(nats_encoder.encode_sub(name, 1, queue=name))
    with suppress(ValueError):
        to_stomp.append(stomp_wire.encode("SEND", pairs, body))
        to_stomp.append(stomp_wire.encode("CONNECT", pairs))
    nats_log.log_sent("server", b"".join(to_nats))
    stomp_log.log_sent("server", b"".join(to_stomp))
