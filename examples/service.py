"""A service that divides, a caller that checks its replies, and a look at its statistics.

It uses the server at NATS_URL, or else an in-process one.
"""

import os

import trio

from moonlink import nats, testing

service = nats.Service("calc", version="1.0.0", description="Arithmetic")


@service.group("calc").endpoint("divide", max_concurrency=8)
async def divide(request: nats.ServiceRequest) -> None:
    dividend, divisor = map(int, request.data.split())
    if divisor == 0:
        await request.respond_error(400, "cannot divide by zero")
    else:
        await request.respond(b"%d" % (dividend // divisor))


async def run(url: str) -> None:
    async with nats.connect(url) as nc, trio.open_nursery() as nursery:
        await nursery.start(service.serve, nc)

        results: list[int | str] = []
        for question in (b"84 2", b"1 0"):
            reply = await nc.request("calc.divide", question)
            try:
                reply.raise_for_error()
            except nats.ServiceError as error:
                results.append(error.description)
            else:
                results.append(int(reply.data))
        print("answers:", results)
        assert results == [42, "cannot divide by zero"]

        [stats] = await nats.ServiceDirectory(nc).stats("calc", service.id)
        [endpoint] = stats.endpoints
        print(f"{endpoint.subject}: {endpoint.num_requests} requests, {endpoint.num_errors} failed")
        assert (endpoint.num_requests, endpoint.num_errors) == (2, 1)

        await service.stop()


async def main() -> None:
    if url := os.environ.get("NATS_URL"):
        await run(url)
    else:
        async with testing.nats_peer() as peer:
            await run(peer.url)


if __name__ == "__main__":
    trio.run(main)
