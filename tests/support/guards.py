"""A pytest plugin that keeps the suite honest: no test hangs, and in CI none is skipped.

Elsewhere one line says what was skipped, and how to get it.
"""

import os
import signal
import traceback

import pytest
import trio

HUNG = pytest.StashKey[str]()


def _frames(coroutine):
    while coroutine is not None:
        if frame := getattr(coroutine, "cr_frame", None):
            yield frame, frame.f_lineno
        coroutine = getattr(coroutine, "cr_await", None)


def _describe(task):
    stack = "".join(traceback.StackSummary.extract(_frames(task.coro)).format())
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return f"task {task.name}\n{stack}" + "".join(map(_describe, children))


def pytest_configure():
    # A shell starts its background jobs with SIGINT ignored, and trio then leaves it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item, settings):
    """Interrupt trio as Ctrl-C does, so that blocks are left and child processes stopped.

    An exception thrown straight from the signal handler would abandon the loop with all its tasks.
    """

    def expire(number, frame):
        verdict = f"still running after {settings.timeout} s"
        try:
            root = trio.lowlevel.current_root_task()
        except RuntimeError:
            root = None
        if root is None or HUNG in item.stash:
            pytest.fail(item.stash.get(HUNG, verdict))
        item.stash[HUNG] = f"{verdict}\n{_describe(root)}"
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, settings.timeout, 10)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_cancel_timer(item):
    signal.setitimer(signal.ITIMER_REAL, 0)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
    except BaseException:
        if HUNG not in item.stash:
            raise
    if HUNG in item.stash:
        pytest.fail(item.stash[HUNG], pytrace=False)
    return result


def _forbid_skip(report):
    if report.skipped and os.environ.get("MOONLINK_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"MOONLINK_NO_SKIPS is set, and this was skipped: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def pytest_terminal_summary(terminalreporter):
    if skipped := terminalreporter.stats.get("skipped"):
        reasons = sorted({report.longrepr[2].removeprefix("Skipped: ") for report in skipped})
        wanted = "; ".join(reasons)
        terminalreporter.write_line(f"Skipped {len(skipped)} tests for want of: {wanted}")
