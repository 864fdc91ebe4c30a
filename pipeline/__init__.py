"""The method: drafters, attention, losses, data and decoding. Knows nothing of Ray, DeepSpeed or Hydra."""
