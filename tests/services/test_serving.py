"""Services against the in-process peer, where time and order are under the test's control."""

import contextvars
import logging
from contextlib import asynccontextmanager
from functools import partial, wraps

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    Disconnected,
    MailboxLimits,
    NoResponders,
    Reconnect,
    Reject,
    SendBudget,
    SlowConsumer,
    State,
    nats,
    testing,
)
from moonlink.nats import Service, ServiceDirectory, ServiceError


@asynccontextmanager
async def clients(**options):
    """The peer, a client to serve on, and one to call from."""
    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial) as caller,
        nats.connect(dial=peer.dial, **options) as nc,
    ):
        yield peer, nc, caller


@asynccontextmanager
async def serving(*services):
    async with clients() as (_, nc, caller), trio.open_nursery() as nursery:
        for service in services:
            await nursery.start(service.serve, nc)
        yield caller
        for service in services:
            await service.stop()


async def codes(tickets):
    for ticket in tickets:
        await ticket.confirmed()
    return [ticket.reply.headers.get("Nats-Service-Error-Code") for ticket in tickets]


def calc(**options):
    return Service("calc", version="1.0.0", **options)


async def echo(request):
    await request.respond(request.data)


async def slow_echo(request):
    await trio.sleep(1)
    await request.respond(request.data)


async def submit(caller, subject, count):
    tickets = [await caller.submit_request(subject, b"%d" % n, timeout=60) for n in range(count)]
    await wait_all_tasks_blocked()
    return tickets


async def answers(tickets):
    for ticket in tickets:
        await ticket.confirmed()
    return [int(ticket.reply.data) for ticket in tickets]


async def test_a_handler_gets_the_request_and_answers(autojump_clock):
    service = calc()

    @service.endpoint("calc.*")
    async def describe(request):
        assert repr(request) == "<ServiceRequest 'calc.add', 3 bytes>"
        body = b"%b %b" % (request.subject.encode(), request.data)
        await request.respond(body, headers={"Seen": request.headers["Trace"]})

    async with serving(service) as caller:
        reply = await caller.request("calc.add", b"1 2", headers={"Trace": "7"})
    reply.raise_for_error()
    assert (reply.data, reply.headers) == (b"calc.add 1 2", {"Seen": "7"})


async def test_concurrency_is_bounded_for_each_endpoint(autojump_clock):
    service, running, peak = calc(), 0, 0
    service.endpoint("quick")(echo)

    @service.endpoint("slow", max_concurrency=3)
    async def slow(request):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        await slow_echo(request)
        running -= 1

    async with serving(service) as caller:
        began = trio.current_time()
        tickets = await submit(caller, "slow", 12)
        await caller.request("quick")
        assert trio.current_time() == began
        assert await answers(tickets) == list(range(12))
        assert (peak, trio.current_time() - began) == (3, pytest.approx(4))


@pytest.mark.parametrize(("queue", "handled"), [("q", 40), (None, 80)])
async def test_instances_share_requests_unless_there_is_no_queue_group(
    queue, handled, autojump_clock
):
    services = [calc(queue=queue), calc(queue=queue)]
    for service in services:
        service.endpoint("echo")(echo)
    async with serving(*services) as caller:
        await answers(await submit(caller, "echo", 40))
    counts = [service.stats().endpoints[0].num_requests for service in services]
    assert sum(counts) == handled
    assert min(counts) > 0


async def test_groups_nest_and_pass_their_queue_group_down(autojump_clock):
    service = calc()
    outer = service.group("v1", queue="outer")
    service.endpoint("top")(echo)
    outer.endpoint("a.*")(echo)
    outer.group("deep").endpoint("b", name="bee")(echo)
    outer.group("", queue=None).endpoint("c")(echo)
    outer.endpoint("d", queue="own")(echo)
    assert [(e.name, e.subject, e.queue_group) for e in service.info().endpoints] == [
        ("top", "top", "q"),
        ("a__", "v1.a.*", "outer"),
        ("bee", "v1.deep.b", "outer"),
        ("c", "v1.c", ""),
        ("d", "v1.d", "own"),
    ]
    async with serving(service) as caller:
        assert (await caller.request("v1.deep.b", b"x")).data == b"x"


