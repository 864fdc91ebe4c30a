"""The scripts behind the tables in the docs that `blockdraft bench` does not cover."""
