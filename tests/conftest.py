"""What every test may use.

Fixtures from moonlink's own pytest plugin:

nats_peer, stomp_peer   the in-process brokers: .url, .dial, .pause(), .resume(), .cut(), .refuse()
nats_server             the real program, set up by @pytest.mark.nats_server(jetstream=, config=):
                        .url, .websocket_url, .version, .pid, .running, .log, and the async
                        .start/.stop/.kill/.restart/.reload(config)/.lame_duck/.subscription_count
nats_cluster            three of those, set up by @pytest.mark.nats_cluster(size=, config=): .nodes,
                        .urls, and the async .leader(stream)/.wait_ready/.rolling_restart
fault_proxy             a proxy in front of nats_server: .url and the same four switches

Fixtures from here:

certificates            a CA: .ca_file, .server and .client (each .cert_file, .key_file),
                        .issue(*names), .nats_config(options, identity=), .server_context(),
                        .client_context()
other_certificates      an unrelated CA

From tests.support:

nats_executable(series=None)    a program's path; series is "2.9" to "2.12", "2.14" or "2.15"
real_nats_server(jetstream=, config=, series=)      testing.nats_server with that program
real_nats_cluster(size, jetstream=, config=, series=)   testing.nats_cluster, likewise
await monitor(server, "/varz")  a monitoring page
await eventually(condition)     polls, for a state of a real server that has no event
port_of(url)
streams.ForwardingStream        a base for a stream that disturbs a client's link

NATS_SERVER is set for the whole run, so ``testing.nats_server()`` and child processes find the same
program; but only the fixture and the helpers above skip where there is none.

@pytest.mark.needs_nats(2, 10) leaves a test out of a run against an older server. A test fails
after 60 s with the stack of every task; @pytest.mark.timeout(seconds) changes that. With
MOONLINK_NO_SKIPS set, as in CI, a skip is a failure. Hypothesis is seeded and quick;
--hypothesis-profile=thorough searches at random for longer.
"""

from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Certificates, nats_executable
from tests.support.executables import installed_version

pytest_plugins = ["pytester", "tests.support.guards"]

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000
)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    version = installed_version()
    too_new = [
        item
        for item in items
        if version and any(version < mark.args for mark in item.iter_markers("needs_nats"))
    ]
    if too_new:
        config.hook.pytest_deselected(items=too_new)
        items[:] = [item for item in items if item not in too_new]


@pytest.fixture(scope="session", autouse=True)
def _export_nats_server():
    with pytest.MonkeyPatch.context() as patch:
        with suppress(pytest.skip.Exception):
            patch.setenv("NATS_SERVER", nats_executable())
        yield


@pytest.fixture
def nats_server_executable():
    return nats_executable()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def other_certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("other-certificates"))