async def test_handlers_run_under_serve_and_are_cancelled_with_it(autojump_clock):
    service, cancelled = calc(), []

    @service.endpoint("stuck")
    async def stuck(request):
        try:
            await trio.sleep_forever()
        finally:
            cancelled.append(trio.lowlevel.current_task().parent_nursery.parent_task)

    async with clients() as (_, nc, caller):
        async with trio.open_nursery() as nursery:
            await nursery.start(service.serve, nc)
            await submit(caller, "stuck", 2)
            [server] = nursery.child_tasks
            nursery.cancel_scope.cancel()
        assert cancelled == [server, server]
        assert nc.statistics().subscriptions == 0


async def test_one_request_does_not_see_the_context_of_another(autojump_clock):
    service, user = calc(), contextvars.ContextVar("user", default=b"nobody")

    @service.endpoint("whoami", max_concurrency=1)
    async def whoami(request):
        await request.respond(user.get())
        user.set(request.data)

    async with serving(service) as caller:
        await caller.request("whoami", b"first")
        assert (await caller.request("whoami")).data == b"nobody"


async def test_an_error_reply_is_raised_for_the_caller_and_counted(autojump_clock):
    service = calc()

    @service.endpoint("div")
    async def refuse(request):
        await request.respond_error(400, "no Zoë\r\nX: y", b"details", headers={"Hint": "h"})

    async with serving(service) as caller:
        reply = await caller.request("div")
    with pytest.raises(ServiceError, match="400") as caught:
        reply.raise_for_error()
    error = caught.value
    assert (error.code, error.description, error.data) == (400, r"no Zo\xeb\r\nX: y", b"details")
    assert "X" not in reply.headers
    assert reply.headers["Hint"] == "h"
    [stats] = service.stats().endpoints
    assert (stats.num_requests, stats.num_errors, stats.last_error) == (1, 1, "400:no Zoë\r\nX: y")


@pytest.mark.parametrize(
    "headers", [{"Nats-Service-Error": "broken"}, {"Nats-Service-Error-Code": "E42"}]
)
async def test_an_error_reply_without_a_number_is_still_an_error(headers, autojump_clock):
    service = calc()
    service.endpoint("odd")(partial(nats.ServiceRequest.respond, headers=headers))
    async with serving(service) as caller:
        reply = await caller.request("odd")
    with pytest.raises(ServiceError) as caught:
        reply.raise_for_error()
    assert caught.value.code is None


async def leak(request):
    raise KeyError("the password is swordfish")


async def test_an_exception_answers_500_without_its_text_and_is_logged(caplog, autojump_clock):
    service = calc()
    service.endpoint("leak", max_concurrency=1)(leak)
    async with serving(service) as caller:
        await caller.request("leak")
        reply = await caller.request("leak")
        published = await caller.request("$SRV.STATS")
    with pytest.raises(ServiceError) as caught:
        reply.raise_for_error()
    assert caught.value.code == 500
    assert "swordfish" not in f"{reply.headers} {reply.data} {published.data}"
    [stats] = service.stats().endpoints
    assert (stats.num_requests, stats.num_errors, stats.last_error) == (2, 2, "500:internal error")
    assert [(r.name, r.levelno) for r in caplog.records] == [("moonlink", logging.ERROR)] * 2
    assert "Traceback" in caplog.text
    assert "swordfish" in caplog.text


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_the_hook_replaces_the_log(asynchronous, caplog, autojump_clock):
    heard = []

    def plain(request, error):
        heard.append((request.subject, type(error)))

    async def awaited(request, error):
        await trio.sleep(1)
        plain(request, error)

    service = calc(on_error=awaited if asynchronous else plain)
    service.endpoint("leak")(leak)
    async with serving(service) as caller:
        await caller.request("leak")
        await caller.publish("leak")  # nobody to tell but the hook
        await wait_all_tasks_blocked()
    assert heard == [("leak", KeyError)] * 2
    assert not caplog.records


async def test_a_handler_that_fails_after_answering_does_not_answer_twice(autojump_clock):
    service = calc(on_error=lambda request, error: None)

    @service.endpoint("late")
    async def late(request):
        await request.respond(b"fine")
        raise KeyError

    async with serving(service) as caller, caller.request_many("late") as replies:
        assert [reply.data async for reply in replies] == [b"fine"]
    assert service.stats().endpoints[0].num_errors == 1


