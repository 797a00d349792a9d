import pytest
import trio

from moonlink import LameDuck, LinkLost, nats, testing
from moonlink.testing import _nats_cluster
from tests.support import monitor, real_nats_cluster
from tests.testing.test_nats_server import assert_gone


async def name_of(node):
    return (await monitor(node, "/varz"))["server_name"]


async def test_it_is_ready_for_a_replicated_stream_and_knows_the_leaders(nats_cluster):
    assert [await name_of(node) for node in nats_cluster.nodes] == ["n0", "n1", "n2"]
    assert nats_cluster.urls == [node.url for node in nats_cluster.nodes]
    async with nats.connect(nats_cluster.urls[2]) as nc:
        js = nats.JetStream(nc)
        for name, replicas in ("S", 3), ("T", 1):
            info = await js.create_stream(nats.StreamConfig(name=name, num_replicas=replicas))
            assert await name_of(await nats_cluster.leader(name)) == info.cluster.leader
            consumer = await js.create_consumer(name, nats.ConsumerConfig(durable_name="c"))
            leader = await nats_cluster.leader(name, "c")
            assert await name_of(leader) == (await consumer.info()).cluster.leader
    with pytest.raises(LookupError, match="holds the stream 'U'"):
        await nats_cluster.leader("U")
    with pytest.raises(LookupError, match="holds the consumer 'd' of stream 'S'"):
        await nats_cluster.leader("S", "d")


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize("ending", ["stop", "kill"])
async def test_another_node_takes_the_lead_until_too_few_are_left(
    nats_cluster, ending, monkeypatch
):
    async with nats.connect(nats_cluster.urls) as nc:
        await nats.JetStream(nc).create_stream(nats.StreamConfig(name="S"))
    first = await nats_cluster.leader("S")
    await getattr(first, ending)()
    second = await nats_cluster.leader("S")
    assert second.running
    await nats_cluster.wait_ready()
    async with nats.connect(second.url) as nc:
        assert (await nats.JetStream(nc).publish("S", b"")).seq == 1
    await second.kill()
    with monkeypatch.context() as patch:
        patch.setattr(_nats_cluster, "_TIMEOUT_SECONDS", 0.5)
        with pytest.raises(RuntimeError, match="the stream 'S' has no single leader"):
            await nats_cluster.leader("S")
    await first.start()
    await second.start()
    await nats_cluster.wait_ready()
    async with nats.connect(first.url) as nc:
        assert (await nats.JetStream(nc).publish("S", b"")).seq == 2


@pytest.mark.slow
@pytest.mark.timeout(180)
async def test_a_stream_takes_messages_all_through_a_rolling_restart(nats_cluster):
    pids, stored, rolled = {node.pid for node in nats_cluster.nodes}, [], trio.Event()

    async def publish(js):
        while not rolled.is_set():
            stored.append((await js.publish("S", b"", msg_id=str(len(stored)))).seq)
            await trio.sleep(0.01)

    async with nats.connect(nats_cluster.urls) as nc, trio.open_nursery() as nursery:
        js = nats.JetStream(nc, timeout=30)
        await js.create_stream(nats.StreamConfig(name="S"))
        nursery.start_soon(publish, js)
        await nats_cluster.rolling_restart()
        rolled.set()
    assert stored == list(range(1, len(stored) + 1))
    assert stored
    assert not pids & {node.pid for node in nats_cluster.nodes}


@pytest.mark.nats_cluster(size=2, jetstream=False)
async def test_a_rolling_restart_warns_the_clients_and_waits_for_them(nats_cluster):
    async with nats.connect(nats_cluster.urls[0]) as nc, nc.events() as events:
        await nats_cluster.rolling_restart()
        await nc.flush()
        warnings = 0
        while warnings < 2:
            event = await events.receive()
            warnings += isinstance(event, LameDuck)
            assert not isinstance(event, LinkLost) or not event.in_doubt
    for node in nats_cluster.nodes:
        assert node.log.count("Server is ready") == 2
        assert "Closing existing clients" not in node.log
    await nats_cluster.nodes[1].kill()
    with pytest.raises(RuntimeError, match="needs every node: start n1"):
        await nats_cluster.rolling_restart()


@pytest.mark.nats_cluster(config="authorization { token: secret }")
async def test_the_config_may_ask_for_a_login(nats_cluster):
    async with nats.connect(nats_cluster.urls[0].replace("://", "://secret@")) as nc:
        config = nats.StreamConfig(name="S", num_replicas=3)
        info = await nats.JetStream(nc).create_stream(config)
    assert await name_of(await nats_cluster.leader("S")) == info.cluster.leader


@pytest.mark.nats_cluster(size=2, jetstream=False)
async def test_a_node_stays_a_member_after_a_reload(nats_cluster):
    node = nats_cluster.nodes[0]
    await node.reload("max_payload: 100")
    await node.restart()
    await nats_cluster.wait_ready()
    varz = await monitor(node, "/varz")
    assert (varz["max_payload"], varz["cluster"]["name"]) == (100, "tests")


async def test_an_error_comes_out_bare_and_nothing_is_left():
    with pytest.raises(KeyError):
        async with real_nats_cluster(2, jetstream=False) as cluster:
            raise KeyError
    for node in cluster.nodes:
        assert_gone(node)


async def test_bad_options_are_explained():
    with pytest.raises(RuntimeError, match=r"(?s)did not start.*no_such_option"):
        async with real_nats_cluster(config="no_such_option: 1"):
            pass
    with pytest.raises(ValueError, match=r"at least 2.*nats_server\(\)"):
        async with testing.nats_cluster(1):
            pass
