"""What an actor is told about the place where it runs."""

from dataclasses import dataclass, field

import torch

import blockdraft
from actors.runtime.logs import Log
from actors.runtime.pulse import Pulse


@dataclass(frozen=True)
class Hardware:
    device: str  # "cpu" or "cuda"
    dtype: str
    threads: int
    log: Log = field(default_factory=Log)
    pulse: Pulse = field(default_factory=Pulse)

    def claim(self) -> tuple[torch.device, torch.dtype]:
        """Set the calling actor's process up. Ray has left only the actor's own GPUs visible."""
        blockdraft._use_own_packages()  # for the processes that an engine starts
        self.log.take_output()
        torch.set_num_threads(self.threads)
        return torch.device(self.device), getattr(torch, self.dtype)
