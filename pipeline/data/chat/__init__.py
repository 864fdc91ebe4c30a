"""Conversations in the target's own chat template."""
