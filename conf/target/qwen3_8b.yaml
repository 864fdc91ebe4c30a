path: Qwen/Qwen3-8B
engine: sglang
