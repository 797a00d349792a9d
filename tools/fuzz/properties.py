"""What must hold for every parser, whatever it is given."""

import gc
import random
import time
import tracemalloc
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

from moonlink import ProtocolError

SECRET = "hunter2"
TARGETS = {}

SIZES = 2**10, 2**14  # The first finds cubic time, which would never get through the second.
NOTICEABLE_SECONDS = 0.03
FIXED_BYTES = 5 * 2**20  # A NATS decoder believes a declared size of up to 2 MiB.
BYTES_PER_BYTE = 1000


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes], None]
    tokens: list[bytes]

    def phrase(self, rng, most):
        return b"".join(rng.choices(self.tokens, k=rng.randint(0, most)))


def target(*tokens):
    """Register a function as a target, with the fuzzer's dictionary for it."""

    def register(parse):
        words = [each.encode() if isinstance(each, str) else each for each in tokens]
        TARGETS[parse.__name__] = Target(parse, words)
        return parse

    return register


def text_of(data):
    """As Python reads an argument or a variable of the environment."""
    return data.decode(errors="surrogateescape")


def parts(data, count):
    """Divide one input into several, at the token ``|``."""
    return [*data.split(b"|", count - 1), *[b""] * count][:count]


@contextmanager
def only(*documented):
    """Let just these errors pass, with no secret in them or behind them.

    Python's own kinds of `ValueError` do not count as one: they name no cause, and hold the input.
    """
    try:
        yield
    except documented as error:
        if type(error) not in documented and not type(error).__module__.startswith("moonlink"):
            raise
        link = error
        while link is not None:
            assert SECRET not in f"{link} {link!r}".lower(), "an error quotes a secret"
            link = link.__cause__ or link.__context__


def decode_however_split(make_decoder, describe, data):
    """Return what a decoder makes of the bytes, which must not depend on how they arrive."""

    def decode(cuts):
        decoder, events = make_decoder(), []
        try:
            for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
                for event in decoder.feed(data[start:end]):
                    events.append(event)
            decoder.feed_eof()
        except ProtocolError:
            return events, "failed"
        return events, "ended"

    events, ending = decode([])
    expected = [*map(describe, events)], ending
    rng = random.Random(zlib.crc32(data))
    step = 1 if len(data) <= 256 else 61  # Byte by byte, unless the input was grown.
    for cuts in range(0, len(data), step), sorted(rng.choices(range(len(data) + 1), k=3)):
        others, ending = decode(cuts)
        assert ([*map(describe, others)], ending) == expected, f"it differs when cut at {cuts}"
    return events


def require_linear_time(parse, before, piece, after):
    def seconds(size):
        data = before + piece * (size // len(piece)) + after
        gc.disable()
        try:
            start = time.thread_time()  # Which a busy machine does not add to.
            parse(data)
            return time.thread_time() - start
        finally:
            gc.enable()

    def is_slow(size):
        # Linear time gives ratios of 4 and 16, and quadratic time 16 and 256.
        taken = seconds(size)
        return (
            taken > NOTICEABLE_SECONDS
            and taken > 8 * seconds(size // 4)
            and taken > 80 * seconds(size // 16)
        )

    for size in SIZES:
        assert not all(is_slow(size) for _ in range(3)), "time is not linear"


def require_linear_memory(parse, before, piece, after):
    data = before + piece * (SIZES[-1] // len(piece)) + after
    tracemalloc.start()
    try:
        parse(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < FIXED_BYTES + BYTES_PER_BYTE * len(data), "memory is not linear"
