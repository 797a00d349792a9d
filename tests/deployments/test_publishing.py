"""Batches, counters, schedules, direct gets and resets on every deployment."""

from datetime import UTC, datetime

import pytest

from moonlink import nats
from tests.deployments.places import DEPLOYMENTS, insist, narrow
from tests.support import eventually

pytestmark = pytest.mark.slow


@pytest.mark.timeout(120)
@pytest.mark.parametrize("deployment", DEPLOYMENTS, ids=lambda each: each.__name__)
async def test_publishing_and_reading_back(deployment):
    async with deployment("2.15") as place:
        js, admin = place.js, place.admin
        permitted = admin if deployment is narrow else js
        config = nats.StreamConfig(
            name="S",
            subjects=["s.*"],
            allow_atomic=True,
            allow_direct=True,
            allow_msg_schedules=True,
            allow_rollup_hdrs=True,
            extra={"allow_batched": True},
        )
        assert (await insist(lambda: permitted.update_stream(config))).config.extra["allow_batched"]
        counters = nats.StreamConfig(
            name="N", subjects=["s.n.*"], allow_msg_counter=True, num_replicas=place.replicas
        )
        await insist(lambda: admin.create_stream(counters))

        async def has_a_leader():
            cluster = (await insist(lambda: admin.stream_info("N"))).cluster
            return cluster is None or cluster.leader

        await eventually(has_a_leader, timeout=45)

        async with js.batch() as batch:
            await batch.publish("s.job")
            await batch.publish("s.job")
        assert batch.ack.seq == 2
        assert await js.increment("s.n.a", 2**70) == 2**70
        await js.publish("s.timer", schedule=datetime.now(UTC), schedule_target="s.due")

        async def has_arrived():
            jobs = await permitted.get_messages("S", subject="s.job")
            return len(jobs + await permitted.get_last_messages("S", ["s.job", "s.due"])) == 4

        await eventually(has_arrived, timeout=30)
        assert (await permitted.reset_consumer("S", "C", 2)).delivered.stream_seq == 1
        assert (await permitted.api_request("STREAM.INFO.N"))["state"]["messages"] == 1
