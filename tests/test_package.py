"""What a user of the installed package relies on: its names, its imports and its types."""

import inspect
import json
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import is_typeddict

import pytest

from tests import public_api

TESTS = Path(__file__).parent
EXTRAS = ("nkeys", "nacl", "wsproto", "opentelemetry", "pytest")


def test_the_public_api_is_the_pinned_one():
    pinned = (TESTS / "public_api.txt").read_text()
    advice = "if this is meant: python -m tests.public_api > tests/public_api.txt"
    assert public_api.describe().splitlines() == pinned.splitlines(), advice


@pytest.mark.parametrize("name", public_api.MODULES)
def test_a_package_has_no_public_name_beside_its_exports(name):
    module = import_module(name)
    assert len(set(module.__all__)) == len(module.__all__)
    ours = {
        attribute
        for attribute, value in vars(module).items()
        if attribute[0] != "_"
        and (inspect.isclass(value) or inspect.isfunction(value))
        and (value.__module__ == name or hasattr(module, "__path__"))
    }
    assert ours <= set(module.__all__)


@pytest.mark.parametrize(
    ("imported", "unwanted"),
    [
        ("moonlink", ("moonlink.nats", "moonlink.stomp", "cattrs")),
        ("moonlink.nats", ("moonlink.stomp",)),
        ("moonlink.stomp", ("moonlink.nats", "cattrs")),
    ],
)
def test_an_import_loads_no_other_protocol_and_no_extra(imported, unwanted):
    program = f"import json, sys, {imported}; print(json.dumps(list(sys.modules)))"
    loaded = set(json.loads(subprocess.check_output([sys.executable, "-Werror", "-c", program])))
    assert imported in loaded
    assert loaded & {*unwanted, *EXTRAS, "moonlink.testing"} == set()


def is_async(function):
    """Whether a caller awaits it, iterates it with ``async for`` or enters it."""
    function = inspect.unwrap(function)
    result = str(function.__annotations__.get("return"))
    return (
        inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
        or "AsyncContextManager" in result
    )


def test_every_async_call_says_what_cancelling_it_does():
    calls = {
        name: function
        for name, function in public_api.callables()
        if inspect.isfunction(function) and ".__" not in name and is_async(function)
    }
    assert {"moonlink.nats.connect", "moonlink.stomp.Client.rtt"} <= calls.keys()
    silent = [
        name
        for name, function in calls.items()
        if "cancel" not in (inspect.getdoc(function) or "").lower()
    ]
    assert silent == []


def test_every_public_class_and_call_has_a_docstring():
    bare = [
        name
        for name, value in [*public_api.exports(), *public_api.callables()]
        if (inspect.isclass(value) or inspect.isfunction(value))
        and ".__" not in name
        and not inspect.getdoc(value)
    ]
    assert bare == []


def touch_every_member():
    """Return a program that has each public function, attribute and method as an expression."""
    lines = [f"import {module}" for module in public_api.MODULES]
    for number, (name, value) in enumerate(public_api.exports()):
        if inspect.isclass(value):
            arguments = ", ".join("moonlink.nats.ObjectInfo" for _ in type_parameters(value))
            annotation = f"{name}[{arguments}]" if arguments else name
            lines.append(f"def touch_{number}(it: {annotation}) -> None:")
            lines.append(f"    print({name if public_api.is_built_by_users(value) else ''})")
            every = [*public_api.attributes(value), *public_api.members(value)]
            form = "it[{!r}]" if is_typeddict(value) else "it.{}"
            lines += [f"    print({form.format(member)})  # {name}" for member in every]
        elif inspect.isfunction(value):
            lines.append(f"print({name})")
    return "\n".join(lines) + "\n"


def type_parameters(cls):
    return getattr(cls, "__parameters__", ())


@pytest.mark.timeout(240)
def test_no_any_leaks_into_a_strictly_typed_program(tmp_path):
    # Outside the checkout and its configuration, so that mypy sees the package as a user's would.
    shutil.copy(TESTS / "typed_program.py", tmp_path)
    every_member = touch_every_member()
    (tmp_path / "every_member.py").write_text(every_member)
    (tmp_path / "leaky.py").write_text("import json\nprint(json.loads('1'))\n")
    (tmp_path / "mypy.ini").write_text("[mypy]\n")
    options = ["--strict", "--disallow-any-expr", "--no-error-summary", "--cache-dir=/dev/null"]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "."], cwd=tmp_path, capture_output=True, text=True
    )

    def quote(match):
        return f"{every_member.splitlines()[int(match[1]) - 1].strip()}:"

    complaints = re.sub(r"every_member\.py:(\d+):", quote, checked.stdout + checked.stderr)
    # The one leak that was planted shows that a leak would be found.
    assert complaints == 'leaky.py:2: error: Expression has type "Any"  [misc]\n'
