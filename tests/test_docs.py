"""The manual is true: its programs run, its links lead somewhere, and its limits are the code's."""

import ast
import dataclasses
import inspect
import os
import pkgutil
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import unquote

import pytest
import trio

import moonlink
from moonlink import testing
from tests import public_api
from tests.stomp import brokers
from tests.support import port_of, real_nats_server

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)

FENCE = re.compile(r"^```(?P<language>.*)\n(?P<code>(?:.*\n)*?)```$", re.M)
NATS_ADDRESS, STOMP_ADDRESS = "127.0.0.1:4222", "127.0.0.1:61613"
DEFAULT_PORTS = (80, 443, 4222, 61613, 61614)

# Runs a file as __main__. Whatever the file says, it can dial only loopback, and no barred port.
RUNNER = """
import runpy, sys

def guard(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1", None):
        raise SystemExit(f"the program looked up {arguments[0]}")
    if event == "socket.connect" and (arguments[1][0] != "127.0.0.1" or arguments[1][1] in barred):
        raise SystemExit(f"the program dialled {arguments[1]}")

path, barred = sys.argv[1], set(map(int, sys.argv[2:]))
del sys.argv[1:]
sys.addaudithook(guard)
runpy.run_path(path, run_name="__main__")
"""

RUN_ITS_TESTS = """
if __name__ == "__main__":
    raise SystemExit(pytest.main([__file__, "-p", "no:cacheprovider"]))
"""


def prose(page):
    return FENCE.sub("", page.read_text())


def needs_real_stomp_broker(code):
    return STOMP_ADDRESS in code and re.search("durable|selector", code)


def blocks_of(page):
    return [each["code"] for each in FENCE.finditer(page.read_text()) if each[1] == "python"]


def programs():
    for page in PAGES:
        for number, code in enumerate(blocks_of(page), 1):
            marks = pytest.mark.xdist_group("activemq") if needs_real_stomp_broker(code) else ()
            yield pytest.param(code, id=f"{name_of(page)}-{number}", marks=marks)


async def run(code, directory, barred_ports=DEFAULT_PORTS):
    (directory / "program.py").write_text(code)
    finished = await trio.run_process(
        [sys.executable, "-Werror", "-c", RUNNER, "program.py", *map(str, barred_ports)],
        cwd=directory,
        env={name: value for name, value in os.environ.items() if not name.endswith("_URL")},
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )
    return finished.returncode, (finished.stdout + finished.stderr).decode()


@pytest.fixture
def real_stomp_broker(code):
    try:
        return brokers.shared("activemq") if needs_real_stomp_broker(code) else None
    except brokers.BrokerMissing as missing:
        pytest.skip(str(missing))


@pytest.mark.parametrize("code", list(programs()))
async def test_a_program_runs(code, real_stomp_broker, tmp_path):
    tree = ast.parse(code)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    never_called = [
        node.name
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and not (node.name in used or node.decorator_list)
    ]
    assert never_called == []
    if "def test_" in code:
        code += RUN_ITS_TESTS
        (tmp_path / "invoices.py").write_text(blocks_of(ROOT / "docs" / "tutorial.md")[0])

    async with AsyncExitStack() as stack:
        if NATS_ADDRESS in code:
            server = await stack.enter_async_context(real_nats_server(jetstream=True))
            code = code.replace(NATS_ADDRESS, f"127.0.0.1:{port_of(server.url)}")
        if STOMP_ADDRESS in code:
            broker = real_stomp_broker or await stack.enter_async_context(testing.stomp_peer())
            code = code.replace(STOMP_ADDRESS, f"127.0.0.1:{port_of(broker.url)}")
        status, output = await run(code, tmp_path)
    assert status == 0, output
    assert "Exception ignored" not in output


async def test_a_program_cannot_dial_a_barred_port(nats_peer, tmp_path):
    port = port_of(nats_peer.url)
    code = f"import socket\nwith socket.socket() as s:\n    s.connect(('127.0.0.1', {port}))\n"
    assert await run(code, tmp_path) == (0, "")
    refusal = f"the program dialled ('127.0.0.1', {port})\n"
    assert await run(code, tmp_path, barred_ports=[port]) == (1, refusal)


@each_page
def test_no_python_block_escapes_the_run(page):
    assert not re.search("```|~~~", prose(page)), "a fence is indented, unclosed or of tildes"
    for block in FENCE.finditer(page.read_text()):
        if block["language"] != "python":
            assert not block["language"].lower().startswith("py")
            assert not re.search(r"^\s*(async (def|with)|from moonlink|import )", block[2], re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_resolve(page):
    text = prose(page)
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r"^\[.+\]: (\S+)", text, re.M):
        if "://" not in link:
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*\]\(docs/(.*?)\)", PAGES[0].read_text(), re.M))
    pages = [*DOCS.glob("*.md"), *DOCS.glob("recipes/*.md")]
    assert listed == {name_of(page) for page in pages if page.name != "index.md"}


def test_the_reference_has_every_public_name_once():
    text = "".join(page.read_text() for page in DOCS.glob("reference/*.md"))
    markers = re.findall(r"<!-- api ([\w.]+):([\w\s]+)-->", text)
    listed = [f"{module}.{name}" for module, names in markers for name in names.split()]
    modules = [each.name for each in pkgutil.walk_packages(moonlink.__path__, "moonlink.")]
    public = [
        f"{module}.{name}"
        for module in ["moonlink", *modules]
        if "._" not in module
        for name in pkgutil.resolve_name(module).__all__
    ]
    assert sorted(listed) == sorted(set(public) - set(modules))


def rows_of_limits(width):
    lines = (ROOT / "docs" / "limits.md").read_text().splitlines()
    rows = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")]
    return [row for row in rows if len(row) == width and row[-1] != "At the limit"]


