"""A blocking publish() that any thread may call. All threads share one connection."""

import os
import threading
from concurrent.futures import Future
from functools import partial

import trio

from moonlink import nats


class Publisher:
    def __init__(self, url):
        self._url = url
        self._lock = threading.Lock()
        self._thread = None

    def publish(self, subject, data, *, msg_id):
        """Return once the stream has stored the message, or raise the reason why not."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._start()
            js, token = self._js, self._token
        call = partial(js.publish, subject, data, msg_id=msg_id)
        return trio.from_thread.run(call, trio_token=token)

    def close(self):
        with self._lock:
            if self._thread is not None and self._thread.is_alive():
                self._token.run_sync_soon(self._closing.set)
                self._thread.join()

    def _start(self):
        connected = Future()
        thread = threading.Thread(target=trio.run, args=[self._run, connected], daemon=True)
        thread.start()
        self._js, self._token, self._closing = connected.result()
        self._thread = thread

    async def _run(self, connected):
        try:
            async with nats.connect(self._url) as nc:
                token, closing = trio.lowlevel.current_trio_token(), trio.Event()
                connected.set_result((nats.JetStream(nc), token, closing))
                await closing.wait()
        except Exception as error:
            if connected.done():
                raise
            connected.set_exception(error)


if __name__ == "__main__":
    publisher = Publisher(os.environ["NATS_URL"])
    ack = publisher.publish("orders", b"two teapots", msg_id="order-17")
    print("stored as number", ack.seq)
    publisher.close()
