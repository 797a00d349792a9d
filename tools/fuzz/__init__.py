"""Fuzzing of the parsers: ``nox -s fuzz``. The targets are plain functions of bytes."""
