"""The public face of a subscription."""

import trio

from ..._common.errors import Timeout, restate
from ..._engine.connection import Connection
from ..._engine.subscription import BaseSubscription
from ..._workers.jobs import Jobs, Options
from .._wire.encoder import encode_subject
from .jobs import Submit, SubscriptionJobs
from .message import Msg
from .protocol import NatsProtocol
from .session import Registration


async def install(
    connection: Connection[NatsProtocol],
    registration: Registration,
    timeout: float,
    *,
    drains: bool = True,
) -> None:
    """Return once the server has a subscription. ``drains`` says whether a drain ends it."""
    with trio.move_on_after(timeout):
        await trio.lowlevel.checkpoint_if_cancelled()
        link = await connection.wait_for_room(1, len(registration.frames), control=True)
        if drains:
            connection.tracker.refuse_if_draining(registration)
        installation = registration.install(link.protocol.routes, charge=True)
        if drains:
            connection.tracker.enter(registration)
        await installation.attend()
        if registration.refusal is not None:
            raise restate(registration.refusal)
        return
    raise Timeout(f"no subscription to {registration.name!r} within {timeout:g} s")


class Subscription(BaseSubscription[Msg]):
    """The messages on a subject, as a `trio.abc.ReceiveChannel` that several tasks may share.

    `Client.subscribe` makes one, and ``async with`` enters it. Entry returns once the server has
    the subscription, and raises if the server refuses it; if entry is cancelled, nothing is left.
    Leaving unsubscribes, and never waits for the server.
    """

    __slots__ = ("_submit",)
    _source: Registration

    def __init__(
        self,
        connection: Connection[NatsProtocol],
        registration: Registration,
        timeout: float | None,
        submit: Submit,
    ) -> None:
        super().__init__(connection, registration, timeout)
        self._submit = submit

    @property
    def subject(self) -> str:
        """The subject or pattern that was subscribed to."""
        return self._mailbox.subject

    async def unsubscribe(self) -> None:
        """Stop delivery at once, and discard the messages that have not been read.

        It does not wait for the server: `Client.flush` does. If it is cancelled, the
        subscription has ended all the same.
        """
        await self.aclose()

    def _jobs(self, options: Options) -> Jobs[Msg]:
        if isinstance(options.dead_letter, str):
            encode_subject(options.dead_letter, role="dead_letter")
        if options.key is not None and self._source.queue is not None:
            raise ValueError(
                "a queue group gives the jobs of one key to different members, so key= cannot keep "
                "their order: use a JetStream consumer"
            )
        return SubscriptionJobs(self._connection, self, self._submit, options.dead_letter)

    async def _install(self) -> None:
        await install(self._connection, self._source, self._timeout)

    def __repr__(self) -> str:
        return f"<Subscription {self.subject!r}, {self.pending} unread>"
