"""Drafters as engines load them: export, other trainers' formats, and launch commands."""
