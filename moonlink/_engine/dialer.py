"""Which server to try next, and when."""

import itertools
import logging
import random
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, TypeAlias

import trio

from .._common.content import HeadersLike
from .._common.errors import AuthenticationFailed, ConnectFailed, MoonlinkError, TlsHandshakeFailed
from .._common.options import (
    Provided,
    Reconnect,
    Tls,
    require_flag,
    require_instance,
    require_seconds,
    reveal,
)
from .._net.addresses import Address
from .._net.transport import Dial, Transport, checked_http_headers, require_websocket, tls_context
from .link import Link, ProtocolT
from .reports import Reports
from .tasks import off_loop, open_bare_nursery

# A race for a link, between the announced servers and the configured ones.
#
# Behind a load balancer, what a cluster announces may accept and never answer. So each of the two
# kinds has a lane, which goes its rounds without waiting for the other. The first link wins.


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

    def all_refuse(self, addresses: list[Address], seconds: float) -> bool:
        """Whether each has refused the login twice running, and done nothing else for so long."""
        long_ago = trio.current_time() - seconds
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


class DialRace(Generic[ProtocolT]):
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


# The known servers, their order, and the pauses between attempts.


Handshake: TypeAlias = Callable[[Transport, Address], Awaitable[Link[ProtocolT]]]
"""It must change nothing outside the link that it makes, which may lose a race."""

_MAX_DISCOVERED = 1024
_CONNECT_ERRORS = (MoonlinkError, trio.BrokenResourceError, trio.ClosedResourceError)


