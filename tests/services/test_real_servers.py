"""Services on real servers, with nats-py on the other side."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import trio
from nats import micro
from nats.micro import service as their

from moonlink import PermissionDenied, nats
from tests.services.nats_py import nats_py
from tests.support import eventually, real_nats_server

pytestmark = pytest.mark.parametrize("series", ["2.10", "2.15"])


def calculator():
    service = nats.Service("calc", version="1.0.0", on_error=lambda request, error: None)

    @service.group("calc").endpoint("half")
    async def half(request):
        if int(request.data) % 2:
            await request.respond_error(400, "odd")
        else:
            await request.respond(b"%d" % (int(request.data) // 2))

    return service


async def test_nats_py_calls_and_discovers_a_moonlink_service(series):
    service = calculator()
    async with (
        real_nats_server(series=series) as server,
        nats.connect(server.url) as nc,
        nats_py(server.url) as other,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(service.serve, nc)
        good, refused, failed = [
            await other(other.nc.request("calc.half", body)) for body in (b"8", b"7", b"x")
        ]
        ping, info, stats = [
            json.loads((await other(other.nc.request(f"$SRV.{verb}.calc"))).data)
            for verb in ("PING", "INFO", "STATS")
        ]
        await service.stop()
    assert (good.data, good.headers) == (b"4", None)
    assert refused.headers == {"Nats-Service-Error-Code": "400", "Nats-Service-Error": "odd"}
    assert failed.headers["Nats-Service-Error-Code"] == "500"
    assert [each["type"] for each in (ping, info, stats)] == [
        "io.nats.micro.v1.ping_response",
        "io.nats.micro.v1.info_response",
        "io.nats.micro.v1.stats_response",
    ]
    assert their.ServicePing.from_dict(ping).id == service.id
    [endpoint] = their.ServiceInfo.from_dict(info).endpoints
    assert (endpoint.name, endpoint.subject, endpoint.queue_group) == ("half", "calc.half", "q")
    [counts] = their.ServiceStats.from_dict(stats).endpoints
    assert (counts.num_requests, counts.num_errors) == (3, 2)
    assert isinstance(counts.processing_time, int)


async def test_moonlink_calls_and_discovers_a_nats_py_service(series):
    async def handler(request):
        if request.data:
            await request.respond(request.data.upper())
        else:
            await request.respond_error("422", "nothing to shout", b"sorry")

    async with (
        real_nats_server(series=series) as server,
        nats.connect(server.url) as nc,
        nats_py(server.url) as other,
    ):
        service = await other(micro.add_service(other.nc, name="shout", version="0.1.0"))
        await other(service.add_endpoint(name="shout", handler=handler))
        await other(other.nc.flush())
        reply = await nc.request("shout", b"hi")
        reply.raise_for_error()
        assert reply.data == b"HI"
        with pytest.raises(nats.ServiceError) as caught:
            (await nc.request("shout")).raise_for_error()
        error = caught.value
        assert (error.code, error.description, error.data) == (422, "nothing to shout", b"sorry")

        directory = nats.ServiceDirectory(nc)
        [ping] = await directory.ping("shout", service.id)
        [info] = await directory.info("shout", service.id)
        [stats] = await directory.stats("shout", service.id)
    assert ping == nats.ServiceIdentity(name="shout", id=service.id, version="0.1.0")
    assert info.description == ""
    assert info.endpoints == [nats.EndpointInfo(name="shout", subject="shout", queue_group="q")]
    assert stats.endpoints[0].num_requests == 2
    assert abs(datetime.now(UTC) - stats.started) < timedelta(minutes=5)


async def test_no_request_is_lost_while_an_instance_stops(series):
    leaving, staying = calculator(), calculator()
    async with (
        real_nats_server(series=series) as server,
        nats.connect(server.url) as nc,
        nats.connect(server.url) as caller,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(staying.serve, nc)
        await caller.request("calc.half", b"0")
        subscriptions = await server.subscription_count()
        await nursery.start(leaving.serve, nc)
        tickets = []
        for number in range(600):
            tickets.append(await caller.submit_request("calc.half", b"%d" % (2 * number)))
            if number == 300:
                await caller.flush()
                nursery.start_soon(leaving.stop)
        for ticket in tickets:
            await ticket.confirmed()
        assert [int(ticket.reply.data) for ticket in tickets] == list(range(600))
        assert leaving.stats().endpoints[0].num_requests > 0

        async def unsubscribed():
            return await server.subscription_count() == subscriptions

        await eventually(unsubscribed)
        await staying.stop()


async def test_a_refused_subscription_is_raised_by_start(series):
    config = """authorization {
        users: [{user: u, password: p, permissions: {subscribe: {deny: "calc.half"}}}]
    }"""
    async with (
        real_nats_server(series=series, config=config) as server,
        nats.connect(server.url, user="u", password="p") as nc,
        trio.open_nursery() as nursery,
    ):
        with pytest.raises(PermissionDenied, match=r"calc\.half"):
            await nursery.start(calculator().serve, nc)
        assert nc.statistics().subscriptions == 0
