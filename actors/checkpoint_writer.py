"""Write a checkpoint from a copy in host memory, while training goes on."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from pipeline.training.checkpoint import Checkpoints, RunState

MOMENTS = ("exp_avg", "exp_avg_sq")


class CheckpointWriter:
    """The copy is allocated once: touching fresh memory would take longer than filling it."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        def blank(like: Tensor) -> Tensor:
            return torch.zeros(like.shape, dtype=torch.float32, device="cpu", pin_memory=like.is_cuda)

        self.weights = {name: blank(parameter) for name, parameter in parameters.items()}
        self.moments = {f"{moment}.{name}": blank(like) for moment in MOMENTS for name, like in parameters.items()}
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def begin(self, checkpoints: Checkpoints, state: RunState) -> None:
        self._writing = self._thread.submit(checkpoints.write, state, self.weights, self.moments)

    def is_done(self, wait: bool) -> bool:
        """Tell whether the copy may be filled again. Raise whatever the write raised."""
        if self._writing is not None and (wait or self._writing.done()):
            self._writing.result()
            self._writing = None
        return self._writing is None
