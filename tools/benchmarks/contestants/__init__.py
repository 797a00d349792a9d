"""How each client is driven. A module's ``Contestant`` has one method for each scenario."""

from importlib import import_module

_MODULES = {
    "nats": {
        "moonlink": "moonlink_nats",
        "nats-py": "nats_py",
        "nats-core": "nats_core",
        "nats-jetstream": "nats_core",
        "natsio": "natsio",
        "bare loop": "bare_loop",
        "raw socket": "raw_socket",
    },
    "stomp": {"moonlink": "moonlink_stomp", "stomp.py": "stomp_py", "stompman": "stompman"},
}
WITHOUT_C = "without C"
"""moonlink with the Python twin of its C module."""
BASELINE = "baseline"
"""moonlink as it was at another commit."""
OURS = ("moonlink", WITHOUT_C, BASELINE)
NAMES = [*_MODULES["nats"] | _MODULES["stomp"], WITHOUT_C]


def load(protocol, name):
    """Import one client, and no other, into this process."""
    name = "moonlink" if name in OURS else name
    return import_module(f".{_MODULES[protocol][name]}", __name__).Contestant()
