"""Which server to try next, and when."""

import logging
import random
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias, TypeVar

import trio

from .._common.errors import (
    AuthenticationFailed,
    ConnectFailed,
    MoonlinkError,
    TlsHandshakeFailed,
)
from .._common.options import Reconnect, Tls, require_instance, require_seconds
from .._net.addresses import Address
from .._net.disk import off_loop
from .._net.transport import Dial, Transport, require_websocket, tls_context
from .reports import Reports

_LinkT = TypeVar("_LinkT")

Handshake: TypeAlias = Callable[[Transport, Address], Awaitable[_LinkT]]

_MAX_DISCOVERED = 1024
_CONNECT_ERRORS = (MoonlinkError, trio.BrokenResourceError, trio.ClosedResourceError)


class Dialer:
    def __init__(
        self,
        addresses: list[Address],
        *,
        tls: Tls | None,
        dial: Dial | None,
        connect_timeout: float,
    ) -> None:
        require_instance("tls", tls, Tls, optional=True)
        require_seconds("connect_timeout", connect_timeout)
        if any(address.websocket for address in addresses):
            require_websocket()
        if tls is not None and not trio.lowlevel.in_trio_run():
            tls_context(tls)  # With no loop to block, a bad file need not wait for `check_tls`.
        self._is_tls_given = tls is not None
        self.tls = tls or Tls()
        self.needs_tls = tls is not None or any(address.tls for address in addresses)
        """Once true for one server it is true for all: TLS never falls back to plaintext."""
        self._configured = addresses
        self._discovered: list[Address] = []
        self._dial = dial
        self._connect_timeout = connect_timeout
        self._refusals: Counter[Address] = Counter()
        self._jitter = random.Random()

    @property
    def addresses(self) -> list[Address]:
        return self._configured + self._discovered

    def discover(self, announced: Iterable[Address]) -> None:
        """Replace the addresses that came from a server. The configured ones always stay."""
        by_name = {str(address): address for address in announced}
        for address in self._configured:
            by_name.pop(str(address), None)
        self._discovered = list(by_name.values())[:_MAX_DISCOVERED]

    async def check_tls(self) -> None:
        """Raise for a bad file, which is the caller's mistake and not a server's."""
        if self._is_tls_given:
            await self._tls_context()

    async def start_tls(self, transport: Transport, address: Address) -> None:
        """Secure a transport, with the certificate files as they are now."""
        name = self.tls.server_name or address.server_name or address.host
        await transport.start_tls(await self._tls_context(), name)
        self.needs_tls = True

    async def try_each(
        self, addresses: list[Address], handshake: Handshake[_LinkT], *, retrying: bool
    ) -> _LinkT:
        """Return a link to the first server that completes the handshake."""
        # Nobody could catch what a secret's function raises in the background, and it may pass.
        tolerated = Exception if retrying else _CONNECT_ERRORS
        failures: list[tuple[Address, Exception]] = []
        for address in addresses:
            try:
                link = await self._attempt(address, handshake)
            except tolerated as error:
                failures.append((address, error))
                refused = isinstance(error, AuthenticationFailed)
                self._refusals[address] = self._refusals[address] + 1 if refused else 0
            else:
                self._refusals.clear()
                return link
        raise _summary(failures)

    async def keep_trying(
        self,
        handshake: Handshake[_LinkT],
        policy: Reconnect,
        reports: Reports,
        lost: Address | None,
    ) -> _LinkT:
        """Go round the servers, the one just lost last, for as long as the policy allows."""
        ceiling = policy.min_delay
        rounds = 0
        while True:
            # A pause even before the first round keeps a flapping server from causing a spin.
            if rounds or lost is not None:
                ceiling = min(2 * ceiling, policy.max_delay)
                await trio.sleep(self._jitter.uniform(max(policy.min_delay, ceiling / 2), ceiling))
            rounds += 1
            addresses = sorted(self.addresses, key=lambda address: address == lost)
            try:
                return await self.try_each(addresses, handshake, retrying=True)
            except ConnectFailed as error:
                locked_out = all(self._refusals[address] >= 2 for address in addresses)
                if locked_out or rounds == policy.max_attempts:
                    raise
                reports.log("ConnectFailed", logging.INFO, error)

    async def _tls_context(self) -> ssl.SSLContext:
        if self.tls.context is not None:
            return tls_context(self.tls)
        return await off_loop(tls_context, self.tls)

    async def _attempt(self, address: Address, handshake: Handshake[_LinkT]) -> _LinkT:
        with trio.move_on_after(self._connect_timeout):
            transport = await Transport.open(address, self._dial)
            try:
                return await handshake(transport, address)
            except BaseException:
                await transport.aclose()
                raise
        raise ConnectFailed(f"no handshake within connect_timeout={self._connect_timeout}")


def _summary(failures: list[tuple[Address, Exception]]) -> ConnectFailed:
    """Name every reason, under the class of the one that the user can best act on."""
    reasons = "; ".join(f"{address}: {str(error) or repr(error)}" for address, error in failures)
    kind, cause = ConnectFailed, failures[-1][1]
    for telling in (TlsHandshakeFailed, AuthenticationFailed):
        for _, error in failures:
            if isinstance(error, telling):
                kind, cause = telling, error
    summary = kind(f"could not connect to {reasons}")
    summary.__cause__ = cause
    return summary
