"""The contestant's process. It imports nothing of the harness that it can do without."""

import cProfile
import signal
import traceback

from . import contestants
from .job import Meter, TrialFailed


def serve(protocol, name, pipe, credit):
    """Run each job that comes down the pipe, and send back its result or its failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The harness ends this process.
    try:
        contestant = contestants.load(protocol, name)
        while True:
            job, profile_file = pipe.recv()
            profiler = cProfile.Profile() if profile_file else None
            meter = Meter(job, credit, profiler)
            contestant.run(getattr(contestant, job.scenario), job, meter)
            if profiler:
                profiler.dump_stats(profile_file)
            pipe.send(meter.result())
    except Exception:
        pipe.send(TrialFailed(traceback.format_exc()))
