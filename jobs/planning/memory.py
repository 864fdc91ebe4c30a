"""The memory that a resolved job takes, and whether the machine has it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from actors.engines.budget import Budget, Demand, Use, decoder_budget, shortfall
from actors.engines.description import Description
from actors.engines.registry import ENGINES, SERVERS, serving_budget
from jobs.config.schema import Settings
from jobs.evaluation.gguf_arms import with_gguf_flags
from jobs.exporting.writing import with_gguf_files
from jobs.inputs.target import SPARE_POSITIONS
from jobs.planning.drafter import DrafterSize
from jobs.planning.machine import Machine
from jobs.resolving.job import Job
from pipeline.serving.origin import MERGED_TARGET
from pipeline.serving.pair import Pair
from pipeline.target.size import TargetSize
from pipeline.target.spec import TargetSpec

USABLE = 0.9  # of the memory, beside a trainer. The rest goes to CUDA contexts, NCCL and fragmentation.
PROCESS_BYTES = 2e9  # of the driver, Ray and two actors, before they hold anything


@dataclass(frozen=True)
class Footprint:
    job: Job
    size: TargetSize
    machine: Machine
    sample_tokens: float  # in a usual sample, with its answer
    measured_tokens: int = 0  # of the longest prompt to measure on, unless those are the data's

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def target(self) -> TargetSpec:
        return self.job.target

    @cached_property
    def drafter(self) -> DrafterSize:
        return DrafterSize(self.job.identity.drafter)

    @cached_property
    def itemsize(self) -> int:
        return getattr(torch, self.job.layout.dtype).itemsize

    @cached_property
    def weight_bytes(self) -> float:
        if self.machine.gpus and self.target.quantisation:
            return self.size.weight_bytes
        return self.size.parameters * self.itemsize

    @cached_property
    def request_bytes(self) -> float:
        """The cache and the state of a usual request, over all of an engine's GPUs."""
        return self.sample_tokens * self.target.cache.numbers() * self.itemsize + self.target.cache.state_bytes

    @cached_property
    def demands(self) -> dict[Use, Demand]:
        """What the target's engine is asked for in each phase."""
        settings = self.settings
        data = self.job.identity.data
        answering = Demand(
            use="answer",
            target=self.target,
            size=self.size,
            card_bytes=self.machine.card.memory,
            requests=min(settings.regenerate.batch_size or settings.decode.batch_size, data.samples),
            longest=data.longest,
            itemsize=self.itemsize,
            ways=settings.target.tensor_parallel,
            options=settings.target.options,
            drafter=self.job.identity.drafter,
            drafter_parameters=self.drafter.parameters,
        )
        request = (self.measured_tokens or data.longest) + settings.decode.max_new_tokens
        longest = max(data.longest, request if settings.eval.prompts else 0)
        later = replace(answering, longest=min(longest, self.target.max_position_embeddings - SPARE_POSITIONS))
        shares_gpu = self.job.layout.shares_gpu
        measured = max([min(settings.decode.batch_size, settings.eval.prompts), *(settings.decode.concurrency or [1])])
        if self._engine.is_server:
            measured = settings.decode.most_requests
        return {
            "answer": answering,
            "capture": replace(later, use="capture", requests=settings.train.batch_size, beside_trainer=shares_gpu),
            "baseline": replace(later, use="baseline", requests=measured),
            "serve": replace(later, use="serve", requests=measured),
        }

    @cached_property
    def budgets(self) -> dict[Use, Budget]:
        if self.machine.gpus:
            return {use: self._engine.budget(demand) for use, demand in self.demands.items()}
        head = self.target.vocab_size * self.target.hidden_size * 4 * (self.itemsize == 4)  # as oneDNN lays it out
        plain = self.weight_bytes + head
        with_drafter = plain + self.drafter.parameters * self.itemsize
        return {
            use: decoder_budget(demand, with_drafter if demand.served else plain)
            for use, demand in self.demands.items()
        }

    @property
    def engine_arguments(self) -> dict[str, dict[str, Any]]:
        """Those that decide the engine's memory, for each use."""
        return {use: budget.arguments for use, budget in self.budgets.items()}

    def launch(self, draft: str) -> str:
        """Return the command with which `plan.serve_with` serves the drafter in this folder."""
        target = self.settings.target
        pair = Pair.of_target(
            self.job.identity.drafter, self.target, self.settings.export.draft_vocabulary, target.tensor_parallel
        )
        path = f"{draft}/{MERGED_TARGET}" if self.target.adapter else pair.target_path
        pair = replace(pair, target_path=path, trust_remote_code=target.trust_remote_code)
        budget = serving_budget(
            target.engine,
            target.options,
            dtype=self.job.layout.dtype,
            requests=self.settings.decode.most_requests,
            ways=target.tensor_parallel,
            gpu=(self.machine.card.name, self.demands["serve"]) if self.machine.gpus else None,
        )
        budget = with_gguf_flags(budget, self.settings, self.settings.cluster.threads)
        pair = with_gguf_files(replace(pair, budget=budget), self.settings, Path(draft))
        return SERVERS[self.settings.plan.serve_with].launch(pair, draft).command

    @cached_property
    def answered_at_once(self) -> int:
        """How many requests an engine really runs while it answers."""
        return self.budgets["answer"].running(self.sample_tokens)

    @cached_property
    def most_served(self) -> int:
        """The highest load that can be measured, with the drafter and without."""
        return min(self.budgets["serve"].running(self.sample_tokens), self.budgets["baseline"].requests)

    @cached_property
    def trainer_bytes(self) -> float:
        longest = self.job.rows.most
        trainers = self.job.layout.trainers.count
        own = self.drafter.trainer_bytes(self.settings.train, longest, trainers, self.itemsize, self.machine.gpus == 0)
        return own + self.job.micro_batch_rows * self.job.token_bytes  # the next one

    @property
    def engine_fits(self) -> bool:
        return self._engine_obstacle is None

    @property
    def are_weights_too_large(self) -> bool:
        """Whether an engine lacks memory, most of which would go to its weights."""
        card = self.machine.card.memory
        least = max(budget.least_bytes for budget in self.budgets.values())
        return not self._uneven_split and least > USABLE * card and self.demands["answer"].weight_bytes > least / 2

    @cached_property
    def obstacle(self) -> str | None:
        """Why the memory does not hold the job, if it does not."""
        machine = self.machine
        if self._engine_obstacle:
            return self._engine_obstacle
        usable = USABLE * machine.card.memory
        needs = {"A trainer": self.trainer_bytes}
        if machine.gpus == 0 or self.job.layout.shares_gpu:
            beside = self.budgets["capture"].least_bytes
            if machine.gpus == 0:
                beside += PROCESS_BYTES + 1e9 * (self.gb["store"] + self.gb["checkpoint_copy"])
            needs = {"The target beside a trainer": beside + self.trainer_bytes}
        if self.job.layout.evaluators.count:
            whole = replace(self.demands["serve"], ways=1, options={}, requests=self._scored_at_once)
            needs["The evaluator"] = decoder_budget(whole, whole.weight_bytes).least_bytes
        for who, need in needs.items():
            if need > usable:
                return (
                    f"{who} needs {need / 1e9:,.0f} GB of memory for samples of up to "
                    f"{self.job.identity.data.longest:,} tokens, and {usable / 1e9:,.0f} GB can be used."
                )
        return None

    @cached_property
    def gb(self) -> dict[str, float]:
        sizes = {
            "capturer": max(budget.least_bytes for budget in self.budgets.values()),
            **({"beside_trainer": self.budgets["capture"].least_bytes} if self.job.layout.shares_gpu else {}),
            "trainer": self.trainer_bytes,
            "store": self.job.store_rows * self.job.token_bytes,
            "checkpoint_copy": 12 * self.drafter.parameters,
        }
        return {name: size / 1e9 for name, size in sizes.items()}

    @property
    def _engine(self) -> Description:
        return ENGINES[self.settings.target.engine]

    @property
    def _scored_at_once(self) -> int:
        return min(self.settings.decode.batch_size, self.settings.eval.prompts)

    @property
    def _uneven_split(self) -> str | None:
        chosen = self.settings.target
        return self._engine.uneven_split(self.target, self.job.identity.drafter, chosen.tensor_parallel, chosen.options)

    @cached_property
    def _engine_obstacle(self) -> str | None:
        if reason := self._uneven_split:
            return reason
        if self.machine.gpus == 0 or not self._engine.is_server:
            reasons = [self._decoder_obstacle(use) for use in ("capture", "answer", "serve")]
        else:
            reasons = [shortfall(self._engine.title, self.budgets[use], one) for use, one in self.demands.items()]
        server = SERVERS[self.settings.plan.serve_with]
        if self.machine.gpus and server.runner and server is not self._engine:
            served = replace(self.demands["serve"], options={})
            reasons.append(shortfall(server.title, server.budget(served), served))
        return next(filter(None, reasons), None)

    def _decoder_obstacle(self, use: Use) -> str | None:
        demand, budget = self.demands[use], self.budgets[use]
        usable = USABLE * self.machine.card.memory
        if budget.least_bytes <= usable:
            return None
        batch = {
            "answer": f" in a batch of {budget.requests} (regenerate.batch_size)",
            "serve": f" in a batch of {budget.requests} (decode.batch_size and decode.concurrency)",
        }
        return (
            f"The target needs {budget.least_bytes / 1e9:,.0f} GB of memory for samples of up to {demand.longest:,} "
            f"tokens{batch.get(use, '')}, and {usable / 1e9:,.0f} GB can be used."
        )
