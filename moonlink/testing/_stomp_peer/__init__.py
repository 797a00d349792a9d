"""The in-process STOMP broker. It shares only the codec with the client, which it is to check."""
