"""JSON requests to the JetStream API."""

import json
from functools import partial
from typing import Any

from ..._common.errors import NoResponders
from ..._common.options import require_seconds
from .._core.client import Client
from .._core.message import Msg
from .._core.requests import ReplyTicket
from .config import checked_name
from .errors import JetStreamError, JetStreamNotEnabled, NotSupported, reported_error
from .mapping import Json

PARTING_WAIT = 0.25
"""How long one step of cleaning up may hold up a cancellation."""


def endpoint(action: str, stream: str, consumer: str | None = None) -> str:
    """Join an endpoint. Names are checked, since the server never answers a malformed one."""
    path = f"{action}.{checked_name('stream', stream)}"
    return path if consumer is None else f"{path}.{checked_name('consumer', consumer)}"


def encode(fields: Json) -> bytes:
    """Encode the fields that are set."""
    present = {name: value for name, value in fields.items() if value is not None}
    return json.dumps(present, separators=(",", ":")).encode() if present else b""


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
        self.nc = nc
        self.timeout = timeout
        # JetStream's own traffic goes past whatever tracing has put on the instance.
        self.request = partial(Client.request, nc)
        self.publish = partial(Client.publish, nc, tracked=False)
        self.publish_nowait = partial(Client.publish_nowait, nc, tracked=False)
        self.reports = nc._connection.reports

    async def call(self, path: str, /, **fields: Any) -> Json:
        try:
            reply = await self.request(
                f"{self.prefix}.{path}", encode(fields), timeout=self.timeout
            )
        except NoResponders as error:
            raise self._not_enabled() from error
        return _parse(path, reply)

    async def submit(self, path: str, /, **fields: Any) -> ReplyTicket:
        """Start a call whose answer must still be readable after a cancellation."""
        return await Client.submit_request(
            self.nc, f"{self.prefix}.{path}", encode(fields), timeout=self.timeout
        )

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
            if missing := page.get("missing"):
                raise JetStreamError(
                    f"{path}: the list would lack {', '.join(missing)}, which cannot be reached",
                    code=503,
                )
            items += page[key] or ()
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

    def require_2_11(self, feature: str) -> None:
        """Refuse what an older server would ignore, or leave unanswered."""
        version = self.nc.server_info.version
        if tuple(map(int, version.split(".")[:2])) < (2, 11):
            raise NotSupported(f"{feature} needs nats-server 2.11 or later, and this is {version}")

    def _not_enabled(self) -> JetStreamNotEnabled:
        return JetStreamNotEnabled(
            f"nothing answers under {self.prefix}: JetStream is not enabled there", code=503
        )


def _parse(path: str, reply: Msg) -> Json:
    try:
        document = json.loads(reply.data)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise JetStreamError(f"{path}: the answer is not JetStream's: {reply.data[:80]!r}")
    if "error" in document:
        raise reported_error(document["error"], path)
    return document
