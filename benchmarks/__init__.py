"""The scripts behind the docs' tables. They are not installed: run `python -m benchmarks.NAME` in the repository."""
