"""Loss terms, the dense and fused heads that feed them, and the stage schedule."""
