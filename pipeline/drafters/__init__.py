"""The shared backbone, one file per drafter, and the folders they are stored in."""
