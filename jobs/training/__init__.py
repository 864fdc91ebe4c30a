"""A training run: its record, its loop, resuming, held-out scores and stopping."""
