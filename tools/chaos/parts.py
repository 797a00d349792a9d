"""The parts of the long run, and their sizes."""

import logging
import pickle
import resource
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

import moonlink
from tests.stomp.brokers import LAUNCHERS
from tests.support import Certificates, real_nats_cluster, real_nats_server
from tools.chaos.audit import Report
from tools.chaos.brokers import Stomp, open_nats
from tools.chaos.cluster import CONFIG, ClusterRun
from tools.chaos.processes import JetStreamSite, ProcessesRun, StompSite
from tools.chaos.run import Run
from tools.chaos.stomp_workers import WorkersRun
from tools.chaos.worker_process import OPTIONS


async def on_cluster(kills, **plan):
    async with real_nats_cluster(config=CONFIG) as servers:
        return await ClusterRun(servers.nodes, node_faults=kills, **plan).perform()


async def on_nats(tls, **plan):
    with tempfile.TemporaryDirectory() as directory:
        async with open_nats(Certificates(Path(directory)) if tls else None) as broker:
            return await Run(broker, **plan).perform()


async def on_stomp(kind, name, tls, **plan):
    with LAUNCHERS[name]() as launched:
        return await kind(Stomp(launched, tls=tls), **plan).perform()


async def processes_on_jetstream(**plan):
    async with real_nats_server(jetstream=True) as server:
        return await _with_each_worker(partial(JetStreamSite, server), **plan)


async def processes_on_stomp(name, **plan):
    with LAUNCHERS[name]() as launched:
        return await _with_each_worker(lambda _: StompSite(Stomp(launched, tls=False)), **plan)


async def _with_each_worker(make_site, seed, **size):
    """Each kind of worker gets an equal share, and they run side by side."""

    async def run(kind):
        share = {name: count // len(OPTIONS) for name, count in size.items()}
        report = await ProcessesRun(make_site(kind), kind, seed=seed, **share).perform()
        total.add(kind, report)
        total.seconds = report.seconds

    total = Report()
    async with trio.open_nursery() as nursery:
        for kind in OPTIONS:
            nursery.start_soon(run, kind)
    return total


class Size(NamedTuple):
    faults: int
    kills: int
    """Those of the faults that end a broker or a worker's process."""
    messages: int


class Part(NamedTuple):
    perform: object
    full: Size
    short: Size | None = None
    pure: bool = False
    """Whether it runs without the C module, even where that is built."""


def _stomp(kind, name, *, tls=False):
    return partial(on_stomp, kind, name, tls)


# Each starts as soon as there is a place. The clusters take longest, and RabbitMQ comes early since
# it hardly starts on a busy machine. Core NATS has most messages and faults, as they cost least.
PARTS = {
    "cluster": Part(on_cluster, Size(500, 28, 400_000), Size(24, 4, 30_000)),
    "cluster-python": Part(on_cluster, Size(160, 8, 100_000), pure=True),
    "rabbitmq": Part(_stomp(Run, "rabbitmq"), Size(20, 1, 15_000), pure=True),
    "rabbitmq-tls": Part(_stomp(Run, "rabbitmq", tls=True), Size(20, 1, 15_000)),
    "rabbitmq-workers": Part(_stomp(WorkersRun, "rabbitmq"), Size(120, 1, 15_000), pure=True),
    "rabbitmq-processes": Part(
        partial(processes_on_stomp, "rabbitmq"), Size(150, 18, 4500), Size(18, 3, 450)
    ),
    "nats": Part(partial(on_nats, False), Size(1000, 60, 12_000_000), Size(30, 2, 200_000)),
    "nats-python": Part(partial(on_nats, False), Size(900, 60, 10_000_000), pure=True),
    "nats-tls": Part(partial(on_nats, True), Size(700, 40, 7_500_000)),
    "jetstream-processes": Part(processes_on_jetstream, Size(150, 18, 6000), Size(18, 3, 600)),
    "activemq-processes": Part(
        partial(processes_on_stomp, "activemq"), Size(150, 18, 4500), Size(18, 3, 450), pure=True
    ),
    "activemq-workers": Part(_stomp(WorkersRun, "activemq"), Size(120, 2, 15_000)),
    "activemq": Part(_stomp(Run, "activemq"), Size(40, 1, 30_000)),
    "activemq-tls": Part(_stomp(Run, "activemq", tls=True), Size(40, 1, 30_000), pure=True),
}


def perform(name, seed, size):
    """Run one part. It has a process to itself, as tasks, descriptors and memory are counted."""
    logging.getLogger("moonlink").setLevel(logging.CRITICAL)  # Jobs fail on purpose.
    try:
        report = trio.run(partial(PARTS[name].perform, seed=seed, **size._asdict()))
    except Exception:  # The other parts' figures are still wanted.
        report = Report(problems=[f"the run broke down\n{traceback.format_exc()}"])
    report.has_speedups = moonlink.HAS_SPEEDUPS
    own, brokers = (
        sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(
        f"{name}: {len(report.problems)} problem(s) in {report.seconds:.0f} s, "
        f"with {own:.0f} s of CPU and {brokers:.0f} s for its brokers and workers",
        file=sys.stderr,
    )
    return report


if __name__ == "__main__":
    path, name, seed, *size = sys.argv[1:]
    Path(path).write_bytes(pickle.dumps(perform(name, int(seed), Size(*map(int, size)))))
