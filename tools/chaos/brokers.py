"""Each broker as a run needs it: how to connect, to watch it, to crash it and to audit it."""

import secrets
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL, CalledProcessError

import trio

from moonlink import Reconnect, SendBudget, Tls, nats, stomp
from tests.stomp.brokers import LOGIN, rabbitmqctl
from tests.support import port_of, real_nats_server
from tools.chaos.workloads import NatsWorkload, StompWorkload

_RECONNECT = Reconnect(min_delay=0.005, max_delay=0.05)


class Nats:
    workload = NatsWorkload
    watched, ticks, service = "watched.data", "ticks", "watched.service"

    def __init__(self, server, ca_file):
        self.name = "nats-server {}.{}.{}".format(*server.version)
        self.tls = ca_file and Tls(ca_file=ca_file)
        self.url, self.port = server.url, port_of(server.url)
        self.kill, self.start = server.kill, server.start
        self.count_subscriptions = server.subscription_count

    def connect(self, url):
        return nats.connect(
            url,
            tls=self.tls,
            reconnect=_RECONNECT,
            budget=SendBudget(max_items=1024, max_bytes=2**19),
            ping_interval=0.1,
            connect_timeout=1,
        )

    @staticmethod
    def greeting(subject):
        """It also listens to the subject's siblings, among which is the service."""
        return b'CONNECT {"verbose":false}\r\nSUB %b.> 1\r\n' % subject.partition(".")[0].encode()

    @staticmethod
    def frame(subject, body):
        return b"PUB %b %d\r\n%b\r\n" % (subject.encode(), len(body), body)


@asynccontextmanager
async def open_nats(certificates=None):
    # The witness speaks plaintext, and answers no PING.
    config = 'ping_interval: "1h"\n'
    if certificates is not None:
        config += "allow_non_tls: true\n" + certificates.nats_config("timeout: 10")
    async with real_nats_server(config=config) as server:
        yield Nats(server, certificates and certificates.ca_file)


def _naming(destination):
    # RabbitMQ wants a worker's queue declared as the worker declares it.
    is_workers = destination.startswith("/queue/moonlink.")
    return f"destination:{destination}" + "\nx-queue-type:classic" * is_workers


class Stomp:
    workload = StompWorkload

    def __init__(self, broker, *, tls):
        self._broker = broker
        self._run = run = secrets.token_hex(4)  # The broker may have served earlier runs.
        self.name = {"activemq": "ActiveMQ", "rabbitmq": "RabbitMQ"}[broker.name]
        self.tls = Tls(ca_file=broker.ca_file) if tls else None
        self.url, self.port = broker.tls_url if tls else broker.url, broker.port
        self.watched, self.service = f"/queue/watched{run}", f"/queue/service{run}"
        self.ticks = f"/topic/ticks{run}"
        self.login_url = broker.login_url
        self.stores_once = broker.name == "activemq"
        """Whether a copy and an ack go in one transaction, so that no dead letter is doubled."""

    @staticmethod
    def dead_letters_of(queue):
        return queue.replace("/queue/", "/queue/moonlink.dead.")

    def connect(self, url, heartbeat=0.3):
        return stomp.connect(
            url,
            **LOGIN,
            tls=self.tls,
            reconnect=_RECONNECT,
            heartbeat=stomp.Heartbeat(send=max(heartbeat, 1.0), receive=heartbeat),
            budget=SendBudget(max_items=64, max_bytes=2**19),
            connect_timeout=2,
        )

    @staticmethod
    def frame(destination, body):
        return b"SEND\n%b\n\n%b\0" % (_naming(destination).encode(), body)

    async def kill(self):
        self._broker.kill()

    async def start(self):
        # Not in a thread, with which the broker would die. A blocked loop is one more fault.
        self._broker.start()

    async def count_subscriptions(self):
        if self._broker.name == "rabbitmq":
            return len((await trio.to_thread.run_sync(self._list_consumers)).split())
        # ActiveMQ tells a new listener about each consumer that it has.
        advisories = "/topic/ActiveMQ.Advisory.Consumer.>"
        end = f"/topic/end{self._run}"
        heard = b""
        async with await trio.open_tcp_stream("127.0.0.1", self.port) as stream:
            await stream.send_all(self.greeting(advisories, end) + self.frame(end, b"the end"))
            async for data in stream:
                heard += data
                if b"the end" in heard:
                    break
        return sum(
            line.startswith(b"destination:/topic/ActiveMQ.Advisory") and self._run.encode() in line
            for line in heard.splitlines()
        )

    def _list_consumers(self):
        listing = ("list_consumers", "--silent", "queue_name")
        with suppress(CalledProcessError):
            return rabbitmqctl(self._broker, *listing, stderr=DEVNULL)
        rabbitmqctl(self._broker, "await_startup")  # It takes logins a little earlier.
        return rabbitmqctl(self._broker, *listing)

    @staticmethod
    def greeting(*destinations):
        frames = ["CONNECT\naccept-version:1.2\nhost:/\nlogin:{user}\npasscode:{password}"]
        frames += [f"SUBSCRIBE\nid:{n}\n{_naming(name)}" for n, name in enumerate(destinations)]
        return "".join(frame + "\n\n\0" for frame in frames).format(**LOGIN).encode()
