"""llama.cpp, which serves drafters but does not run the target for us."""
