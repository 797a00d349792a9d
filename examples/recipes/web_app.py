"""A Starlette app that takes orders over HTTP, with a worker that ships them."""

import os
import signal
from contextlib import asynccontextmanager

import trio
from hypercorn.config import Config
from hypercorn.trio import serve
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from moonlink import MoonlinkError, State, Worker, nats


async def ship(message):
    print("shipping", message.data.decode(), flush=True)
    await trio.sleep(0.5)  # Your work goes here.
    print("shipped", message.data.decode(), flush=True)


@asynccontextmanager
async def lifespan(app):
    async with nats.connect(os.environ["NATS_URL"]) as nc, trio.open_nursery() as nursery:
        js = nats.JetStream(nc)
        await js.ensure_stream(nats.StreamConfig(name="ORDERS", subjects=["orders"]))
        consumer = await js.ensure_consumer("ORDERS", nats.ConsumerConfig(durable_name="shipping"))
        await nursery.start(Worker(ship).serve, consumer)

        yield {"nc": nc, "js": js}  # Each request finds these in request.state.

        nursery.cancel_scope.deadline = trio.current_time() + 10
        await nc.drain()


async def place_order(request):
    number, order = request.path_params["number"], await request.body()
    try:
        await request.state.js.publish("orders", order, msg_id=f"order-{number}", timeout=2)
    except MoonlinkError as error:
        return PlainTextResponse(type(error).__name__, status_code=503)
    return PlainTextResponse("accepted", status_code=202)


async def ready(request):
    state = request.state.nc.state
    return PlainTextResponse(state.value, status_code=200 if state is State.CONNECTED else 503)


async def live(request):
    return PlainTextResponse("alive")


app = Starlette(
    lifespan=lifespan,
    routes=[
        Route("/orders/{number:int}", place_order, methods=["PUT"]),
        Route("/ready", ready),
        Route("/live", live),
    ],
)


async def main():
    config = Config()
    config.bind = [os.environ.get("BIND", "127.0.0.1:8000")]
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        await serve(app, config, shutdown_trigger=lambda: anext(signals))


if __name__ == "__main__":
    trio.run(main)
