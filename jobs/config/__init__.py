"""The settings: their schema, and how they are read, explained and saved."""
