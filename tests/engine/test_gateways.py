"""What a server or gateway sees of a host's spelling and of the user's HTTP headers."""

from contextlib import suppress

import pytest
import trio
from trio.testing import memory_stream_pair

from moonlink import AuthenticationFailed, ConnectFailed, Tls, nats, stomp

each_protocol = pytest.mark.parametrize("protocol", [nats, stomp])


async def first_words(protocol, url, *, context=None, answer=b"", **options):
    """Connect to a server that hangs up. Gives what it read, and the client's error."""
    near, far = memory_stream_pair()
    heard = []

    async def dial(host, port):
        return near

    async def serve(stream):
        with suppress(trio.BrokenResourceError):
            if protocol is nats and not url.startswith("ws"):
                await far.send_all(b'INFO {"tls_required": true}\r\n')
            heard.append(bytes(await stream.receive_some()))
            await stream.send_all(answer)
        await far.aclose()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(
            serve, trio.SSLStream(far, context, server_side=True) if context else far
        )
        with pytest.raises(ConnectFailed) as caught:
            await protocol.connect(url, dial=dial, **options).__aenter__()
    return b"".join(heard), caught.value


@pytest.mark.parametrize(
    ("protocol", "scheme"), [(nats, "tls"), (nats, "wss"), (stomp, "stomp+ssl"), (stomp, "wss")]
)
@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ("NATS.Shop.svc.cluster.local.", "nats.shop.svc.cluster.local"),
        ("Bücher.example.", "xn--bcher-kva.example"),
        ("bu\N{COMBINING DIAERESIS}cher\N{IDEOGRAPHIC FULL STOP}example", "xn--bcher-kva.example"),
        ("straße.example", "xn--strae-oqa.example"),
        ("shop.भारत", "shop.xn--h2brj9c"),
        ("[0:0::1]", "[0:0::1]"),
        ("[FE80::1%25eth0]", "[FE80::1]"),
    ],
)
async def test_any_spelling_of_a_host_passes_tls(protocol, scheme, spelling, plain, certificates):
    context = certificates.server_context(certificates.issue(plain.strip("[]")))
    heard, error = await first_words(
        protocol, f"{scheme}://{spelling}:1", context=context, tls=Tls(ca_file=certificates.ca_file)
    )
    assert (f"Host: {plain}:1\r\n" if scheme == "wss" else "CONNECT").encode() in heard, error


async def test_a_server_name_may_end_in_a_dot(certificates):
    tls = Tls(ca_file=certificates.ca_file, server_name="localhost.")
    heard, _ = await first_words(nats, "tls://a", context=certificates.server_context(), tls=tls)
    assert heard.startswith(b"CONNECT")


@each_protocol
@pytest.mark.parametrize("form", ["mapping", "iterator", "function"])
async def test_websocket_headers_reach_the_gateway(protocol, form):
    async def fresh():
        return pairs

    pairs = [("Authorization", "Bearer a b"), ("X-Empty", "")]
    headers = {"mapping": dict(pairs), "iterator": iter(pairs), "function": fresh}[form]
    heard, _ = await first_words(protocol, "ws://gateway", websocket_headers=headers)
    assert b"\r\nAuthorization: Bearer a b\r\nX-Empty: \r\n" in heard


@pytest.mark.parametrize(
    ("status", "headers", "kind"),
    [
        (401, {"a": "b"}, AuthenticationFailed),
        (403, {"a": "b"}, AuthenticationFailed),
        (503, {"a": "b"}, ConnectFailed),
        (403, None, ConnectFailed),
    ],
)
async def test_a_gateways_refusal(status, headers, kind):
    answer = b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status
    _, error = await first_words(nats, "ws://gateway", answer=answer, websocket_headers=headers)
    assert type(error) is kind
    assert f"HTTP {status}" in str(error)


@each_protocol
@pytest.mark.parametrize("from_function", [False, True])
@pytest.mark.parametrize(
    "headers",
    [
        {"a": "hunter\r\nb: c"},
        {"a": "hunter\n"},
        {"a": " hunter"},
        {"a": "hunterü"},
        {"a: hunter\r\nb": "c"},
        {"": "hunter"},
        {"HOST": "hunter"},
        {"Sec-WebSocket-Extensions": "hunter"},
    ],
)
async def test_bad_websocket_headers_are_refused_unquoted(protocol, headers, from_function):
    async def dial(host, port):
        assert from_function
        return memory_stream_pair()[0]

    given = (lambda: headers) if from_function else headers
    with pytest.raises(ValueError, match="websocket_headers") as caught:
        await protocol.connect("ws://gateway", dial=dial, websocket_headers=given).__aenter__()
    assert "hunter" not in str(caught.value)


def test_websocket_headers_need_a_websocket():
    with pytest.raises(ValueError, match="needs a ws://"):
        nats.connect("nats://unused", websocket_headers={"a": "b"})
