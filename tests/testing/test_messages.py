"""Messages with no connection: what they record, and that they refuse what real ones do."""

from datetime import UTC, datetime

import pytest
import trio

import moonlink
from moonlink import nats, otel, stomp, testing
from moonlink.testing import Answer

BUILDERS = {
    testing.nats_message: nats.Msg,
    testing.service_request: nats.ServiceRequest,
    testing.jetstream_message: nats.JetStreamMsg,
    testing.stomp_message: stomp.Message,
}
each_builder = pytest.mark.parametrize("build", BUILDERS)
each_that_responds = pytest.mark.parametrize(
    "build", [testing.nats_message, testing.service_request, testing.stomp_message]
)


@each_builder
def test_a_message_is_built_without_trio_and_keeps_its_own_copy(build):
    data = bytearray(b"a\0b")
    message, answers = build("jobs", data, headers=[("Tag", "é"), ("Tag", "x:y")])
    data.clear()
    assert isinstance(message, BUILDERS[build])
    assert (message.data, message.headers.get_all("Tag"), answers) == (b"a\0b", ["é", "x:y"], [])
    assert "'jobs'" in repr(message)


@each_builder
def test_what_could_never_arrive_is_refused(build):
    with pytest.raises(ValueError, match="empty"):
        build("")
    with pytest.raises(TypeError, match="bytes-like"):
        build("jobs", "text")
    with pytest.raises(ValueError, match="header 'a'"):
        build("jobs", headers={"a": "\0"})


@pytest.mark.parametrize(
    ("build", "option", "value"),
    [
        (testing.nats_message, "reply", "a b"),
        (testing.service_request, "utf8_headers", "yes"),
        (testing.jetstream_message, "stream", "a.b"),
        (testing.jetstream_message, "consumer", "a b"),
        (testing.jetstream_message, "stream_seq", 0),
        (testing.jetstream_message, "num_delivered", 0),
        (testing.jetstream_message, "num_pending", -1),
        (testing.stomp_message, "ack", "manual"),
        (testing.stomp_message, "dialect", "kafka"),
    ],
)
def test_a_bad_option_is_named(build, option, value):
    with pytest.raises(ValueError, match=option):
        build("jobs", **{option: value})


@each_that_responds
async def test_replies_are_recorded_in_order_and_confirmed(build):
    message, answers = build("jobs")
    ticket = await message.respond(b"1", headers={"a": "b"})
    await message.respond(b"2")
    assert answers == [Answer("respond", b"1", headers={"a": "b"}), Answer("respond", b"2")]
    assert await ticket.wait() is moonlink.Outcome.CONFIRMED


@each_that_responds
async def test_a_reply_that_fails_is_not_recorded(build):
    message, answers = build("jobs")
    with pytest.raises(TypeError, match="bytes-like"):
        await message.respond({"a": 1})
    with pytest.raises(ValueError, match="header 'a'"):
        await message.respond(b"", headers={"a": "\0"})
    with pytest.raises(moonlink.MessageTooLarge):
        await message.respond(bytes(2**20 + 1))
    with trio.CancelScope() as scope:
        scope.cancel()
        await message.respond(b"")
    assert scope.cancelled_caught
    assert answers == []


@each_that_responds
async def test_a_message_may_want_no_reply(build):
    message, _ = build("jobs", **{"reply_to" if build is testing.stomp_message else "reply": None})
    with pytest.raises(ValueError, match="has no reply"):
        await message.respond(b"")


@each_builder
async def test_a_handler_may_trace_its_message(build):
    message, _ = build("jobs")
    with otel.process(message):
        pass


async def test_an_error_reply_has_its_code_and_reason():
    request, answers = testing.service_request("prices.get")
    await request.respond_error(404, "no café", b"x", headers={"a": "b"})
    assert answers == [
        Answer("respond_error", b"x", headers={"a": "b"}, code=404, reason=r"no caf\xe9")
    ]


async def test_headers_are_ascii_unless_the_option_allows_more():
    with pytest.raises(ValueError, match="utf8_headers=True"):
        await testing.service_request("a")[0].respond(headers={"a": "é"})
    request, answers = testing.service_request("a", utf8_headers=True)
    await request.respond(headers={"a": "é"})
    assert answers[0].headers == {"a": "é"}


async def test_every_acknowledgement_of_jetstream_is_recorded():
    message, answers = testing.jetstream_message("jobs")
    await message.in_progress()
    await message.nak()
    await message.nak(delay=0.1)
    await message.term()
    await message.term("not a café")
    await message.ack()
    await message.ack(confirm=True)
    with pytest.raises(ValueError, match="delay"):
        await message.nak(delay=-1)
    with pytest.raises(ValueError, match="timeout"):
        await message.ack(confirm=True, timeout=-1)
    assert answers == [
        Answer("in_progress"),
        Answer("nak"),
        Answer("nak", delay=0.1),
        Answer("term"),
        Answer("term", reason="not a café"),
        Answer("ack"),
        Answer("ack"),
    ]


def test_a_jetstream_message_has_the_metadata_given():
    given = {"stream": "S", "consumer": "c", "stream_seq": 7, "num_delivered": 3, "num_pending": 2}
    metadata = testing.jetstream_message("jobs", **given)[0].metadata
    assert {name: getattr(metadata, name) for name in given} == given
    assert abs(datetime.now(UTC) - metadata.timestamp).total_seconds() < 60


@pytest.mark.parametrize("mode", ["client", "client-individual"])
@pytest.mark.parametrize("receipt", [False, True])
async def test_a_stomp_message_is_settled_once(mode, receipt):
    message, answers = testing.stomp_message("/queue/jobs", ack=mode)
    await message.ack(receipt=receipt)
    await message.ack(receipt=receipt)
    with pytest.raises(ValueError, match="already been settled"):
        await message.nack()
    assert answers == [Answer("ack")]


async def test_a_stomp_message_in_auto_mode_is_not_settled():
    with pytest.raises(ValueError, match="took this message for acknowledged"):
        await testing.stomp_message("/queue/jobs", ack="auto")[0].ack()


@pytest.mark.parametrize("requeue", [None, False, True])
async def test_a_nack_is_recorded_with_its_wish(requeue):
    message, answers = testing.stomp_message("/queue/jobs", dialect="rabbitmq")
    await message.nack(requeue=requeue)
    assert answers == [Answer("nack", requeue=requeue)]


@pytest.mark.parametrize("dialect", [None, "activemq", "artemis"])
async def test_only_a_broker_that_can_requeue_is_asked_to(dialect):
    with pytest.raises(ValueError, match="does not put a message back"):
        await testing.stomp_message("/queue/jobs", dialect=dialect)[0].nack(requeue=True)


async def test_a_stomp_message_takes_the_brokers_headers_and_its_reply_is_correlated():
    headers = {"message-id": "m7", "correlation-id": "c7"}
    message, answers = testing.stomp_message("/queue/jobs", headers=headers)
    assert message.headers.get_all("message-id") == ["m7"]
    ticket = await message.respond(b"", receipt=False)
    assert ticket.outcome is moonlink.Outcome.WRITTEN
    assert answers == [Answer("respond", headers={"correlation-id": "c7"})]


def test_an_answer_shows_only_what_it_has():
    assert repr(Answer("ack")) == "Answer('ack')"
    assert repr(Answer("nack", requeue=False)) == "Answer('nack', requeue=False)"
