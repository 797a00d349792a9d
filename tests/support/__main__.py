"""``python -m tests.support [SERIES]`` prints the path of the tests' nats-server."""

import sys

import pytest

from tests.support import nats_executable

try:
    print(nats_executable(*sys.argv[1:]))
except pytest.skip.Exception as unavailable:
    sys.exit(unavailable.msg)
