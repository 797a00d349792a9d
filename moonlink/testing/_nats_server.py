"""The real nats-server, run as a child process on loopback."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import trio

from moonlink.testing._ports import LOOPBACK, reserved_port

_PATIENCE_SECONDS = 20.0
_POLL_SECONDS = 0.005
_INSTALL_ADVICE = (
    "Install it (apt install nats-server, brew install nats-server, or a release from nats.io), "
    "then put it on PATH or name it in the NATS_SERVER environment variable."
)


def find_executable(named: str | os.PathLike[str] | None = None) -> str:
    wanted = os.fspath(named or os.environ.get("NATS_SERVER") or "nats-server")
    # Debian installs it where only root's PATH looks.
    search_path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    found = shutil.which(wanted, path=search_path)
    if found is None:
        raise FileNotFoundError(f"cannot find the program {wanted!r}. {_INSTALL_ADVICE}")
    return found


class NatsServer:
    """A `nats_server`. Its ports and its store stay the same however often it is restarted."""

    _process: trio.Process

    def __init__(
        self,
        executable: str,
        jetstream: bool,
        config: str,
        membership: str,
        variables: dict[str, str],
        resources: ExitStack,
    ) -> None:
        self._directory = Path(
            resources.enter_context(tempfile.TemporaryDirectory(prefix="nats-server-"))
        )
        self._port, self._monitor_port, cluster_port, websocket_port = (
            resources.enter_context(reserved_port()) for _ in range(4)
        )
        self._log_file = self._directory / "server.log"
        self._config_file = self._directory / "server.conf"
        self._membership = membership
        self._write_config(config)
        self._command = [
            executable,
            f"--config={self._config_file}",
            f"--addr={LOOPBACK}",
            f"--port={self._port}",
            f"--http_port={self._monitor_port}",
            f"--ports_file_dir={self._directory}",
        ]
        if jetstream:
            self._command += ["--jetstream", f"--store_dir={self._directory}"]
        self._variables = variables | {
            "CLUSTER_ADDRESS": f'"{LOOPBACK}:{cluster_port}"',
            "WEBSOCKET_ADDRESS": f'"{LOOPBACK}:{websocket_port}"',
        }
        self._listeners: dict[str, list[str]] = {}
        self._spawned = False

    @property
    def url(self) -> str:
        """The ``nats://`` address for clients."""
        return f"nats://{LOOPBACK}:{self._port}"

    @property
    def monitor_url(self) -> str:
        """The root of the server's HTTP monitoring pages, such as ``/varz``."""
        return f"http://{LOOPBACK}:{self._monitor_port}"

    @property
    def websocket_url(self) -> str:
        """The address of ``websocket { listen: $WEBSOCKET_ADDRESS }`` in the config."""
        return self._listener("websocket")

    @property
    def cluster_url(self) -> str:
        """The address of ``cluster { listen: $CLUSTER_ADDRESS }``, for other servers' routes."""
        return self._listener("cluster")

    @property
    def version(self) -> tuple[int, int, int]:
        """The program's version, such as ``(2, 10, 27)``."""
        return self._version

    @property
    def pid(self) -> int:
        """The id of the process that was started last."""
        return self._process.pid

    @property
    def running(self) -> bool:
        """Whether that process is alive."""
        return self._spawned and self._process.returncode is None

    @property
    def log(self) -> str:
        """All that the server has logged, across restarts."""
        return self._log_since(0)

    async def start(self) -> None:
        """Start a stopped server, and return once it accepts clients.

        Cancelling may leave it starting; the end of the block stops it.
        """
        if self.running:
            raise RuntimeError("nats-server is already running")
        for stale in self._directory.glob("*.ports"):
            stale.unlink()
        with self._log_file.open("ab") as log, trio.CancelScope(shield=True):
            mark = log.tell()
            self._process = await trio.lowlevel.open_process(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self._variables,
            )
            self._spawned = True
        await self._wait_until(self._read_ports_file, "start", mark)
        release = (await read_page(self, "/varz"))["version"].partition("-")[0]
        major, minor, patch = map(int, release.split("."))
        self._version = (major, minor, patch)

    async def stop(self) -> None:
        """Shut the server down in good order, if it runs. Cancelling kills it instead."""
        try:
            # SIGTERM would be ignored in lame duck mode.
            self._process.send_signal(signal.SIGINT)
            with trio.move_on_after(_PATIENCE_SECONDS):
                await self._process.wait()
        finally:
            await self._reap()

    async def kill(self) -> None:
        """End the server as a crash would, if it runs. It is gone even if this is cancelled."""
        await self._reap()
        await trio.lowlevel.checkpoint()

    async def restart(self) -> None:
        """`stop`, then `start`. Cancelling leaves the server stopped or starting."""
        await self.stop()
        await self.start()

    async def reload(self, config: str) -> None:
        """Replace the config of the running server, and return once the new one is in force.

        A config that the server refuses is a `ValueError`, and the old one stays. After
        cancellation the reload may still happen.
        """
        previous = self._config_file.read_bytes()
        self._write_config(config)
        failure = "Failed to reload server configuration"
        said = await self._signal(signal.SIGHUP, "reload", "Reloaded server configuration", failure)
        if failure in said:
            self._config_file.write_bytes(previous)
            raise ValueError(f"nats-server refused the config:\n{said}")

    async def lame_duck(self) -> None:
        """Put the server in lame duck mode: it takes no new clients and exits when all have left.

        After cancellation it may still do so.
        """
        await self._signal(signal.SIGUSR2, "enter lame duck mode", "Entering lame duck mode")

    async def subscription_count(self) -> int:
        """How many subscriptions clients hold on this server. Cancelling changes nothing."""
        clients = (await read_page(self, "/connz?limit=65536"))["connections"]
        return sum(client["subscriptions"] for client in clients or ())

    async def _reap(self) -> None:
        if self._spawned:
            self._process.kill()
            with trio.CancelScope(shield=True):
                await self._process.wait()

    def _write_config(self, config: str) -> None:
        self._config_file.write_text(f"{self._membership}{config}\n", encoding="utf-8")

    def _listener(self, kind: str) -> str:
        if kind not in self._listeners:
            raise LookupError(f"the server's config has no {kind} block")
        return self._listeners[kind][0]

    def _log_since(self, mark: int) -> str:
        return self._log_file.read_bytes()[mark:].decode(errors="replace")

    def _read_ports_file(self) -> bool:
        """The server writes this file once all its listeners are up."""
        for file in self._directory.glob("*.ports"):
            if content := file.read_bytes():
                self._listeners = json.loads(content)
                return True
        return False

    async def _signal(self, number: signal.Signals, action: str, *answers: str) -> str:
        """Send a signal, and return what the server logged up to one of the answers."""
        if not self.running:
            raise RuntimeError(f"nats-server cannot {action}: it is not running")
        mark = self._log_file.stat().st_size
        self._process.send_signal(number)
        await self._wait_until(
            lambda: any(answer in self._log_since(mark) for answer in answers), action, mark
        )
        return self._log_since(mark)

    async def _wait_until(self, done: Callable[[], bool], action: str, mark: int) -> None:
        with trio.move_on_after(_PATIENCE_SECONDS):
            while self.running and not done():  # noqa: ASYNC110 - another process has no event
                await trio.sleep(_POLL_SECONDS)
        if not done():
            raise RuntimeError(f"nats-server did not {action}:\n{self._log_since(mark)}")


