"""Answers to discovery that other clients wrote."""

import json

import pytest
import trio

from moonlink import nats

IDENTITY = {"name": "java", "id": "1", "version": "1.0.0"}
STATS = IDENTITY | {"started": "2024-01-02T03:04:05.123456789Z"}
ENDPOINT = {"name": "add", "subject": "add"}


async def ask(peer, verb, answer):
    async def respond():
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        await (await asked.receive()).respond(data)

    async with (
        nats.connect(dial=peer.dial) as nc,
        nc.subscribe("$SRV.>") as asked,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(respond)
        try:
            return await getattr(nats.ServiceDirectory(nc), verb)("java", "1")
        except nats.ServiceError as error:
            return error


async def test_counters_that_are_left_out_are_zero(nats_peer):
    [stats] = await ask(nats_peer, "stats", STATS | {"endpoints": [ENDPOINT]})
    [endpoint] = stats.endpoints
    assert (endpoint.num_requests, endpoint.num_errors) == (0, 0)
    assert (endpoint.processing_time, endpoint.average_processing_time) == (0, 0)


@pytest.mark.parametrize("verb", ["ping", "info", "stats"])
@pytest.mark.parametrize(
    "answer",
    [b"", b"\xff", b"[" * 100_000, b"1" * 5000, 7, None, "name", [], {"error": "boom"}],
    ids=lambda answer: repr(answer)[:12],
)
async def test_an_answer_that_is_no_report(verb, answer, nats_peer):
    assert isinstance(await ask(nats_peer, verb, answer), nats.ServiceError)


@pytest.mark.parametrize(
    "wrong",
    [
        {"endpoints": 7},
        {"endpoints": [7]},
        {"metadata": 7},
        {"started": 7},
        {"endpoints": [ENDPOINT | {"num_requests": float("inf")}]},
        {"endpoints": [ENDPOINT | {"processing_time": 10**400}]},
        {"endpoints": [ENDPOINT | {"processing_time": "long"}]},
    ],
)
async def test_a_report_with_a_field_of_the_wrong_shape(wrong, nats_peer):
    assert isinstance(await ask(nats_peer, "stats", STATS | wrong), nats.ServiceError)
