"""From a command line or a Python call to a running command."""
