"""A checkout service. It takes an order, and answers once the payment has been approved.

Approval may take a person up to an hour. The service is handed its client, so that its tests
(test_checkout.py) can hand it one that talks to an in-process server.
"""

import trio

import moonlink
from moonlink import nats

APPROVAL_TIMEOUT = 3600


async def serve(
    nc: nats.Client, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    service = nats.Service("checkout", version="1.0.0")

    @service.endpoint("checkout.order", max_concurrency=100)
    async def order(request: nats.ServiceRequest) -> None:
        try:
            verdict = await nc.request("payments.approve", request.data, timeout=APPROVAL_TIMEOUT)
        except moonlink.MoonlinkError as error:
            if error.outcome_unknown:
                await request.respond_error(504, "the payment may have been taken")
            else:
                await request.respond_error(503, "nothing was paid: try again")
        else:
            await request.respond(verdict.data)

    await service.serve(nc, task_status=task_status)
