"""What a block may attend to: one rule, and the SDPA, flex and cached paths built from it."""
