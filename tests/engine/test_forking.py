"""A forked child has a copy of every socket."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")

# It forks in a process of its own, since the test runner has threads.
PROGRAM = """
import os, socket, sys, trio, warnings
from moonlink._net.addresses import Address
from moonlink._net.transport import Transport

warnings.simplefilter("ignore", DeprecationWarning)  # Looking an address up may start a thread.
closer, dial = sys.argv[1], trio.open_tcp_stream if sys.argv[2] == "dial" else None
with socket.create_server(("127.0.0.1", 0)) as listener:
    transport = trio.run(Transport.open, Address(*listener.getsockname()), dial)
    peer, _ = listener.accept()
peer.settimeout(20)
parent_has_ended, parent_lives = os.pipe()

if os.fork() == 0:
    os.close(parent_lives)
    if closer == "child":
        trio.run(transport.aclose)
    else:
        os.read(parent_has_ended, 1)
    os._exit(0)

if closer == "child":
    os.wait()
    peer.sendall(b"still open")
    print(trio.run(transport.receive_some, 100))
else:
    trio.run(transport.aclose)
    print(peer.recv(100))
"""


@pytest.mark.parametrize("carrier", ["socket", "dial"])
@pytest.mark.parametrize(("closer", "received"), [("parent", b""), ("child", b"still open")])
def test_closing_ends_the_connection_only_in_the_process_that_opened_it(carrier, closer, received):
    command = [sys.executable, "-c", PROGRAM, closer, carrier]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.strip() == repr(received), result.stderr
