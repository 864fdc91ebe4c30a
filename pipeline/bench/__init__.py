"""The benchmark. It needs only torch, transformers and triton, so that `make test-gpu` runs it without Hydra."""
