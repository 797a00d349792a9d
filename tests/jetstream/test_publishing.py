import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import moonlink
from moonlink import Outcome, nats, testing
from moonlink.nats import JetStream, PubAck, StreamConfig
from tests.jetstream.helpers import newest_and_peer

ACK = b'{"stream": "S", "seq": 7}'


@pytest.fixture
async def peer():
    async with testing.nats_peer() as peer:
        yield peer


@pytest.fixture
async def scripted(peer):
    """A client of an in-process server, where the test plays the stream."""
    async with nats.connect(dial=peer.dial) as nc:
        yield nc


async def test_a_msg_id_is_stored_once(js):
    assert await js.publish("s.a", b"1", msg_id="x") == PubAck(stream="S", seq=1)
    assert await js.publish("s.a", b"2", msg_id="x") == PubAck(stream="S", seq=1, duplicate=True)


async def test_expectations(js):
    await js.publish("s.a", msg_id="one", expected_last_seq=0, expected_stream="S")
    await js.publish("s.b", expected_last_subject_seq=0, expected_last_msg_id="one")
    for expectation, kind, err_code in [
        ({"expected_last_seq": 1}, nats.WrongLastSequence, 10071),
        ({"expected_last_subject_seq": 0}, nats.WrongLastSequence, 10071),
        ({"expected_stream": "T"}, nats.JetStreamError, 10060),
        ({"expected_last_msg_id": "other"}, nats.JetStreamError, 10070),
    ]:
        with pytest.raises(kind) as caught:
            await js.publish("s.a", **expectation)
        assert (caught.value.err_code, caught.value.outcome) == (err_code, Outcome.REJECTED)
    for options in ({"expected_last_seq": -1}, {"expected_last_seq": 1.0}, {"msg_id": ""}):
        with pytest.raises(ValueError, match=next(iter(options))):
            await js.publish("s.a", **options)
    assert (await js.publish("s.a", expected_last_subject_seq=1)).seq == 3


@newest_and_peer
async def test_ttl(js):
    await js.update_stream(StreamConfig(name="S", allow_msg_ttl=True, subject_delete_marker_ttl=1))
    await js.publish("s.kept", ttl=math.inf)
    await js.publish("s.brief", ttl=0.2)
    async with js.ordered("S", opt_start_seq=3) as messages:
        marker = await messages.receive()
    assert (marker.subject, marker.headers["Nats-Marker-Reason"]) == ("s.brief", "MaxAge")
    assert (await js.get_message("S", 1)).headers["Nats-TTL"] == "never"


async def test_a_server_without_jetstream_is_soon_given_up(scripted, autojump_clock):
    start = trio.current_time()
    with pytest.raises(moonlink.NoResponders, match="no stream stores") as caught:
        await JetStream(scripted).publish("s")
    assert trio.current_time() - start == pytest.approx(0.5)
    assert caught.value.outcome is Outcome.REJECTED


async def test_a_subject_that_no_stream_stores_does_not_wait_for_the_timeout(js):
    with pytest.raises(moonlink.NoResponders, match="no stream stores"):
        await js.publish("nowhere", timeout=math.inf)


@pytest.mark.parametrize("options", [{}, {"msg_id": "x"}])
async def test_a_publish_waits_out_an_election_until_its_timeout(autojump_clock, options):
    async with testing.nats_peer(jetstream=True) as peer, nats.connect(dial=peer.dial) as nc:
        js = JetStream(nc)
        await js.create_stream(StreamConfig(name="S"))
        peer.hold_election(9)
        start = trio.current_time()
        with pytest.raises(moonlink.NoResponders) as caught:
            await js.publish("S", **options)
        assert 4.5 <= trio.current_time() - start <= 5
        assert caught.value.outcome is Outcome.REJECTED
        assert await js.publish("S", **options) == PubAck(stream="S", seq=1)
        assert (await js.get_message("S", 1)).headers.get("Nats-Msg-Id") == options.get("msg_id")


@pytest.mark.parametrize("answer", [None, b'{"streams": ["S"]}'])
async def test_only_a_clear_no_ends_the_tries_early(scripted, autojump_clock, nursery, answer):
    async def look_up(lookups):
        lookup = await lookups.receive()
        assert lookup.data == b'{"subject":"$KV.b.k"}'
        if answer:
            await lookup.respond(answer)

    async with scripted.subscribe("JS.A.API.STREAM.NAMES") as lookups:
        nursery.start_soon(look_up, lookups)
        start = trio.current_time()
        with pytest.raises(moonlink.NoResponders):
            await JetStream(scripted, api_prefix="JS.A.API").publish("JS.A.API.$KV.b.k")
        assert 4.5 <= trio.current_time() - start <= 5
        assert lookups.pending == 0


