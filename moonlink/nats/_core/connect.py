"""Connecting to NATS, from arguments or from a context that the NATS CLI has saved."""

import json
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..._common.blocks import async_block
from ..._common.content import HeadersLike
from ..._common.options import (
    MailboxLimits,
    Provided,
    Reconnect,
    Secret,
    SendBudget,
    Tls,
    require_instance,
)
from ..._engine.client import open_block
from ..._engine.connection import Connection
from ..._engine.dialer import Dialer
from ..._engine.mailbox import DEFAULT_LIMITS
from ..._engine.tasks import off_loop
from ..._net.addresses import Scheme, parse_addresses
from ..._net.transport import Dial
from .auth import SEED, Credentials, Login, UserKey
from .client import Client, internals_of
from .handshake import Handshaker
from .protocol import KeepAlive, NatsProtocol
from .sender import Sender
from .session import NatsSession

# `connect`: the options, and the block that a client lives in.


_SCHEMES = {
    "nats": Scheme(4222),
    "tls": Scheme(4222, tls=True),
    "ws": Scheme(80, websocket=True),
    "wss": Scheme(443, tls=True, websocket=True),
}
_BUDGET = SendBudget(max_items=65536, max_bytes=8 * 2**20)
_RECONNECT = Reconnect()


def connect(
    servers: str | Iterable[str] = "nats://127.0.0.1:4222",
    *,
    token: Secret | None = None,
    user: Secret | None = None,
    password: Secret | None = None,
    nkey_seed: Secret | None = None,
    credentials: Provided[Credentials | str | os.PathLike[str]] | None = None,
    tls: Tls | None = None,
    websocket_headers: Provided[HeadersLike] | None = None,
    shuffle: bool = False,
    discover: bool = True,
    reconnect: Reconnect | None = _RECONNECT,
    budget: SendBudget = _BUDGET,
    limits: MailboxLimits = DEFAULT_LIMITS,
    name: str | None = None,
    echo: bool = True,
    utf8_headers: bool = False,
    inbox_prefix: str = "_INBOX",
    dedicated_inboxes: bool = False,
    ping_interval: float = 20.0,
    max_missed_pings: int = 2,
    connect_timeout: float = 5.0,
    close_timeout: float = 5.0,
    dial: Dial | None = None,
) -> AbstractAsyncContextManager[Client]:
    """Connect to NATS for the length of an ``async with`` block.

    Leaving the block normally flushes, and raises what `Client.flush` would. Leaving it by an
    exception or a cancellation tries the same quietly for 0.25 s, and logs what it abandons.
    Either way no task or socket is left, nor is one if the entry is cancelled.

    Args:
        servers: A URL (``nats://``, ``tls://``, ``ws://``, ``wss://``) or ``host:port``, or
            several, as a sequence or separated by commas. They are tried in order. A login in
            a URL is for that server and those that it announces.
        token: One way to log in. This and the other secrets may each be a function, plain or
            async, which is asked again for every link.
        user: Another way, together with ``password``.
        password: The password of ``user``.
        nkey_seed: A user's NKey seed. It needs the ``nkeys`` extra.
        credentials: `Credentials`, or the path of a ``.creds`` file, which needs the ``nkeys``
            extra. For an auth callout they may go with ``token`` or ``user``.
        tls: TLS settings. Giving them makes TLS compulsory.
        websocket_headers: More HTTP headers for a WebSocket's handshake, such as a gateway's
            login, or a function that returns them.
        shuffle: Whether the servers are tried in a random order, which spreads clients over them.
        discover: Whether the servers that a cluster announces are tried too.
        reconnect: How a lost link is replaced. With `None`, it ends the block.
        budget: How much may be waiting for the socket.
        limits: The mailbox limits of its subscriptions. Left out, they are 65,536 messages and
            64 MiB for one that is being read.
        name: What the server's monitoring calls this client.
        echo: Whether the client receives what it publishes itself.
        utf8_headers: Whether the values of its own headers may be any text, and not only ASCII.
        inbox_prefix: The start of every reply subject.
        dedicated_inboxes: Whether each request has a subscription of its own.
        ping_interval: The time between keep-alive pings.
        max_missed_pings: How many may go unanswered before the link counts as lost.
        connect_timeout: How long one server may take over the handshake.
        close_timeout: How long leaving the block may take.
        dial: An async function from host and port to a stream, in place of TCP. The host is not
            resolved first, and TLS runs on top. It raises `OSError` to fail.
    """
    addresses = parse_addresses(servers, _SCHEMES)
    login = Login(
        token=token,
        user=user,
        password=password,
        nkey_seed=nkey_seed,
        credentials=credentials,
        is_in_url=any(address.login for address in addresses),
    )
    require_instance("limits", limits, MailboxLimits)
    session = NatsSession(inbox_prefix=inbox_prefix, dedicated_inboxes=dedicated_inboxes)
    connection = Connection[NatsProtocol](
        Dialer(
            addresses,
            tls=tls,
            websocket_headers=websocket_headers,
            dial=dial,
            connect_timeout=connect_timeout,
            shuffle=shuffle,
            discover=discover,
        ),
        session,
        reconnect=reconnect,
        budget=budget,
        default_budget=_BUDGET,
        close_timeout=close_timeout,
    )
    sender = Sender(connection, utf8_headers=utf8_headers)
    keep_alive = KeepAlive(ping_interval, max_missed_pings)
    handshaker = Handshaker(connection, session, sender, login, keep_alive, name=name, echo=echo)
    return open_block(
        connection, handshaker.shake_hands, Client(connection, session, sender, limits)
    )


