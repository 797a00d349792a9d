"""The private consumer of one ordered reader: made, replaced and removed."""

import math
import secrets
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import trio

from ..._common.errors import MoonlinkError, Outcome, PermissionDenied
from .._core.requests import ReplyTicket
from .api import PARTING_WAIT, endpoint
from .config import ConsumerConfig
from .errors import JetStreamError
from .inbox import ConsumerInbox, Ending
from .info import ConsumerInfo, StreamInfo
from .mapping import dump, load
from .message import Delivery

# The server clears away a consumer whose client vanished. A reader that pauses for longer
# merely gets a new one.
_INACTIVE_THRESHOLD = 300.0
_INACTIVE_THRESHOLD_ABOVE_LIMIT = 10153
_REPLICAS_MUST_MATCH = 10134
_MAX_TRIES = 9
_LONGEST_WAIT_FOR_ONE = 0.5


class Ephemeral:
    def __init__(self, inbox: ConsumerInbox, stream: str, config: ConsumerConfig) -> None:
        self.config = replace(
            config,
            ack_policy="none",
            max_deliver=1,
            num_replicas=1,
            mem_storage=True,
            inactive_threshold=_INACTIVE_THRESHOLD,
        )
        self._api = inbox.api
        self._stream = stream
        self._names: list[str] = []  # Of all that may exist on the server.
        self._tries: list[ReplyTicket] = []
        self._tried_at = 0.0
        self._deletion: tuple[str, ReplyTicket] | None = None
        self._removing_since = math.inf

    async def begin_creating(self) -> None:
        """Send the request whose answer `create` will wait for."""
        await self._try()

    async def create(self) -> ConsumerInfo:
        """Replace the consumer. After a cancellation, the next call takes up the same requests."""
        while True:
            try:
                return await self._create()
            except JetStreamError as error:
                # Left out, each of these is the stream's.
                config = self.config
                if error.err_code == _INACTIVE_THRESHOLD_ABOVE_LIMIT and config.inactive_threshold:
                    self.config = replace(config, inactive_threshold=None)
                elif error.err_code == _REPLICAS_MUST_MATCH and config.num_replicas:
                    self.config = replace(config, num_replicas=None)
                else:
                    raise

    async def _create(self) -> ConsumerInfo:
        # Server 2.10 may place it on a node that is dead, and then never answers. Another try may
        # land elsewhere. The earlier ones stay open, as the way there may just be slow.
        api, tries = self._api, self._tries
        await self._delete_all_but(len(tries))
        while not (done := [each for each in tries if each.done]):
            if not tries or (len(tries) < _MAX_TRIES and self._is_overdue()):
                await self._try()
            with trio.move_on_after(self._wait_for_one):
                await tries[-1].wait()
        first = min(done, key=lambda each: each.error is not None)
        self._names.append(self._names.pop(tries.index(first) - len(tries)))
        self._tries = [first]
        await self._delete_all_but(1)
        self._tries = []
        return load(api.answer(f"CONSUMER.CREATE.{self._stream}", first), ConsumerInfo)

    @property
    def _wait_for_one(self) -> float:
        return min(self._api.timeout / (_MAX_TRIES + 1), _LONGEST_WAIT_FOR_ONE)

    def _is_overdue(self) -> bool:
        return trio.current_time() >= self._tried_at + self._wait_for_one

    async def _try(self) -> None:
        name = f"ordered-{secrets.token_hex(8)}"
        config = replace(self.config, name=name)
        if config.deliver_subject is not None:  # Its own, which no earlier consumer can reach.
            config = replace(config, deliver_subject=self._api.nc.new_inbox())
        self._tries.append(
            await self._api.submit(
                self._api.creation_endpoint(self._stream, name, self.config.filter_subject),
                stream_name=self._stream,
                config=dump(config),
            )
        )
        self._names.append(name)
        self._tried_at = trio.current_time()

    async def _delete_all_but(self, newest: int) -> ReplyTicket | None:
        last = None
        while len(self._names) > newest:
            last = await self._api.submit(endpoint("CONSUMER.DELETE", self._stream, self._names[0]))
            del self._names[0]
        return last

    def begin_removing(self) -> None:
        """Send the request whose answer `remove` will wait for, if that can be done at once."""
        if self._deletion is None and len(self._names) == 1 and not self._tries:
            path = endpoint("CONSUMER.DELETE", self._stream, self._names[0])
            with suppress(MoonlinkError):  # Or `remove` does it all.
                self._deletion = self._names[0], self._api.submit_nowait(path)

    async def remove(self) -> None:
        """Give up soon, as the server removes it in the end. The next call resumes this one."""
        self._removing_since = since = min(self._removing_since, trio.current_time())
        if self._tries:  # Or the deletion could overtake the creation.
            with trio.move_on_at(since + PARTING_WAIT):
                await self._tries[-1].wait()
        with trio.move_on_at(since + 3 * PARTING_WAIT), suppress(MoonlinkError):
            if self._deletion is not None:
                name, ticket = self._deletion
                if await ticket.wait() is Outcome.CONFIRMED and name in self._names:
                    self._names.remove(name)
            if (last := await self._delete_all_but(0)) is not None:
                await last.wait()
        self._names.clear()