@pytest.mark.parametrize("options", [{"msg_id": "x"}, {"headers": {"Nats-Msg-Id": "x"}}])
async def test_a_message_with_an_id_is_sent_until_it_is_answered(
    scripted, autojump_clock, nursery, options
):
    async def answer(requests):
        await requests.receive()  # by a leader that has died
        for error in (b'{"code": 409, "err_code": 10158}', b'{"code": 503}'):
            await (await requests.receive()).respond(b'{"error": %b}' % error)
        await (await requests.receive()).respond(ACK)

    async with scripted.subscribe("s") as requests:
        nursery.start_soon(answer, requests)
        assert (await JetStream(scripted).publish("s", **options)).seq == 7


async def test_a_slow_answer_to_the_first_copy_counts(scripted, autojump_clock, nursery):
    async def answer(requests):
        first = await requests.receive()
        await trio.sleep(4.4)
        await first.respond(ACK)

    async with scripted.subscribe("s") as requests:
        nursery.start_soon(answer, requests)
        assert (await JetStream(scripted).publish("s", msg_id="x")).seq == 7
        assert requests.pending == 2


async def test_no_copy_is_sent_after_the_default_duplicate_window(scripted, autojump_clock):
    async with scripted.subscribe("s") as requests:
        with pytest.raises(moonlink.Timeout) as caught:
            await JetStream(scripted).publish("s", msg_id="x", timeout=1000)
        assert caught.value.outcome_unknown
        assert requests.pending == len([0, 1, 3, 7, 15, 31, 63])


@pytest.mark.parametrize("refusal", [None, b'{"error": {"code": 400, "err_code": 10071}}'])
async def test_a_refusal_after_a_lost_answer_is_in_doubt(
    scripted, autojump_clock, nursery, refusal
):
    async def answer(task_status):
        async with scripted.subscribe("s") as requests:
            task_status.started()
            await requests.receive()
            if refusal:
                await (await requests.receive()).respond(refusal)

    await nursery.start(answer)
    with pytest.raises(moonlink.MoonlinkError) as caught:
        await JetStream(scripted).publish("s", msg_id="x", expected_last_seq=0)
    assert type(caught.value) is (nats.JetStreamError if refusal else moonlink.NoResponders)
    assert caught.value.outcome_unknown


@pytest.mark.parametrize("msg_id", [None, "x"])
async def test_only_a_message_with_an_id_crosses_a_lost_link(js, proxy, proxied, nursery, msg_id):
    async def cut():
        await wait_all_tasks_blocked()
        proxy.cut()
        proxy.resume()

    await proxied.publish("s.a")
    proxy.pause()
    nursery.start_soon(cut)
    if msg_id:
        assert (await proxied.publish("s.a", msg_id=msg_id, timeout=30)).seq == 2
        assert (await js.stream_info("S")).state.messages == 2
    else:
        with pytest.raises(moonlink.Disconnected):
            await proxied.publish("s.a", timeout=30)


async def test_a_stream_that_appears_in_time_gets_the_message(scripted, autojump_clock, nursery):
    async def appear():
        await trio.sleep(0.3)
        async with scripted.subscribe("s") as requests:
            await (await requests.receive()).respond(ACK)

    nursery.start_soon(appear)
    assert (await JetStream(scripted).publish("s")).seq == 7


@pytest.mark.parametrize("headers", [None, {"Nats-Msg-Id": ""}, {"nats-msg-id": "x"}])
async def test_a_timeout_without_an_id_is_not_retried(scripted, autojump_clock, headers):
    async with scripted.subscribe("s") as requests:
        with pytest.raises(moonlink.Timeout) as caught:
            await JetStream(scripted).publish("s", headers=headers)
        assert caught.value.outcome_unknown
        assert requests.pending == 1


async def test_each_ticket_tells_its_own_fate(js):
    async with js.publisher(window=2) as publisher:
        stored = await publisher.publish("s.a", msg_id="1")
        refused = await publisher.publish("s.a", expected_last_seq=9)
        homeless = await publisher.publish("nowhere")
        repeated = await publisher.publish("s.a", msg_id="1")
        with pytest.raises(nats.PublishFailed) as caught:
            await publisher.flush()
        last = await publisher.publish("s.a")
    failure = caught.value
    assert (failure.rejected, failure.not_sent, failure.in_doubt) == (2, 0, 0)
    assert failure.err_code == 10071
    assert isinstance(failure.__cause__, nats.WrongLastSequence)
    await stored.written()
    await stored.confirmed()
    assert stored.broker_receipt
    assert stored.local_write_complete
    assert (stored.ack.seq, stored.error, repeated.ack.duplicate, last.ack.seq) == (
        1,
        None,
        True,
        2,
    )
    assert (refused.outcome, refused.ack, refused.broker_receipt) == (Outcome.REJECTED, None, False)
    assert repr(refused) == "<PublishTicket 's.a' REJECTED>"
    with pytest.raises(nats.WrongLastSequence):
        await refused.confirmed()
    assert homeless.outcome is Outcome.REJECTED
    assert isinstance(homeless.error, moonlink.NoResponders)
    with pytest.raises(moonlink.NoResponders, match="no stream stores"):
        await homeless.confirmed()
    with pytest.raises(RuntimeError, match="async with"):
        await publisher.publish("s.a")


