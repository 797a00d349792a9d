"""Every example runs against a real nats-server. Each checks its own result."""

import sys

import pytest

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
