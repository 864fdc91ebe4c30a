"""What the user sees: the console, metrics, W&B and the report."""
