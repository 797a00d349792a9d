"""What fuzzing has found, each in its smallest form."""

import json

import pytest

from moonlink import nats, stomp
from moonlink._net.addresses import Address, parse_addresses
from moonlink._net.websocket import Upgrade
from moonlink.nats._core.auth import proof
from moonlink.nats._core.connect import _SCHEMES
from moonlink.stomp._core.connect import unfold_failover
from moonlink.stomp._core.frame_log import log_sent
from tools.fuzz.properties import require_linear_time
from tools.fuzz.targets import TARGETS


@pytest.mark.parametrize(
    ("name", "before", "piece", "after"),
    [
        ("nats_headers", b"NATS/1.0 503", b" ", b"\n"),
        ("failover", b"a=b", b" ", b"c"),
        ("credentials", b"", b"---BEGIN NATS USER JWT--- ", b""),
        ("contexts", b"url=", b"a", b"a"),
    ],
)
def test_a_long_run_takes_linear_time(name, before, piece, after):
    require_linear_time(TARGETS[name].parse, before, piece, after)


@pytest.mark.parametrize(
    "reply_and_status",
    [
        b"stray",
        b"$JS.ACK.short",
        b"$JS.ACK.S.c.1.x.1.0.0",
        b"$JS.ACK.S.c.1.1.1.%d.0" % 10**30,
        b"|408 \r\nNats-Pending-Messages: " + b"9" * 5000,
        b"|100 \r\nNats-Last-Stream: " + b"9" * 5000,
    ],
    ids=lambda data: data[:25],
)
def test_an_odd_delivery_does_not_end_the_reader(reply_and_status):
    TARGETS["deliveries"].parse(reply_and_status)


def test_a_websocket_host_may_end_in_the_longest_label():
    request = Upgrade(Address("a" * 63, 8080, websocket=True), [], []).request
    assert b"\r\nHost: %b:8080\r\n" % (b"a" * 63) in request


@pytest.mark.parametrize("url", ["ws://host/\udcff", "nats://user:\udcff@host"])
def test_an_address_must_be_text(url):
    with pytest.raises(ValueError, match="the address is not valid: it holds bytes that are not"):
        parse_addresses(url, _SCHEMES)


@pytest.mark.parametrize("text", ["[fe80::1%a\0]:1", "[fe80::1%\ud800]", "fe80::1%a\r\nb"])
def test_an_ipv6_zone_must_be_printable_ascii(text):
    with pytest.raises(ValueError, match="IPv6 address"):
        Address("seed", 4222).sibling(text, over_tls=True)


@pytest.mark.parametrize("url", ["tcp://me:a?hunter2=b@host", "(tcp://me:a)?hunter2=b@host"])
def test_a_piece_of_a_password_is_not_quoted_as_a_failover_option(url):
    with pytest.raises(ValueError, match="%3F") as caught:
        unfold_failover(f"failover:{url}", None, None)
    assert "hunter2" not in str(caught.value)


async def test_a_nonce_that_is_not_text_is_left_for_the_server_to_refuse():
    assert "sig" in await proof(lambda nonce: bytes(64), "\ud800")


@pytest.mark.parametrize("path", ["a\0", "~\0", "$\ud800\ud800", "${" * 4096], ids=range(4))
async def test_a_context_names_the_setting_that_is_no_path(path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "nats/context").mkdir(parents=True)
    (tmp_path / "nats/context/odd.json").write_text(json.dumps({"creds": path}))
    with pytest.raises(ValueError, match="creds is too long for a path, or holds"):
        async with nats.connect_context("odd", dial=pytest.fail):
            pass


def test_the_wire_log_takes_any_number_of_headers(caplog):
    caplog.set_level("DEBUG", "moonlink.wire")
    log_sent("server", stomp.wire.encode("SEND", [("a", "b")] * 5000))
    assert caplog.text.count("a='b'") == 5000
