"""Who gets the messages of each subscription id on one link, and who hears of its refusal."""

from collections.abc import Callable

from ..._common.errors import MoonlinkError
from ..._engine.outbox import Outbox
from .._wire.encoder import encode_unsub
from .message import Msg
from .windows import Barrier


class Routes:
    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.deliverers: dict[str, Callable[[Msg], bool]] = {}
        """Only a subscription's may return false, to say that its mailbox is full."""
        self._refused: dict[str, Callable[[MoonlinkError], None]] = {}

    def add(
        self, sid: str, deliver: Callable[[Msg], bool], refused: Callable[[MoonlinkError], None]
    ) -> None:
        self._refused[sid] = refused
        self.deliverers[sid] = deliver

    def remove(self, sid: str, *, tell_server: bool) -> None:
        # Ids are never reused, so whatever is still in flight for this one is simply ignored.
        if self._refused.pop(sid, None) is not None:
            del self.deliverers[sid]
            if tell_server and self.outbox.cause is None:
                self.outbox.put(Barrier(encode_unsub(int(sid))), charge=False)

    def refuse(self, sid: str | None, error: MoonlinkError) -> bool:
        """Pass the server's refusal on, and say whether anybody has that id."""
        refused = None if sid is None else self._refused.get(sid)
        if refused is not None:
            refused(error)
        return refused is not None

    def clear(self) -> None:
        self._refused.clear()
        self.deliverers.clear()