# Did the stream remove messages before an ordered reader got to them?
#
# With no filter, any jump in the stream sequence says so. With one, jumps are ordinary, and only
# the stream's first sequence tells. Nothing can be missed while a pull is open, so that is asked
# for along with each new pull, and the pull's first message waits for the answer.


_AT_ONCE = 0.25


class _Check(NamedTuple):
    searched: int
    stream_info: ReplyTicket


class GapFinder:
    def __init__(self, inbox: ConsumerInbox, stream: str, *, is_filtered: bool) -> None:
        self.searched = 0
        """The stream sequence up to which the consumer is known to have looked."""
        self.undecided: dict[Delivery, _Check] = {}
        self._inbox = inbox
        self._path = endpoint("STREAM.INFO", stream)
        self._is_filtered = is_filtered
        self._check: _Check | None = None  # For the next message.

    def note_asking(self) -> None:
        inbox, check = self._inbox, self._check
        if not self._is_filtered or inbox.api.is_denied(self._path):
            return
        if inbox.ending is Ending.EXHAUSTED and inbox.now() - inbox.heard_at < _AT_ONCE:
            return  # It only takes the place of one that found nothing more.
        if check is None or (check.stream_info.done and not self._shows_gap(check)):
            with suppress(MoonlinkError):  # Then the pull fails too.
                self._check = _Check(self.searched, inbox.api.submit_nowait(self._path))

    def note_message(self, msg: Delivery, sequence: int) -> None:
        if not self._is_filtered:
            msg.gap_before = sequence > self.searched + 1
        elif self._check is not None:
            if sequence > self._check.searched + 1:
                self.undecided[msg] = self._check
            self._check = None
        self.searched = sequence

    def note_heartbeat(self, searched: int) -> None:
        if self._is_filtered:
            self.searched = max(self.searched, searched)

    def decide(self, msg: Delivery) -> bool:
        """Set its ``gap_before``, or return false if the answer has yet to come."""
        if (check := self.undecided.get(msg)) is not None:
            if not check.stream_info.done:
                return False
            msg.gap_before = self._shows_gap(self.undecided.pop(msg))
        return True

    async def wait_for_answer(self, msg: Delivery) -> None:
        if (check := self.undecided.get(msg)) is not None:
            await check.stream_info.wait()

    def _shows_gap(self, check: _Check) -> bool:
        api = self._inbox.api
        if isinstance(check.stream_info.error, PermissionDenied):
            api.note_denied(self._path)
        with suppress(MoonlinkError):
            info = load(api.answer(self._path, check.stream_info), StreamInfo)
            return info.state.first_seq > check.searched + 1
        return False
