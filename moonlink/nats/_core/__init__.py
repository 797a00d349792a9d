"""Core NATS on the engine. STOMP has the same file names for the same jobs."""
