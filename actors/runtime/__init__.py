"""Ray, whatever runs on it: the cluster, placement, typed calls, pools and faults."""
