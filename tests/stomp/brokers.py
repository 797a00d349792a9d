"""ActiveMQ and RabbitMQ, run from temporary folders with every listener on loopback.

    with activemq() as broker:          # or rabbitmq(); `shared(name)` starts one once per process
        async with stomp.connect(broker.url, **LOGIN) as client: ...

These are synchronous, because a broker takes seconds to start and outlives any one `trio.run`.
Besides `LOGIN` there are the users in `PASSWORDS`, of whom ``reader`` may not send. A client that
gives no login is let in too, with the rights of `LOGIN`.

ActiveMQ and RabbitMQ 3.10 are Debian's. RabbitMQ 4.2 and 4.3 are in the tests' cache, where
``python -m tests.support.install rabbitmq-4.2`` (or ``rabbitmq-4.3``) puts them.
"""

import atexit
import functools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import trustme

from moonlink.testing._ports import reserved_port
from tests.support.executables import cache_folder

PASSWORDS = {"test": "secret", "reader": "secret", "colon": "a:b", "slash": "a\\cb"}
LOGIN = {"user": "test", "password": "secret"}

ACTIVEMQ_HOME = Path(os.environ.get("ACTIVEMQ_HOME", "/usr/share/activemq"))
RABBITMQ_BIN = Path(os.environ.get("RABBITMQ_BIN", "/usr/lib/rabbitmq/bin"))
START_TIMEOUT = 120


class BrokerMissing(Exception):
    """The broker is not installed. The text says how to install it."""


@dataclass
class Broker:
    name: str
    folder: Path
    port: int
    tls_port: int
    ws_port: int | None = None
    wss_port: int | None = None
    last_start_up_line: str = field(default="", repr=False)
    command: list = field(default_factory=list, repr=False)
    environment: dict | None = field(default=None, repr=False)
    process: subprocess.Popen | None = field(default=None, repr=False)

    @property
    def url(self):
        return f"stomp://127.0.0.1:{self.port}"

    @property
    def login_url(self):
        """The URL with `LOGIN` in it."""
        return f"stomp://{LOGIN['user']}:{LOGIN['password']}@127.0.0.1:{self.port}"

    @property
    def tls_url(self):
        return f"stomp+ssl://127.0.0.1:{self.tls_port}"

    @property
    def ws_url(self):
        return self.ws_port and f"ws://127.0.0.1:{self.ws_port}/ws"

    @property
    def wss_url(self):
        return self.wss_port and f"wss://127.0.0.1:{self.wss_port}/ws"

    @property
    def ca_file(self):
        return self.folder / "ca.pem"

    def start(self):
        """Start the broker, or start it again on the same ports and data, and wait for it."""
        log = self.folder / "broker.log"
        earlier = log.stat().st_size if log.exists() else 0
        self.process = _spawn(self.command, self.environment, log)
        deadline = time.monotonic() + START_TIMEOUT
        # RabbitMQ takes logins while it is still starting, and may then stall in the next one.
        while not (
            self.last_start_up_line.encode() in log.read_bytes()[earlier:] and self._answers()
        ):
            if (status := self.process.poll()) is not None or time.monotonic() > deadline:
                self.kill()
                why = "it never answered" if status is None else f"exit status {status}"
                raise RuntimeError(f"{self.name} did not start ({why}):\n{self._logs()}")
            time.sleep(0.1)

    def _logs(self):
        # Whole, as the folder is about to go, and the cause comes long before the stack traces end.
        logs = sorted(self.folder.glob("*.log"))
        return "\n".join(f"--- {log.name}\n{log.read_text(errors='replace')}" for log in logs)

    def kill(self):
        if self.process is not None:
            _kill(self.process)

    def _answers(self):
        hello = "CONNECT\naccept-version:1.2\nhost:/\nlogin:{user}\npasscode:{password}\n\n\0"
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as probe:
                probe.sendall(hello.format(**LOGIN).encode())
                if not probe.recv(4096).startswith(b"CONNECTED"):
                    return False
            for port in filter(None, (self.tls_port, self.ws_port, self.wss_port)):
                socket.create_connection(("127.0.0.1", port), timeout=5).close()
        except OSError:
            return False
        return True


