"""Everything that runs on Ray: the cluster, the target's workers, the trainers and the stream between them."""
