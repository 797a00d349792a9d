"""A private subscription whose messages go to a function in the reader, and not to a queue."""

from collections.abc import Callable

from ..._common.errors import MoonlinkError
from ..._engine.mailbox import DEFAULT_LIMITS, Mailbox
from ..._engine.reports import Reports
from ..._engine.waiting import WaitList
from ..._engine.work import Work
from .._wire.encoder import encode_sub
from .interest import Interest
from .message import Msg
from .session import NatsSession


class Inbox(Interest):
    """Takes every subject under `prefix`, on one link. Its owner bounds what it keeps."""

    __slots__ = ("_absorb", "_listeners", "prefix")

    def __init__(
        self, work: Work, session: NatsSession, reports: Reports, absorb: Callable[[Msg], None]
    ) -> None:
        self.prefix, sid = f"{session.new_inbox()}.", next(session.sids)
        super().__init__(
            work,
            session.live,
            sid,
            encode_sub(self.prefix + "*", sid),
            Mailbox(self.prefix + "*", DEFAULT_LIMITS, reports),
            max_messages=None,
            resubscribe=False,
        )
        self.mark_brief()
        self._absorb = absorb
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
        self._listeners.wake_all()

    def _pass_on(self, message: Msg) -> bool:
        self._absorb(message)
        if self._listeners:
            self._listeners.wake_all()
        return True