async def test_a_hook_that_raises_ends_serve_with_that_error(autojump_clock):
    def reraise(request, error):
        raise error

    service = calc(on_error=reraise)
    service.endpoint("leak")(leak)
    async with clients() as (_, nc, caller), trio.open_nursery() as nursery:
        nursery.start_soon(serve_until, KeyError, service, nc)
        await wait_all_tasks_blocked()
        assert (await caller.request("leak")).headers["Nats-Service-Error-Code"] == "500"


async def serve_until(error, service, nc):
    with trio.fail_after(600), pytest.raises(error):
        await service.serve(nc)


async def test_stop_lets_running_and_waiting_requests_finish(autojump_clock):
    service = calc()
    service.endpoint("slow", max_concurrency=2)(slow_echo)
    async with clients() as (_, nc, caller), trio.open_nursery() as nursery:
        await nursery.start(service.serve, nc)
        tickets = await submit(caller, "slow", 6)
        with trio.move_on_after(0.5):  # giving up on the wait does not undo the stop
            await service.stop()
        for subject in ("slow", "$SRV.PING"):
            with pytest.raises(NoResponders):
                await caller.request(subject)
        await service.stop()
        assert service.stats().endpoints[0].num_requests == 6
        assert await answers(tickets) == list(range(6))
        assert nc.statistics().subscriptions == 0


async def test_a_handler_may_stop_its_own_service(autojump_clock):
    service = calc()

    @service.endpoint("quit")
    async def leave(request):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(service.stop)
        await request.respond(b"bye")

    async with clients() as (_, nc, caller), trio.open_nursery() as nursery:
        await nursery.start(service.serve, nc)
        assert (await caller.request("quit")).data == b"bye"


async def test_stop_during_start_up_ends_serve(autojump_clock):
    service = calc()
    service.endpoint("echo")(echo)
    async with clients() as (_, nc, _):
        for turns in range(1, 30):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(service.serve, nc)
                for _ in range(turns + 1):
                    await trio.lowlevel.checkpoint()
                with trio.fail_after(1):
                    await service.stop()
            assert nc.statistics().subscriptions == 0


async def test_draining_the_client_waits_for_the_handlers(autojump_clock):
    service = calc()
    service.endpoint("slow")(slow_echo)
    async with clients() as (_, nc, caller), trio.open_nursery() as nursery:
        await nursery.start(service.serve, nc)
        await caller.request(f"$SRV.PING.calc.{service.id}")
        tickets = await submit(caller, "slow", 3)
        await nc.drain()
        assert await answers(tickets) == [0, 1, 2]


async def test_serving_carries_on_across_a_reconnect(autojump_clock):
    service = calc()
    service.endpoint("echo")(echo)
    async with clients() as (peer, nc, caller), trio.open_nursery() as nursery:
        await nursery.start(service.serve, nc)
        peer.cut()
        await trio.sleep(5)
        assert (nc.state, nc.statistics().reconnects) == (State.CONNECTED, 1)
        assert (await caller.request("echo", b"x")).data == b"x"
        await service.stop()


async def test_a_link_lost_for_good_is_raised_by_serve(autojump_clock):
    async with clients(reconnect=None) as (peer, nc, _):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve_until, Disconnected, calc(), nc)
            await wait_all_tasks_blocked()
            peer.cut()
        await nc.aclose()


async def test_an_overflow_is_raised_after_the_accepted_requests(autojump_clock):
    service = calc()
    limits = MailboxLimits(max_messages=2, on_overflow="close")
    service.endpoint("slow", max_concurrency=1, limits=limits)(slow_echo)
    async with clients() as (_, nc, caller), trio.open_nursery() as nursery:
        nursery.start_soon(serve_until, SlowConsumer, service, nc)
        await wait_all_tasks_blocked()
        tickets = await submit(caller, "slow", 1) + await submit(caller, "slow", 5)
        assert await answers(tickets[:3]) == [0, 0, 1]
        assert await codes(tickets[3:4]) == ["503"]