# `connect_context`: connecting as a context that the ``nats`` command saved (ADR-21).
#
# A context holds secrets, so errors name its settings and never quote them.


_NAME = re.compile(r"[^/\\\0]+")
_PATH = re.compile(r"[^\0\ud800-\udfff]{0,4096}")
_LOGIN_IN_URL = re.compile(r"(?<![^/,])[^/,]*@")  # Tried once for each part, in linear time.
_URI = re.compile(r"(?:file|env|op|nsc)://|data:", re.I)
"""How a setting starts that tells the command where to fetch the real value."""

_OPTION_FOR = {
    "url": "servers",
    "token": "token",
    "user": "user",
    "password": "password",
    "creds": "credentials",
    "nsc": "credentials",
    "user_jwt": "credentials",
    "user_seed": "credentials",
    "nkey": "nkey_seed",
    "ca": "tls",
    "cert": "tls",
    "key": "tls",
    "tls_first": "tls",
    "windows_cert_store": "tls",
    "socks_proxy": "dial",
    "inbox_prefix": "inbox_prefix",
    "jetstream_domain": None,
    "jetstream_api_prefix": None,
}
"""Each setting that bears on a client, and the option of `connect` that takes its place."""

_AS_THEY_ARE = ("url", "token", "user", "password", "inbox_prefix")
_SECRETS = ("token", "password", "user_jwt", "user_seed")
_UNSUPPORTED = ("nsc", "windows_cert_store", "socks_proxy")

_RIVALS = {
    "token": ("user", "password", "nkey_seed"),
    "user": ("token", "nkey_seed"),
    "credentials": ("nkey_seed",),
    "nkey_seed": ("token", "user", "password", "credentials"),
}
"""The saved logins that cannot be used beside one that the caller gives."""


@async_block
async def connect_context(name: str | None = None, **overrides: object) -> AsyncIterator[Client]:
    """Connect as the ``nats`` command does with a saved context, for the length of a block.

    The block is that of `connect`, and a cancelled entry leaves nothing behind. A context that is
    missing or unreadable, or has a setting that cannot be honoured, is a `ValueError`. A
    `JetStream` on this client takes the context's domain or API prefix, unless it is given one.

    These settings are used, unless they are empty. A path may have ``file://``, ``~`` and
    ``$VARIABLES``.

    - ``url`` as ``servers``; ``token``, ``user``, ``password`` and ``inbox_prefix`` as they are.
    - ``creds``, or ``user_jwt`` with any ``user_seed``, as ``credentials``.
    - ``nkey``, the path of a seed, as ``nkey_seed``.
    - ``ca``, ``cert``, ``key`` and ``tls_first`` as ``tls``.
    - ``jetstream_domain`` or ``jetstream_api_prefix``.

    Args:
        name: The context. Left out, it is the one that ``nats context select`` chose.
        overrides: Options of `connect`, each in place of what the context says.
    """
    context = await off_loop(partial(_SavedContext, overrides=overrides), name)
    options: dict[str, Any] = context.options | overrides
    async with connect(**options) as client:
        internals_of(client).jetstream_route = context.jetstream_route
        yield client


