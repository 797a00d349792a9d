"""The project's checks. ``nox`` runs the everyday ones, and ``nox --list`` shows them all."""

import os
import sys
import tempfile
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
PYTHONS = nox.project.python_versions(PROJECT)
PYTEST = ("pytest", "-n", "3")
SAYS_SPEEDUPS = "import moonlink; assert moonlink.HAS_SPEEDUPS is {}"

nox.needs_version = ">=2025.2.9"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "types", "tests-{}.{}".format(*sys.version_info), "examples"]

# pyenv's shims answer only for the version that is selected, and hide the others.
PYENV = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
for version in PYTHONS:
    for programs in sorted(PYENV.glob(f"versions/{version}.*/bin")):
        os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"


def install_for_tests(session, *more):
    session.install("-e", ".[test]", *more)


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


@nox.session
def lint(session):
    """Check style, formatting and the directions of imports."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session):
    """Check the source with mypy --strict."""
    session.install("-e", ".[nkeys,websocket,otel]", *group("types"))
    session.run("mypy", "--strict")


@nox.session(python=PYTHONS)
def tests(session):
    """Run the tests and require 95% branch coverage. With arguments for pytest, only run them."""
    install_for_tests(session)
    if session.posargs:
        session.run("pytest", *session.posargs)
        return
    session.run("coverage", "erase")
    session.run("coverage", "run", "-m", *PYTEST)
    session.run("coverage", "combine", "--quiet")
    session.run("coverage", "report")


@nox.session(python="3.12")  # Which spares CI a run of `tests` on that version.
def lowest(session):
    """Run the tests without the C module, and on the lowest declared dependencies."""
    pins = [needed.replace(">=", "==") for needed in PROJECT["project"]["dependencies"]]
    install_for_tests(session, *pins)
    session.run(*PYTEST, *session.posargs, env={"MOONLINK_NO_SPEEDUPS": "1"})


@nox.session
def slow(session):
    """Run the tests that take too long for every day."""
    install_for_tests(session)
    session.run(*PYTEST, "-m", "slow", *session.posargs)


@nox.session
@nox.parametrize("series", ["2.9", "2.10"], ids=["2.9", "2.10"])
def old_servers(session, series):
    """Run the Core NATS tests on an older nats-server."""
    install_for_tests(session)
    program = session.run("python", "-m", "tests.support", series, silent=True, stderr=None)
    selection = session.posargs or ["tests/nats", "tests/testing"]
    session.run(*PYTEST, *selection, env={"NATS_SERVER": program.strip()})


@nox.session
@nox.parametrize("series", ["2.11", "2.12", "2.14"], ids=["2.11", "2.12", "2.14"])
def middle_servers(session, series):
    """Run the tests of JetStream and the stores on a nats-server between 2.10 and the newest."""
    install_for_tests(session)
    selection = session.posargs or ["tests/jetstream", "tests/stores", "tests/released"]
    session.run(*PYTEST, "-k", series, *selection, env={"MOONLINK_NATS_SERIES": series})


@nox.session
def examples(session):
    """Run each example by itself and against a real nats-server."""
    install_for_tests(session)
    session.run("python", "-m", "tests.support.run_examples")


@nox.session
def package(session):
    """Build, install from the wheel, from git and with no compiler, and install each extra."""
    install_for_tests(session, "build", "twine")
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        # The wheel is built from the sdist, which proves that complete too.
        session.run("python", "-m", "build", "--outdir", scratch / "dist")
        session.run("twine", "check", "--strict", *(scratch / "dist").iterdir())
        [wheel] = (scratch / "dist").glob("*.whl")
        [sdist] = (scratch / "dist").glob("*.tar.gz")
        sources = {"wheel": wheel, "git": f"git+{Path.cwd().as_uri()}", "plain": sdist}
        for name, source in sources.items():
            python = scratch / name / "bin" / "python"
            session.run("python", "-m", "venv", scratch / name)
            env = {"PATH": str(python.parent)} if name == "plain" else {}  # It has no compiler.
            session.run(python, "-m", "pip", "install", "--quiet", source, env=env, external=True)
            session.run(python, "-I", "-c", SAYS_SPEEDUPS.format(name != "plain"), external=True)
            session.run("python", "-m", "tests.support.run_examples", python)
        session.run("python", "-m", "tests.support.install_extras", scratch / "wheel", wheel)


@nox.session
def docs(session):
    """Build the manual and the API reference in build/docs. A warning is a failure."""
    session.install("-e", ".[nkeys,websocket,otel]", *group("docs"))
    session.run("sphinx-build", "-W", "--keep-going", "-E", "docs", "build/docs", *session.posargs)


@nox.session
def chaos(session):
    """Break links and servers at random under load, and check every outcome."""
    install_for_tests(session)
    session.run("python", "-m", "tools.chaos", *session.posargs)


@nox.session
def fuzz(session):
    """Fuzz the parsers. The argument is the seconds for each."""
    session.install("-e", ".[nkeys,websocket]", *group("fuzz"))
    session.run("python", "-m", "tools.fuzz", *session.posargs)


@nox.session
def sanitize(session):
    """Fuzz the C module under AddressSanitizer and UBSan. The argument is the seconds."""
    session.install("-e", ".")
    session.run("python", "-m", "tools.fuzz.sanitized", *session.posargs)


@nox.session(python="3.13")
def bench(session):
    """Measure moonlink beside the other clients, some of which need Python 3.13."""
    install_for_tests(session, "-r", "tools/benchmarks/requirements.txt")
    session.run("python", "-m", "tools.benchmarks", *session.posargs)