async def test_a_burst_past_dropping_limits_is_shed_and_counted_and_serving_goes_on(autojump_clock):
    service = calc()
    service.endpoint("slow", max_concurrency=64, limits=MailboxLimits(max_messages=1024))(slow_echo)
    async with clients() as (_, nc, caller), trio.open_nursery() as nursery:
        await nursery.start(service.serve, nc)
        tickets = await submit(caller, "slow", 1200)
        assert await answers(tickets[-1:]) == [1199]
        assert (await caller.request("slow", b"x")).data == b"x"
        await service.stop()
        refused = (await codes(tickets)).count("503")
        assert nc.statistics().messages_dropped == refused > 0
        assert service.stats().endpoints[0].num_errors == refused


async def test_a_default_endpoint_answers_what_it_drops_with_503(autojump_clock):
    service = calc()

    @service.endpoint("slow")
    async def slow(request):
        await trio.sleep(1)
        await request.respond()

    async with serving(service) as caller:
        tickets = [await caller.submit_request("slow", bytes(2**20), timeout=60) for _ in range(90)]
        assert await codes(tickets) == [None] * 16 + ["503"] * 10 + [None] * 64


async def test_a_503_waits_for_room_in_the_send_budget(autojump_clock):
    service = calc()
    service.endpoint("slow", max_concurrency=1, limits=MailboxLimits(max_messages=1))(slow_echo)
    async with (
        clients(budget=SendBudget(max_items=1)) as (_, nc, caller),
        trio.open_nursery() as nursery,
    ):
        await nursery.start(service.serve, nc)
        assert await codes(await submit(caller, "slow", 50)) == [None] + ["503"] * 48 + [None]
        await service.stop()


async def test_an_endpoint_may_have_limits_of_its_own(autojump_clock):
    service = calc()
    limits = MailboxLimits(max_messages=2, on_overflow="drop_oldest")
    service.endpoint("slow", max_concurrency=1, limits=limits)(slow_echo)
    async with serving(service) as caller:
        tickets = await submit(caller, "slow", 9)
        assert await answers(tickets[-2:]) == [7, 8]
        assert (await caller.request("slow", b"x")).data == b"x"


async def test_an_endpoint_can_be_added_while_serving(autojump_clock):
    service = calc()
    async with serving(service) as caller:
        service.endpoint("late")(echo)
        await wait_all_tasks_blocked()
        assert (await caller.request("late", b"x")).data == b"x"


@pytest.mark.parametrize("begun", ["before the outage", "in the outage", "added in the outage"])
async def test_an_idle_service_stops_while_there_is_no_link(begun, autojump_clock):
    service = calc()
    async with clients() as (peer, nc, _), trio.open_nursery() as nursery:
        if begun != "in the outage":
            await nursery.start(service.serve, nc)
        peer.refuse()
        peer.cut()
        await nc.wait_state(State.RECONNECTING)
        if begun == "in the outage":
            nursery.start_soon(service.serve, nc)
        elif begun == "added in the outage":
            service.endpoint("late")(echo)
        await wait_all_tasks_blocked()
        with trio.fail_after(1):
            await service.stop()
        assert nc.statistics().subscriptions == 0


async def test_a_service_is_served_once_at_a_time(autojump_clock):
    service = calc()
    service.endpoint("echo")(echo)
    for _ in range(2):
        async with serving(service) as caller:
            with pytest.raises(RuntimeError, match=r"calc.*already"):
                await service.serve(caller)
            await caller.request("echo")
        assert service.stats().endpoints[0].num_requests == 1
        await service.stop()  # one too many, which must not stop the next round


async def test_discovery_by_nothing_by_name_and_by_id(autojump_clock):
    first, second, other = calc(metadata={"zone": "a"}), calc(), Service("other", version="2.0.0")
    async with serving(first, second, other) as caller:
        directory = ServiceDirectory(caller)
        await caller.publish("$SRV.PING")  # with nowhere to answer
        for ask in (directory.ping, directory.info, directory.stats):
            assert {each.id for each in await ask()} == {first.id, second.id, other.id}
            assert {each.id for each in await ask("calc")} == {first.id, second.id}
            began = trio.current_time()
            [found] = await ask("calc", first.id)
            assert (found.name, found.version, found.metadata) == ("calc", "1.0.0", {"zone": "a"})
            assert await ask("absent") == []
            assert trio.current_time() == began
        with pytest.raises(ValueError, match="name"):
            await directory.ping(id=first.id)


