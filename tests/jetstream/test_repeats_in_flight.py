"""A cluster refuses a repeat while the first copy is being replicated, which may yet be stored."""

import pytest

from moonlink import nats, testing

IN_PROCESS = (
    b'{"error":{"code":409,"err_code":10158,"description":"duplicate message id is in process"},'
    b'"stream":"S","seq":0}'
)


@pytest.fixture
async def js(nursery):
    async def refuse(messages):
        async for message in messages:
            await message.respond(IN_PROCESS)

    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial) as nc,
        nc.subscribe("orders") as messages,
    ):
        nursery.start_soon(refuse, messages)
        yield nats.JetStream(nc)


async def test_a_publish_is_in_doubt(js):
    with pytest.raises(nats.JetStreamError, match="is in process") as caught:
        await js.publish("orders", msg_id="1")
    assert caught.value.outcome_unknown


async def test_a_publisher_counts_it_as_in_doubt(js):
    with pytest.raises(nats.PublishFailed) as caught:
        async with js.publisher() as publisher:
            await publisher.publish("orders", msg_id="1")
    assert (caught.value.rejected, caught.value.in_doubt) == (0, 1)
