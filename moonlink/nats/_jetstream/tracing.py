"""How JetStream's sending methods hand themselves over to `moonlink.otel`."""

import functools
from collections.abc import Awaitable, Callable
from types import MethodType
from typing import Any, TypeVar, cast

_MethodT = TypeVar("_MethodT", bound=Callable[..., Awaitable[object]])


def traceable(method: _MethodT) -> _MethodT:
    """Give each call a span if the client is instrumented. Its owner must have an ``_api``."""

    @functools.wraps(method)
    async def call(self: Any, /, *args: object, **kwargs: object) -> object:
        telemetry = self._api.reports.telemetry
        if telemetry and (traced := telemetry.intercept(MethodType(call, self))):
            return await traced(*args, **kwargs)
        return await method(self, *args, **kwargs)

    return cast(_MethodT, call)