async def test_info_and_stats_arrive_as_the_service_has_them(autojump_clock):
    service = calc(description="sums", discovery_prefix="acme.SRV")
    service.endpoint("slow", metadata={"k": "v"}, stats=lambda: {"cache": [1.5, None]})(slow_echo)
    async with serving(service) as caller:
        await answers(await submit(caller, "slow", 3))
        assert await ServiceDirectory(caller).ping() == []
        directory = ServiceDirectory(caller, prefix="acme.SRV")
        assert await directory.info() == [service.info()]
        [stats] = await directory.stats()
    [endpoint] = stats.endpoints
    assert stats.started == service.stats().started
    assert (endpoint.num_requests, endpoint.num_errors) == (3, 0)
    assert (endpoint.processing_time, endpoint.average_processing_time) == (3, 1)
    assert endpoint.data == {"cache": [1.5, None]}
    service.reset_stats()
    assert service.stats().endpoints[0].num_requests == 0
    assert service.stats().started > stats.started


async def test_one_broken_instance_does_not_hide_the_others(caplog, autojump_clock):
    heard = []
    sound, impostor = calc(), Service("impostor", version="1.0.0", discovery_prefix="elsewhere")
    broken = calc(on_error=lambda request, error: heard.append(type(error)))
    broken.endpoint("x", stats=object)(echo)
    for junk in (b"junk", b"{}", b"[]", b"null", b"[" * 100_000):
        impostor.endpoint("$SRV.STATS", queue=None)(partial(nats.ServiceRequest.respond, data=junk))
    async with serving(sound, broken, impostor) as caller:
        assert [each.id for each in await ServiceDirectory(caller).stats()] == [sound.id]
    assert heard == [TypeError]
    assert caplog.text.count("left out an answer") == 6


async def test_an_instance_that_is_asked_by_id_has_its_failure_raised(caplog, autojump_clock):
    broken = calc(on_error=lambda request, error: None)
    broken.endpoint("$SRV.PING.odd.1", stats=object)(
        partial(nats.ServiceRequest.respond, data=b"junk")
    )
    async with serving(broken) as caller:
        directory = ServiceDirectory(caller)
        with pytest.raises(ServiceError, match="500"):
            await directory.stats("calc", broken.id)
        with pytest.raises(ServiceError, match="cannot be read") as caught:
            await directory.ping("odd", "1")
    assert (caught.value.code, caught.value.data) == (None, b"junk")
    assert not caplog.records


@pytest.mark.parametrize("description", ["", " padded ", "\udcff"])
async def test_any_description_makes_an_error_reply(description, autojump_clock):
    service = calc()
    service.endpoint("no")(
        partial(nats.ServiceRequest.respond_error, code=400, description=description)
    )
    async with serving(service) as caller:
        reply = await caller.request("no")
    assert reply.headers["Nats-Service-Error-Code"] == "400"


@pytest.mark.parametrize("version", ["0.0.0", "1.2.3-rc.1+build.05", "10.0.0-0a.-"])
def test_semantic_versions_are_accepted(version):
    assert Service("calc", version=version).info().version == version


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: Service("a.b", version="1.0.0"), "name"),
        (lambda: Service("", version="1.0.0"), "name"),
        (lambda: Service("a", version="1.0"), "version"),
        (lambda: Service("a", version="01.0.0"), "version"),
        (lambda: Service("a", version="1.0.0-01"), "version"),
        (lambda: Service("a", version="1.0.0\n"), "version"),
        (lambda: calc(metadata={"a": 1}), "metadata"),
        (lambda: calc(description=None), "description"),
        (lambda: calc().endpoint("a", stats={}), "stats"),
        (lambda: calc(queue="a b"), "queue"),
        (lambda: calc(on_error=None), "on_error"),
        (lambda: calc(discovery_prefix="a.*"), "wildcard"),
        (lambda: calc().group("a.>"), "last token"),
        (lambda: calc().endpoint("a\r\nPUB b 0"), "white space"),
        (lambda: calc().group("a").endpoint(""), "empty"),
        (lambda: calc().endpoint("a", name="a.b"), "name"),
        (lambda: calc().endpoint("a", max_concurrency=0), "max_concurrency"),
        (lambda: calc().endpoint("a", limits=5), "limits"),
    ],
)
def test_a_mistake_is_refused_before_any_io(mistake, named):
    with pytest.raises(ValueError, match=named):
        mistake()


