"""A training run: its plan, its loop, resuming, held-out scores and stopping."""
