"""One call of `Service.serve`: a listener for each endpoint, and a pool for its requests.

Whatever ends one listener drains them all, so no accepted request is dropped on the way out.
Only a cancellation cuts handlers short.
"""

import contextvars
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TypeAlias

import trio

from ..._common.errors import Disconnected, MoonlinkError, Reject, SubscriptionClosed
from ..._common.events import State
from ..._engine.drain import Drainable, Work, enclosing_work
from ..._engine.handler import RunningHandler, running_handler
from ..._workers.handlers import rejection, run_handler, tell
from ..._workers.pool import HandlerPool
from .._core.client import Client
from .._core.message import Msg
from .._core.sender import Sender
from .._core.service_errors import error_headers
from .._core.subscription import Subscription
from .._wire.encoder import answer_head, header_block
from .endpoints import Endpoint, ServiceRequest

ErrorHook: TypeAlias = Callable[[ServiceRequest, Exception], object]

_INTERNAL_ERROR = 500, "internal error"
_OVERLOADED = 503, "overloaded"
_BAD_REQUEST = 400
_MAX_REFUSALS_OWED = 2**16


class Serving:
    def __init__(self, nc: Client, on_error: ErrorHook) -> None:
        self.finished = trio.Event()
        self._nc = nc
        self._on_error = on_error
        self._nursery: trio.Nursery | None = None
        self._work: Work | None = None
        self._sources: list[Drainable] = []
        self._refusals_owed: deque[str] = deque()  # The reply subjects of dropped requests.
        self._entries: set[trio.CancelScope] = set()
        self._stopping = False
        self._failure: Exception | None = None

    async def run(
        self,
        endpoints: Callable[[], list[Endpoint]],
        task_status: trio.TaskStatus[None],
    ) -> None:
        self._nc._lifecycle.raise_if_ending()
        with self._nc._tracker.serving("a service") as self._work:
            self._context = contextvars.copy_context()
            async with trio.open_nursery() as self._nursery:
                for endpoint in endpoints():
                    if not self._stopping:
                        await self._nursery.start(self._listen, endpoint)
                if self._failure is None:
                    task_status.started()
        if self._failure is not None:
            raise self._failure

    def require_home(self) -> None:
        self._nc._home.require()

    def add(self, endpoint: Endpoint) -> None:
        if self._nursery is not None and not self._stopping:
            self._context.run(partial(self._nursery.start_soon, self._listen, endpoint))

    def stop(self, failure: Exception | None = None) -> None:
        self.require_home()
        self._failure = self._failure or failure
        self._stopping = True
        while self._sources:
            self._sources.pop().stop()
        if self._nc.state is State.RECONNECTING:  # no server has them, so no request is cut off
            for entry in self._entries:
                entry.cancel()

    def is_callers(self) -> bool:
        return self._work in enclosing_work()

    async def _enter(
        self, stack: AsyncExitStack, subscribe: Callable[[], Subscription]
    ) -> Subscription | None:
        """Subscribe, on a later link if need be, unless `stop` comes before there is one."""
        with trio.CancelScope() as entry:
            self._entries.add(entry)
            try:
                while not self._stopping:
                    try:
                        return await stack.enter_async_context(subscribe())
                    except Disconnected:
                        if self._nc.state is State.CLOSED:
                            raise
                    if not self._stopping:
                        await self._nc.wait_state(State.CONNECTED)
            finally:
                self._entries.remove(entry)
        return None

    async def _listen(
        self, endpoint: Endpoint, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        def subscribe() -> Subscription:
            requests = self._nc.subscribe(
                endpoint.subject, queue=endpoint.queue, limits=endpoint.limits
            )
            requests._mailbox.on_drop(partial(self._turn_away, endpoint))
            return requests

        try:
            async with AsyncExitStack() as stack:
                if (requests := await self._enter(stack, subscribe)) is None:
                    raise SubscriptionClosed
                self._sources.append(source := requests._source)
                if self._stopping:
                    self.stop()
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
                assert self._nursery is not None
                await HandlerPool(
                    requests,
                    source,
                    partial(self._handle, endpoint),
                    size=endpoint.max_concurrency,
                    name=endpoint.handler,
                    on_end=self.stop,
                ).run(self._nursery)
        except MoonlinkError as error:
            self.stop(None if isinstance(error, SubscriptionClosed) else error)
            task_status.started()  # `run` raises a refusal itself, so that it comes out bare
        finally:
            self._stopping = True

    async def _handle(self, endpoint: Endpoint, message: Msg) -> None:
        request = ServiceRequest(message)
        began = trio.current_time()
        try:
            reports = message._sender.reports
            token = running_handler.set(handler := RunningHandler(reports, (request,)))
            try:
                result = await run_handler(endpoint.handler, request, reports)
            finally:
                running_handler.reset(token)
                handler.messages = ()
            if result is not None and not request._answered and request.reply is not None:
                raise TypeError(
                    f"the handler returned {type(result).__name__} and did not answer: "
                    "use 'await request.respond(...)'"
                )
        except Exception as error:
            if isinstance(refusal := rejection(error), Reject):
                answer = refusal.code or _BAD_REQUEST, refusal.reason
                endpoint.tally.count(trio.current_time() - began, "{}:{}".format(*answer))
                await _answer_with_error(request, *answer)
                return
            # Anybody may ask for the stats, so the error's text stays out of them too.
            endpoint.tally.count(trio.current_time() - began, "{}:{}".format(*_INTERNAL_ERROR))
            await self._report(request, error)
        else:
            endpoint.tally.count(trio.current_time() - began, request._error)

    def _turn_away(self, endpoint: Endpoint, message: Msg) -> None:
        # The reader calls this and cannot wait, but under overload the send budget is often full.
        endpoint.tally.count(0.0, "{}:{}".format(*_OVERLOADED))
        owed = self._refusals_owed
        if message.reply is not None and len(owed) < _MAX_REFUSALS_OWED:
            if not owed:
                assert self._nursery is not None
                self._nursery.start_soon(self._send_refusals, message._sender)
            owed.append(message.reply)

    async def _send_refusals(self, sender: Sender) -> None:
        block, owed = header_block(error_headers(*_OVERLOADED)), self._refusals_owed
        while owed:
            with suppress(ValueError, MoonlinkError):  # Its reply subject is bad, or the link gone.
                await sender.send(answer_head(owed[0]), block, b"", tracked=False)
            owed.popleft()

    async def _report(self, request: ServiceRequest, error: Exception) -> None:
        try:
            await _answer_with_error(request, *_INTERNAL_ERROR)
        finally:
            if (failure := await tell(self._on_error, request, error)) is not None:
                self.stop(failure)


async def _answer_with_error(request: ServiceRequest, code: int, description: str) -> None:
    if not request._answered:
        with suppress(ValueError, MoonlinkError):  # There may be no reply subject, or no link.
            await request.respond_error(code, description)
