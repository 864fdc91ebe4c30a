"""From files to tokens, and from tokens to the rows of each training step."""
