"""`connect_context`: connecting as a context that the ``nats`` command saved (ADR-21).

A context holds secrets, so errors name its settings and never quote them.
"""

import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..._common.blocks import async_block
from ..._common.options import Tls
from ..._engine.tasks import off_loop
from .auth import SEED, Credentials, UserKey
from .client import Client, internals_of
from .connect import connect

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
