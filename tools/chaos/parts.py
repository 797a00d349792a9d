"""The parts of the long run, and their sizes."""

import logging
import resource
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from tests.stomp.brokers import LAUNCHERS
from tests.support import Certificates, real_nats_cluster
from tools.chaos.audit import Report
from tools.chaos.brokers import Stomp, open_nats
from tools.chaos.cluster import CONFIG, ClusterRun
from tools.chaos.run import Run
from tools.chaos.stomp_workers import WorkersRun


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


class Size(NamedTuple):
    faults: int
    kills: int
    """Those of the faults that strike a broker, and not a link."""
    messages: int


class Part(NamedTuple):
    perform: object
    full: Size
    short: Size | None = None


# The longest come first, and each of the others starts as soon as there is a place.
PARTS = {
    "cluster": Part(on_cluster, Size(1000, 80, 3_000_000), Size(32, 4, 40_000)),
    "nats": Part(partial(on_nats, False), Size(700, 60, 8_300_000), Size(30, 2, 150_000)),
    "activemq-workers": Part(
        partial(on_stomp, WorkersRun, "activemq", False), Size(200, 4, 50_000), Size(16, 1, 3_000)
    ),
    "rabbitmq-workers": Part(
        partial(on_stomp, WorkersRun, "rabbitmq", False), Size(200, 3, 50_000), Size(15, 0, 3_000)
    ),
    "nats-tls": Part(partial(on_nats, True), Size(700, 60, 8_300_000)),
    "activemq": Part(partial(on_stomp, Run, "activemq", False), Size(70, 2, 140_000)),
    "activemq-tls": Part(partial(on_stomp, Run, "activemq", True), Size(70, 2, 140_000)),
    "rabbitmq": Part(partial(on_stomp, Run, "rabbitmq", False), Size(30, 1, 60_000)),
    "rabbitmq-tls": Part(partial(on_stomp, Run, "rabbitmq", True), Size(30, 1, 60_000)),
}


def perform(name, seed, size):
    """Run one part. It has a process to itself, as tasks, descriptors and memory are counted."""
    logging.getLogger("moonlink").setLevel(logging.ERROR)
    try:
        report = trio.run(partial(PARTS[name].perform, seed=seed, **size._asdict()))
    except Exception:  # The other parts' figures are still wanted.
        report = Report(problems=[f"the run broke down\n{traceback.format_exc()}"])
    own, brokers = (
        sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(
        f"{name}: {len(report.problems)} problem(s) in {report.seconds:.0f} s, "
        f"with {own:.0f} s of CPU and {brokers:.0f} s for its brokers",
        file=sys.stderr,
    )
    return report
