"""Where commands read and write."""
