"""The C module does what its Python twin does, and leaks nothing."""

import gc
import os
import random
import re
import subprocess
import sys
import threading
import tracemalloc
import weakref
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonlink._engine.parcel import Ticket
from moonlink._speedups import twin
from moonlink.nats._wire.decoder import Decoder, Msg
from tools.fuzz import twins

WIRE = b"MSG a.b 1 2\r\nhi\r\nHMSG \xc3\xa9\xff 22 r.1 12 15\r\nNATS/1.0\r\n\r\nabc\r\n"


@pytest.fixture(scope="module")
def compiled():
    return pytest.importorskip("moonlink._speedups.compiled", reason="a C compiler")


@pytest.fixture(params=["compiled", "twin"])
def either(request):
    return twin if request.param == "twin" else request.getfixturevalue("compiled")


@pytest.mark.parametrize(("setting", "expected"), [("", "True compiled"), ("1", "False twin")])
def test_the_environment_can_turn_it_off(compiled, setting, expected):
    program = (
        "import moonlink\n"
        "print(moonlink.HAS_SPEEDUPS, moonlink._speedups.Frames.__module__.split('.')[-1])"
    )
    env = os.environ | {"MOONLINK_NO_SPEEDUPS": setting}
    output = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert output.strip() == expected


def test_it_uses_only_macros_that_suit_the_oldest_python_whichever_headers_define_them():
    """Those of 3.12 and 3.13 define Py_RETURN_NONE and its like for constants that are immortal."""
    source = Path(twin.__file__).with_name("compiled.c").read_text()
    suitable = "CLEAR DECREF IS_TYPE LIMITED_API MAX MIN SIZE TYPE UNUSED VISIT XDECREF"
    assert set(re.findall(r"\bPy_(?!TPFLAGS)([A-Z_]+)\b", source)) <= set(suitable.split())


def test_both_agree_on_inputs_that_are_nearly_right(compiled):
    for seed in range(500):
        twins.try_one(compiled, random.Random(seed))


@pytest.mark.parametrize("ending", [b"", b"MSG a 1 1\r\nab\r\n", b"HMSG a 1 2 1\r\n", b"MSG a"])
def test_both_give_the_same_messages_and_errors_at_every_cut(compiled, ending):
    data = WIRE + b"PING\r\nmsg\ta  1 0\n\r\n" + WIRE + ending
    for cut in range(len(data)):
        twins.require_same_split(compiled, data, cut, 100)
        twins.require_same_split(compiled, data[:cut], 0, 100)
        twins.require_same_decoding(compiled, data, [cut], 100)


PIECES = st.sampled_from([WIRE, b"MSG a 1 ", b"HMSG ", b"a ", b"0", b"0\r\n", b"\r\n", b" ", b"\t"])


@given(st.lists(PIECES | st.binary(max_size=2)).map(b"".join), st.lists(st.integers(0, 200)))
def test_both_decode_anything_alike(compiled, data, cuts):
    twins.require_same_decoding(compiled, data, sorted(cuts), 14)


TEXT = st.text("ab.", max_size=4) | st.text(st.characters(max_codepoint=0x100), max_size=3)
PUBLISH = st.tuples(TEXT, st.binary(), st.none() | TEXT, st.none() | st.dictionaries(TEXT, TEXT))


@given(st.lists(PUBLISH), st.integers(0, 300))
def test_both_frame_anything_alike(compiled, publishes, max_size):
    twins.require_same_frames(compiled, publishes, max_size)


def test_both_allow_the_same_characters_in_each_place(compiled):
    for text in (f"a{chr(code)}b" for code in range(0x101)):
        places = [(text, None, None), ("a", text, None), ("a", None, {text: ""})]
        places.append(("a", None, {"a": text}))
        twins.require_same_frames(compiled, [(s, b"", r, h) for s, r, h in places], 1000)


def test_what_is_plain_is_not_declined(either):
    messages, end = either.split_messages(WIRE, 0, 100, Msg)
    assert ([message.data for message in messages], end) == ([b"hi", b"abc"], len(WIRE))
    frames = either.Frames(None, Ticket, 100)
    assert frames.check_and_add("a.b", b"hi", "r", {"K": "v w"})
    assert b"".join(frames.close()[0]) == b"HPUB a.b r 20 22\r\nNATS/1.0\r\nK: v w\r\n\r\nhi\r\n"


