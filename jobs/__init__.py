"""One entry for each command, the training loop, and what the user sees."""
