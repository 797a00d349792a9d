"""moonlink beside its rivals. Run `python -m tools.benchmarks --help`; see docs/performance.md."""
