"""The memory that a resolved job takes, and whether the machine has it."""

from dataclasses import dataclass
from functools import cached_property

import torch

from actors.engines.description import Memory
from actors.engines.registry import ENGINES
from jobs.config.schema import Settings
from jobs.planning.drafter import DrafterSize
from jobs.planning.machine import Machine
from jobs.resolving.job import Job
from pipeline.target.size import TargetSize
from pipeline.target.spec import TargetSpec

USABLE = 0.9  # of a GPU's memory. The rest goes to CUDA contexts, NCCL and fragmentation.
WORKSPACE = 0.05  # of a GPU's memory, for an engine's activations
CACHED_TOKENS = 32_768  # the least that an engine's cache should hold


@dataclass(frozen=True)
class Footprint:
    job: Job
    size: TargetSize
    machine: Machine
    sample_tokens: float  # in a usual sample, with its answer

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def target(self) -> TargetSpec:
        return self.job.target

    @cached_property
    def drafter(self) -> DrafterSize:
        return DrafterSize(self.job.identity.drafter)

    @property
    def _answering_batch(self) -> int:
        asked = self.settings.regenerate.batch_size or self.settings.decode.batch_size
        return min(asked, self.job.identity.data.samples)

    @cached_property
    def answered_at_once(self) -> float:
        """How many requests an engine really runs while it answers."""
        if self.machine.gpus == 0:
            return self._answering_batch
        ways = self.settings.target.tensor_parallel
        room = ways * (USABLE - WORKSPACE) * self.machine.card.memory - self.weight_bytes
        return max(1, min(self._answering_batch, room / self.request_bytes))

    @cached_property
    def request_bytes(self) -> float:
        """The cache and the state of a usual request, over all of an engine's GPUs."""
        return self.sample_tokens * self.size.cache_bytes * self.itemsize / 2 + self.size.state_bytes

    @cached_property
    def itemsize(self) -> int:
        return getattr(torch, self.job.layout.dtype).itemsize

    @cached_property
    def weight_bytes(self) -> float:
        if self.machine.gpus and self.target.quantisation:
            return self.size.weight_bytes
        return self.size.parameters * self.itemsize

    @cached_property
    def capturer_bytes(self) -> float:
        """On each of an engine's GPUs, with the smallest cache that will do."""
        if self.machine.gpus == 0:
            return self.weight_bytes + self._answering_batch * self.sample_tokens * 2 * self.size.cache_bytes
        ways = self.settings.target.tensor_parallel
        cache_ways = 1 if self.target.has_latent_attention else min(ways, self.target.num_key_value_heads or ways)
        tokens = self._memory.tokens or CACHED_TOKENS
        cache = tokens * self.size.cache_bytes / cache_ways + 16 * self.size.state_bytes / ways
        return self.weight_bytes / ways + cache + WORKSPACE * self.machine.card.memory

    @cached_property
    def engine_fits(self) -> bool:
        return self.capturer_bytes <= min(USABLE, self._memory.share + WORKSPACE) * self.machine.card.memory

    @property
    def _memory(self) -> Memory:
        engine = ENGINES[self.settings.target.engine]
        return engine.shared_gpu if self.job.layout.shares_gpu else engine.own_gpu

    @cached_property
    def trainer_bytes(self) -> float:
        longest = self.job.identity.data.longest
        own = self.drafter.trainer_bytes(self.settings.train, longest, self.job.layout.trainers.count, self.itemsize)
        return own + self.micro_batch_in_store  # the next one

    @cached_property
    def micro_batch_in_store(self) -> float:
        return self.job.micro_batch_tokens * self.job.token_bytes

    @cached_property
    def obstacle(self) -> str | None:
        """Why the job does not fit, if it does not."""
        machine = self.machine
        usable = USABLE * machine.card.memory
        ways = self.settings.target.tensor_parallel
        needs = {"An engine": self.capturer_bytes, "A trainer": self.trainer_bytes}
        if machine.gpus == 0 or self.job.layout.shares_gpu:
            needs = {"The target beside a trainer": self.capturer_bytes + self.trainer_bytes}
        for who, need in needs.items():
            if need > usable:
                where = f"on each of {ways} GPUs" if who == "An engine" and ways > 1 else "of memory"
                return f"{who} needs {need / 1e9:,.0f} GB {where}, and {usable / 1e9:,.0f} GB can be used."
        if machine.gpus and not self.engine_fits:
            return f"An engine needs {self.capturer_bytes / 1e9:,.0f} GB, and takes {self._memory.share:.0%} of a GPU."
        if self.job.layout.gpus > machine.gpus:
            return f"The engines and the trainers need {self.job.layout.gpus} GPUs."
        if machine.gpus and ways > machine.gpus_a_node:
            return f"An engine needs {ways} GPUs on one node."
        return None

    @cached_property
    def gb(self) -> dict[str, float]:
        sizes = {
            "capturer": self.capturer_bytes,
            "trainer": self.trainer_bytes,
            "store": self.job.layout.window * self.micro_batch_in_store,
            "checkpoint_copy": 12 * self.drafter.parameters,
        }
        return {name: size / 1e9 for name, size in sizes.items()}
