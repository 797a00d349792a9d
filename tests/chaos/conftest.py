import logging

import pytest

from tests.stomp.brokers import BrokerMissing, shared


@pytest.fixture(autouse=True)
def _quiet_log(caplog):
    caplog.set_level(logging.CRITICAL, logger="moonlink")


@pytest.fixture(
    params=[
        pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("activemq", "rabbitmq")
    ]
)
def stomp_broker(request):
    try:
        return shared(request.param)
    except BrokerMissing as missing:
        pytest.skip(str(missing))
