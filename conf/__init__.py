"""The YAML defaults and recipes, and the demo corpus."""
