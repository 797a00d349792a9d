"""The caller's view of an outbound message."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

import trio

from .._common.errors import MoonlinkError, told
from .._common.outcome import Outcome
from .handler import note_raised
from .parcel import Parcel


class Ticket(ABC):
    """What became of an outbound message.

    It stays readable after a cancellation, and after the client has closed.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def outcome(self) -> Outcome:
        """How far the message is known to have got."""

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether the outcome is final."""

    @property
    @abstractmethod
    def error(self) -> MoonlinkError | None:
        """Why the message got no further, if something went wrong."""

    @property
    @abstractmethod
    def local_write_complete(self) -> bool:
        """Whether the operating system took all of the message."""

    @property
    def broker_receipt(self) -> bool:
        """Whether the broker confirmed the message."""
        return self.outcome is Outcome.CONFIRMED

    @abstractmethod
    async def wait(self) -> Outcome:
        """Wait until the outcome is final, and return it. This raises no error of the message's.

        Cancelling the wait does nothing to the message.
        """

    @abstractmethod
    async def written(self) -> None:
        """Return once the operating system has taken the message, or raise `error`.

        Cancelling the wait does nothing to the message.
        """

    async def confirmed(self) -> None:
        """Return once the broker has confirmed the message, or raise `error`.

        Cancelling the wait does nothing to the message.
        """
        await self.wait()
        self._raise_error()

    def _raise_error(self) -> None:
        if (error := self.error) is not None:
            note_raised(self)
            # Many messages may share this error, and each raise would lengthen its traceback.
            raise told(error).with_traceback(None)

    def __repr__(self) -> str:
        return f"<Ticket {self.outcome.name}{'' if self.error is None else f': {self.error}'}>"


class ParcelTicket(Ticket):
    """The messages under one key in one parcel. They share its fate unless refused by key."""

    __slots__ = ("_key", "_parcel")

    def __init__(self, parcel: Parcel, key: Hashable = None) -> None:
        # `_speedups.Frames` sets these fields itself.
        self._parcel = parcel
        self._key = key

    @property
    def outcome(self) -> Outcome:
        verdict = self._verdict()
        if verdict is None or verdict.outcome is None:
            return self._parcel.outcome
        return verdict.outcome

    @property
    def done(self) -> bool:
        return self._parcel.done or self._verdict() is not None

    @property
    def error(self) -> MoonlinkError | None:
        return self._verdict() or self._parcel.error

    @property
    def local_write_complete(self) -> bool:
        return self._parcel.written or self._verdict() is not None

    async def wait(self) -> Outcome:
        self._parcel.require_home()
        if self.done:
            await trio.lowlevel.checkpoint()
        else:
            self._parcel.hurry()
        while not self.done:
            await self._parcel.watch(self._key)
        return self.outcome

    async def written(self) -> None:
        self._parcel.require_home()
        await trio.lowlevel.checkpoint()
        while not (self.done or self.local_write_complete):
            await self._parcel.watch(self._key)
        if not self.local_write_complete:
            self._raise_error()

    async def confirmed(self) -> None:
        if not self._parcel.awaits_answer:
            raise ValueError("this message asked for no receipt, so nothing will confirm it")
        await super().confirmed()

    def _verdict(self) -> MoonlinkError | None:
        verdicts = self._parcel.verdicts
        return None if verdicts is None else verdicts.get(self._key)
