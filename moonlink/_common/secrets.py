"""Secrets, which may be functions so that each connection can ask afresh."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")

Provided: TypeAlias = _T | Callable[[], _T] | Callable[[], Awaitable[_T]]
Secret: TypeAlias = Provided[str]


async def reveal(secret: Provided[_T]) -> _T:
    """Return the value itself, or what the plain or async function returns."""
    if not callable(secret):
        return secret
    value = secret()
    return await value if inspect.isawaitable(value) else value
