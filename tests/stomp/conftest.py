"""`broker` runs a test on every peer, ActiveMQ, and RabbitMQ 3 and 4; ``@on(...)`` narrows that.

``broker.name`` is "peer" or a dialect, whether the broker is real or a peer that stands for it.

With MOONLINK_STOMP_URL set, the tests that are not narrowed also run on that broker, as "yours",
and so do those for Artemis if it is one. They make queues with random names there.
"""

import functools
import os
import uuid
from types import SimpleNamespace

import pytest
import trio

from moonlink import testing
from tests.stomp import brokers
from tests.stomp.helpers import DIALECTS, connect
from tests.stomp.scripted import Script

YOUR_URL = os.environ.get("MOONLINK_STOMP_URL")
REAL = {
    "activemq": ["activemq"],
    "rabbitmq": ["rabbitmq", "rabbitmq4", "rabbitmq43"],
    "rabbitmq4": ["rabbitmq4", "rabbitmq43"],
    "rabbitmq43": ["rabbitmq43"],
}


@functools.cache
def your_dialect():
    async def ask():
        async with connect(YOUR_URL) as client:
            return client.session.dialect

    return trio.run(ask)


def pytest_generate_tests(metafunc):
    if "broker" in metafunc.fixturenames:
        names = getattr(metafunc.function, "brokers", ("peer", *DIALECTS, "yours"))
        chosen = [real for name in names for real in REAL.get(name, ())]
        if not getattr(metafunc.function, "needs_real_broker", False):
            chosen += ["peer"] * ("peer" in names)
            chosen += [f"{name}_peer" for name in names if name in DIALECTS]
        if YOUR_URL and ("yours" in names or ("artemis" in names and your_dialect() == "artemis")):
            chosen.append("yours")
        metafunc.parametrize(
            "broker_kind",
            [pytest.param(name, marks=brokers.marks(name)) for name in chosen],
        )


@pytest.fixture
def real_broker(broker_kind):
    if broker_kind == "yours":
        return SimpleNamespace(name=your_dialect(), url=YOUR_URL, login_url=YOUR_URL)
    try:
        return brokers.shared(broker_kind) if broker_kind in brokers.LAUNCHERS else None
    except brokers.BrokerMissing as missing:
        pytest.skip(str(missing))


@pytest.fixture
async def broker(broker_kind, real_broker):
    if real_broker:
        yield real_broker
        return
    name = broker_kind.removesuffix("_peer")
    async with testing.stomp_peer(dialect=None if name == "peer" else name) as peer:
        yield SimpleNamespace(name=name, url=peer.url, login_url=peer.url)


@pytest.fixture
def queue():
    return f"/queue/{uuid.uuid4().hex}"


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def clock(autojump_clock):
    """It takes effect only in a test that names it."""
    return autojump_clock
