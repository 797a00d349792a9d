"""STOMP as bytes: the decoder and the encoder, with no I/O."""