class _SavedContext:
    """Making one blocks."""

    def __init__(self, name: str | None, overrides: Mapping[str, object]) -> None:
        self._path = _find(name)
        replaced = set(overrides)
        for option, rivals in _RIVALS.items():
            if overrides.get(option) is not None:
                replaced.update(rivals)
        self._settings = settings = {
            setting: self._checked(setting, value)
            for setting, value in _read_object(self._path).items()
            if setting in _OPTION_FOR
            and _OPTION_FOR[setting] not in replaced
            and value not in (None, "")
        }
        if "creds" in settings:
            settings.pop("nsc", None)
        self._choose_one_login(overrides)
        for setting in _UNSUPPORTED:
            if setting in settings:
                raise self._cannot_honour(setting, "is not supported")
        self.options: dict[str, object] = {
            **{str(_OPTION_FOR[each]): settings[each] for each in _AS_THEY_ARE if each in settings},
            **self._keys(),
            "tls": self._tls(),
        }
        if "user" in settings:
            self.options.setdefault("password", "")
        domain = settings.get("jetstream_domain")
        self.jetstream_route = domain, None if domain else settings.get("jetstream_api_prefix")

    def _choose_one_login(self, overrides: Mapping[str, object]) -> None:
        """Take the caller's, or else the one that a server heeds first of those it would get."""
        settings = self._settings
        if "url" in settings and any(overrides.get(option) is not None for option in _RIVALS):
            settings["url"] = _LOGIN_IN_URL.sub("", settings["url"])
        if "@" in str(overrides.get("servers") or settings.get("url", "")):
            unheeded = ["token", "user", "password", "nkey"]
        else:
            unheeded = ["token"] if settings.keys() & {"user", "nkey"} else []
        for setting in unheeded:
            settings.pop(setting, None)

    def _checked(self, setting: str, value: object) -> Any:
        kind = bool if setting == "tls_first" else str
        if not isinstance(value, kind):
            raise self._error(f"{setting} must be a {kind.__name__}, not {type(value).__name__}")
        if setting in _SECRETS and (uri := _URI.match(str(value))):
            raise self._cannot_honour(setting, f"cannot be fetched from {uri[0]}")
        return value

    def _keys(self) -> dict[str, object]:
        """Return the first of them in the command's own order."""
        settings = self._settings
        if "creds" in settings:
            return {"credentials": self._file("creds")}
        if "nkey" in settings and "user" not in settings:
            return {"nkey_seed": partial(off_loop, _read_seed, self._file("nkey"))}
        if "user_jwt" in settings:
            seed = settings.get("user_seed")
            sign = UserKey(f"user_seed in '{self._path}'", seed).sign if seed else None
            return {"credentials": Credentials(settings["user_jwt"], sign=sign)}
        if "user_seed" in settings:
            raise self._error("user_seed needs user_jwt")
        return {}

    def _tls(self) -> Tls | None:
        ca, cert, key = (
            self._file(each) if each in self._settings else None for each in ("ca", "cert", "key")
        )
        first = self._settings.get("tls_first", False)
        if key and not cert:
            raise self._error("key needs cert")
        if not (ca or cert or first):
            return None
        return Tls(ca_file=ca, cert_file=cert, key_file=key, handshake_first=first)

    def _file(self, setting: str) -> Path:
        text = self._settings[setting].removeprefix("file://")
        if uri := _URI.match(text):
            raise self._cannot_honour(setting, f"must be a file's path, not {uri[0]}")
        if SEED.search(text) or "-----" in text:
            raise self._cannot_honour(setting, "must be a file's path, not its contents")
        if not _PATH.fullmatch(text):
            raise self._error(f"{setting} is too long for a path, or holds what no path can")
        return Path(os.path.expanduser(os.path.expandvars(text)))

    def _cannot_honour(self, setting: str, why: str) -> ValueError:
        return self._error(f"{setting} {why}; pass {_OPTION_FOR[setting]}= in its place")

    def _error(self, text: str) -> ValueError:
        return ValueError(f"in the context '{self._path}', {text}")


def _find(name: str | None) -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "nats")
    if name is None or name == "":
        selection = folder / "context.txt"
        name = _read_text("the selection", selection).strip() if selection.exists() else ""
        if not name:
            raise ValueError(f"no context is selected in '{selection}', so give one's name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a context")
    return folder / "context" / f"{name}.json"


def _read_object(path: Path) -> dict[str, object]:
    text = _read_text("the context", path)
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = str(error)  # Only the position: the exception itself holds the whole text.
    else:
        if isinstance(settings, dict):
            return settings
        problem = f"it is a {type(settings).__name__}"
    raise ValueError(f"the context '{path}' is not a JSON object: {problem}")


def _read_seed(path: Path) -> str:
    found = SEED.search(_read_text("nkey", path))  # The file may have a heading and a warning.
    if found is None:
        raise ValueError(f"nkey '{path}' holds no seed")
    return found[0]


def _read_text(what: str, path: Path) -> str:
    try:
        with suppress(UnicodeDecodeError):
            return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{what} '{path}' cannot be read: {error.strerror}") from error
    raise ValueError(f"{what} '{path}' must be saved as UTF-8")