@pytest.mark.parametrize("window", [1, 3])
async def test_the_window_holds_for_many_tasks(scripted, autojump_clock, window):
    async with (
        scripted.subscribe("s") as requests,
        JetStream(scripted).publisher(window=window) as publisher,
        trio.open_nursery() as nursery,
    ):
        for _ in range(9):
            nursery.start_soon(publisher.publish, "s")
        for _ in range(9 // window):
            await wait_all_tasks_blocked()
            assert requests.pending == publisher.pending == window
            for request in await requests.receive_batch(window):
                await request.respond(ACK)


@pytest.mark.parametrize("answer", [b"", b"\xff", b"[]", b'{"stream": "S"}', b'{"error": 1}'])
async def test_a_strangers_answer_leaves_the_message_in_doubt(scripted, autojump_clock, answer):
    async with scripted.subscribe("s") as requests:
        with pytest.raises(nats.PublishFailed, match="1 in doubt"):  # noqa: PT012
            async with JetStream(scripted).publisher() as publisher:
                ticket = await publisher.publish("s")
                await (await requests.receive()).respond(answer)
    assert ticket.outcome is Outcome.WRITTEN
    assert ticket.error.outcome_unknown


async def test_a_lost_link_parts_the_unsent_from_the_doubtful(peer, scripted, autojump_clock):
    async with scripted.subscribe("s") as requests:
        with pytest.raises(nats.PublishFailed) as caught:  # noqa: PT012
            async with JetStream(scripted).publisher() as publisher:
                read = await publisher.publish("s")
                await requests.receive()
                peer.pause()
                tickets = [await publisher.publish("s", bytes(500_000)) for _ in range(8)]
                await wait_all_tasks_blocked()
                peer.cut()
                peer.resume()
    assert read.error.outcome_unknown
    assert tickets[-1].outcome is Outcome.NOT_SENT
    unsent = sum(ticket.outcome is Outcome.NOT_SENT for ticket in tickets)
    assert (caught.value.not_sent, caught.value.in_doubt) == (unsent, 9 - unsent)
    assert caught.value.outcome_unknown


async def test_cancellation_ends_every_ticket(scripted, autojump_clock):
    async with scripted.subscribe("s") as requests:
        start = trio.current_time()
        with trio.move_on_after(1):
            async with JetStream(scripted).publisher(window=2) as publisher:
                tickets = [await publisher.publish("s"), await publisher.publish("s")]
                await publisher.publish("s")
        assert trio.current_time() - start == pytest.approx(1.25)
        assert requests.pending == 2
    assert all(ticket.done and ticket.error.outcome_unknown for ticket in tickets)


async def test_the_bodys_exception_wins_and_acks_still_arrive(js):
    with pytest.raises(KeyError):  # noqa: PT012
        async with js.publisher() as publisher:
            await publisher.publish("nowhere")
            ticket = await publisher.publish("s.a")
            raise KeyError
    assert ticket.done
    assert ticket.ack.seq == 1


async def test_every_flush_under_way_reports_a_failure(scripted, autojump_clock):
    async def flush():
        with pytest.raises(nats.PublishFailed, match="1 in doubt"):
            await publisher.flush()

    async with scripted.subscribe("s"), JetStream(scripted).publisher() as publisher:
        await publisher.publish("s")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flush)
            nursery.start_soon(flush)
        await publisher.flush()


@pytest.mark.parametrize("option", ["msg_id", "expected_stream", "expected_last_msg_id"])
@pytest.mark.parametrize("blank", ["", " "])
async def test_a_check_that_the_server_would_skip_is_refused(scripted, option, blank):
    with pytest.raises(ValueError, match=option):
        await JetStream(scripted).publish("s", **{option: blank})


async def test_mistakes_are_named(scripted):
    js = JetStream(scripted)
    with pytest.raises(TypeError, match=r"nats\.connect.*not JetStream"):
        JetStream(js)
    with pytest.raises(TypeError, match="msg_id must be a str, not int"):
        await js.publish("s.a", msg_id=1)
    for publish in (js.publish, js.publisher().publish):
        with pytest.raises(TypeError, match="unexpected keyword argument 'id'"):
            await publish("s.a", id=None)
    with pytest.raises(RuntimeError, match="async with"):
        await js.publisher().publish("s.a")
