"""Broker addresses, as people type them.

Any part of a mistyped URL may be a piece of a password. So errors here point at an address by
its position and never quote it, and none is raised while another exception is being handled.
"""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from urllib.parse import quote, unquote

import idna

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^:]*))(?::(?P<port>.*))?", re.S)
_HOST_NAME = re.compile(r"[\w-]{1,63}(?:\.[\w-]{1,63})*")
_OPTION = re.compile(r"/\?([A-Za-z][\w.]{0,63})=")
_PORT = re.compile(r"[0-9]{1,5}")
_ZONE = re.compile(r"[!-~]*")
_NOT_TEXT = re.compile(r"[\ud800-\udfff]")  # What Python makes of bytes that are not UTF-8.


@dataclass(frozen=True)
class Scheme:
    """What a URL scheme stands for."""

    port: int
    tls: bool = False
    websocket: bool = False


@dataclass(frozen=True)
class UrlLogin:
    """What stood before the ``@`` of a URL. A lone user may be a token, so it is secret too."""

    user: str = field(repr=False)
    password: str | None = field(repr=False)


@dataclass(frozen=True)
class Address:
    """One server, and how to reach it."""

    host: str
    port: int
    tls: bool = False
    websocket: bool = False
    path: str = field(default="/", repr=False)  # Gateways take tokens in the query.
    server_name: str | None = None
    """The name that the certificate must bear, if not `host`."""
    login: UrlLogin | None = None
    """From its URL, or from that of the server that announced it."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def sibling(self, text: str, *, over_tls: bool) -> "Address":
        """Return the address of a server that this one announced as ``host:port``.

        Anybody on the path can alter plaintext, so a server announced in it is verified under
        this server's name. So is an IP address, which certificates seldom list, unless this
        server is known only by one too.
        """
        host, port = _split_host_and_port(text, self.port)
        own_name = self.server_name or self.host
        stands_for_itself = over_tls and (_is_ip(own_name) or not _is_ip(host))
        name = None if stands_for_itself else own_name
        return replace(self, host=host, port=port, server_name=name)


def plain_host(host: str) -> str:
    """Spell a host as certificates and HTTP do: in ASCII, with no final dot and no IPv6 zone."""
    if ":" in host:
        return host.partition("%")[0]
    if not host.isascii():
        # As trio does to look it up. Python's own codec would turn straße into another name.
        host = idna.encode(host, uts46=True).decode()
    return host.removesuffix(".")


def parse_addresses(given: str | Iterable[str], schemes: Mapping[str, Scheme]) -> list[Address]:
    """Parse a URL, ``host:port`` or a list of them.

    The first of `schemes` applies where an address names none.
    """
    addresses: dict[Address, None] = {}
    texts = _split_list(given)
    for position, text in enumerate(texts, start=1):
        try:
            addresses[_parse_url(text, schemes)] = None
        except ValueError as error:
            which = f"address {position} of {len(texts)}" if len(texts) > 1 else "the address"
            error.args = (f"{which} is not valid: {error}",)
            raise
    if not addresses:
        raise ValueError("no address was given")
    return list(addresses)


def _split_list(given: str | Iterable[str]) -> list[str]:
    entries = (
        given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    )
    texts: list[str] = []
    for entry in entries:
        if not isinstance(entry, str):
            raise ValueError(f"an address must be a str, not {type(entry).__name__}")
        pieces = [piece.strip() for piece in re.split(r"[,\n]", entry.removeprefix("\ufeff"))]
        for before, piece in pairwise(pieces):
            # Left alone, the first half of the password would be dialled as a host.
            if "@" in piece and "@" not in before and not _SCHEME.match(piece):
                raise ValueError("a comma in the login of an address must be written as %2C")
        texts += filter(None, pieces)
    return texts


def _parse_url(text: str, schemes: Mapping[str, Scheme]) -> Address:
    scheme = next(iter(schemes.values()))
    if _NOT_TEXT.search(text):
        raise ValueError("it holds bytes that are not UTF-8")
    if text.lower().startswith("failover:"):
        raise ValueError(
            "failover:(...) works only for STOMP, and as the one address; "
            "in its place, list the addresses and pass reconnect="
        )
    if named := _SCHEME.match(text):
        if named[1].lower() not in schemes:
            known = ", ".join(f"{name}://" for name in schemes)
            raise ValueError(f"its scheme {named[0]} is none of {known}")
        scheme, text = schemes[named[1].lower()], text[named.end() :]

    login, _, location = text.rpartition("@")
    if scheme.websocket and re.search(r"[/?]", login):
        raise ValueError("write / and ? in a login as %2F and %3F, and @ in a path as %40")
    host_and_port = re.split(r"[/?#]", location, maxsplit=1)[0]
    host, port = _split_host_and_port(host_and_port, scheme.port)
    path = "/" + location.removeprefix(host_and_port).removeprefix("/")
    if not scheme.websocket and (option := _OPTION.match(path)):
        raise ValueError(
            f"its option {option[1]} is not supported: settings are arguments of connect()"
        )
    if "#" in path or (path != "/" and not scheme.websocket):
        raise ValueError(
            "only a WebSocket address takes a path or query, and none a fragment; "
            "settings, such as a virtual host, are arguments of connect()"
        )
    path = quote(path, safe="%/?:=&+;!$'()*")
    return Address(host, port, scheme.tls, scheme.websocket, path, login=_parse_login(login))


def _parse_login(text: str) -> UrlLogin | None:
    if not text:
        return None
    user, colon, password = text.partition(":")
    if not user:
        raise ValueError("it has a password but no user")
    with suppress(UnicodeDecodeError):
        return UrlLogin(
            unquote(user, errors="strict"), unquote(password, errors="strict") if colon else None
        )
    raise ValueError("its login is not percent-encoded UTF-8; write a literal % as %25")


def _split_host_and_port(text: str, default_port: int) -> tuple[str, int]:
    if text.count(":") > 1 and not text.startswith("["):
        # Without brackets, ::1:4222 is both an address and an address with a port.
        if not _is_ip(text) or _is_ip(text.rpartition(":")[0]):
            raise ValueError("it has too many colons; write an IPv6 address as [::1]:port")
        return text, default_port

    parts = _HOST_AND_PORT.fullmatch(text)
    assert parts is not None  # The second alternative takes any text.
    if parts["ipv6"] is not None:
        host = parts["ipv6"].replace("%25", "%")
        if ":" not in host or not _is_ip(host):
            raise ValueError("what stands in its brackets is not an IPv6 address")
    else:
        host = parts["name"].lower()
        if not _is_host_name(host):
            raise ValueError("its host is not a host name" if host else "it has no host")

    port = parts["port"]
    if port is None:
        return host, default_port
    if not _PORT.fullmatch(port) or not 0 < int(port) < 2**16:
        raise ValueError("its port is not a number from 1 to 65535")
    return host, int(port)


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return _ZONE.fullmatch(host.partition("%")[2]) is not None  # `ipaddress` takes any.


def _is_host_name(host: str) -> bool:
    try:
        return _HOST_NAME.fullmatch(plain_host(host)) is not None
    except UnicodeError:
        return False
