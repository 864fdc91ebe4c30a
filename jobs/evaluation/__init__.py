"""Measuring a drafter by real decoding."""
