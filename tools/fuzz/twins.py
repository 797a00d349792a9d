"""What must hold between the C module, its Python twin and the codec, for any input."""

from unittest import mock

from moonlink import ProtocolError
from moonlink._common.content import snapshot
from moonlink._engine.parcel import Ticket
from moonlink._speedups import twin
from moonlink.nats._wire import decoder, encoder


def fields_of(value):
    """Return every slot, so that one which C forgot to set is an error."""
    return {name: getattr(value, name) for name in type(value).__slots__}


def split_nothing(data, position, max_size, message_type):
    return [], position


def require_same_split(compiled, data, position, max_size):
    def split(module):
        messages, end = module.split_messages(data, position, max_size, decoder.Msg)
        return [*map(fields_of, messages)], end

    assert split(compiled) == split(twin)


def decode(split_messages, chunks, max_size):
    """Return the events, and the words of the error that ended them."""
    events, parser = [], decoder.Decoder(max_message_bytes=max_size)
    with mock.patch.object(decoder, "split_messages", split_messages):
        try:
            for chunk in chunks:
                for event in parser.feed(chunk):
                    is_message = isinstance(event, decoder.Msg)
                    events.append(fields_of(event) if is_message else repr(event))
            parser.feed_eof()
        except ProtocolError as error:
            return events, str(error)
    return events, None


def require_same_decoding(compiled, data, cuts, max_size):
    """However the input is cut, both give what the decoder gives when it has neither."""
    chunks = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    expected = decode(split_nothing, [data], max_size)
    assert decode(compiled.split_messages, chunks, max_size) == expected
    assert decode(twin.split_messages, chunks, max_size) == expected


def encode(subject, data, reply, headers):
    try:
        head, block = encoder.publish_head(subject, reply), encoder.header_block(headers, True)
        return head, block, snapshot(data)
    except (TypeError, ValueError):
        return None


def fill(module, publishes, max_size):
    """Publish as the client does, and return all that can be seen of it."""
    frames = module.Frames("parcel", Ticket, max_size)
    steps, expected, tickets = [], b"", []
    for publish in publishes:
        message = encode(*publish)
        ticket = plain = frames.check_and_add(*publish)
        assert message or not ticket, "it took what the encoder refuses"
        if message and (ticket := ticket or frames.add(*message)):
            expected += encoder.frame(*message)
            tickets.append(fields_of(ticket))
            assert encoder.subjects_of(ticket._key) == encoder.subjects_of(message[0])
        steps.append((bool(plain), bool(ticket), len(frames)))
        assert frames.size == len(expected) <= max_size
    parts, keys = frames.close()
    assert b"".join(parts) == expected
    assert frames.check_and_add("a", b"", None, None) is None
    assert frames.close() == ([], [])
    assert tickets == [{"_parcel": "parcel", "_key": key} for key in keys]
    return steps


def require_same_frames(compiled, publishes, max_size):
    assert fill(compiled, publishes, max_size) == fill(twin, publishes, max_size)


# Inputs that are nearly right, with lengths on both sides of each limit.

_LENGTHS = [0, 1, 2, 5, 255, 256, 257, 1010, 1024, 4080, 4096, 4097]
_ODD = [*".*> \t\r\n\0:\x7f\x80é\udcff", "..", "\r\n"]
_WRONG = [None, 1, b"a", ["a"], {}, {1: "a"}, {"a": 1}, [("a", "b")], bytearray(b"a")]


def _length(rng):
    return max(0, rng.choice(_LENGTHS) + rng.randint(-9, 9) * rng.randint(0, 1))


def _text(rng):
    text = "a" * _length(rng) if rng.random() < 0.15 else rng.choice(["a", "a.b", "_I.x", "$~!"])
    if rng.random() < 0.15:
        place = rng.choice([0, len(text), rng.randint(0, len(text))])
        text = text[:place] + rng.choice([*_ODD, chr(rng.randrange(256))]) + text[place:]
    return text


def some_publishes(rng):
    publishes = []
    for _ in range(rng.randint(1, 12)):
        headers = {_text(rng): _text(rng) for _ in range(rng.randint(0, 3))}
        reply = _text(rng) if rng.random() < 0.3 else None
        publish = [_text(rng), rng.randbytes(_length(rng)), reply, rng.choice([None, headers])]
        if rng.random() < 0.1:
            publish[rng.randrange(4)] = rng.choice(_WRONG)
        publishes += [publish] * rng.randint(1, 2)
    return publishes


def some_input(rng):
    data = bytearray()
    for _ in range(rng.randint(1, 6)):
        body = rng.randbytes(rng.choice([0, 1, 12, 40]))
        sizes = [rng.randint(0, len(body) + 1), len(body)][rng.randint(0, 1) :]
        names = [_text(rng) for _ in range(rng.randint(2, 3))]
        digits = [f"{size:0{rng.choice([1, 1, 1, 9, 10])}}" for size in sizes]
        line = " ".join(["HMSG" if len(sizes) == 2 else "MSG", *names, *digits])
        data += b"%b\r\n%b\r\n" % (line.encode("utf-8", "surrogateescape"), body)
        data += rng.choice([b"", b"", b"", b"PING\r\n"])
    for _ in range(rng.choice([0, 0, 1, 3])):
        place = rng.randint(0, len(data))
        piece = rng.choice([b"", b" ", b"\r", b"\n", b"9", b"H", rng.randbytes(1)])
        data[place : place + rng.choice([0, 1, 1, len(data)])] = piece
    return bytes(data)


def try_one(compiled, rng):
    data, max_size = some_input(rng), rng.choice([12, 2**20, 2**20])
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randint(0, 4)))
    for position in 0, *cuts:
        require_same_split(compiled, data, position, max_size)
    require_same_decoding(compiled, data, cuts, max_size)
    require_same_frames(compiled, some_publishes(rng), rng.choice([0, 60, 5000, 2**16]))