def _spawn(command, environment, log):
    # Where it exists, setpriv ends the broker even if this process is killed outright.
    guard = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
    with log.open("a") as output:
        return subprocess.Popen(
            guard + command,
            env=environment,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def _kill(process):
    process.kill()
    process.wait()


@contextmanager
def _reserved_ports(count):
    # A port that was merely free can go to any outgoing connection before the broker binds it.
    with ExitStack() as stack:
        yield [stack.enter_context(reserved_port()) for _ in range(count)]


@contextmanager
def _folder(name, how_to_get, *programs):
    for program in programs:
        if not (shutil.which(program) or os.path.isfile(program)):
            raise BrokerMissing(how_to_get)
    with tempfile.TemporaryDirectory(prefix=f"moonlink-{name}-") as path:
        folder, authority = Path(path), trustme.CA()
        certificate = authority.issue_cert("localhost", "127.0.0.1")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        yield folder


@contextmanager
def _running(broker):
    try:
        broker.start()
        yield broker
    finally:
        broker.kill()


ACTIVEMQ_XML = """\
<beans xmlns="http://www.springframework.org/schema/beans"
       xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
       xsi:schemaLocation="
         http://www.springframework.org/schema/beans
         http://www.springframework.org/schema/beans/spring-beans.xsd
         http://activemq.apache.org/schema/core
         http://activemq.apache.org/schema/core/activemq-core.xsd">
  <broker xmlns="http://activemq.apache.org/schema/core" brokerName="test" useJmx="false"
          dataDirectory="{folder}/data" schedulerSupport="true">
    <destinationPolicy><policyMap><policyEntries>
      <policyEntry queue="tiny.>" memoryLimit="256kb" producerFlowControl="true">
        <pendingQueuePolicy><vmQueueCursor/></pendingQueuePolicy>
      </policyEntry>
    </policyEntries></policyMap></destinationPolicy>
    <persistenceAdapter>
      <kahaDB directory="{folder}/data/kahadb" journalMaxFileLength="4mb"/>
    </persistenceAdapter>
    <plugins>
      <simpleAuthenticationPlugin anonymousAccessAllowed="true" anonymousGroup="anyone">
        <users>{users}</users>
      </simpleAuthenticationPlugin>
      <authorizationPlugin><map><authorizationMap><authorizationEntries>
        <authorizationEntry queue=">" read="anyone,readers" write="anyone" admin="anyone,readers"/>
        <authorizationEntry topic=">" read="anyone,readers" write="anyone" admin="anyone,readers"/>
      </authorizationEntries></authorizationMap></map></authorizationPlugin>
    </plugins>
    <sslContext>
      <sslContext keyStore="file:{folder}/server.p12" keyStoreType="PKCS12"
                  keyStorePassword="throwaway"/>
    </sslContext>
    <systemUsage><systemUsage>
      <memoryUsage><memoryUsage limit="256mb"/></memoryUsage>
      <storeUsage><storeUsage limit="1gb"/></storeUsage>
      <tempUsage><tempUsage limit="256mb"/></tempUsage>
      <jobSchedulerUsage><jobSchedulerUsage limit="256mb"/></jobSchedulerUsage>
    </systemUsage></systemUsage>
    <transportConnectors>
      <transportConnector name="tls" uri="stomp+ssl://127.0.0.1:{tls_port}"/>
      <transportConnector name="tcp" uri="stomp://127.0.0.1:{port}"/>
    </transportConnectors>
  </broker>
</beans>
"""

ACTIVEMQ_LOGGING = """\
log4j.rootLogger=INFO, out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.layout=org.apache.log4j.SimpleLayout
"""


@contextmanager
def activemq():
    """Run ActiveMQ Classic with its scheduler. ``/queue/tiny.*`` blocks senders at 256 kB."""
    jar = ACTIVEMQ_HOME / "bin/activemq.jar"
    with (
        _folder(
            "activemq", "ActiveMQ (apt-get install activemq)", jar, "java", "openssl"
        ) as folder,
        _reserved_ports(2) as ports,
    ):
        port, tls_port = ports
        users = "".join(
            f'<authenticationUser username="{user}" password="{password}" '
            f'groups="{"readers" if user == "reader" else "anyone"}"/>'
            for user, password in PASSWORDS.items()
        )
        (folder / "activemq.xml").write_text(
            ACTIVEMQ_XML.format(
                folder=folder,
                port=port,
                tls_port=tls_port,
                users=users,
            )
        )
        (folder / "log4j.properties").write_text(ACTIVEMQ_LOGGING)
        export = "openssl pkcs12 -export -in server.pem -inkey server.key -out server.p12"
        subprocess.run([*export.split(), "-passout", "pass:throwaway"], cwd=folder, check=True)
        properties = {
            "java.net.preferIPv4Stack": "true",
            "java.io.tmpdir": folder,
            "activemq.idgenerator.hostname": "localhost",
            # Without this the broker briefly binds a wildcard socket to get a unique number.
            "activemq.idgenerator.localport": port,
            "activemq.home": ACTIVEMQ_HOME,
            "activemq.base": folder,
            "activemq.conf": folder,
            "activemq.data": folder / "data",
        }
        command = [
            *("java", "-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"),
            "-XX:-UsePerfData",
            *(f"-D{name}={value}" for name, value in properties.items()),
            *("-jar", jar, "start", f"xbean:file:{folder}/activemq.xml"),
        ]
        with _running(Broker("activemq", folder, port, tls_port, command=command)) as broker:
            yield broker


RABBITMQ_CONF = """\
listeners.tcp = none
distribution.listener.interface = 127.0.0.1
load_definitions = {folder}/definitions.json
stomp.default_user = test
stomp.default_pass = secret
stomp.listeners.tcp.1 = 127.0.0.1:{broker.port}
stomp.listeners.ssl.1 = 127.0.0.1:{broker.tls_port}
ssl_options.cacertfile = {folder}/ca.pem
ssl_options.certfile = {folder}/server.pem
ssl_options.keyfile = {folder}/server.key
ssl_options.verify = verify_none
ssl_options.fail_if_no_peer_cert = false
web_stomp.tcp.ip = 127.0.0.1
web_stomp.tcp.port = {broker.ws_port}
web_stomp.ssl.ip = 127.0.0.1
web_stomp.ssl.port = {broker.wss_port}
web_stomp.ssl.cacertfile = {folder}/ca.pem
web_stomp.ssl.certfile = {folder}/server.pem
web_stomp.ssl.keyfile = {folder}/server.key
"""


@contextmanager
def rabbitmq(series="3"):
    """Run RabbitMQ with its STOMP and Web STOMP plugins, and no AMQP listener."""
    # The rabbitmq-server on PATH is a wrapper that changes user; this is the script behind it.
    server, epmd, path = RABBITMQ_BIN / "rabbitmq-server", "epmd", os.environ["PATH"]
    how_to_get = "RabbitMQ 3 (apt-get install rabbitmq-server)"
    if series != "3":
        prefix = cache_folder() / f"rabbitmq-{series}"
        server = prefix / "lib/rabbitmq/sbin/rabbitmq-server"
        epmd, path = prefix / "bin/epmd", f"{prefix}/bin:{path}"
        how_to_get = f"RabbitMQ {series} (python -m tests.support.install {prefix.name})"
    with _folder("rabbitmq", how_to_get, server, epmd) as folder, ExitStack() as stack:
        *ports, epmd_port, distribution_port = stack.enter_context(_reserved_ports(6))
        environment = {
            "PATH": path,
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd_port),
            "ERL_AFLAGS": (
                "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
                # Busy-waiting makes every Erlang program, rabbitmqctl too, crawl on a busy machine.
                " +sbwt none +sbwtdcpu none +sbwtdio none"
            ),
            "RABBITMQ_NODENAME": f"stomp{ports[0]}@localhost",
            "RABBITMQ_DIST_PORT": str(distribution_port),
            "RABBITMQ_CONF_ENV_FILE": f"{folder}/none.conf",
            "RABBITMQ_CONFIG_FILE": f"{folder}/rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": f"{folder}/advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{folder}/enabled_plugins",
            "RABBITMQ_MNESIA_BASE": f"{folder}/data",
            "RABBITMQ_LOG_BASE": f"{folder}/log",
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 2:2",
            "RUNNING_UNDER_SYSTEMD": "true",  # The script then becomes the VM, so we can end it.
        }
        broker = Broker("rabbitmq", folder, *ports, command=[server], environment=environment)
        broker.last_start_up_line = "Server startup complete"
        rights = {"vhost": "/", "configure": ".*", "read": ".*"}
        definitions = {
            "vhosts": [{"name": "/"}],
            "users": [{"name": u, "password": p, "tags": ""} for u, p in PASSWORDS.items()],
            "permissions": [
                {"user": user, "write": "^$" if user == "reader" else ".*", **rights}
                for user in PASSWORDS
            ],
        }
        (folder / "definitions.json").write_text(json.dumps(definitions))
        (folder / "rabbitmq.conf").write_text(RABBITMQ_CONF.format(folder=folder, broker=broker))
        (folder / "enabled_plugins").write_text("[rabbitmq_stomp,rabbitmq_web_stomp].\n")
        # The epmd that Erlang would start for itself is a daemon that outlives the broker.
        private_epmd = [epmd, "-address", "127.0.0.1", "-port", str(epmd_port)]
        stack.callback(_kill, _spawn(private_epmd, environment, folder / "epmd.log"))
        yield stack.enter_context(_running(broker))


def rabbitmqctl(broker, *arguments, stderr=None):
    """Run ``rabbitmqctl`` on this node, and return what it printed."""
    command = [broker.command[0].with_name("rabbitmqctl"), *arguments]
    return subprocess.check_output(
        command, env=broker.environment, cwd=broker.folder, stderr=stderr, text=True
    )


LAUNCHERS = {
    "activemq": activemq,
    "rabbitmq": rabbitmq,
    "rabbitmq4": functools.partial(rabbitmq, series="4.2"),
    "rabbitmq43": functools.partial(rabbitmq, series="4.3"),
}


@functools.cache
def shared(name):
    """Return this process's one broker of that name, started at first use and ended at exit.

    Call it from the main thread: a broker dies with the thread that started it.
    """
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(LAUNCHERS[name]())


def marks(name):
    """A test shares its worker with the others on that broker, and may be the one to start it."""
    if name not in LAUNCHERS:
        return []
    mark = pytest.mark
    return [mark.stomp_broker, mark.xdist_group(name), mark.timeout(START_TIMEOUT + 60)]
