import queue
import threading
from contextlib import contextmanager

import stomp


class _Listener(stomp.ConnectionListener):
    def __init__(self):
        self.receipts = queue.SimpleQueue()

    def on_receipt(self, frame):
        self.receipts.put(frame)


@contextmanager
def _connect(job):
    # Like the other clients, it is to hand over bytes and not pay for decoding them.
    connection = stomp.Connection12([("127.0.0.1", job.port)], auto_decode=False)
    listener = _Listener()
    connection.set_listener("bench", listener)
    connection.connect(job.user, job.password, wait=True)
    yield connection, listener
    connection.disconnect(receipt="goodbye")
    listener.receipts.get()


class Contestant:
    def run(self, scenario, job, meter):
        scenario(job, meter)

    def send(self, job, meter):
        body, destination = job.body, job.destination
        with _connect(job) as (connection, listener), meter:
            for _ in range(job.count - 1):
                connection.send(destination, body)
            connection.send(destination, body, receipt="last")
            listener.receipts.get()

    submit = send

    def send_with_receipt(self, job, meter):
        body, destination = job.body, job.destination
        with _connect(job) as (connection, listener), meter:
            for number in range(job.count):
                connection.send(destination, body, receipt=str(number))
                listener.receipts.get()

    def consume(self, job, meter):
        done = threading.Event()

        def on_message(frame):
            if meter.arrived(frame.body):
                done.set()

        with _connect(job) as (connection, listener), meter:
            listener.on_message = on_message
            connection.subscribe(job.destination, id="1", ack="auto")
            done.wait()

    def consume_with_ack(self, job, meter):
        done = threading.Event()

        def on_message(frame):
            connection.ack(frame.headers["ack"])
            if meter.arrived(frame.body):
                done.set()

        with _connect(job) as (connection, listener), meter:
            listener.on_message = on_message
            connection.subscribe(job.destination, id="1", ack="client-individual")
            done.wait()
