"""The codec: any chunking, any bytes, and nothing of the caller's that can become a command."""

import enum
import json
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonlink import ProtocolError
from moonlink.nats import wire
from moonlink.nats._wire import encoder
from tests.nats.scripted import msg


def plain(event):
    if isinstance(event, wire.Msg):
        return event.subject, event.sid, event.reply, event.headers.items(), event.data
    return event


def split(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


def bytewise(data):
    return [bytes([byte]) for byte in data]


def decode(chunks):
    """The events, and then ProtocolError if the decoder raised it."""
    decoder, events = wire.Decoder(), []
    try:
        for chunk in chunks:
            for event in decoder.feed(chunk):
                events.append(plain(event))
        decoder.feed_eof()
    except ProtocolError:
        events.append(ProtocolError)
    return events


def with_block(block):
    (message,) = wire.Decoder().feed(msg("s", 1, b"body", block=block))
    assert message.data == b"body"
    assert message.size == len(block) + 4
    return message


EXAMPLES = [
    (b"PING\r\n", wire.Ping()),
    (b"PONG\r\n", wire.Pong()),
    (b"pong\r\n", wire.Pong()),
    (b"+OK\r\n", wire.Ok()),
    (b"-ERR 'Stale Connection'\r\n", wire.Err("Stale Connection")),
    (b"-ERR 'Publish to \"it's\"'\r\n", wire.Err('Publish to "it\'s"')),
    (b'INFO {"max_payload":8} \r\n', wire.Info({"max_payload": 8})),
    (b"MSG a.b 7 0\r\n\r\n", ("a.b", "7", None, [], b"")),
    (b"MSG a.b 7 r 4\r\n\0\r\n\xff\r\n", ("a.b", "7", "r", [], b"\0\r\n\xff")),
    (b"MSG a 1 6\r\nPING\r\n\r\n", ("a", "1", None, [], b"PING\r\n")),
    (b"MSG a 1 22 1\r\nx\r\n", ("a", "1", "22", [], b"x")),
    (b"MSG r 1  2\r\nhi\r\n", ("r", "1", None, [], b"hi")),
    (b"msg\ta\t1\t2 \r\nhi\r\n", ("a", "1", None, [], b"hi")),
    (b"MSG a\x0b\x0c\rb 1 0\r\n\r\n", ("a\x0b\x0c\rb", "1", None, [], b"")),
    (b"MSG \xff 1 \xc3\xa9 0\r\n\r\n", ("\udcff", "1", "é", [], b"")),
    (msg("a" * 4200, 1), ("a" * 4200, "1", None, [], b"")),
    (b"HMSG a 1 12 13\r\nNATS/1.0\r\n\r\nx\r\n", ("a", "1", None, [], b"x")),
    (
        msg("a", 1, b"x", reply="r", block=b"NATS/1.0\r\nB: 1\r\nb:2\r\nB:  3:4 \r\nE:\r\n\r\n"),
        ("a", "1", "r", [("B", "1"), ("b", "2"), ("B", "3:4"), ("E", "")], b"x"),
    ),
]


@pytest.mark.parametrize(("data", "event"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_operation_is_rebuilt_whole_bytewise_and_among_others(data, event):
    assert decode([data]) == [event]
    assert decode(bytewise(data)) == [event]
    assert decode([data + data + b"PING\r\n"]) == [event, event, wire.Ping()]


@pytest.mark.parametrize(
    "data",
    [
        b"\r\n",
        b"HELLO\r\n",
        b"PING now\r\n",
        b"INFO\r\n",
        b"INFO {\r\n",
        b"INFO [1]\r\n",
        pytest.param(b"INFO " + b"[" * 20_000 + b"\r\n", id="deep-json"),
        b"MSG a 1\r\n",
        b"MSG a 1 -1\r\n",
        b"MSG a 1 +1\r\nx\r\n",
        b"MSG a 1 1_0\r\n0123456789\r\n",
        b"MSG a 1 r extra 0\r\n\r\n",
        b"MSG a 1 1\r\nxy\r\n",
        b"MSG a 1 2\r\nx\r\n",
        b"HMSG a 1 5 4\r\nabcd\r\n",
    ],
)
def test_broken_framing_comes_after_the_events_before_it(data):
    data = b"PING\r\n" + data + b"PONG\r\n"
    assert decode([data]) == decode(bytewise(data)) == [wire.Ping(), ProtocolError]


@pytest.mark.parametrize("data", [b"PIN", b"MSG a 1 2\r\n", b"MSG a 1 2\r\nhi\r"])
def test_input_that_ends_inside_an_operation_is_an_error(data):
    decoder = wire.Decoder()
    assert list(decoder.feed(data)) == []
    with pytest.raises(ProtocolError, match="ended in the middle"):
        decoder.feed_eof()


def test_a_decoder_that_has_failed_stays_failed():
    decoder = wire.Decoder()
    with pytest.raises(ProtocolError, match="HELLO"):
        list(decoder.feed(b"HELLO\r\n"))
    with pytest.raises(ProtocolError, match="HELLO"):
        list(decoder.feed(b"PING\r\n"))
    with pytest.raises(ProtocolError, match="HELLO"):
        decoder.feed_eof()


def test_the_size_limit_is_applied_to_the_declaration():
    decoder = wire.Decoder(max_message_bytes=4)
    assert len(list(decoder.feed(msg("a", 1, b"1234")))) == 1
    with pytest.raises(ProtocolError, match="5 bytes is over 4"):
        list(decoder.feed(b"MSG a 1 5\r\n"))


def test_events_left_unread_come_from_the_next_feed():
    decoder = wire.Decoder()
    assert next(decoder.feed(msg("a", 1) + msg("b", 1) + b"PI")).subject == "a"
    second, third = decoder.feed(b"NG\r\n")
    assert (second.subject, third) == ("b", wire.Ping())


def test_the_callers_buffer_may_be_reused():
    buffer = bytearray(msg("a", 1, b"abc"))
    events = wire.Decoder().feed(memoryview(buffer))
    buffer[:] = bytes(len(buffer))
    assert next(events).data == b"abc"


def test_a_64_mib_message_in_small_chunks_is_not_copied_again_for_each():
    # Copying or scanning what has come for each chunk would take 2 TiB, and the test's time limit.
    chunk = b"\r\n" * 512
    decoder = wire.Decoder()
    events = list(decoder.feed(b"MSG big 1 %d\r\n" % 2**26))
    tracemalloc.start()
    try:
        for _ in range(2**26 // len(chunk)):
            events += decoder.feed(chunk)
        events += decoder.feed(b"\r\n")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    (message,) = events
    assert len(message.data) == 2**26 == 2 * message.data.count(b"\r\n")
    assert peak < 1.5 * 2**26


@pytest.mark.parametrize(
    ("block", "status", "description", "pairs"),
    [
        (b"NATS/1.0 503\r\n\r\n", 503, "", []),
        (b"NATS/1.0 408 Request Timeout\r\nA: 1\r\n\r\n", 408, "Request Timeout", [("A", "1")]),
        (b"NATS/1.0\r\nStatus: 503\r\n\r\n", None, "", [("Status", "503")]),
        (b"NATS/1.0\r\nA: \xc3\xa9\r\n\r\n", None, "", [("A", "é")]),
    ],
)
def test_the_status_is_kept_apart_from_the_fields(block, status, description, pairs):
    message = with_block(block)
    assert (message.status, message.description) == (status, description)
    assert message.headers.items() == pairs
    assert not message.headers.malformed


def test_a_message_without_a_block_has_empty_headers():
    (message,) = wire.Decoder().feed(msg("a", 1, b"secret"))
    assert (len(message.headers), message.status, message.description) == (0, None, "")
    assert not message.headers.malformed
    assert repr(message) == "<Msg 'a' reply=None 6 bytes>"


@pytest.mark.parametrize(
    ("block", "pairs"),
    [
        (b"garbage", []),
        (b"x", []),
        (b"A: 1\r\n\r\n", [("A", "1")]),
        (b"NATS/1.0\r\nA: 1\r\n", [("A", "1")]),
        (b"NATS/1.0\r\nno colon\r\nA: 1\r\n\r\n", [("A", "1")]),
        (b"NATS/1.0\r\n: nameless\r\n\r\n", []),
        (b"NATS/1.0\r\nA: \xff\r\n\r\n", [("A", "\ufffd")]),
        (b"NATS/1.0 abc\r\nA: 1\r\n\r\n", [("A", "1")]),
        (b"NATS/1.0\r\n\r\nA: 1\r\n\r\n", [("A", "1")]),
    ],
)
def test_a_broken_block_is_read_as_well_as_it_can_be(block, pairs):
    message = with_block(block)
    assert message.headers.malformed
    assert (message.headers.items(), message.status) == (pairs, None)


tokens = st.text(st.characters(categories=("L", "N"), include_characters="%_-$\"'\\"), min_size=1)
subjects = st.lists(tokens, min_size=1, max_size=3).map(".".join)
names = st.text(
    st.characters(min_codepoint=33, max_codepoint=126, exclude_characters=":"), min_size=1
)
values = st.text(st.characters(min_codepoint=32, max_codepoint=126)).map(str.strip)
scraps = st.sampled_from(
    b"MSG |HMSG |INFO |-ERR |PING|+OK|a |1 |0|2|12|\r\n|\n|\r| |{}|:|\xff|NATS/1.0| 503".split(b"|")
)
noise = st.lists(scraps | st.binary(max_size=4), max_size=12).map(b"".join)
cuts = st.lists(st.integers(0, 10_000), max_size=20)


@st.composite
def deliveries(draw):
    """What the encoder makes, turned round as a server does, and the event that it should give."""
    subject, reply = draw(subjects), draw(st.none() | subjects)
    headers, body = draw(st.lists(st.tuples(names, values), max_size=4)), draw(noise | st.binary())
    frame = wire.encode_pub(subject, body, reply=reply, headers=headers)
    verb, target, rest = frame.split(b" ", 2)
    data = b" ".join([verb.replace(b"PUB", b"MSG"), target, b"9", rest])
    return data, (subject, "9", reply, headers, body)


@given(st.lists(deliveries() | st.sampled_from(EXAMPLES), max_size=6), cuts)
def test_operations_survive_the_round_trip_under_any_split(operations, cuts):
    data = b"".join(data for data, _ in operations)
    assert decode(split(data, cuts)) == [event for _, event in operations]


@given(st.lists(noise | st.sampled_from([data for data, _ in EXAMPLES])).map(b"".join), cuts)
def test_any_bytes_give_events_or_a_protocol_error_whatever_the_split(data, cuts):
    assert decode(split(data, cuts)) == decode([data])


@given(st.sampled_from(EXAMPLES), st.integers(0, 10_000), st.integers(0, 255), cuts)
def test_one_changed_byte_gives_events_or_a_protocol_error(example, where, byte, cuts):
    data = bytearray(example[0] * 2)
    data[where % len(data)] = byte
    assert decode(split(data, cuts)) == decode([data])


@given(noise.filter(bool))
def test_any_header_block_leaves_the_body_whole(block):
    message = with_block(block)
    well_formed = block.startswith(b"NATS/1.0") and block.endswith(b"\r\n\r\n")
    assert well_formed or message.headers.malformed


@given(st.text() | noise.map(lambda data: data.decode("latin-1")))
def test_any_text_is_refused_or_stays_one_argument(text):
    for encode, arguments, lines in [
        (lambda: wire.encode_pub(text, b""), 3, 2),
        (lambda: wire.encode_pub("a", b"", reply=text), 4, 2),
        (lambda: wire.encode_sub(text, 1), 3, 1),
        (lambda: wire.encode_sub("a", 1, queue=text), 4, 1),
        (lambda: wire.encode_pub("a", b"", headers={text: "v"}), 4, 5),
        (lambda: wire.encode_pub("a", b"", headers={"n": text}), 4, 5),
    ]:
        try:
            frame = encode()
        except ValueError:
            continue
        assert frame.count(b"\r") == frame.count(b"\n") == lines
        assert len(frame.splitlines()[0].split()) == arguments


@given(st.text() | st.just('"\\\r\nPUB a 0\r\n'))
def test_any_text_is_safe_inside_connect(text):
    (line,) = wire.encode_connect({"pass": text}).splitlines()
    assert json.loads(line.removeprefix(b"CONNECT ")) == {"pass": text}


def test_frames_are_as_the_protocol_spells_them():
    assert wire.encode_pub("a.b", b"hi") == b"PUB a.b 2\r\nhi\r\n"
    assert wire.encode_pub("a", bytearray(), reply="r", headers={}) == b"PUB a r 0\r\n\r\n"
    assert wire.encode_pub("é", b"hi", headers=[("A", "1"), ("A", "\t2")]) == (
        b"HPUB \xc3\xa9 25 27\r\nNATS/1.0\r\nA: 1\r\nA: \t2\r\n\r\nhi\r\n"
    )
    assert wire.encode_pub("a*.b>", b"") == b"PUB a*.b> 0\r\n\r\n"
    assert wire.encode_sub("a.*.>", 3, queue="q") == b"SUB a.*.> q 3\r\n"
    assert wire.encode_unsub(3) == b"UNSUB 3\r\n"
    assert wire.encode_unsub(3, max_messages=2) == b"UNSUB 3 2\r\n"


@pytest.mark.parametrize("name", ["", "a b", "a\tb", "a\rb", "a\n", "a\0", "a\xa0b", "\udcff"])
def test_white_space_and_control_characters_are_refused_in_every_name(name):
    with pytest.raises(ValueError, match="the subject"):
        wire.encode_pub(name, b"")
    with pytest.raises(ValueError, match="the reply subject"):
        wire.encode_pub("a", b"", reply=name)
    with pytest.raises(ValueError, match="the subject"):
        wire.encode_sub(name, 1)
    with pytest.raises(ValueError, match="the queue name"):
        wire.encode_sub("a", 1, queue=name)


@pytest.mark.parametrize(
    ("subject", "reason"),
    [
        ("a..b", "empty token"),
        (".a", "empty token"),
        ("a.", "empty token"),
        ("a.*", "wildcard"),
        (">", "wildcard"),
        pytest.param("a" * 4096, "4064 bytes", id="long"),
    ],
)
def test_a_subject_that_the_server_would_lose_or_choke_on_is_refused(subject, reason):
    with pytest.raises(ValueError, match=reason):
        wire.encode_pub(subject, b"")


def test_a_member_of_a_string_enum_is_sent_as_its_value():
    Word = enum.Enum("Word", {"RED": "red"}, type=str)
    as_member = wire.encode_pub(Word.RED, b"", reply=Word.RED, headers={Word.RED: Word.RED})
    assert as_member == wire.encode_pub("red", b"", reply="red", headers={"red": "red"})


def test_the_rest_wildcard_must_come_last():
    with pytest.raises(ValueError, match="last token"):
        wire.encode_sub("a.>.b", 1)


def test_two_names_share_the_limit_of_one_line():
    with pytest.raises(ValueError, match="not 6001"):
        wire.encode_pub("a" * 3000, b"", reply="b" * 3000)
    with pytest.raises(ValueError, match="not 6001"):
        wire.encode_sub("a" * 3000, 1, queue="b" * 3000)


@pytest.mark.parametrize("name", ["", "a b", "a:b", "a\r", "a\n", "é"])
def test_a_bad_header_name_is_refused(name):
    with pytest.raises(ValueError, match="header name"):
        wire.encode_pub("a", b"", headers={name: "v"})


@pytest.mark.parametrize("ending", ["\r", "\n", "\r\nB: 1", "é", "\0"])
def test_a_bad_header_value_is_refused_without_being_quoted(ending):
    with pytest.raises(ValueError, match="value of header 'Token'") as caught:
        wire.encode_pub("a", b"", headers={"Token": "hunter2" + ending})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("subject", "data", "headers", "reason"),
    [
        (b"a", b"", None, "must be a str"),
        ("a", "text", None, "encode it"),
        ("a", 5, None, "bytes-like"),
        ("a", b"", {"n": 5}, "must be a str"),
        ("a", b"", {b"n": "v"}, "must be a str"),
    ],
)
def test_a_wrong_type_is_named(subject, data, headers, reason):
    with pytest.raises(TypeError, match=reason):
        wire.encode_pub(subject, data, headers=headers)


@pytest.mark.parametrize(
    ("value", "error"), [("a\r\nB: c", ValueError), ("é", ValueError), (7, TypeError)]
)
def test_a_header_value_is_checked_also_under_a_name_that_has_been_sent_before(value, error):
    assert b"Known: fine\r\n\r\n" in wire.encode_pub("a", b"", headers={"Known": "fine"})
    with pytest.raises(error, match="Known"):
        wire.encode_pub("a", b"", headers={"Known": value})


@given(st.lists(st.from_regex(r"[^\0- ]{1,9}", fullmatch=True), min_size=1), st.binary())
def test_answers_that_are_framed_together_are_what_each_would_be_alone(replies, body):
    alone = [encoder.frame(encoder.answer_head(reply), b"", body) for reply in replies]
    assert encoder.frame_answers(replies, body) == b"".join(alone)
