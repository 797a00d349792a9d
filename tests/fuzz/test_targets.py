"""The targets still fit the code, and each property can fail. None of this needs atheris."""

import random
import re

import pytest

from tools.fuzz import properties
from tools.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_takes_phrases_of_its_tokens(name):
    target, rng = TARGETS[name], random.Random(1)
    for _ in range(50):
        target.parse(target.phrase(rng, 6))


def test_a_decoder_that_depends_on_the_split_is_caught():
    class Chunks:
        def feed(self, data):
            return [data]

        def feed_eof(self):
            pass

    with pytest.raises(AssertionError, match="differs when cut"):
        properties.decode_however_split(Chunks, bytes, b"ab")


def test_an_undocumented_kind_of_error_is_caught():
    with pytest.raises(UnicodeDecodeError), properties.only(ValueError):
        b"\xff".decode()


def test_a_secret_behind_an_error_is_caught():
    with pytest.raises(AssertionError, match="secret"), properties.only(ValueError):
        raise ValueError("harmless") from KeyError(properties.SECRET)


def test_quadratic_time_is_caught(monkeypatch):
    steps = []
    monkeypatch.setattr(properties.time, "thread_time", lambda: sum(steps))
    properties.require_linear_time(lambda data: steps.append(len(data)), b"", b"a", b"")
    with pytest.raises(AssertionError, match="time is not linear"):
        properties.require_linear_time(lambda data: steps.append(len(data) ** 2), b"", b"a", b"")


def test_quadratic_memory_is_caught():
    with pytest.raises(AssertionError, match="memory is not linear"):
        properties.require_linear_memory(
            lambda data: re.findall(b"(?=(a.*))", data), b"", b"abcd", b""
        )
