"""The part of JMS selectors that is about text, which is all that a STOMP header can hold.

As in SQL, a comparison with a missing header is neither true nor false.
"""

import re
from collections import deque
from collections.abc import Callable

from moonlink.testing._stomp_peer.queues import Message

_TOKEN = re.compile(r"'(?:[^']|'')*'|\w+|<>|\S")
_NAME = re.compile(r"(?!JMS)[A-Za-z_]\w*")
_FALSE, _UNKNOWN, _TRUE = -1, 0, 1  # So NOT is negation, AND the least and OR the greatest.

_Condition = Callable[[Message], int]


def parse_selector(text: str) -> Callable[[Message], bool]:
    """Raise `ValueError` for anything but =, <>, IN, LIKE, IS NULL, NOT, AND and OR."""
    tokens = deque(_TOKEN.findall(text))
    condition = _any_of(tokens)
    if tokens:
        raise ValueError(tokens[0])
    return lambda message: condition(message) == _TRUE


def _takes(tokens: deque[str], word: str) -> bool:
    if is_next := bool(tokens) and tokens[0].upper() == word:
        tokens.popleft()
    return is_next


def _expect(tokens: deque[str], word: str) -> None:
    if not _takes(tokens, word):
        raise ValueError(word)


def _text(tokens: deque[str]) -> str:
    if not tokens or len(tokens[0]) < 2 or tokens[0][0] != "'":
        raise ValueError("text")
    return tokens.popleft()[1:-1].replace("''", "'")


def _any_of(tokens: deque[str]) -> _Condition:
    parts = [_all_of(tokens)]
    while _takes(tokens, "OR"):
        parts.append(_all_of(tokens))
    return lambda message: max(part(message) for part in parts)


def _all_of(tokens: deque[str]) -> _Condition:
    parts = [_term(tokens)]
    while _takes(tokens, "AND"):
        parts.append(_term(tokens))
    return lambda message: min(part(message) for part in parts)


def _term(tokens: deque[str]) -> _Condition:
    if _takes(tokens, "NOT"):
        negated = _term(tokens)
        return lambda message: -negated(message)
    if _takes(tokens, "("):
        inner = _any_of(tokens)
        _expect(tokens, ")")
        return inner
    if not tokens or not _NAME.fullmatch(name := tokens.popleft()):
        raise ValueError("name")
    if _takes(tokens, "IS"):
        if_missing = _FALSE if _takes(tokens, "NOT") else _TRUE
        _expect(tokens, "NULL")
        return lambda message: if_missing if message.header(name) is None else -if_missing
    if_matched, pattern = _comparison(tokens)

    def compare(message: Message) -> int:
        if (value := message.header(name)) is None:
            return _UNKNOWN
        return if_matched if re.fullmatch(pattern, value, re.DOTALL) else -if_matched

    return compare


def _comparison(tokens: deque[str]) -> tuple[int, str]:
    for operator, if_matched in ("=", _TRUE), ("<>", _FALSE):
        if _takes(tokens, operator):
            return if_matched, re.escape(_text(tokens))
    if_matched = _FALSE if _takes(tokens, "NOT") else _TRUE
    if _takes(tokens, "LIKE"):
        return if_matched, re.escape(_text(tokens)).replace("%", ".*").replace("_", ".")
    _expect(tokens, "IN")
    _expect(tokens, "(")
    choices = [_text(tokens)]
    while _takes(tokens, ","):
        choices.append(_text(tokens))
    _expect(tokens, ")")
    return if_matched, "|".join(map(re.escape, choices))
