"""Stock vLLM as the engine, and the plugin with which it serves DFly."""
