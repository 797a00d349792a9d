"""`modify` stores one result of its function, whoever else writes and whatever answer is lost."""

from contextlib import AsyncExitStack

import pytest
import trio

from moonlink import MoonlinkError, Outcome, Timeout, nats
from tests.deployments.places import cluster
from tests.jetstream.helpers import newest, newest_and_peer, not_on_peer
from tests.jetstream.peer import connect_to
from tests.stores.test_mishaps import cut_at, either_way
from tests.stores.test_own_writes import lag
from tests.support import eventually


def add_one(value):
    return b"%d" % (int(value or 0) + 1)


async def count_to_fifty(places):
    async def add(kv):
        results.append(int((await kv.modify("count", add_one)).value))

    results = []
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect_to(place)) for place in places]
        buckets = [await nats.JetStream(nc).key_value("B") for nc in clients]
        async with trio.open_nursery() as nursery:
            for kv in buckets * 10:
                nursery.start_soon(add, kv)
        assert (await buckets[0].get("count", consistent=True)).value == b"50"
    assert sorted(results) == list(range(1, 51))


async def test_fifty_tasks_on_five_clients_end_at_fifty(js, server):
    await js.create_key_value("B")
    await count_to_fifty([server] * 5)


@pytest.mark.slow
@newest
async def test_so_they_do_on_a_cluster(series):
    async with cluster(series) as place:
        await count_to_fifty((place.servers * 2)[:5])


async def test_the_function_is_given_the_value_or_none(kv):
    async def describe(value):
        return repr(value).encode()

    entry = await kv.modify("a", describe)
    assert (entry.key, entry.value, entry.revision) == ("a", b"None", 1)
    await kv.put("a", b"")
    assert (await kv.modify("a", describe)).value == b"b''"
    await kv.delete("a")
    assert (await kv.modify("a", describe)).value == (await kv.get("a")).value == b"None"


@newest_and_peer
async def test_a_function_that_fails_stores_nothing(kv):
    with pytest.raises(ZeroDivisionError):
        await kv.modify("a", lambda value: 1 / 0)
    for function in (lambda value: "text", lambda value: None, b"value"):
        with pytest.raises(TypeError):
            await kv.modify("a", function)
    assert await kv.history("a") == []


@newest_and_peer
async def test_the_new_value_may_expire(js):
    kv = await js.create_key_value("brief", marker_ttl=1)
    await kv.modify("a", add_one, ttl=1)

    async def is_gone():
        return await kv.get("a") is None

    await eventually(is_gone)


@not_on_peer
@either_way
@pytest.mark.parametrize("start", [None, b"41"])
async def test_a_write_whose_link_is_cut_is_stored_once(server, kv, is_served, start):
    if start:
        await kv.put("a", start)
    async with cut_at(server, b"PUB $KV.config.a", is_served) as js:
        entry = await (await js.key_value("config")).modify("a", add_one)
    stored = [each for each in await kv.history("a") if each.value != start]
    assert [(each.value, each.revision) for each in stored] == [(add_one(start), entry.revision)]


@not_on_peer
@either_way
@pytest.mark.parametrize("call", ["modify", "create"])
async def test_a_read_whose_link_is_cut_is_repeated(server, kv, is_served, call):
    await kv.put("a", b"41")
    await kv.delete("a")
    async with cut_at(server, b".GET.KV_config", is_served) as js:
        theirs = await js.key_value("config")
        await (theirs.modify("a", add_one) if call == "modify" else theirs.create("a", b"1"))
    assert [each.value for each in await kv.history("a")][-2:] == [b"", b"1"]


@not_on_peer
async def test_so_is_a_mirrors_look_at_its_origin(server, js, kv):
    origin = nats.StreamSource(name="KV_config")
    await js.create_stream(nats.StreamConfig(name="KV_copy", mirror=origin, max_msgs_per_subject=1))
    async with cut_at(server, b"STREAM.INFO.KV_config", False) as theirs:
        await (await theirs.key_value("copy")).modify("a", add_one)
    assert [each.value for each in await kv.history("a")] == [b"1"]


@newest_and_peer
async def test_a_read_that_is_never_answered_leaves_no_doubt(kv, proxy):
    async with connect_to(proxy) as nc:
        far = await nats.JetStream(nc, timeout=0.5).key_value("config")
        proxy.pause()
        with pytest.raises(Timeout) as caught:
            await far.modify("a", add_one)
        proxy.resume()
    assert caught.value.outcome is Outcome.NOT_SENT
    assert await kv.history("a") == []


def lose_first_answer(monkeypatch, js, is_stored, meanwhile):
    async def publish_unanswered(*args, **options):
        monkeypatch.undo()
        if is_stored:
            await js.publish(*args, **options)
        await meanwhile()
        raise Timeout("no reply", outcome=Outcome.WRITTEN)

    monkeypatch.setattr(js, "publish", publish_unanswered)


@pytest.mark.parametrize(
    ("history", "is_stored", "rival", "result"),
    [
        (5, True, "put", b"1"),
        (5, False, "put", b"11"),
        (1, False, "modify", b"11"),
        (1, True, "put", None),
        (1, True, "modify", None),
        (1, False, "put", None),
    ],
)
async def test_a_lost_answer_and_a_rival(js, monkeypatch, history, is_stored, rival, result):
    async def overwrite():
        await kv.put("other", b"")
        await (kv.put("a", b"10") if rival == "put" else kv.modify("a", lambda _: b"10"))

    kv = await js.create_key_value("B", history=history)
    await kv.put("a", b"0")
    lose_first_answer(monkeypatch, js, is_stored, overwrite)
    if result is None:
        with pytest.raises(MoonlinkError) as caught:
            await kv.modify("a", add_one)
        assert caught.value.outcome_unknown
    else:
        assert (await kv.modify("a", add_one)).value == result
    assert (await kv.get("a")).value == (b"11" if result == b"11" else b"10")


@newest_and_peer
async def test_a_write_whose_answer_was_lost_is_read_back_past_a_replica(js, kv, monkeypatch):
    await kv.put("a", b"0")
    old = await js.get_message("KV_config", 1)
    lose_first_answer(monkeypatch, js, True, trio.lowlevel.checkpoint)
    await kv.modify("a", add_one)
    lag(monkeypatch, js, old)
    assert (await kv.get("a")).value == b"1"


@newest_and_peer
async def test_a_first_value_that_may_have_expired_is_not_stored_again(js, monkeypatch):
    async def is_empty():
        return not (await kv.status()).entries

    kv = await js.create_key_value("B", ttl=0.2)
    lose_first_answer(monkeypatch, js, True, lambda: eventually(is_empty))
    with pytest.raises(Timeout):
        await kv.modify("a", add_one)
    assert (await kv.status()).stream_info.state.last_seq == 1


@newest_and_peer
async def test_a_server_that_stays_silent_leaves_the_outcome_unknown(kv, proxy):
    def pause_and_add(value):
        proxy.pause()
        return add_one(value)

    async with connect_to(proxy) as nc:
        far = await nats.JetStream(nc, timeout=0.5).key_value("config")
        with pytest.raises(Timeout) as caught:
            await far.modify("a", pause_and_add)
        assert caught.value.outcome_unknown
        proxy.resume()
    await eventually(lambda: kv.get("a"))
    assert len(await kv.history("a")) == 1
