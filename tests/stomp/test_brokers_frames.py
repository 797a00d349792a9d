"""What each broker does with frames that the client is careful not to send. So must its peer."""

import pytest

from tests.stomp.helpers import fill, leftovers, on, on_dialects, open_line


def to(queue, **more):
    return {"destination": queue, "destination-type": "ANYCAST", **more}


def reading(queue, mode="client-individual", id="s"):
    return {"destination": queue, "subscription-type": "ANYCAST", "ack": mode, "id": id}


def naming(message, **more):
    return {"id": message.headers["ack"], **more}


def summary(frame):
    return frame and (frame.command, frame.headers.get("receipt-id"))


async def assert_open(line):
    await line.do("BEGIN", {"transaction": "still open"})


@on_dialects
@pytest.mark.parametrize(
    ("command", "headers", "words"),
    [
        ("ACK", {"id": "1,1"}, ("Unexpected ACK", "Invalid header", "AMQ339025")),
        ("UNSUBSCRIBE", {"id": "x"}, ("No subscription", "No subscription found", "Cannot unsub")),
        ("ABORT", {"transaction": "x"}, ("Invalid transaction", "Bad transaction", "No trans")),
    ],
)
async def test_a_mistake_leaves_the_link_open(broker, command, headers, words):
    async with open_line(broker) as line:
        error = await line.ask(command, headers)
        await assert_open(line)
    assert summary(error) == ("ERROR", None if broker.name == "rabbitmq" else "r")
    index = ("activemq", "rabbitmq", "artemis").index(broker.name)
    assert error.headers["message"].startswith(words[index])


@on_dialects
async def test_a_transactions_name_is_free_once_it_has_ended(broker):
    async with open_line(broker) as line:
        await line.do("BEGIN", {"transaction": "t"})
        again = await line.ask("BEGIN", {"transaction": "t"})
        await line.do("COMMIT", {"transaction": "t"})
        await line.do("BEGIN", {"transaction": "t"})
    assert again.command == ("RECEIPT" if broker.name == "rabbitmq" else "ERROR")


@on_dialects
async def test_a_second_ack_is_an_error_and_on_rabbitmq_the_end(broker, queue):
    await fill(broker, queue, 1)
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(queue))
        await line.do("ACK", ack := naming(await line.message()))
        answer = await line.ask("ACK", ack)
        if broker.name == "rabbitmq":
            answers = [answer, await line.answer(), await line.answer()]
            assert list(map(summary, answers)) == [("RECEIPT", "r"), ("ERROR", None), None]
        else:
            assert summary(answer) == ("ERROR", "r")
            await assert_open(line)


@on_dialects
async def test_an_ack_after_unsubscribe_consumes_nothing(broker, queue):
    await fill(broker, queue, 1)
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(queue))
        message = await line.message()
        await line.do("UNSUBSCRIBE", {"id": "s"})
        answer = await line.ask("ACK", naming(message))
    assert answer.command == ("RECEIPT" if broker.name == "activemq" else "ERROR")
    assert await leftovers(broker, queue, 1) == [b"0"]


@on_dialects
async def test_a_cumulative_ack_crosses_subscriptions_on_rabbitmq(broker, queue):
    other = f"{queue}-other"
    await fill(broker, other, 1)
    await fill(broker, queue, 2)
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(other, id="other"))
        await line.message()
        await line.do("SUBSCRIBE", reading(queue, "client"))
        await line.message()
        await line.do("ACK", naming(await line.message()))
        await line.do("DISCONNECT", {})
    kept = [] if broker.name == "rabbitmq" else [b"0"]
    assert await leftovers(broker, other, len(kept)) == kept
    assert await leftovers(broker, queue) == []


@on_dialects
async def test_what_a_nack_covers_in_client_mode(broker, queue):
    await fill(broker, queue, 3)
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(queue, "client"))
        _, second, _ = [await line.message() for _ in range(3)]
        await line.do("NACK", naming(second))
        await line.do("DISCONNECT", {})
    kept = {"activemq": [b"0", b"2"], "rabbitmq": [b"0", b"1", b"2"], "artemis": [b"2"]}
    assert sorted(await leftovers(broker, queue, len(kept[broker.name]))) == kept[broker.name]


@on_dialects
@pytest.mark.parametrize("ending", ["COMMIT", "ABORT"])
async def test_an_ack_ignores_its_transaction_on_artemis(broker, queue, ending):
    await fill(broker, queue, 1)
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(queue))
        await line.do("BEGIN", {"transaction": "t"})
        await line.do("ACK", naming(await line.message(), transaction="t"))
        await line.do("UNSUBSCRIBE", {"id": "s"})
        await line.do(ending, {"transaction": "t"})
        await line.do("DISCONNECT", {})
    kept = [b"0"] if ending == "ABORT" and broker.name != "artemis" else []
    assert await leftovers(broker, queue, len(kept)) == kept


@on_dialects
async def test_when_a_transactions_sends_are_answered(broker, queue):
    async with open_line(broker) as line:
        for ending in "ABORT", "COMMIT":
            await line.send(
                ("BEGIN", {"transaction": "t"}),
                ("SEND", to(queue, transaction="t", receipt=f"{ending}'s"), ending.encode()),
                (ending, {"transaction": "t", "receipt": ending}),
            )
        expected = ["ABORT's", "ABORT", "COMMIT's", "COMMIT"]
        if broker.name == "rabbitmq":
            expected = ["ABORT", "COMMIT", "COMMIT's"]
        assert [(await line.answer()).headers["receipt-id"] for _ in expected] == expected
    assert await leftovers(broker, queue, 1) == [b"COMMIT"]


