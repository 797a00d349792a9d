"""`rig` runs a test on every kind of source; ``@on(...)`` narrows that."""

import pytest

from tests.jetstream.conftest import js, nc, proxy, series, server
from tests.jetstream.conftest import pytest_generate_tests as add_the_peer
from tests.jetstream.peer import PEER
from tests.stomp import brokers
from tests.workers.rigs import KINDS, MOCKED, open_rig

__all__ = ["js", "nc", "proxy", "series", "server"]


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    add_the_peer(metafunc)
    if "rig" in metafunc.fixturenames:
        marks = {name: brokers.marks(name) for name in brokers.LAUNCHERS}
        marks |= dict.fromkeys(MOCKED, PEER.marks)
        chosen = getattr(metafunc.function, "brokers", KINDS)
        metafunc.parametrize(
            "kind",
            [pytest.param(name, marks=marks.get(name, ())) for name in chosen],
            indirect=True,
        )


@pytest.fixture
def kind(request):
    if request.param in brokers.LAUNCHERS:
        try:
            brokers.shared(request.param)
        except brokers.BrokerMissing as missing:
            pytest.skip(str(missing))
    return request.param


@pytest.fixture
async def rig(kind):
    async with open_rig(kind) as rig:
        yield rig
