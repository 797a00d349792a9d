"""JetStream, built on the Core client's public calls and with no task of its own."""
