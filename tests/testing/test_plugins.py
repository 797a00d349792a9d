"""The plugin that users get, and the guards of this suite, each in a pytest run of its own."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MOONLINK_NO_SKIPS", raising=False)

    def run(source, *arguments):
        pytester.makepyfile(source)
        return pytester.runpytest_subprocess("--strict-markers", *arguments)

    return run


def test_loading_the_plugin_imports_neither_trio_nor_moonlink():
    program = "import sys, pytest_moonlink; print({'trio', 'moonlink'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.usefixtures("nats_server_executable")
def test_another_project_gets_the_fixtures_with_no_set_up(run_pytest):
    result = run_pytest(
        """
        import pytest

        pytestmark = [pytest.mark.trio, pytest.mark.nats_server(jetstream=True, config="bad")]

        async def test_peers(nats_peer, stomp_peer):
            assert nats_peer.url.startswith("nats://")
            assert stomp_peer.url.startswith("stomp://")

        @pytest.mark.nats_server(config="server_name: nearest")
        async def test_server(nats_server, fault_proxy):
            assert "nearest" in nats_server.log
            assert "Starting JetStream" in nats_server.log
        """
    )
    result.assert_outcomes(passed=2)


def test_markers_give_the_peers_their_options(run_pytest):
    result = run_pytest(
        """
        import pytest

        pytestmark = [
            pytest.mark.trio,
            pytest.mark.nats_peer(max_payload=10, buffer_size=20),
            pytest.mark.stomp_peer(buffer_size=30),
        ]

        @pytest.mark.nats_peer(max_payload=40)
        async def test_the_nearest_wins(nats_peer, stomp_peer):
            assert (nats_peer._max_payload, nats_peer._buffer_size) == (40, 20)
            assert stomp_peer._buffer_size == 30

        @pytest.mark.stomp_peer(misspelt=True)
        async def test_an_unknown_option(stomp_peer):
            pass

        @pytest.mark.stomp_peer("activemq")
        async def test_an_option_with_no_name(stomp_peer):
            pass
        """
    )
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["*unexpected keyword argument 'misspelt'", "*marker takes only keyword arguments*"]
    )


def test_a_hung_test_fails_with_its_stack_and_is_unwound(run_pytest, request):
    as_it_was = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a shell's background job.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, as_it_was))
    result = run_pytest(
        """
        import time, pytest, trio

        unwound = []

        @pytest.mark.trio
        @pytest.mark.timeout(0.5)
        async def test_waits():
            try:
                await trio.sleep_forever()
            finally:
                unwound.append(trio.current_time())

        @pytest.mark.timeout(0.1)
        def test_blocks():
            time.sleep(60)

        def test_the_run_goes_on():
            assert unwound
        """,
        "-ptests.support.guards",
    )
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(["still running after 0.5 s", "*await trio.sleep_forever()"])


def test_a_skip_can_be_made_a_failure(run_pytest, pytester, monkeypatch):
    monkeypatch.setenv("MOONLINK_NO_SKIPS", "1")
    pytester.makepyfile(test_module="import pytest; pytest.importorskip('not_installed')")
    result = run_pytest(
        """
        import pytest

        def test_in_the_body():
            pytest.skip("no broker")

        @pytest.mark.skip
        def test_by_mark():
            pass
        """,
        "-ptests.support.guards",
        "--continue-on-collection-errors",
    )
    result.assert_outcomes(failed=1, errors=2)
