"""llama.cpp, which serves and measures drafters, but does not run the target for training."""