def quantities(cell):
    units = {"KiB": 2**10, "MiB": 2**20, "ms": 0.001}
    found = re.findall(r"(\d+(?:[,.]\d+)*) ?(KiB|MiB|ms)?", cell)
    return [float(number.replace(",", "")) * units.get(unit, 1) for number, unit in found]


def real_defaults():
    """Map each call's name and option to its default. An option object gives its fields too."""
    defaults = {}
    for name, function in public_api.callables():
        for option, parameter in inspect.signature(function).parameters.items():
            call, default = name.removeprefix("moonlink."), parameter.default
            defaults[call, option] = default
            if isinstance(default, moonlink.SendBudget):
                defaults[call, f"{option}.max_items"] = default.max_items
                defaults[call, f"{option}.max_bytes"] = default.max_bytes
    return defaults


def test_the_table_of_defaults_is_right_and_whole():
    documented = {}
    for calls, option, cell, _ in rows_of_limits(4):
        [value] = [eval(cell.strip("`"), vars(moonlink))] if "`" in cell else quantities(cell)
        documented |= {(call.strip("`"), option.strip("`")): value for call in calls.split(", ")}
    real = real_defaults()
    assert documented == {key: real[key] for key in documented}
    for key, value in real.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, moonlink.SendBudget):
            assert value == type(value)() or key in documented, "it differs from its class's own"
    numbers = {key for key, value in real.items() if type(value) in (int, float) and value > 0}
    # These describe a server, a message or what is asked for, and limit nothing.
    assert numbers - documented.keys() <= {
        ("nats.ServerInfo", "max_payload"),
        ("nats.JetStream.increment", "by"),
        ("nats.Consumer.fetch", "max_messages"),
        ("testing.nats_cluster", "size"),
        ("testing.jetstream_message", "stream_seq"),
        ("testing.jetstream_message", "num_delivered"),
    }


FIXED_LIMITS = {
    "A mailbox that nobody": ("_engine.mailbox", "_UNREAD_MESSAGES, _UNREAD_BYTES"),
    "A mailbox with no": ("_engine.mailbox", "ROOMY_MESSAGES, ROOMY_BYTES"),
    "The wait for slow": ("_engine.mailbox", "_FOR_ALL, _PERIOD"),
    "A task's turn": ("_engine.tasks", "TURN, _CALLS_PER_TURN"),
    "Queued subscribe": ("_engine.outbox", "_CONTROL_ITEMS, _CONTROL_BYTES"),
    "One write": ("_engine.link", "BATCH_BYTES, WIDEST"),
    "Unread events": ("_engine.reports", "_EVENTS_KEPT"),
    "Log lines": ("_engine.reports", "_LOG_LINES, _LOG_PERIOD"),
    "Refusals kept": ("_engine.reports", "_REFUSALS_KEPT"),
    "A NATS subject": ("nats._wire.encoder", "_MAX_NAME_BYTES"),
    "A NATS client's name": ("nats._core.handshake", "_MAX_NAME_BYTES"),
    "A control line": ("nats._wire.decoder", "MAX_LINE_BYTES, _MAX_BRACKETS"),
    "NATS messages written": ("nats._core.protocol", "_MAX_UNCONFIRMED_WEIGHT"),
    "The time that a queue": ("nats._core.protocol", "_INTEREST_SPREADS_WITHIN"),
    "Error 503s": ("nats._service.service", "_MAX_REFUSALS_OWED"),
    "The wait for replies": ("_engine.link", "_LAST_CALL"),
    "The pause before a JetStream": ("nats._jetstream.publishing", "_RETRY_PAUSE"),
    "Messages that `consume()`": ("nats._jetstream.prefetch", "MAX_PREFETCH, _LOOKAHEAD"),
    "Unread messages of an": ("nats._jetstream.sources", "_MOST_UNCONTROLLED"),
    "All of a client's": (
        "nats._jetstream.prefetch",
        "_BACKLOG_BYTES, _WAITING_BYTES, _SINGLE_BYTES",
    ),
    "The life of an": ("nats._jetstream.ordered", "_INACTIVE_THRESHOLD"),
    "The pause after a dead": ("_workers.policy", "_FIRST_PAUSE, _LONGEST_PAUSE"),
    "Jobs whose count": ("_workers.records", "_RECORDS_KEPT"),
    "A dead letter's reason": ("_workers.policy", "_MAX_REASON_CHARACTERS"),
    "A bucket's history": ("nats._stores.kv.management", "_MAX_HISTORY"),
    "An object's chunk": ("nats._stores.objects.store", "_CHUNK_SIZE"),
    "Your own headers": ("stomp._core.sender", "MAX_CUSTOM_HEADERS"),
    "STOMP prefetch": ("stomp._core.session", "MAX_PREFETCH"),
    "STOMP receipts": ("stomp._core.parcels", "MAX_PENDING"),
    "The first receipt": ("stomp._core.subscription", "FIRST_RECEIPT_TIMEOUT"),
    "Private replies": ("stomp._core.requests", "MAX_LASTING_QUEUES"),
    "A STOMP publisher's": ("stomp._core.publisher", "MAX_LOST_LINKS"),
    "A NATS peer's backlog": ("testing._nats_peer", "_MAX_BACKLOG_BYTES"),
}


def test_the_table_of_fixed_limits_is_right():
    rows = rows_of_limits(3)
    assert len(rows) == len(FIXED_LIMITS)
    for limit, cell, _ in rows:
        [(module, constants)] = [v for start, v in FIXED_LIMITS.items() if limit.startswith(start)]
        real = eval(f"[{constants}]", vars(pkgutil.resolve_name(f"moonlink.{module}")))
        assert quantities(cell) == pytest.approx(real), limit
