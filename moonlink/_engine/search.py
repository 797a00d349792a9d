"""One search for a link, in which the announced servers race the configured ones.

Behind a load balancer, what a cluster announces may accept and never answer. So each of the two
kinds has a lane, which goes its rounds without waiting for the other. The first link wins.
"""

import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeAlias

import trio

from .._common.errors import AuthenticationFailed, ConnectFailed, TlsHandshakeFailed
from .._net.addresses import Address
from .background import open_bare_nursery
from .link import Link
from .protocol import ProtocolT

HEAD_START = 0.25
"""How long an attempt runs alone. As in RFC 8305, it spares a healthy cluster a second login."""

Lane: TypeAlias = Callable[[], list[Address]]
"""The addresses for a lane's next round."""


class Failures:
    """How each address has failed so far."""

    def __init__(self) -> None:
        self._latest: dict[Address, Exception] = {}
        self._refusals: Counter[Address] = Counter()
        self._refusing_since: dict[Address, float] = {}

    def note(self, address: Address, error: Exception) -> None:
        self._latest[address] = error
        if not isinstance(error, AuthenticationFailed):
            del self._refusals[address]
            return
        if not self._refusals[address]:
            self._refusing_since[address] = trio.current_time()
        self._refusals[address] += 1

    def all_refuse(self, addresses: list[Address], patience: float) -> bool:
        """Whether each has refused the login twice running, and done nothing else for so long."""
        long_ago = trio.current_time() - patience
        return all(
            self._refusals[address] >= 2 and self._refusing_since[address] <= long_ago
            for address in addresses
        )

    def forget_all_but(self, addresses: list[Address]) -> None:
        for address in self._latest.keys() - addresses:
            del self._latest[address], self._refusals[address]
            self._refusing_since.pop(address, None)

    def summary(self) -> ConnectFailed:
        """Name every reason, under the class of the one that the user can best act on."""
        errors = list(self._latest.values())
        kind, cause = ConnectFailed, errors[-1] if errors else None
        for telling in (TlsHandshakeFailed, AuthenticationFailed):
            for error in errors:
                if isinstance(error, telling):
                    kind, cause = telling, error
        reasons = [f"{where}: {str(why) or repr(why)}" for where, why in self._latest.items()]
        summary = kind(f"could not connect to {'; '.join(reasons)}")
        summary.__cause__ = cause
        return summary


class Search(Generic[ProtocolT]):
    """Run it once. ``attempt`` returns `None` for a failure that is worth going on after."""

    def __init__(
        self,
        attempt: Callable[[Address], Awaitable[Link[ProtocolT] | None]],
        pauses: Callable[[], Iterable[float]],
        go_on: Callable[[], bool] = lambda: True,
    ) -> None:
        self._attempt = attempt
        self._pauses = pauses  # One before each round of a lane.
        self._go_on = go_on  # Asked after each round.
        self._links: list[Link[ProtocolT]] = []
        self._scope = trio.CancelScope()
        self._leader_has_failed = trio.Event()

    async def run(
        self, configured: Lane, announced: Lane | None, *, announced_lead: bool
    ) -> Link[ProtocolT] | None:
        """Return the first link, if any. No other socket stays open, and none if cancelled."""
        # The first pause is shared, or its jitter would swamp the head start.
        await trio.sleep(next(iter(self._pauses())))
        try:
            with self._scope:
                async with open_bare_nursery() as nursery:
                    if announced is not None:
                        nursery.start_soon(
                            self._go_round,
                            announced,
                            self._try_staggered,
                            announced_lead,
                            name="moonlink.dialer",
                        )
                    leads = announced is None or not announced_lead
                    await self._go_round(configured, self._try_in_order, leads)
            return self._links.pop(0) if self._links else None
        finally:
            for link in self._links:  # Two can finish in one turn of the scheduler.
                await link.hang_up()

    async def _go_round(
        self, lane: Lane, try_all: Callable[[list[Address]], Awaitable[None]], leads: bool
    ) -> None:
        if not leads:
            with trio.move_on_after(HEAD_START):
                await self._leader_has_failed.wait()
        for pause in itertools.chain([0], itertools.islice(self._pauses(), 1, None)):
            await trio.sleep(pause)
            await try_all(lane())
            self._leader_has_failed.set()
            if self._links or not self._go_on():
                self._scope.cancel()
                return

    async def _try_in_order(self, addresses: list[Address]) -> None:
        for address in addresses:
            await self._try(address, trio.Event())
            if self._links:
                return

    async def _try_staggered(self, addresses: list[Address]) -> None:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                failed = trio.Event()
                nursery.start_soon(self._try, address, failed, name="moonlink.dialer")
                with trio.move_on_after(HEAD_START):
                    await failed.wait()

    async def _try(self, address: Address, failed: trio.Event) -> None:
        if (link := await self._attempt(address)) is None:
            failed.set()
        else:
            self._links.append(link)
            self._scope.cancel()
