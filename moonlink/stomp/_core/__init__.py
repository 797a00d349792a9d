"""STOMP on the engine. Core NATS has the same file names for the same jobs."""
