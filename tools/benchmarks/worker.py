"""The contestant's process. It imports nothing of the harness that it can do without."""

import cProfile
import gc
import os
import signal
import sys
import traceback
from importlib import import_module

from . import contestants
from .job import Meter, TrialFailed, expect


def serve(protocol, name, pipe, credit, baseline):
    """Run each job that comes down the pipe, and send back its result or its failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The harness ends this process.
    try:
        if name == contestants.BASELINE:
            sys.path.insert(0, baseline)
            expect(
                "the baseline's source",
                import_module("moonlink").__path__,
                [f"{baseline}/moonlink"],
            )
        elif name in contestants.OURS:
            has_c = name != contestants.WITHOUT_C
            os.environ["MOONLINK_NO_SPEEDUPS"] = "" if has_c else "1"
            expect("moonlink.HAS_SPEEDUPS", import_module("moonlink").HAS_SPEEDUPS, has_c)
        contestant = contestants.load(protocol, name)
        pipe.send(None)
        while True:
            job, profile_file = pipe.recv()
            gc.collect()
            profiler = cProfile.Profile() if profile_file else None
            meter = Meter(job, credit, profiler)
            contestant.run(getattr(contestant, job.scenario), job, meter)
            if profiler:
                profiler.dump_stats(profile_file)
            pipe.send(meter.result())
    except Exception:
        pipe.send(TrialFailed(traceback.format_exc()))
