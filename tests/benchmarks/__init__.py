"""moonlink beside its rivals. Run `python -m tests.benchmarks --help`; see docs/performance.md."""
