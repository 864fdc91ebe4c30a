"""From settings to actors on a cluster."""
