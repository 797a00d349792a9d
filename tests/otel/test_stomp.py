"""Spans of STOMP, on the peer and on both brokers."""

import uuid
from contextlib import suppress

import pytest
import trio

from moonlink import Timeout, otel, stomp
from tests.stomp import brokers

Q = "/queue/a"


@pytest.fixture
async def client(stomp_peer):
    async with stomp.connect(dial=stomp_peer.dial) as client:
        yield client


@pytest.fixture(
    params=[
        "stomp",
        *(pytest.param(name, marks=brokers.marks(name)) for name in brokers.LAUNCHERS),
    ]
)
def system(request):
    """The broker's name in a span, and its URL unless it is the peer."""
    try:
        name = request.param
        return name, None if name == "stomp" else brokers.shared(name).url
    except brokers.BrokerMissing as missing:
        pytest.skip(str(missing))


async def test_a_request_its_handling_and_its_reply_are_one_chain(spans, system, stomp_peer):
    (name, url), queue = system, f"/queue/{uuid.uuid4().hex}"

    async def answer():
        with otel.process(message := await requests.receive()):
            await message.respond(b"pong")
            await message.ack()

    async with (
        stomp.connect(url or stomp_peer.url) as client,
        client.subscribe(queue) as requests,
        trio.open_nursery() as nursery,
    ):
        otel.instrument(client)
        nursery.start_soon(answer)
        reply = await client.request(queue, b"ping", timeout=20)
    with otel.process(reply):
        assert reply.data == b"pong"

    chain = [spans[n] for n in (f"request {queue}", f"process {queue}", "respond", "process")]
    assert [span.parent.span_id for span in chain[1:]] == [s.context.span_id for s in chain[:-1]]
    assert spans.all("messaging.system") == [name.rstrip("43")] * 4
    assert chain[0].attributes["moonlink.outcome"] == "confirmed"
    assert chain[1].attributes["messaging.message.id"]
    conversations = {span.attributes["messaging.message.conversation_id"] for span in chain[1:]}
    assert conversations == {reply.headers["correlation-id"]}


async def test_each_way_to_send_claims_only_what_it_knows(spans, client):
    otel.instrument(client)
    await client.submit(Q, b"")
    await client.send(Q, b"")
    await client.send(destination=Q, body=b"", receipt=True)
    assert spans.names == [f"send {Q}"] * 3
    assert spans.all("moonlink.outcome") == ["pending", "written", "confirmed"]


async def test_a_traced_submits_failure_still_reaches_flush(spans, client, autojump_clock):
    otel.instrument(client)
    ticket = await client.submit(Q, b"", timeout=1)
    autojump_clock.jump(2)
    with pytest.raises(Timeout):
        await client.flush()
    assert ticket.done
    assert spans.all("moonlink.outcome") == ["pending"]


@pytest.mark.parametrize("aborts", [False, True])
async def test_a_transaction_inside_the_processing_of_a_message(spans, client, aborts):
    await client.send(Q, b"")
    otel.instrument(client)
    async with client.subscribe(Q) as jobs:
        with suppress(KeyError), otel.process(job := await jobs.receive()):
            async with client.transaction() as tx:
                await tx.send("/queue/b", b"")
                await tx.ack(job)
                if aborts:
                    raise KeyError("no such order")
    send, process = spans["send /queue/b"], spans[f"process {Q}"]
    assert send.parent.span_id == process.context.span_id
    assert send.attributes["moonlink.in_transaction"] is True
    assert send.attributes["moonlink.outcome"] == "written"
    assert process.attributes.get("error.type") == ("KeyError" if aborts else None)


async def test_a_message_at_the_header_limit_goes_without_the_context(spans, client):
    otel.instrument(client)
    await client.send(Q, b"", headers={f"h{n}": "" for n in range(126)})
    async with client.subscribe(Q) as subscription:
        headers = (await subscription.receive()).headers
    assert "h125" in headers
    assert "traceparent" not in headers
    assert spans.all("moonlink.context_dropped") == [True]


async def test_a_publisher_and_a_forward_are_traced_with_their_options(spans, client):
    otel.instrument(client)
    async with client.subscribe(Q) as inbox, client.publisher() as publisher:
        await publisher.send(Q, "text", text=True, content_type="a/b")
        await client.forward(await inbox.receive(), Q)
        copy = await inbox.receive()
    assert (copy.text, copy.headers["content-type"]) == ("text", "a/b")
    assert len(copy.headers.get_all("traceparent")) == 1
    assert spans.all("moonlink.outcome") == ["pending", "confirmed"]
