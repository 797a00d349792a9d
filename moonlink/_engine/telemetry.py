"""The one hook that `moonlink.otel` has in a client: ``reports.telemetry``, mostly `None`.

A client's own sending methods are replaced on the instance, which costs other clients nothing.
Handlers, and the sending methods of objects that a client makes, ask here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

_MethodT = TypeVar("_MethodT", bound=Callable[..., object])


class Telemetry(Protocol):
    def intercept(self, method: _MethodT) -> _MethodT | None:
        """Return what to call in place of this bound method, or `None` if it has a span already."""

    def handling(self, message: object) -> AbstractContextManager[object]:
        """Return what goes round one run of a handler."""

    def storing(self, message: object) -> AbstractContextManager[object]:
        """Return what goes round one attempt to store a job's dead letter."""
