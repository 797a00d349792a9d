"""The codec, with no I/O."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moonlink._common.errors import ProtocolError
from moonlink.stomp._wire import decoder as _decoder
from moonlink.stomp.wire import Decoder, Session, encode

quick = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def run(chunks, **options):
    """Return the frames of ``chunks`` as tuples, and the fault that ended them, if any."""
    decoder, frames = Decoder(**options), []
    try:
        for chunk in chunks:
            for frame in decoder.feed(chunk):
                frames.append((frame.command, frame.headers.items(), frame.body))
        decoder.feed_eof()
    except ProtocolError as fault:
        return frames, fault
    return frames, None


def cuts(data):
    yield [data]
    yield [data[i : i + 1] for i in range(len(data))]
    for i in range(1, len(data)):
        yield [data[:i], data[i:]]


def decode(data, **options):
    (frame,) = Decoder(**options).feed(data)
    return frame


@pytest.mark.parametrize(
    ("data", "headers", "body"),
    [
        (b"MESSAGE\n\n\0", [], b""),
        (b"MESSAGE\r\n\r\n\0", [], b""),
        (b"\n\r\n\nMESSAGE\na:b\n\nhi\0\n\r\n", [("a", "b")], b"hi"),
        (b"MESSAGE\r\na:b\r\nc:d\n\r\n\n\nhi\0", [("a", "b"), ("c", "d")], b"\n\nhi"),
        (b"MESSAGE\ncontent-length:3\n\na\0b\0", [("content-length", "3")], b"a\0b"),
        (b"MESSAGE\r\ncontent-length:1\r\n\r\n\0\0", [("content-length", "1")], b"\0"),
        (b"MESSAGE\nx-content-length:9\n\na\0", [("x-content-length", "9")], b"a"),
        (
            b"MESSAGE\ncontent-length:1\ncontent-length:x\n\na\0",
            [("content-length", "1"), ("content-length", "x")],
            b"a",
        ),
        (b"MESSAGE\na: b \nc:\nd:e:f\n\n\0", [("a", " b "), ("c", ""), ("d", "e:f")], b""),
        (b"MESSAGE\na\\cb:\\n\\r\\\\n\n\n\0", [("a:b", "\n\r\\n")], b""),
        (b"MESSAGE\na:b\0c\n\nhi\0", [("a", "b\0c")], b"hi"),
        ("MESSAGE\né:\ufffd\u2028\x85\n\n\0".encode(), [("é", "\ufffd\u2028\x85")], b""),
    ],
)
def test_a_frame_is_the_same_however_it_is_cut(data, headers, body):
    for chunks in cuts(data * 2):
        assert run(chunks) == ([("MESSAGE", headers, body)] * 2, None)
    assert not decode(data).headers.malformed


def test_the_first_of_a_repeated_header_counts():
    headers = decode(b"MESSAGE\nack:real\nack:forged\n\n\0").headers
    assert (headers["ack"], headers.get_all("ack")) == ("real", ["real", "forged"])


@pytest.mark.parametrize(
    ("line", "pairs"),
    [
        (b"a:\\t", [("a", "\\t")]),
        (b"a:b\\", [("a", "b\\")]),
        (b"a:\xff", [("a", "\ufffd")]),
        (b"no colon", []),
    ],
)
def test_a_bad_header_spoils_only_itself(line, pairs):
    frame = decode(b"MESSAGE\n%b\nz:z\n\nbody\0" % line)
    assert frame.headers.malformed
    assert (frame.headers.items(), frame.body) == ([*pairs, ("z", "z")], b"body")


def test_connected_is_not_unescaped_and_sets_the_version():
    rest = b"MESSAGE\na:b\r\n\n\0"
    old = run([b"CONNECTED\nversion:1.1\nserver:a\\cb\n\n\0" + rest])[0]
    new = run([b"CONNECTED\nversion:1.2\n\n\0" + rest], version="1.1")[0]
    assert old[0][1] == [("version", "1.1"), ("server", "a\\cb")]
    assert (old[1][1], new[1][1]) == ([("a", "b\r")], [("a", "b")])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "expected a STOMP command"),
        (b"message\n\n\0", "expected a STOMP command"),
        (b"\0MESSAGE\n\n\0", "expected a STOMP command"),
        (b"MESSAGE\ncontent-length:1\n\nab\0", "does not end after"),
        (b"MESSAGE\ncontent-length:-1\n\n\0", "content-length"),
        (b"MESSAGE\ncontent-length:1_0\n\n\0", "content-length"),
        (b"MESSAGE\ncontent-length:\n\n\0", "content-length"),
        (b"MESSAGE\ncontent-length:" + b"9" * 30 + b"\n\n", "max_inbound_bytes"),
        (b"MESSAGE\ncontent-length:99999999999\n\n", "max_inbound_bytes"),
        (b"MESS", "middle of a frame"),
        (b"MESSAGE\n\nbody", "middle of a frame"),
    ],
)
def test_frames_before_a_fault_are_delivered(data, cause):
    for chunks in cuts(b"RECEIPT\n\n\0" + data):
        frames, fault = run(chunks)
        assert frames == [("RECEIPT", [], b"")]
        assert cause in str(fault)


def test_a_failed_decoder_stays_failed():
    decoder = Decoder()
    for data in (b"WHAT\n", b"RECEIPT\n\n\0"):
        with pytest.raises(ProtocolError, match="WHAT"):
            next(decoder.feed(data))
    with pytest.raises(ProtocolError, match="WHAT"):
        decoder.feed_eof()


def test_feed_copies_at_once_and_keeps_frames_that_were_not_taken():
    decoder, data = Decoder(), bytearray(b"MESSAGE\n\none\0MESSAGE\n\nt")
    decoder.feed(data)
    data[:] = b"wo\0"
    assert [frame.body for frame in decoder.feed(memoryview(data))] == [b"one", b"two"]


@pytest.mark.parametrize(
    ("option", "limit", "make"),
    [
        ("max_inbound_line_bytes", 20, lambda n: b"MESSAGE\na:%b\n\n\0" % (b"x" * (n - 2))),
        ("max_inbound_headers", 5, lambda n: b"MESSAGE\n%b\n\0" % (b"a:b\n" * n)),
        ("max_inbound_bytes", 30, lambda n: b"MESSAGE\n\n%b\0" % (b"x" * (n - 1))),
        ("max_inbound_bytes", 30, lambda n: encode("MESSAGE", body=b"x" * (n - 19))),
    ],
)
def test_each_limit_is_exact_and_named(option, limit, make):
    for chunks in cuts(make(limit)):
        frames, fault = run(chunks, **{option: limit})
        assert (len(frames), fault) == (1, None)
    for chunks in cuts(make(limit + 1)):
        frames, fault = run(chunks, **{option: limit})
        assert frames == []
        assert f"{option}={limit}" in str(fault)


@pytest.mark.parametrize(
    ("start", "filler", "cause", "within"),
    [
        (b"", b"A", "command", 1),
        (b"MESSAGE\na:", b"x", "max_inbound_line_bytes", 65),
        (b"MESSAGE\n", b"a:b\n", "max_inbound_headers", 17),
        (b"MESSAGE\n", b"a:" + b"x" * 1021 + b"\n", "max_inbound_bytes", 257),
        (b"MESSAGE\n\n", b"x", "max_inbound_bytes", 257),
    ],
)
def test_endless_input_fails_as_soon_as_it_passes_a_limit(start, filler, cause, within):
    kibibyte = filler * (1024 // len(filler))
    _, fault = run([start] + [kibibyte] * within, max_inbound_bytes=2**18)
    assert cause in str(fault)


def test_heart_beats_are_not_kept():
    decoder = Decoder(max_inbound_bytes=8)
    for _ in range(100):
        assert list(decoder.feed(b"\r\n" * 500)) == []
    decoder.feed_eof()


@pytest.mark.parametrize("length", [b"", b"content-length:2000\n"])
def test_a_dribbled_frame_is_searched_a_fixed_number_of_times(length, monkeypatch):
    searched, pattern = [], _decoder._BLANK_LINE

    class Spy:
        def search(self, data, start):
            searched.append(len(data) - start)
            return pattern.search(data, start)

    monkeypatch.setattr(_decoder, "_BLANK_LINE", Spy())
    data = b"MESSAGE\n" + b"a:b\n" * 500 + length + b"\n" + b"x" * 2000 + b"\0"
    frames, _ = run(data[i : i + 1] for i in range(len(data)))
    assert len(frames) == 1
    assert sum(searched) <= 2 * len(data)


def texts(version, **options):
    banned = "\0\r" if version == "1.1" else "\0"
    awkward = st.sampled_from([c for c in "\\:\n\r cnr" if c not in banned])
    return st.text(awkward | st.characters(codec="utf-8", exclude_characters=banned), **options)


def chopped(draw, data):
    points = sorted(draw(st.lists(st.integers(0, len(data)), max_size=8)))
    return [data[start:end] for start, end in pairwise([0, *points, len(data)])]


@quick
@given(st.data(), st.sampled_from(["1.1", "1.2"]))
def test_what_is_encoded_is_decoded(data, version):
    pairs = st.lists(st.tuples(texts(version, min_size=1), texts(version)), max_size=4)
    gaps = st.sampled_from([b"", b"\n", b"\r\n\n"])
    sent = data.draw(st.lists(st.tuples(pairs, st.binary(), gaps), max_size=4))
    stream = b"".join(encode("SEND", h, body, version=version) + gap for h, body, gap in sent)
    expected = [
        ("SEND", [*headers, ("content-length", str(len(body)))] if body else headers, body)
        for headers, body, _ in sent
    ]
    assert run(chopped(data.draw, stream), version=version) == (expected, None)


PIECES = [b"MESSAGE\n", b"ERROR", b"\n", b"\n", b"\r", b"\0", b"\n\0", b"content-length:", b"2"]


@quick
@given(st.data(), st.lists(st.sampled_from(PIECES) | st.binary(max_size=4), max_size=30))
def test_any_input_gives_the_same_frames_however_it_is_cut(data, pieces):
    stream = b"MESSAGE\n" + b"".join(pieces)
    limits = {"max_inbound_bytes": 40, "max_inbound_line_bytes": 18, "max_inbound_headers": 3}
    whole, fault = run([stream], **limits)
    parts, other_fault = run(chopped(data.draw, stream), **limits)
    assert (whole, fault is None) == (parts, other_fault is None)


def test_encode_escapes_all_but_the_handshake():
    assert encode("SEND", {"a:": "\\\r\n"}, b"\0") == (
        b"SEND\na\\c:\\\\\\r\\n\ncontent-length:1\n\n\0\0"
    )
    assert encode("CONNECT", {"passcode": "a:\\"}) == b"CONNECT\npasscode:a:\\\n\n\0"


@pytest.mark.parametrize(
    ("arguments", "version", "cause"),
    [
        (("SEND\n\n\0DISCONNECT",), "1.2", "not a STOMP command"),
        (("SEND", {"": "a"}), "1.2", "needs a name"),
        (("SEND", {"a": "\0"}), "1.2", "NUL"),
        (("SEND", {"a": "\r"}), "1.1", "1.1 cannot escape"),
        (("SEND", {"content-length": "1"}, b"ab"), "1.2", "has 2 bytes"),
        (("CONNECT", {"passcode": "x\nlogin:root"}), "1.2", "handshake"),
        (("CONNECT", {"a:b": "c"}), "1.2", "handshake"),
    ],
)
def test_encode_refuses_what_it_cannot_carry(arguments, version, cause):
    with pytest.raises(ValueError, match=cause):
        encode(*arguments, version=version)


def test_frames_compare_by_content_and_show_no_values():
    frame = decode(b"CONNECT\npasscode:hunter2\n\n\0")
    assert frame == decode(b"CONNECT\r\npasscode:hunter2\r\n\r\n\0")
    assert frame != decode(b"CONNECT\npasscode:other\n\n\0")
    assert frame != "CONNECT"
    assert repr(frame) == "<Frame CONNECT ['passcode'], 0 bytes>"


def agree(headers, command="CONNECTED", send=1.0, receive=1.0):
    return Session.agree(decode(encode(command, headers)), send=send, receive=receive)


@pytest.mark.parametrize(
    ("offer", "answer", "intervals"),
    [
        ((1, 2), "5000,500", (1, 5)),
        ((1, 2), "500, 3000", (3, 2)),
        ((0, 2), "0,3000", (0, 0)),
        ((1, 0), "3000,0", (0, 0)),
    ],
)
def test_heart_beats_take_the_slower_side_and_zero_wins(offer, answer, intervals):
    session = agree({"version": "1.2", "heart-beat": answer}, send=offer[0], receive=offer[1])
    assert (session.send_interval, session.receive_interval) == intervals


@pytest.mark.parametrize(
    ("headers", "command", "cause"),
    [
        ({}, "CONNECTED", "STOMP 1.0"),
        ({"version": "1.2", "heart-beat": "-1,x"}, "CONNECTED", "heart-beat"),
        ({"version": "1.2"}, "RECEIPT", "expected CONNECTED"),
    ],
)
def test_a_bad_answer_to_connect_is_refused(headers, command, cause):
    with pytest.raises(ProtocolError, match=cause):
        agree(headers, command)


def test_each_version_names_a_message_in_its_own_way():
    message = decode(b"MESSAGE\nsubscription:s\nmessage-id:m\nack:a\\cb\r\nack:forged\n\n\0")
    new, old = agree({"version": "1.2"}), agree({"version": "1.1"})
    assert new.encode_settlement("ACK", message) == b"ACK\nid:a\\cb\n\n\0"
    assert old.encode_settlement("NACK", message, {"k": ":"}) == (
        b"NACK\nmessage-id:m\nsubscription:s\nk:\\c\n\n\0"
    )
    with pytest.raises(ValueError, match="lacks the headers"):
        new.encode_settlement("ACK", decode(b"MESSAGE\n\n\0"))
