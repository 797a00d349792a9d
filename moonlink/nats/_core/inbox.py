"""A private subscription whose messages go to a function in the reader, and not to a queue."""

from collections.abc import Callable

from ..._common.errors import MoonlinkError
from ..._engine.drain import DrainTracker
from ..._engine.mailbox import DEFAULT_LIMITS, Mailbox
from ..._engine.reports import Reports
from ..._engine.waiting import WaitList
from .._wire.encoder import encode_sub
from .interest import Interest
from .message import Msg
from .session import NatsSession


class Inbox(Interest):
    """Takes one subject or all under `prefix`, on one link. Its owner bounds what it keeps."""

    __slots__ = ("_listeners", "absorb", "on_end", "prefix")

    def __init__(
        self,
        tracker: DrainTracker,
        session: NatsSession,
        reports: Reports,
        absorb: Callable[[Msg], None],
        subject: str | None,
        queue: str | None,
    ) -> None:
        self.prefix, sid = f"{session.new_inbox()}.", next(session.sids)
        self.on_end: Callable[[], None] | None = None
        subject = subject or self.prefix + "*"
        super().__init__(
            tracker,
            session.live,
            sid,
            encode_sub(subject, sid, queue=queue),
            Mailbox(subject, DEFAULT_LIMITS, reports),
            max_messages=None,
            resubscribe=False,
        )
        self.absorb = absorb
        self._listeners = WaitList()

    @property
    def ending(self) -> MoonlinkError | None:
        return self.mailbox.ending

    async def wait(self) -> None:
        """Sleep until a message has come, or the end."""
        await self._listeners.wait()

    def deliverer(self) -> Callable[[Msg], bool]:
        return self._pass_on

    def end(self, error: MoonlinkError | None = None, *, tell_server: bool = True) -> None:
        super().end(error, tell_server=tell_server)
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            on_end()
        self._listeners.wake_all()

    def _pass_on(self, message: Msg) -> bool:
        self.absorb(message)
        if self._listeners:
            self._listeners.wake_all()
        return True
