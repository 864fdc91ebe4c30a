"""The engines, with a folder for each. Nothing outside this package knows their names."""
