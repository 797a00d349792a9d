import pytest

from moonlink import nats, testing
from tests.jetstream.helpers import SERIES
from tests.support import real_nats_server


@pytest.fixture(params=SERIES)
def series(request):
    return request.param


@pytest.fixture
async def server(series):
    async with real_nats_server(series=series, jetstream=True) as server:
        yield server


@pytest.fixture
async def nc(server):
    async with nats.connect(server.url) as nc:
        yield nc


@pytest.fixture
async def js(nc):
    """JetStream with the stream S, which stores ``s.>``."""
    js = nats.JetStream(nc)
    await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"]))
    return js


@pytest.fixture
async def proxy(server):
    async with testing.fault_proxy(server.url) as proxy:
        yield proxy


@pytest.fixture
async def proxied(proxy):
    """JetStream through a second connection, which ``proxy`` can break."""
    async with nats.connect(proxy.url) as nc:
        yield nats.JetStream(nc)
