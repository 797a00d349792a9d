"""Object stores (NATS ADR-20)."""