class Dialer:
    def __init__(
        self,
        addresses: list[Address],
        *,
        tls: Tls | None,
        websocket_headers: Provided[HeadersLike] | None,
        dial: Dial | None,
        connect_timeout: float,
        shuffle: bool,
        discover: bool = False,
    ) -> None:
        require_instance("tls", tls, Tls, optional=True)
        require_seconds("connect_timeout", connect_timeout)
        require_flag("shuffle", shuffle)
        require_flag("discover", discover)
        if any(address.websocket for address in addresses):
            require_websocket()
        elif websocket_headers is not None:
            raise ValueError("websocket_headers needs a ws:// or wss:// address")
        if tls is not None and not trio.lowlevel.in_trio_run():
            tls_context(tls)  # With no loop to block, a bad file need not wait for `check_tls`.
        self._is_tls_given = tls is not None
        self.tls = tls or Tls()
        self.needs_tls = tls is not None or any(address.tls for address in addresses)
        """Once true for one server it is true for all: TLS never falls back to plaintext."""
        self._websocket_headers: Provided[HeadersLike] = (
            websocket_headers
            if callable(websocket_headers)
            else checked_http_headers(websocket_headers)
        )
        self._random = random.Random()  # Its own, as programs seed the module's alike.
        self._shuffles = shuffle
        self._discovers = discover
        self._configured = self._arranged(addresses)
        self._discovered: list[Address] = []
        self._dial = dial
        self._connect_timeout = connect_timeout

    @property
    def addresses(self) -> list[Address]:
        return self._configured + self._discovered

    def discover(self, announced: Iterable[Address]) -> None:
        """Replace the addresses that came from a server. The configured ones always stay."""
        if not self._discovers:
            return
        by_name = {str(address): address for address in announced}
        for address in self._configured:
            # A listed server that has no login of its own is also tried with its announcer's.
            twin = by_name.get(str(address))
            if twin is not None and (address.login or not twin.login):
                del by_name[str(address)]
        self._discovered = self._arranged(list(by_name.values())[:_MAX_DISCOVERED])

    async def check_tls(self) -> None:
        """Raise for a bad file, which is the caller's mistake and not a server's."""
        if self._is_tls_given:
            await self._tls_context()

    async def start_tls(self, transport: Transport, address: Address) -> None:
        """Secure a transport, with the certificate files as they are now."""
        name = self.tls.server_name or address.server_name or address.host
        await transport.start_tls(await self._tls_context(), name)

    async def start_websocket(
        self, transport: Transport, address: Address, subprotocols: Sequence[str] = ()
    ) -> None:
        """Upgrade a transport, with the user's headers as they are now."""
        headers = checked_http_headers(await reveal(self._websocket_headers))
        await transport.start_websocket(address, subprotocols, headers)

    # Each of these returns a link or raises `ConnectFailed`. Cancelled, it leaves nothing open.

    async def try_each(self, handshake: Handshake[ProtocolT]) -> Link[ProtocolT]:
        """Make the first link in one round. What a secret's function raises is passed on."""
        failures = Failures()
        for address in self._configured:
            if link := await self._attempt(handshake, failures, address, _CONNECT_ERRORS):
                return link
        raise failures.summary()

    async def keep_trying(
        self,
        handshake: Handshake[ProtocolT],
        policy: Reconnect,
        reports: Reports,
        lost: Address | None,
    ) -> Link[ProtocolT]:
        """Go round the servers, the one just lost last, for as long as the policy allows."""
        failures = Failures()
        # A login that has never worked is more likely a mistake than an outage.
        seconds = 0 if lost is None else policy.login_patience

        def pauses() -> Iterator[float]:
            # A pause even before the first round keeps a flapping server from causing a spin.
            first = [0.0] if lost is None else []
            endless = itertools.chain(first, self._backoff(policy))
            return itertools.islice(endless, policy.max_attempts)

        def go_on() -> bool:
            reports.log("ConnectFailed", logging.INFO, failures.summary())
            return not failures.all_refuse(self.addresses, seconds)

        search = DialRace(partial(self._attempt, handshake, failures), pauses, go_on)
        if link := await search.run(
            partial(_ending_with, lost, self._configured),
            partial(_ending_with, lost, self._discovered) if self._discovered else None,
            announced_lead=self._configured == [lost],
        ):
            return link
        raise failures.summary()

    async def keep_looking(
        self, handshake: Handshake[ProtocolT], policy: Reconnect, present: Address
    ) -> Link[ProtocolT]:
        """The same without end, while a link still works and may announce more servers."""
        failures = Failures()

        def announced() -> list[Address]:
            failures.forget_all_but(self.addresses)
            return _ending_with(present, self._discovered)

        search = DialRace(
            partial(self._attempt, handshake, failures), lambda: self._backoff(policy)
        )
        link = await search.run(
            partial(_ending_with, present, self._configured),
            announced,
            announced_lead=self._configured == [present],
        )
        assert link is not None
        return link

    async def try_others_first(
        self, handshake: Handshake[ProtocolT], present: Address
    ) -> Link[ProtocolT]:
        """Go round once, and come to the present address only when all others have failed."""
        failures = Failures()
        attempt = partial(self._attempt, handshake, failures)
        other = await DialRace(attempt, lambda: [0]).run(
            partial(_without, present, self._configured),
            partial(_without, present, self._discovered),
            announced_lead=False,
        )
        if link := other or await attempt(present):
            return link
        raise failures.summary()

    def _arranged(self, addresses: list[Address]) -> list[Address]:
        return self._random.sample(addresses, len(addresses)) if self._shuffles else addresses

    def _backoff(self, policy: Reconnect) -> Iterator[float]:
        ceiling = policy.min_delay
        while True:
            ceiling = min(2 * ceiling, policy.max_delay)
            yield self._random.uniform(max(policy.min_delay, ceiling / 2), ceiling)

    async def _tls_context(self) -> ssl.SSLContext:
        if self.tls.context is not None:
            return tls_context(self.tls)
        return await off_loop(tls_context, self.tls)

    async def _attempt(
        self,
        handshake: Handshake[ProtocolT],
        failures: Failures,
        address: Address,
        # Nobody could catch what a secret's function raises in the background, and it may pass.
        tolerated: tuple[type[Exception], ...] = (Exception,),
    ) -> Link[ProtocolT] | None:
        try:
            return await self._reach(handshake, address)
        except tolerated as error:
            failures.note(address, error)
            return None

    async def _reach(self, handshake: Handshake[ProtocolT], address: Address) -> Link[ProtocolT]:
        """Make a link with any of the IP addresses that the server's name has.

        trio finds one that accepts. If that one then fails, each of the others gets its turn.
        """
        deadline = trio.current_time() + self._connect_timeout
        transport = await self._open(address, deadline)
        try:
            return await self._greet(handshake, transport, address, deadline)
        except AuthenticationFailed:
            raise  # The server works, and more tries could get the account locked.
        except _CONNECT_ERRORS:
            others = []
            with trio.move_on_after(self._connect_timeout):
                others = await transport.other_ips(address)
            for ip in others:
                deadline = trio.current_time() + self._connect_timeout
                try:
                    transport = await self._open(replace(address, host=ip), deadline)
                    return await self._greet(handshake, transport, address, deadline)
                except AuthenticationFailed:
                    raise
                except _CONNECT_ERRORS:
                    continue  # The first failure says more than that of, say, an unused ::1.
            raise

    async def _open(self, address: Address, deadline: float) -> Transport:
        with trio.move_on_at(deadline):
            return await Transport.open(address, self._dial)
        raise self._timed_out()

    async def _greet(
        self,
        handshake: Handshake[ProtocolT],
        transport: Transport,
        address: Address,
        deadline: float,
    ) -> Link[ProtocolT]:
        try:
            with trio.move_on_at(deadline):
                return await handshake(transport, address)
            raise self._timed_out()
        except BaseException as error:
            # For a link it is noted on adoption, so that the loser of a race leaves no trace.
            self.needs_tls |= transport.secure and isinstance(error, Exception)
            await transport.aclose()
            raise

    def _timed_out(self) -> ConnectFailed:
        return ConnectFailed(f"no handshake within connect_timeout={self._connect_timeout}")


def _without(unwanted: Address, addresses: list[Address]) -> list[Address]:
    return [address for address in addresses if str(address) != str(unwanted)]


def _ending_with(last: Address | None, addresses: list[Address]) -> list[Address]:
    return sorted(addresses, key=lambda address: str(address) == str(last))
