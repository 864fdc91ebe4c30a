"""What a trainer computes: the loss of a micro-batch, the schedule, the first weights and checkpoints."""