async def read_page(server: NatsServer, path: str) -> Any:
    """Return a monitoring page, such as ``/varz``, parsed."""

    def fetch() -> Any:
        address = urlsplit(server.monitor_url).netloc
        with closing(http.client.HTTPConnection(address, timeout=_PATIENCE_SECONDS)) as page:
            page.request("GET", path)
            return json.load(page.getresponse())

    return await trio.to_thread.run_sync(fetch)


@asynccontextmanager
async def prepared_server(
    executable: str, jetstream: bool, config: str, membership: str, variables: dict[str, str]
) -> AsyncIterator[NatsServer]:
    """A server that is yet to be started. ``membership`` is config that outlasts a reload."""
    with ExitStack() as resources:
        server = NatsServer(executable, jetstream, config, membership, variables, resources)
        try:
            yield server
        finally:
            with trio.CancelScope(shield=True):
                await server.kill()


@asynccontextmanager
async def nats_server(
    *,
    jetstream: bool = False,
    config: str = "",
    executable: str | os.PathLike[str] | None = None,
) -> AsyncIterator[NatsServer]:
    """Run the real nats-server on a free loopback port, with a temporary store.

    ``config`` is the text of a server configuration file. The program is ``executable``, else
    the one named by the ``NATS_SERVER`` environment variable, else the one on ``PATH``;
    `FileNotFoundError` says how to install it. It needs the real clock. Leaving the block, also
    by cancellation, kills the server and deletes the store.
    """
    async with prepared_server(find_executable(executable), jetstream, config, "", {}) as server:
        await server.start()
        yield server
