"""Declaring streams and consumers: creating them, or else changing what differs."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import trio

from ..._common.errors import Timeout
from ..._common.options import require_instance
from .api import Api
from .config import ConsumerConfig, StreamConfig
from .consumer import Consumer
from .errors import (
    AlreadyExists,
    ConsumerNotFound,
    JetStreamError,
    JetStreamNotEnabled,
    NotFound,
    StreamNotFound,
    is_transient,
)
from .info import StreamInfo
from .management import Management
from .mapping import differing_fields

_T = TypeVar("_T")

_PAUSES = (0.05, 0.25, 1.0)


class Declaring(Management):
    """The part of `JetStream` with which a program states what it needs."""

    async def ensure_stream(self, config: StreamConfig) -> StreamInfo:
        """Create a stream, or else change the fields that ``config`` sets.

        It writes nothing if none differs, never deletes the stream, and may be called by many
        replicas at once. A change that the server forbids is a `JetStreamError` that names the
        field. While JetStream has no leader it tries again, for at least the ``timeout``. If it is
        cancelled, it is carried out whole or not at all.
        """
        require_instance("config", config, StreamConfig)
        return await declare_stream(self, config, config)

    async def ensure_consumer(self, stream: str, config: ConsumerConfig) -> Consumer:
        """Declare the consumer that ``config`` names, in the way of `ensure_stream`.

        If it is cancelled, it is carried out whole or not at all, but for a change of its pause.
        """
        require_instance("config", config, ConsumerConfig)
        name = config.durable_name or config.name
        if name is None:
            raise ValueError("config needs a durable_name or name, or each call would make another")

        async def declare() -> Consumer:
            try:
                found = await self.consumer_info(stream, name)
            except ConsumerNotFound:
                return await self.create_consumer(stream, config)
            if not (changes := differing_fields(config, found.config)):
                return Consumer(self._api, found)
            with _naming(changes, f"consumer {name!r} of {stream!r}"):
                return await self.update_consumer(stream, config)

        return await _despite_rivals(self._api, declare)


async def declare_stream(
    js: Management,
    given: StreamConfig,
    new: StreamConfig,
    vet: Callable[[StreamConfig], None] = lambda found: None,
) -> StreamInfo:
    """Create ``new``, or apply ``given`` to the stream that exists, unless ``vet`` raises."""

    async def declare() -> StreamInfo:
        try:
            found = await js.stream_info(given.name)
        except StreamNotFound:
            return await js.create_stream(new)
        vet(found.config)
        if not (changes := differing_fields(given, found.config)):
            return found
        with _naming(changes, f"stream {given.name!r}"):
            updated = await js.update_stream(given)
        if kept := [name for name in differing_fields(given, updated.config) if name in changes]:
            raise JetStreamError(
                f"stream {given.name!r} differs in {', '.join(kept)}, which the server leaves as "
                "it is, as on a sealed stream"
            )
        return updated

    return await _despite_rivals(js._api, declare)


async def _despite_rivals(api: Api, declare: Callable[[], Awaitable[_T]]) -> _T:
    """Look again if another has just created it, or what that one created has no leader yet."""
    api.require_home()
    pauses, deadline = list(_PAUSES), trio.current_time() + api.timeout
    while pauses or trio.current_time() < deadline:
        try:
            with suppress(AlreadyExists, Timeout):
                return await declare()
        except JetStreamError as error:
            if isinstance(error, JetStreamNotEnabled) or not is_transient(error):
                raise
        await trio.sleep(pauses.pop(0) if pauses else _PAUSES[-1])
    return await declare()


@contextmanager
def _naming(changes: list[str], what: str) -> Iterator[None]:
    """The server's refusals are prose, which does not spell a field as the caller does."""
    try:
        yield
    except JetStreamError as error:
        if error.err_code is None or isinstance(error, NotFound) or is_transient(error):
            raise
        raise JetStreamError(
            f"{what} differs in {', '.join(changes)}, and the server refuses the change: {error}",
            code=error.code,
            err_code=error.err_code,
        ) from None
