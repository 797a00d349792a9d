"""Running handlers over any source of messages. It knows no protocol."""
