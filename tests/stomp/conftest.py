"""`broker` runs a test on the peer, ActiveMQ, and RabbitMQ 3 and 4; ``@on(...)`` narrows that.

With MOONLINK_STOMP_URL set, such as to an Artemis, the tests that are not narrowed also run on that
broker, as "yours". They make queues with random names there.
"""

import os
import uuid
from types import SimpleNamespace

import pytest

from tests.stomp import brokers
from tests.stomp.scripted import Script

YOUR_URL = os.environ.get("MOONLINK_STOMP_URL")


def pytest_generate_tests(metafunc):
    if "broker" in metafunc.fixturenames:
        chosen = list(
            getattr(metafunc.function, "brokers", ("peer", "activemq", "rabbitmq", "yours"))
        )
        if "rabbitmq" in chosen:
            chosen.append("rabbitmq4")
        if "yours" in chosen and not YOUR_URL:
            chosen.remove("yours")
        groups = {name: pytest.mark.xdist_group(name) for name in brokers.LAUNCHERS}
        metafunc.parametrize(
            "real_broker",
            [pytest.param(name, marks=groups.get(name, ())) for name in chosen],
            indirect=True,
        )


@pytest.fixture
def real_broker(request):
    if request.param == "yours":
        return SimpleNamespace(name="yours", url=YOUR_URL)
    try:
        return None if request.param == "peer" else brokers.shared(request.param)
    except brokers.BrokerMissing as missing:
        pytest.skip(str(missing))


@pytest.fixture
async def broker(real_broker, stomp_peer):
    return real_broker or SimpleNamespace(name="peer", url=stomp_peer.url)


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
