"""What one NATS client keeps from link to link: its subscriptions and its inboxes' names."""

import itertools
import secrets

import trio

from ..._common.errors import MoonlinkError, SubscriptionClosed
from ..._common.options import require_flag
from ..._engine.protocol import BaseSession
from ..._engine.waiting import WaitList
from .._wire.encoder import encode_subject
from .interest import Interest
from .routes import Routes

_INBOX_RANDOM_BYTES = 12


class NatsSession(BaseSession):
    def __init__(self, *, inbox_prefix: str, dedicated_inboxes: bool) -> None:
        encode_subject(inbox_prefix, role="inbox_prefix")
        require_flag("dedicated_inboxes", dedicated_inboxes)
        self.dedicated_inboxes = dedicated_inboxes
        self.live: dict[str, Interest] = {}
        """The subscriptions that still accept messages."""
        self.sids = itertools.count(1)
        self.inbox_numbers = itertools.count(1)
        self.reply_prefix = f"{inbox_prefix}.{secrets.token_hex(_INBOX_RANDOM_BYTES)}."
        """The start of the inboxes that the shared wildcard subscription covers."""
        self._inbox_prefix = f"{inbox_prefix}.{secrets.token_hex(_INBOX_RANDOM_BYTES)}."
        self.unfinished: set[Interest] = set()
        self.progress = WaitList()
        self._closed = False

    def new_inbox(self) -> str:
        return f"{self._inbox_prefix}{next(self.inbox_numbers)}"

    def count_subscriptions(self) -> int:
        return len(self.live)

    def restore(self, routes: Routes) -> None:
        for interest in self.live.values():
            interest.install(routes, charge=False)

    def detach(self, cause: MoonlinkError) -> None:
        for interest in list(self.live.values()):
            interest.link_lost(cause)

    def end_all(self, error: MoonlinkError | None) -> None:
        for interest in list(self.live.values()):
            interest.end(error)
        self._closed = True
        self.progress.wake_all()

    def finish(self, interest: Interest) -> None:
        self.unfinished.discard(interest)
        self.progress.wake_all()

    def leave(self, interest: Interest) -> None:
        interest.end()
        interest.mailbox.discard()
        interest.mailbox.consumers.clear()
        interest.mailbox.on_end_seen = None
        self.finish(interest)

    async def wait_for_stragglers(self, interests: list[Interest], patience: float) -> None:
        """Let the other tasks that share a subscription finish the messages that they hold.

        The wait is bounded, since a task that has stopped reading looks like one that is busy.
        """
        me = trio.lowlevel.current_task()
        with trio.move_on_after(patience):
            for interest in interests:
                while not self._closed and set(interest.mailbox.consumers) - {me}:
                    await self.progress.wait()

    async def wait_drained(self, interest: Interest) -> None:
        """Wait for a consumer to finish, but raise at once if the drain itself has failed."""
        me = trio.lowlevel.current_task()
        while (
            interest in self.unfinished
            and isinstance(interest.mailbox.ending, SubscriptionClosed | None)
            and not _only_awaits(interest, me)
        ):
            await self.progress.wait()

    async def wait_all_drained(self, patience: float) -> None:
        """Wait for every consumer to finish, or for the client to close."""
        me, interests = trio.lowlevel.current_task(), list(self.unfinished)
        for interest in interests:
            while interest in self.unfinished and not self._closed:
                if not _only_awaits(interest, me):
                    await self.progress.wait()
                elif interest.mailbox.messages:
                    raise RuntimeError(
                        f"drain() would wait for ever for its own task to read the rest of "
                        f"{interest.mailbox.subject!r}: read that first, or drain from another task"
                    )
                else:
                    break
        await self.wait_for_stragglers(interests, patience)


def _only_awaits(interest: Interest, task: trio.lowlevel.Task) -> bool:
    return interest.mailbox.ending is not None and set(interest.mailbox.consumers) == {task}
