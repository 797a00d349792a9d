"""The vocabulary of every layer: errors, outcomes, options, events, headers. No I/O, no tasks."""
