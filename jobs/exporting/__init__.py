"""What `export` and `train` do to a drafter on its way out: a smaller vocabulary, and the upload."""