def test_messages_that_were_not_asked_for_come_with_the_next_input():
    decoder = Decoder()
    assert next(decoder.feed(b"".join(b"MSG a %d 0\r\n\r\n" % n for n in range(600)))).sid == "0"
    assert [int(message.sid) for message in decoder.feed(b"")] == list(range(1, 600))


def test_a_turn_ends_by_calls_or_by_time_and_is_no_other_threads(either):
    now, turn = [0.0], either.Turn()
    assert not turn.has_turn()
    turn.start(lambda: now[0], 1.0, 2)
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(turn.has_turn()))
    thread.start()
    thread.join()
    assert [*elsewhere, *(turn.has_turn() for _ in range(3))] == [False, True, True, False]
    turn.start(lambda: now[0], 1.0, 2)
    now[0] = 1.0
    assert not turn.has_turn()


def test_a_batch_that_is_never_closed_is_collected(either):
    class Parcel:
        pass

    parcel = Parcel()
    parcel.frames = either.Frames(parcel, Ticket, 100)
    assert parcel.frames.check_and_add("a", b"", None, None)
    reference = weakref.ref(parcel)
    del parcel
    gc.collect()
    assert reference() is None


def traced_bytes():
    return tracemalloc.get_traced_memory()[0]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def require_flat(step, times, watched):
    # Tracing is exact, but too slow for millions. There, a MiB is a tenth of a byte for each.
    used, slack = (traced_bytes, 2000) if times <= 1000 else (resident_bytes, 2**20)

    def measure():
        gc.collect()
        return used(), [sys.getrefcount(each) for each in watched]

    step()
    if used is traced_bytes:
        tracemalloc.start()
    try:
        memory, references = measure()
        for _ in range(times):
            step()
        memory_after, references_after = measure()
    finally:
        tracemalloc.stop()
    assert memory_after - memory < slack
    assert references_after == references


def test_a_turn_by_the_real_clock_lasts_its_time_and_then_ends(either):
    turn, began = either.Turn(), perf_counter()
    turn.start(perf_counter, 0.01, 2**31 - 1)
    while turn.has_turn():
        pass
    assert perf_counter() - began >= 0.0099


@pytest.mark.parametrize("count", [20_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(300)
def test_memory_and_references_are_flat(compiled, count):
    parcel, subject, small, large = object(), "orders.new", bytes(10), bytes(5000)
    headers, data = {"Trace-Id": "some value"}, WIRE * 50

    def hundred_each_way():
        frames, turn = compiled.Frames(parcel, Ticket, 2**20), compiled.Turn()
        turn.start(float, 1.0, 100)
        for _ in range(25):
            assert turn.has_turn()
            assert frames.check_and_add(subject, small, None, None)
            assert frames.check_and_add(subject, large, None, None)
            assert frames.check_and_add(subject, small, subject, headers)
            assert frames.add(b"\r\nPUB a", small, small)
        frames.close()
        assert len(compiled.split_messages(data, 0, 100, Msg)[0]) == 100

    watched = [parcel, subject, small, large, headers, *headers, data, Ticket, Msg, float]
    require_flat(hundred_each_way, count // 100, [*watched, compiled.Frames, compiled.Turn])


def test_memory_and_references_are_flat_over_what_is_declined_or_fails(compiled):
    class Slotless:
        __slots__ = ()

    class Borrower:
        _parcel, _key = Ticket._parcel, Ticket._key

    parcel, subject, body = object(), "orders.new", bytes(5000)

    def fail():
        frames = compiled.Frames(parcel, Ticket, 6000)
        assert frames.check_and_add(subject, body, None, None)  # And it is never closed.
        assert not frames.check_and_add(subject, body, None, None)
        assert not frames.check_and_add("\udcff", body, None, None)
        assert not frames.check_and_add(subject, b"", subject, {subject: "\n"})
        assert not compiled.split_messages(WIRE, 0, 1, Msg)[0]
        for call, *arguments in [
            (compiled.Frames, parcel, Slotless, 6000),
            (compiled.Frames(parcel, Borrower, 6000).check_and_add, subject, body, None, None),
            (compiled.split_messages, WIRE, 0, 100, Slotless),
            (compiled.split_messages, subject, 0, 100, Msg),
            (compiled.Frames, parcel, parcel, 0),
            (compiled.Turn().start, Slotless, 1.0, 1),
            (frames.add, b"", body, body),
        ]:
            with suppress(AttributeError, TypeError):
                call(*arguments)
                pytest.fail(f"{call} raised nothing")

    require_flat(
        fail, 1000, [parcel, subject, body, WIRE, Slotless, Borrower, Ticket._key, Msg.sid]
    )
