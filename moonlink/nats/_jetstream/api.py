"""JSON requests to the JetStream API."""

import json
import re
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import trio

from ..._common.errors import NoResponders, PermissionDenied
from ..._common.options import require_seconds
from ..._engine.reports import untraced
from .._core.client import Client, internals_of
from .._core.message import Msg
from .._core.requests import ReplyTicket
from .config import StreamInfo, checked_name
from .errors import JetStreamError, JetStreamNotEnabled, NotSupported, reported_error, understanding
from .mapping import Json, load
from .prefetch import PullByteBudget

PARTING_WAIT = 0.25
"""How long one step of cleaning up may hold up a cancellation."""
_PAUSE = 0.1

_VERSIONS = {0: "2.10", 1: "2.11", 2: "2.12", 3: "2.12", 4: "2.14", 5: "2.15"}
"""The first server with each API level."""

_pull_budgets: WeakKeyDictionary[Client, PullByteBudget] = WeakKeyDictionary()


def endpoint(action: str, stream: str, consumer: str | None = None) -> str:
    """Join an endpoint. Names are checked, since the server never answers a malformed one."""
    path = f"{action}.{checked_name('stream', stream)}"
    return path if consumer is None else f"{path}.{checked_name('consumer', consumer)}"


def encode(fields: Json) -> bytes:
    """Encode the fields that are set."""
    present = {name: value for name, value in fields.items() if value is not None}
    return json.dumps(present, separators=(",", ":")).encode() if present else b""


def has_leader(info: StreamInfo) -> bool:
    return info.cluster is None or bool(info.cluster.leader)


def no_leader(stream: str) -> JetStreamError:
    return JetStreamError(f"stream {stream!r} has no leader to say what it holds", code=503)


