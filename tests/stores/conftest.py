import pytest

from moonlink import nats
from tests.jetstream.conftest import nc, proxy, pytest_generate_tests, series, server

__all__ = ["nc", "proxy", "pytest_generate_tests", "series", "server"]


@pytest.fixture
def js(nc):
    return nats.JetStream(nc)


@pytest.fixture
async def kv(js):
    return await js.create_key_value("config", history=5)


@pytest.fixture
async def store(js):
    return await js.create_object_store("files")
