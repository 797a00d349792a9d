"""Timing a client's turns by trio's clock, so that a test does the same thing each time."""

import sys
from time import perf_counter

import trio


def pace_by_trios_clock(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("moonlink.") and getattr(module, "clock", None) is perf_counter:
            monkeypatch.setattr(module, "clock", trio.current_time)
