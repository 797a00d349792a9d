"""Services: request handlers that can be discovered and monitored (NATS ADR-32)."""
