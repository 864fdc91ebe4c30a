path: Qwen/Qwen3-4B
engine: sglang
