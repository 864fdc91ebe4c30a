"""Draft-and-verify decoding, and the figures taken from it."""
