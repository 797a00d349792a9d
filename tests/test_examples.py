"""Every example runs against real brokers, and with none. Each checks its own result."""

import sys

import pytest

from tests.stomp import brokers
from tests.support import monitor
from tests.support.run_examples import EXAMPLES, run

SCRIPTS = [path for path in sorted(EXAMPLES.glob("*.py")) if "NATS_URL" in path.read_text()]


@pytest.mark.nats_server(jetstream=True)
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
async def test_an_example_runs(script, nats_server, monkeypatch):
    monkeypatch.delenv("STOMP_URL", raising=False)
    await run(sys.executable, script, NATS_URL=nats_server.url)
    traffic = await monitor(nats_server, "/varz")
    assert traffic["total_connections"] > 0, "it did not use this server"


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
async def test_an_example_needs_no_broker(script, monkeypatch):
    monkeypatch.delenv("STOMP_URL", raising=False)
    await run(sys.executable, script)


@pytest.fixture
def activemq():
    try:
        return brokers.shared("activemq")
    except brokers.BrokerMissing as missing:
        pytest.skip(str(missing))


@pytest.mark.xdist_group("activemq")
@pytest.mark.parametrize("name", ["worker_pool.py", "stomp_to_stream.py"])
async def test_an_example_runs_on_a_real_stomp_broker(name, activemq):
    await run(sys.executable, EXAMPLES / name, STOMP_URL=activemq.login_url)
