"""moonlink beside its peers. Run `python -m tests.benchmarks --help`; see docs/performance.md."""
