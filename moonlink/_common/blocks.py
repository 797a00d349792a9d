"""A clear error for the commonest mistake of users who come from asyncio's clients."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import TracebackType
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import trio

_P = ParamSpec("_P")
_T = TypeVar("_T")


class NotAwaitable:
    __slots__ = ()

    if not TYPE_CHECKING:  # To a type checker, `await` must stay a mistake.

        def __await__(self):
            raise TypeError("this lives in a block: use 'async with ... as name:', not 'await'")


class _Block(NotAwaitable, AbstractAsyncContextManager[_T]):
    """An async context manager that can be entered once, and says so when it is misused."""

    def __init__(self, manager: AbstractAsyncContextManager[_T]) -> None:
        self._manager = manager
        self._entered = False

    async def __aenter__(self) -> _T:
        if self._entered:
            raise RuntimeError("this can be entered only once: make the call again")
        self._entered = True
        return await self._manager.__aenter__()

    # Or Ctrl-C could skip the clean-up, and leave the tasks of a client running.
    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._manager.__aexit__(error_type, error, traceback)


def async_block(
    function: Callable[_P, AsyncIterator[_T]],
) -> Callable[_P, AbstractAsyncContextManager[_T]]:
    """Like `contextlib.asynccontextmanager`, with those errors."""
    manager = asynccontextmanager(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> AbstractAsyncContextManager[_T]:
        return _Block(manager(*args, **kwargs))

    return call
