"""The launchers of the real brokers."""

import socket
import sys

import pytest

from tests.stomp import brokers


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a listener share the port")
def test_a_brokers_ports_are_held_while_it_does_not_listen():
    with brokers._reserved_ports(2) as ports:
        for port in ports:
            with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
                stranger.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()


def test_a_failed_start_shows_every_log_from_its_first_line(tmp_path):
    (tmp_path / "epmd.log").write_text("a helper's complaint")
    program = "print('the cause', 'trace ' * 2000); raise SystemExit(3)"
    with brokers._reserved_ports(2) as ports:
        broker = brokers.Broker("it", tmp_path, *ports, command=[sys.executable, "-c", program])
        with pytest.raises(RuntimeError, match=r"(?s)status 3.*the cause.*a helper's complaint"):
            broker.start()
