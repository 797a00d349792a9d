"""The deployments that companies run, each with an administrator and a user."""

import json
import re
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from moonlink import MoonlinkError, nats
from moonlink.testing._ports import reserved_port
from tests.support import eventually, monitor, real_nats_cluster, real_nats_server

MANUAL = Path(__file__).parents[2] / "docs" / "deployments.md"


@dataclass
class Place:
    admin: nats.JetStream
    nc: nats.Client
    js: nats.JetStream
    replicas: int = 1
    servers: tuple = ()


async def insist(call):
    """Repeat a call through an election."""

    async def attempt():
        with suppress(MoonlinkError):
            return [await call()]

    return (await eventually(attempt, timeout=45))[0]


async def furnish(place):
    js, replicas = place.admin, place.replicas
    config = nats.StreamConfig(name="S", subjects=["s.>"], num_replicas=replicas)
    await insist(lambda: js.create_stream(config))
    consumer = nats.ConsumerConfig(durable_name="C", filter_subject="s.job")
    await insist(lambda: js.create_consumer("S", consumer))
    pushing = nats.ConsumerConfig(
        durable_name="P",
        filter_subject="s.pushed",
        deliver_subject="pushed",
        flow_control=True,
        idle_heartbeat=1,
    )
    await insist(lambda: js.create_consumer("S", pushing))
    await insist(lambda: js.create_key_value("B", history=2, replicas=replicas))
    await insist(lambda: js.create_object_store("B", replicas=replicas))
    return place


def documented_permissions():
    table = MANUAL.read_text().partition("| Feature | Subjects |\n|---|---|\n")[2]
    rows = (line[2:].split(" | ") for line in table.partition("\n\n")[0].splitlines())
    return {feature: re.findall("`(.*?)`", subjects) for feature, subjects in rows}


@asynccontextmanager
async def cluster(series):
    async with (
        real_nats_cluster(series=series) as servers,
        nats.connect(servers.urls[0]) as nc,
    ):
        admin = nats.JetStream(nc, timeout=1)
        yield await furnish(Place(admin, nc, nats.JetStream(nc), 3, tuple(servers.nodes)))


@asynccontextmanager
async def cluster_with_a_node_down(series):
    async with cluster(series) as place:
        await place.servers[2].kill()

        async def has_new_leaders():
            meta = (await monitor(place.servers[0], "/jsz"))["meta_cluster"]
            streams = [await place.admin.stream_info(name) for name in ("S", "KV_B", "OBJ_B")]
            consumers = [await place.admin.consumer_info("S", name) for name in ("C", "P")]
            groups = [each.cluster for each in (*streams, *consumers)]
            return {meta.get("leader"), *(group.leader for group in groups)} <= {"n0", "n1"}

        await eventually(lambda: insist(has_new_leaders), timeout=45)
        yield place


@asynccontextmanager
async def leaf(series, leaf_series=None):
    async with AsyncExitStack() as stack:
        address = f"127.0.0.1:{stack.enter_context(reserved_port())}"
        hub_config = f'server_name: hub\nleafnodes {{ listen: "{address}" }}'
        hub = real_nats_server(
            series=series, jetstream=True, config=hub_config + "\njetstream { domain: hub }"
        )
        hub = await stack.enter_async_context(hub)
        edge = real_nats_server(
            series=leaf_series or series,
            config=f'leafnodes {{ remotes: [{{ url: "nats://{address}" }}] }}',
        )
        edge = await stack.enter_async_context(edge)
        admin = nats.JetStream(await stack.enter_async_context(nats.connect(hub.url)))
        nc = await stack.enter_async_context(nats.connect(edge.url))
        js = nats.JetStream(nc, domain="hub")
        await insist(js.account_info)
        yield await furnish(Place(admin, nc, js, servers=(hub, edge)))
        assert "Leafnode connection closed" not in edge.log


@asynccontextmanager
async def imported(series, response_type="stream", objects_to="JS.A.API.$O.>"):
    routes = {"$JS.API.>": "JS.A.API.>", "$KV.>": "JS.A.API.$KV.>", "$O.>": objects_to}
    routes |= {"s.>": "s.>", "$JS.ACK.>": "$JS.ACK.>", "$JS.FC.>": "$JS.FC.>"}
    routes |= {"$MOONLINK.>": "JS.A.API.$MOONLINK.>"}
    accounts = {
        "A": {
            "users": [{"user": "admin", "password": "x"}],
            "jetstream": "enabled",
            "exports": [
                *({"service": each, "response_type": response_type} for each in routes),
                {"stream": "pushed"},
            ],
        },
        "I": {
            "users": [{"user": "app", "password": "x"}],
            "imports": [
                *(
                    {"service": {"account": "A", "subject": subject}, "to": to}
                    for subject, to in routes.items()
                ),
                {"stream": {"account": "A", "subject": "pushed"}},
            ],
        },
    }
    async with with_two_users(series, f"accounts: {json.dumps(accounts)}", "JS.A.API") as place:
        yield place


def narrow(series, subjects=None):
    if subjects is None:
        subjects = sorted({each for row in documented_permissions().values() for each in row})
    permissions = {
        "publish": [*subjects, "echo"],
        "subscribe": ["_INBOX.>", "echo", "pushed", "$SRV.>"],
    }
    users = [
        {"user": "admin", "password": "x"},
        {"user": "app", "password": "x", "permissions": permissions},
    ]
    return with_two_users(series, f"authorization: {json.dumps({'users': users})}")


@asynccontextmanager
async def with_two_users(series, config, prefix=None):
    async with (
        real_nats_server(series=series, jetstream=True, config=config) as server,
        nats.connect(server.url, user="admin", password="x") as admin,
        nats.connect(server.url, user="app", password="x") as nc,
    ):
        js = nats.JetStream(nc, api_prefix=prefix)
        yield await furnish(Place(nats.JetStream(admin), nc, js, servers=(server,)))


DEPLOYMENTS = [cluster, cluster_with_a_node_down, leaf, imported, narrow]
