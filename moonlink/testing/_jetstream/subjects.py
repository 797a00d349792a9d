"""How subjects and patterns relate."""

from collections.abc import Sequence


def is_literal(subject: str) -> bool:
    return {"*", ">"}.isdisjoint(subject.split("."))


def is_valid(pattern: str) -> bool:
    tokens = pattern.split(".")
    return "" not in tokens and ">" not in tokens[:-1] and set(pattern).isdisjoint(" \t\r\n\f")


def covers(pattern: str, subject: str) -> bool:
    """Whether ``pattern`` matches all that ``subject`` does, which may have wildcards too."""
    wanted, tokens = pattern.split("."), subject.split(".")
    for want, token in zip(wanted, tokens, strict=False):
        if want == ">":
            return True
        if token == ">" or want not in ("*", token):
            return False
    return len(wanted) == len(tokens)


def passes(filters: Sequence[str], subject: str) -> bool:
    """No filter lets everything pass."""
    return not filters or any(covers(pattern, subject) for pattern in filters)


def collide(one: str, other: str) -> bool:
    """Whether some subject matches both."""
    ours, theirs = one.split("."), other.split(".")
    for pair in zip(ours, theirs, strict=False):
        if ">" in pair:
            return True
        if "*" not in pair and pair[0] != pair[1]:
            return False
    return len(ours) == len(theirs)
