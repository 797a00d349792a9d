"""The STOMP client."""
