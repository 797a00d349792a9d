"""The way in to JetStream and to the stores that are built on it."""

from ._core.client import Client, internals_of, require_client
from ._jetstream.api import Api
from ._jetstream.declaring import Declaring
from ._stores.kv.management import KeyValueManagement
from ._stores.objects.store import ObjectStoreManagement


class JetStream(KeyValueManagement, ObjectStoreManagement, Declaring):
    """Streams and consumers, reached through a connected client.

    It holds no resources, and making one does no I/O. ``domain`` selects the JetStream of a leaf
    node or hub, and ``api_prefix`` one imported from another account. ``timeout`` bounds each
    management request. Cancelling such a request leaves it either carried out whole or not at all.
    """

    def __init__(
        self,
        nc: Client,
        *,
        domain: str | None = None,
        api_prefix: str | None = None,
        timeout: float = 5.0,
    ) -> None:
        require_client(nc)
        if domain is None and api_prefix is None:
            domain, api_prefix = internals_of(nc).jetstream_route
        super().__init__(Api(nc, domain, api_prefix, timeout))