async def test_a_stop_straight_after_start_soon_is_not_lost(autojump_clock):
    service = calc()
    service.endpoint("echo")(echo)
    async with clients() as (_, nc, _):
        for _ in range(20):
            with trio.fail_after(1):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(service.serve, nc)
                    await service.stop()
        assert nc.statistics().subscriptions == 0


async def test_a_stop_before_the_first_serve_ends_that_one_only(autojump_clock):
    service = calc()
    service.endpoint("echo")(echo)
    await service.stop()
    async with clients() as (_, nc, _):
        with trio.fail_after(1):
            await service.serve(nc)
    async with serving(service) as caller:
        assert (await caller.request("echo", b"x")).data == b"x"


@pytest.mark.parametrize("when_down", ["wait", "reject"])
@pytest.mark.parametrize("added_later", [False, True])
async def test_a_link_lost_while_subscribing_is_waited_out(added_later, when_down, autojump_clock):
    service = calc()
    async with (
        clients(reconnect=Reconnect(when_down=when_down)) as (peer, nc, caller),
        trio.open_nursery() as nursery,
    ):
        if added_later:
            await nursery.start(service.serve, nc)
        peer.pause()
        service.endpoint("echo")(echo)
        if not added_later:
            nursery.start_soon(service.serve, nc)
        await wait_all_tasks_blocked()
        peer.cut()
        peer.resume()
        await trio.sleep(5)
        assert (await caller.request("echo", b"x")).data == b"x"
        await service.stop()


async def test_returning_in_place_of_responding_is_an_error(caplog, autojump_clock):
    service = calc()

    @service.endpoint("add")
    async def add(request):
        return b"3"

    async with serving(service) as caller:
        reply = await caller.request("add")
        await caller.publish("add")  # which wants no answer
        await wait_all_tasks_blocked()
    assert reply.headers["Nats-Service-Error-Code"] == "500"
    [stats] = service.stats().endpoints
    assert (stats.num_requests, stats.num_errors) == (2, 1)
    assert "returned bytes and did not answer" in caplog.text


def test_a_handler_must_be_async():
    def plain(request):
        return echo(request)

    class Handler:
        async def __call__(self, request):
            await echo(request)

    service = calc()
    for handler in (plain, None):
        with pytest.raises(TypeError, match="async def"):
            service.endpoint("a")(handler)
    for handler in (Handler(), partial(echo), wraps(echo)(plain)):
        service.endpoint("a")(handler)
    assert len(service.info().endpoints) == 3


async def test_only_a_client_can_be_served_on():
    with pytest.raises(TypeError, match=r"nats\.connect.*not str"):
        await calc().serve("a URL")


async def test_a_default_endpoint_answers_a_burst(autojump_clock):
    service = calc()
    service.endpoint("echo")(echo)
    async with serving(service) as caller:
        assert await answers(await submit(caller, "echo", 5000)) == list(range(5000))


async def test_what_does_not_fit_is_answered_with_503_at_once(autojump_clock):
    service = calc()
    limits = MailboxLimits(max_messages=3)
    service.endpoint("echo", max_concurrency=2, limits=limits, overload="reject")(slow_echo)
    async with serving(service) as caller:
        tickets = await submit(caller, "echo", 20)
        await trio.sleep(0.5)
        assert all(ticket.done for ticket in tickets[5:])
        assert await codes(tickets[5:]) == ["503"] * 15
        assert await answers(tickets[:5]) == list(range(5))


@pytest.mark.parametrize(("code", "expected"), [(404, 404), (None, 400)])
async def test_reject_becomes_that_error_reply(autojump_clock, caplog, code, expected):
    service = calc()

    @service.endpoint("order")
    async def order(request):
        raise Reject("no such order", code=code)

    async with serving(service) as caller:
        with pytest.raises(ServiceError) as caught:
            (await caller.request("order", b"")).raise_for_error()
    assert (caught.value.code, caught.value.description) == (expected, "no such order")
    assert not caplog.records
