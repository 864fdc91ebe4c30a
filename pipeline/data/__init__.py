"""From files to tokens, and from tokens to the micro-batches of each training step."""
