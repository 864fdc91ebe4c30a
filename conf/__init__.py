"""The groups and recipes, and the demo corpus."""
