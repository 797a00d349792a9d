"""The same scenarios on every deployment, and the manual's list of permissions."""

import pytest

from tests.deployments.places import DEPLOYMENTS, documented_permissions, imported, narrow
from tests.deployments.scenarios import SCENARIOS
from tests.jetstream.helpers import SERIES

pytestmark = pytest.mark.slow


@pytest.fixture(params=SERIES)
def series(request):
    return request.param


@pytest.fixture(params=DEPLOYMENTS, ids=lambda each: each.__name__)
async def place(request, series):
    async with request.param(series) as place:
        yield place


@pytest.mark.timeout(120)
async def test_every_scenario(place):
    for scenario in SCENARIOS.values():  # In one test, as a cluster takes seconds to start.
        await scenario(place)


async def test_every_scenario_through_an_export_of_one_reply(series, caplog):
    async with imported(series, response_type="singleton", objects_to="$O.>") as place:
        for scenario in list(SCENARIOS.values())[3:]:
            await scenario(place)
    assert caplog.text.count("response_type: stream") == 1


@pytest.mark.parametrize("feature", documented_permissions())
async def test_the_listed_permissions_are_enough(feature, series):
    async with narrow(series, documented_permissions()[feature]) as place:
        await SCENARIOS[feature](place)


def test_every_scenario_has_its_row():
    assert documented_permissions().keys() == SCENARIOS.keys()
