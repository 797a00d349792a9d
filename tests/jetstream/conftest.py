import pytest

from moonlink import nats
from tests.jetstream.helpers import SERIES
from tests.jetstream.peer import PEER, connect_to, peer_as_server, proxy_for, use_real_time
from tests.support import real_nats_server


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """A test that takes its server from here runs on the peer too, unless it names its series."""
    named = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "server" in metafunc.fixturenames and "series" not in named:
        metafunc.definition.add_marker(pytest.mark.parametrize("series", [*SERIES, PEER]))


@pytest.fixture(params=SERIES)
def series(request):
    return request.param


@pytest.fixture
async def server(series, request):
    if series != "peer":
        async with real_nats_server(series=series, jetstream=True) as server:
            yield server
        return
    if "tmp_path" in request.fixturenames:
        use_real_time()
    async with peer_as_server() as server:
        yield server


@pytest.fixture
async def nc(server):
    async with connect_to(server) as nc:
        yield nc


@pytest.fixture
async def js(nc):
    """JetStream with the stream S, which stores ``s.>``."""
    js = nats.JetStream(nc)
    await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"]))
    return js


@pytest.fixture
async def proxy(server):
    async with proxy_for(server) as proxy:
        yield proxy


@pytest.fixture
async def proxied(proxy):
    """JetStream through a second connection, which ``proxy`` can break."""
    async with connect_to(proxy) as nc:
        yield nats.JetStream(nc)