@on("artemis")
async def test_a_send_before_its_begin_joins_the_transaction(broker, queue):
    async with open_line(broker) as line:
        await line.do("SEND", to(queue, transaction="t"), b"early")
        assert await leftovers(broker, queue) == []
        await line.do("BEGIN", {"transaction": "t"})
        await line.do("COMMIT", {"transaction": "t"})
    assert await leftovers(broker, queue, 1) == [b"early"]


@on("rabbitmq")
async def test_a_receipt_that_waits_for_the_disk_is_overtaken(broker, queue):
    async with open_line(broker) as line:
        await line.do("SEND", to(queue))
        await line.send(
            ("SEND", to(queue, persistent="true", receipt="first")),
            ("BEGIN", {"transaction": "t", "receipt": "second"}),
        )
        order = [(await line.answer()).headers["receipt-id"] for _ in range(2)]
    assert order == ["second", "first"]


@on("rabbitmq")
@pytest.mark.parametrize(
    ("command", "headers", "label", "rest"),
    [
        ("SEND", {"message-id": "1"}, "Invalid header", "open"),
        ("SEND", {"priority": "x"}, "Processing error", "open"),
        ("SEND", {"destination": "/temp-queue/a"}, "Invalid destination", "open"),
        ("SEND", {"destination": "/queue/a/b"}, "Invalid destination", "open"),
        ("SEND", {"expiration": "x"}, "precondition_failed", [None]),
        ("SEND", {"x-dead-letter-routing-key": "a"}, "precondition_failed", [None]),
        ("SUBSCRIBE", {"id": "s"}, "Duplicated subscription identifier", [("RECEIPT", "r"), None]),
        ("SUBSCRIBE", {"destination": "/amq/queue/no"}, "not_found", [("RECEIPT", "r"), None]),
    ],
)
async def test_which_errors_close_a_link_to_rabbitmq(broker, queue, command, headers, label, rest):
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(f"{queue}-other"))
        error = await line.ask(command, {"destination": queue, "id": "new", **headers})
        assert (summary(error), error.headers["message"]) == (("ERROR", None), label)
        if rest == "open":
            await assert_open(line)
        else:
            assert [summary(await line.answer()) for _ in rest] == rest


@on("rabbitmq")
async def test_a_reply_queue_is_its_connections_alone(broker, queue):
    async with open_line(broker) as owner, open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(queue))
        await owner.do("SEND", to(queue) | {"reply-to": "/temp-queue/a"})
        reply_to = (await line.message()).headers["reply-to"]
        await line.do("SEND", to(reply_to))
        reply = await owner.message()
        error = await line.ask("SUBSCRIBE", reading(reply_to, id="other"))
    assert (reply.headers["subscription"], "ack" in reply.headers) == ("/temp-queue/a", False)
    assert error.headers["message"] == "resource_locked"


@on("rabbitmq")
async def test_a_prefetch_carries_over_to_later_subscriptions(broker, queue):
    await fill(broker, queue, 3)
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(f"{queue}-other", id="other") | {"prefetch-count": "2"})
        await line.do("SUBSCRIBE", reading(queue))
        await line.message(), await line.message()
        assert await leftovers(broker, queue, 1) == [b"2"]


@on("activemq")
async def test_a_priority_that_is_no_number_ends_the_link_without_a_word(broker, queue):
    async with open_line(broker) as line:
        assert await line.ask("SEND", to(queue, priority="x")) is None


@on("activemq")
async def test_only_an_idle_durable_subscription_can_be_deleted(broker, queue):
    durable = {"id": "s", "activemq.subscriptionName": "name"}
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(queue.replace("queue", "topic")) | durable)
        busy = await line.ask("UNSUBSCRIBE", durable)
        await line.do("UNSUBSCRIBE", {"id": "s"})
        await line.do("UNSUBSCRIBE", durable)
        gone = await line.ask("UNSUBSCRIBE", durable)
    assert busy.headers["message"] == "Durable consumer is in use"
    assert gone.headers["message"].startswith("No durable subscription exists")


@on("artemis")
@pytest.mark.parametrize(
    "headers", [{"id": "s"}, {"subscription-type": "anycast"}, {"consumer-window-size": "x"}]
)
async def test_a_refused_subscribe_names_no_receipt_on_artemis(broker, queue, headers):
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", reading(queue))
        error = await line.ask("SUBSCRIBE", reading(queue, id="new") | headers)
        await assert_open(line)
    assert summary(error) == ("ERROR", None)


@on_dialects
async def test_a_prefetch_stalls_auto_mode_on_artemis_and_is_nothing_elsewhere(broker, queue):
    await fill(broker, queue, 3)
    async with open_line(broker) as line:
        prefetch = {"activemq.prefetchSize": "2", "prefetch-count": "2"}
        await line.do("SUBSCRIBE", reading(queue, "auto") | prefetch)
        assert (await line.message()).body == b"0"
        if broker.name == "artemis":
            assert await leftovers(broker, queue, 2) == [b"1", b"2"]
        else:
            assert [(await line.message()).body for _ in range(2)] == [b"1", b"2"]


@on_dialects
async def test_stomp_1_1_settles_by_message_id(broker, queue):
    await fill(broker, queue, 2)
    async with open_line(broker, "1.1") as line:
        await line.do("SUBSCRIBE", reading(queue))
        name = (await line.message()).headers["message-id"]
        await line.do("ACK", {"subscription": "s", "message-id": name})
        await line.do("DISCONNECT", {})
    assert await leftovers(broker, queue, 1) == [b"1"]
