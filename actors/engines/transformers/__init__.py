"""The target in Transformers."""