class Api:
    """One JetStream API, reached through one client under one prefix."""

    def __init__(self, nc: Client, domain: str | None, prefix: str | None, timeout: float) -> None:
        require_seconds("timeout", timeout)
        if domain is not None:
            if prefix is not None:
                raise ValueError("give either domain or api_prefix")
            prefix = f"$JS.{checked_name('domain', domain)}.API"
        self.prefix = "$JS.API" if prefix is None else prefix.removesuffix(".")
        if not all(token.split() == [token] for token in self.prefix.split(".")):
            raise ValueError(f"api_prefix must be a subject, and {prefix!r} is not")
        self.is_default = self.prefix == "$JS.API"
        self.is_imported = domain is None and not self.is_default
        self.nc = nc
        self.internals = internals = internals_of(nc)
        self.connection, self.sender = internals.connection, internals.sender
        self.timeout = timeout
        self.request = untraced(Client.request, nc)
        self.submit_request = self.internals.submit_request
        self.publish_nowait = partial(untraced(Client.publish_nowait, nc), tracked=False)
        self.require_own_thread = self.connection.thread_guard.require
        self.reports = self.connection.reports
        self.pull_budget = _pull_budgets.setdefault(nc, PullByteBudget())
        self.has_one_reply = None if self.is_imported else False
        """Whether an export lets only one reply through for each request. Pulls find that out."""
        self.least_ttls: dict[str, float] = {}
        self._denied: set[str] = set()
        self._level = 0  # The highest that JetStream has been seen to have.

    @property
    def is_remote(self) -> bool:
        """Whether it is not the connected server's own, so that a leaf node may lie between."""
        return not (self.is_default and self.nc.server_info.jetstream)

    def is_denied(self, path: str) -> bool:
        return path in self._denied

    def note_denied(self, path: str) -> None:
        """Each try would be logged by the server as a violation, so one is enough."""
        self._denied.add(path)

    async def call_if_permitted(self, path: str, /, **fields: Any) -> Json | None:
        """For what a call can do without."""
        if not self.is_denied(path):
            with suppress(PermissionDenied):
                return await self.call(path, **fields)
            self.note_denied(path)
        return None

    async def call(self, path: str, /, **fields: Any) -> Json:
        try:
            reply = await self.request(
                f"{self.prefix}.{path}", encode(fields), timeout=self.timeout
            )
        except NoResponders as error:
            raise self._not_enabled() from error
        return _parse(path, reply)

    async def leaders_info(self, stream: str, *, subjects_filter: str | None = None) -> StreamInfo:
        """Wait out an election, during which a replica answers, however far behind it is."""
        path, deadline = endpoint("STREAM.INFO", stream), trio.current_time() + self.timeout
        while True:
            info = load(await self.call(path, subjects_filter=subjects_filter), StreamInfo)
            if has_leader(info):
                return info
            if trio.current_time() >= deadline:
                raise no_leader(stream)
            await trio.sleep(_PAUSE)

    def confirm_ack(self, ack_subject: str, timeout: float) -> Awaitable[object]:
        return self.request(ack_subject, b"+ACK", timeout=timeout)

    async def submit(self, path: str, /, **fields: Any) -> ReplyTicket:
        """Start a call whose answer must still be readable after a cancellation."""
        return await self.submit_request(
            f"{self.prefix}.{path}", encode(fields), timeout=self.timeout
        )

    def submit_nowait(self, path: str) -> ReplyTicket:
        """The same for a call with no fields, but raise in place of waiting for room."""
        return self.internals.submit_request_nowait(f"{self.prefix}.{path}", self.timeout)

    def answer(self, path: str, ticket: ReplyTicket) -> Json:
        """Return the result of a submitted call that is done."""
        if isinstance(ticket.error, NoResponders):
            raise self._not_enabled() from ticket.error
        if ticket.error is not None:
            raise ticket.error
        assert ticket.reply is not None
        return _parse(path, ticket.reply)

    async def collect(self, path: str, key: str, /, **fields: Any) -> list[Any]:
        """Return the items under ``key`` from every page of a listing."""
        items: list[Any] = []
        while True:
            page = await self.call(path, offset=len(items), **fields)
            with understanding(path):
                if missing := page.get("missing"):
                    names = ", ".join(missing)
                    raise JetStreamError(
                        f"{path}: the list would lack {names}, which cannot be reached", code=503
                    )
                items = items + (page[key] or [])
                if not page[key] or len(items) >= page["total"]:
                    return items

    def can_append(self, subject: str) -> bool:
        """Whether a request's subject can end in this one, so that permissions can limit it."""
        return self.prefix.startswith("$JS.") or {"*", ">"}.isdisjoint(subject.split("."))

    def creation_endpoint(self, stream: str, name: str, filter_subject: str | None) -> str:
        path = endpoint("CONSUMER.CREATE", stream, name)
        if filter_subject and self.can_append(filter_subject):
            return f"{path}.{filter_subject}"
        return path

    async def require_level(self, level: int, feature: str) -> None:
        """Refuse what an older JetStream would ignore, or leave unanswered."""
        self.require_own_thread()
        if self._level >= level:
            return
        server = self.nc.server_info
        found, version = server.api_level, server.version
        if not found and not re.match(r"2\.(\d|10)\.", version):  # 2.11 does not announce it.
            found = 1
        if self.is_remote and (account := await self.call_if_permitted("INFO")) is not None:
            with understanding("INFO"):
                self._level = found = int(account["api"].get("level", 0))
            version = _VERSIONS.get(found, "older")
        if found < level:
            raise NotSupported(
                f"{feature} needs nats-server {_VERSIONS[level]} or later, and this is {version}"
            )

    def _not_enabled(self) -> JetStreamNotEnabled:
        return JetStreamNotEnabled(
            f"nothing answers under {self.prefix}: JetStream is not enabled there", code=503
        )


def _parse(path: str, reply: Msg) -> Json:
    try:
        document = json.loads(reply.data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise JetStreamError(f"{path}: the answer is not JetStream's: {reply.data[:80]!r}")
    if "error" in document:
        raise reported_error(document["error"], path)
    return document
