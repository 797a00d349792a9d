"""Header values that are not ASCII: the user's own, and those that are sent on."""

import pytest
import trio

from moonlink import nats
from tests.support import port_of

pytestmark = pytest.mark.nats_server(jetstream=True)


async def by_publish_nowait(nc, headers):
    nc.publish_nowait("out", headers=headers)


async def by_request_many(nc, headers):
    async with nc.request_many("out", headers=headers, max_replies=1) as replies:
        await replies.receive()


async def by_respond(nc, headers):
    async with nc.subscribe("ask") as asked:
        await nc.publish("ask", reply="out")
        await (await asked.receive()).respond(headers=headers)


async def by_publisher(nc, headers):
    async with nats.JetStream(nc).publisher() as publisher:
        await publisher.publish("out", b"", headers=headers)


async def by_service(nc, headers):
    service, answered = nats.Service("names", version="1.0.0"), trio.Event()

    @service.endpoint("ask")
    async def ask(request):
        await request.respond(headers=headers)
        answered.set()

    async with trio.open_nursery() as nursery:
        await nursery.start(service.serve, nc)
        await nc.publish("ask", reply="out")
        await answered.wait()
        await service.stop()


WAYS = [
    lambda nc, headers: nc.publish("out", headers=headers),
    lambda nc, headers: nc.publish_many("out", [b""], headers=headers),
    lambda nc, headers: nc.request("out", headers=headers),
    lambda nc, headers: nc.submit_request("out", headers=headers),
    lambda nc, headers: nats.JetStream(nc).publish("out", b"", headers=headers),
    by_publish_nowait,
    by_request_many,
    by_respond,
    by_publisher,
]


async def add_stream(nc):
    await nats.JetStream(nc).create_stream(nats.StreamConfig(name="OUT", subjects=["out"]))


@pytest.mark.parametrize(
    "lines",
    [
        "Name: Müller".encode(),
        b"Name: M\xfcller\xff",
        b"Source: A 1\x0c>\x0c>",
        b"Gr\xc3\xb6\xc3\x9fe: 1\r\nN\xff: 2\r\nWith space: a\tb\r\nPlain: 3",
    ],
    ids=["utf-8", "not utf-8", "form feed", "names"],
)
async def test_received_headers_are_sent_on_byte_for_byte(lines, nats_server):
    block = b"NATS/1.0\r\n%b\r\n\r\n" % lines
    async with (
        nats.connect(nats_server.url) as nc,
        nc.subscribe("in") as incoming,
        nc.subscribe("out") as out,
        await trio.open_tcp_stream("127.0.0.1", port_of(nats_server.url)) as other_client,
    ):
        await add_stream(nc)
        await other_client.send_all(
            b'CONNECT {"headers":true}\r\nHPUB in %d %d\r\n%b\r\n' % (len(block), len(block), block)
        )
        received = (await incoming.receive()).headers
        for send in [*WAYS, by_service]:
            for headers in (received, dict(received), received.items()):
                await send(nc, headers)
                assert (await out.receive())._block == block


@pytest.mark.parametrize("dedicated", [False, True])
async def test_utf8_headers_applies_to_every_way_of_sending(dedicated, nats_server):
    headers = {"Name": "Müller\N{NO-BREAK SPACE}\N{CRESCENT MOON}"}
    async with (
        nats.connect(nats_server.url, utf8_headers=True, dedicated_inboxes=dedicated) as nc,
        nats.connect(nats_server.url) as strict,
        nc.subscribe("out") as out,
    ):
        await add_stream(nc)
        for send in [*WAYS, by_service]:
            await send(nc, headers)
            assert (await out.receive()).headers == headers
        for send in WAYS:
            with pytest.raises(ValueError, match="utf8_headers=True"):
                await send(strict, headers)


@pytest.mark.parametrize(
    "headers", [{"a": "ü\rb"}, {"a": "ü\nb: c"}, {"a": "\0"}, {"a": "\udcff"}, {"ü": "a"}]
)
async def test_utf8_headers_still_refuses_line_ends_and_odd_names(headers, nats_peer):
    async with nats.connect(dial=nats_peer.dial, utf8_headers=True) as nc:
        with pytest.raises(ValueError, match="must be printable"):
            await nc.publish("a", headers=headers)


async def test_utf8_headers_applies_to_a_services_error(nats_peer):
    service = nats.Service("names", version="1.0.0")

    @service.endpoint("ask")
    async def ask(request):
        await request.respond_error(404, "no Müller\r\n")

    async with (
        nats.connect(dial=nats_peer.dial, utf8_headers=True) as nc,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(service.serve, nc)
        assert (await nc.request("ask")).headers["Nats-Service-Error"] == r"no Müller\r\n"
        await service.stop()


@pytest.mark.parametrize("option", ["utf8_headers", "shuffle", "discover"])
def test_a_flag_must_be_a_bool(option):
    with pytest.raises(ValueError, match=option):
        nats.connect("unused", **{option: "no"})
