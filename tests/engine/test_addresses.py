import traceback
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moonlink._net.addresses import Address, Scheme, UrlLogin, parse_addresses

SCHEMES = {
    "nats": Scheme(4222),
    "tls": Scheme(4222, tls=True),
    "ws": Scheme(80, websocket=True),
    "wss": Scheme(443, tls=True, websocket=True),
}


def parse(given):
    return parse_addresses(given, SCHEMES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("nats://broker:1", Address("broker", 1)),
        ("broker:1", Address("broker", 1)),
        ("broker", Address("broker", 4222)),
        ("my_broker.example.", Address("my_broker.example.", 4222)),
        ("bücher.example", Address("bücher.example", 4222)),
        ("NATS://Broker:1", Address("broker", 1)),
        ("nats://broker:1/", Address("broker", 1)),
        (" nats://broker:1\n", Address("broker", 1)),
        ("\ufeffnats://broker:1/\r\n", Address("broker", 1)),
        ("tls://10.0.0.1", Address("10.0.0.1", 4222, tls=True)),
        ("nats://[::1]:1", Address("::1", 1)),
        ("[::1]", Address("::1", 4222)),
        ("::1", Address("::1", 4222)),
        ("[fe80::1%25eth0]:1", Address("fe80::1%eth0", 1)),
        ("ws://broker", Address("broker", 80, websocket=True)),
        ("WSS://broker/A/b?c=d", Address("broker", 443, True, True, "/A/b?c=d")),
        ("ws://broker?c=d", Address("broker", 80, False, True, "/?c=d")),
        ("ws://broker/a b\r%40é", Address("broker", 80, False, True, "/a%20b%0D%40%C3%A9")),
    ],
)
def test_one_address(text, expected):
    assert parse(text) == [expected]


@pytest.mark.parametrize(
    "given",
    [
        "a:1,b:2",
        "nats://a:1, nats://b:2,",
        "a:1\r\nb:2\r\n",
        ["a:1", "b:2"],
        ("a:1, b:2", "a:1"),
        iter(["a:1", "b:2"]),
    ],
)
def test_lists_keep_their_order(given):
    assert parse(given) == [Address("a", 1), Address("b", 2)]


@pytest.mark.parametrize(
    ("text", "login"),
    [
        ("nats://Me:Pw@a", UrlLogin("Me", "Pw")),
        ("me:pw@a", UrlLogin("me", "pw")),
        ("nats://token@a", UrlLogin("token", None)),
        ("nats://me:@a", UrlLogin("me", "")),
        ("nats://m%40e:p%2C%3A%2F%C3%A9+@a", UrlLogin("m@e", "p,:/é+")),
        ("nats://me:p@s:s/w?o#r%d@a", UrlLogin("me", "p@s:s/w?o#r%d")),
        ("nats://me:pw@a,nats://me:pw@a", UrlLogin("me", "pw")),
        ("nats://@a", None),
    ],
)
def test_a_login_stays_with_its_address(text, login):
    assert parse(text) == [Address("a", 4222, login=login)]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8"), min_size=1), st.text(st.characters(codec="utf-8")))
def test_any_login_survives_percent_encoding(user, password):
    url = f"ws://{quote(user, safe='')}:{quote(password, safe='')}@a/b"
    assert parse(url) == [Address("a", 80, False, True, "/b", login=UrlLogin(user, password))]


def test_reprs_hold_no_secret():
    assert "hunter" not in repr(parse("wss://hunter1:hunter2@a/?token=hunter3"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("", "no address"),
        (" , ", "no address"),
        ([], "no address"),
        (None, "must be a str, not NoneType"),
        (b"nats://me:hunter@a", "must be a str, not bytes"),
        ([("hunter", 4222)], "must be a str, not tuple"),
        ("http://me:hunter@a", "http:// is none of nats://, tls://, ws://, wss://"),
        ("nats://me:hunter@", "no host"),
        ("nats://me:hunter", "port is not a number"),
        ("a, b:0", "address 2 of 2 .* port"),
        ("a:65536", "port"),
        ("a:", "port"),
        ("a:\u0661", "port"),
        ("me hunter", "not a host name"),
        ("a..b", "not a host name"),
        ("[::1", "not a host name"),
        ("[hunter]:1", "not an IPv6 address"),
        ("[10.0.0.1]:1", "not an IPv6 address"),
        ("::1:4222", r"as \[::1\]:port"),
        ("me:hunter:a", "too many colons"),
        ("nats://a/hunter", "only a WebSocket address takes a path"),
        ("ws://a/#hunter", "fragment"),
        ("ws://me:hunter/2@a", "%2F"),
        ("nats://hunter,2@a", "%2C"),
        ("nats://:hunter@a", "no user"),
        ("nats://me:hunter%ff@a", "%25"),
    ],
)
def test_errors_name_the_cause_and_no_secret(given, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        parse(given)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"a1:/@[]%,.? \r\n\0é", "ws://", "::1"])).map("".join))
def test_whatever_is_accepted_can_be_written_and_read_again(text):
    try:
        addresses = parse(text)
    except ValueError:
        return
    for address in addresses:
        assert parse(str(address)) == [Address(address.host, address.port)]


def test_str_is_host_and_port():
    assert str(Address("a", 1, path="/p")) == "a:1"
    assert str(Address("::1", 1)) == "[::1]:1"


def test_announced_ips_are_verified_under_the_announcers_name():
    first = Address("broker.example", 443, True, True, "/p")
    second = first.sibling("10.0.0.2:8443", over_tls=True)
    assert second == Address("10.0.0.2", 8443, True, True, "/p", "broker.example")
    assert second.sibling("[::1]:1", over_tls=True) == Address(
        "::1", 1, True, True, "/p", "broker.example"
    )
    assert second.sibling("other.example:1", over_tls=True) == Address(
        "other.example", 1, True, True, "/p"
    )


def test_an_announcer_known_only_by_ip_has_no_name_to_lend():
    assert Address("10.0.0.1", 1).sibling("10.0.0.2:2", over_tls=True) == Address("10.0.0.2", 2)


@pytest.mark.parametrize("text", ["", ":1", "a:b", "a b:1", "nats://a:1", "me@a:1", "a\r\n:1"])
def test_announced_garbage_is_refused(text):
    with pytest.raises(ValueError, match=r"host|port|colons"):
        Address("a", 1).sibling(text, over_tls=True)


@pytest.mark.parametrize("given", ["broker.example", "10.0.0.1"])
@pytest.mark.parametrize("announced", ["other.example:1", "10.0.0.2:1"])
def test_what_is_announced_in_plaintext_is_verified_under_the_given_name(given, announced):
    second = Address(given, 1).sibling(announced, over_tls=False)
    third = second.sibling("third.example:1", over_tls=False)
    assert second.server_name == third.server_name == given
