"""The benchmark. It needs only torch, transformers and triton: `python -m pipeline.bench` runs it without Hydra."""
