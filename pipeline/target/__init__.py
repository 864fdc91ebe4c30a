"""The frozen target: its description, the vocabulary it shares with the drafter, and the model itself."""
