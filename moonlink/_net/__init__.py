"""Bytes to and from one server: addresses, sockets, TLS and WebSocket."""
