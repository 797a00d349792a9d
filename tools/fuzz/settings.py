"""Targets for what a user types or saves: addresses, credentials and contexts."""

import functools
import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import nkeys

from moonlink._net.addresses import parse_addresses
from moonlink._net.websocket import Upgrade
from moonlink.nats import Credentials
from moonlink.nats._core.connect import _OPTION_FOR, _SavedContext
from moonlink.nats._core.connect import _SCHEMES as NATS_SCHEMES
from moonlink.stomp._core.connect import _SCHEMES as STOMP_SCHEMES
from moonlink.stomp._core.connect import unfold_failover

from .properties import SECRET, only, parts, target, text_of

URL = (
    *("|", "ws://", "wss://", "host", ":4222", "[::1", "%25", "]", "@", ",", "/", "?", "=", "#"),
    *(".", " ", "\n", "%ff", "ß", "xn--", "a" * 60),
)
SEED = nkeys.encode_seed(bytes(32), nkeys.PREFIX_BYTE_USER).decode()


def require_dialable(address):
    assert address.host.isascii() or ":" not in address.host
    assert not re.search(r"[\0- ]", address.host)
    assert 0 < address.port < 2**16


def with_login(scheme, data):
    """Return a URL whose password is badly quoted, and holds the secret."""
    before, after, rest = map(text_of, parts(data, 3))
    password = before + SECRET + after
    if re.search("[,\n]", password) and re.search("@|://", password):
        password = SECRET  # Or else it would be a list of addresses, by any reading.
    return f"{scheme}://user:{password}@{rest}"


@target("nats://", "tls://", *URL)
def addresses(data):
    for text in text_of(data), with_login("nats", data), with_login("ws", data):
        found = []
        with only(ValueError):
            found = parse_addresses(text, NATS_SCHEMES)
        for address in found[:2]:
            require_dialable(address)
            if address.websocket:
                assert Upgrade(address, [], []).request.count(b"\r\nHost: ") == 1


@target(
    *("tcp://", "(", ")", ")?", "&", "&amp;", "randomize=false", "maxReconnectAttempts=", "-1"),
    *("initialReconnectDelay=", "maxReconnectDelay=", "0", "5", "a=b", *URL),
)
def failover(data):
    url = with_login("tcp", data)
    for text in text_of(data), f"(host)?{text_of(data)}", url, f"({url})":
        with only(ValueError):
            servers, _, _ = unfold_failover(f"failover:{text}", None, None)
            parse_addresses(servers, STOMP_SCHEMES)


@target(
    *("-----BEGIN NATS USER JWT-----\n", "\n------END NATS USER JWT------\n", "a.b.c", "JWT", "."),
    *("-----BEGIN USER NKEY SEED-----\n", "\n------END USER NKEY SEED------\n", SEED, SECRET),
    *("eyJuYXRzIjp7ImJlYXJlcl90b2tlbiI6dHJ1ZX19", "-", " ", "\r\n", "\ufeff", "|"),
)
def credentials(data):
    jwt, seed = parts(data, 2)
    block = b"---BEGIN %b---\n%b\n---END \n"
    framed = block % (b"NATS USER JWT", jwt) + block % (b"USER NKEY SEED", seed)
    for contents in data, text_of(data), framed:
        with only(ValueError):
            assert SECRET not in repr(Credentials.parse(contents))


@functools.cache
def scratch():
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "nats", "context").mkdir(parents=True)
    return folder


@target(
    *(f"|{setting}=" for setting in _OPTION_FOR),
    *('{"url":', '"tls_first":true', '"', "}", "[", "a", "a.b.c", SEED, SECRET, "nats://u:p@host"),
    *("file://", "env://", "~", "$a", "${", "\0", "-----", "\ufeff"),
)
def contexts(data):
    folder = scratch().name
    settings = dict(each.partition("=")[::2] for each in text_of(data).split("|"))
    # Paths in a context are expanded, and never opened before the connection is made.
    with (
        mock.patch.object(os, "environ", {"XDG_CONFIG_HOME": folder, "HOME": folder}),
        mock.patch("pwd.getpwnam", {}.__getitem__),
    ):
        for contents in data, json.dumps(settings).encode():
            Path(folder, "nats", "context", "fuzz.json").write_bytes(contents)
            with only(ValueError):
                _SavedContext("fuzz", {"token": "mine"} if len(data) % 2 else {})
