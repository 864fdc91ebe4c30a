"""One rank of the DeepSpeed group."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
from torch import Tensor

from actors.capture import Capture
from actors.checkpoint_writer import MOMENTS, CheckpointWriter
from actors.runtime.hardware import Hardware
from actors.zero import ZeroAdam, form_group
from pipeline.blocks import Crop, Ints, MicroBatch, upload
from pipeline.decoding.estimate import Answer, expected_accepted_counts
from pipeline.errors import first_line
from pipeline.losses.terms import Denominators, Objective
from pipeline.target.vocabulary import load_vocabulary
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState
from pipeline.training.initialisation import Initialisation
from pipeline.training.loss import MicroBatchLoss


@dataclass(frozen=True)
class TrainerSetup:
    initialisation: Initialisation
    betas: tuple[float, float]
    weight_decay: float
    clip: float
    activation_checkpointing: bool = False
    compile: bool = False
    frequent_tokens: Ints | None = None


@dataclass(frozen=True)
class StepResult:
    applied: bool  # False if a capture or the gradient was not finite
    gradient_norm: float
    sums: dict[str, Any]  # this rank's figures, summed over its micro-batches


class Trainer:
    def __init__(self, hardware: Hardware, setup: TrainerSetup, rank: int, ranks: int) -> None:
        self._setup = setup
        self._rank = rank
        self._ranks = ranks
        self._device, self._dtype = hardware.claim()
        self._copies = torch.cuda.Stream() if self._device.type == "cuda" else None
        self._batches = 0
        self._sums: dict[str, Tensor] = {}

    def reads(self, file: Path, text: str) -> bool:
        return file.exists() and file.read_text() == text

    def free_address(self) -> str:
        with socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            return "tcp://{}:{}".format(*probe.getsockname())

    def join(self, rendezvous: Path | str, timeout: float, checkpoint: Checkpoint | None) -> None:
        """Meet the other ranks at a file or an address, and load the checkpoint or the first weights."""
        form_group(rendezvous, self._rank, self._ranks, self._device, timedelta(seconds=timeout))
        setup = self._setup
        drafter = setup.initialisation.drafter(fresh=checkpoint is not None)
        if checkpoint is None:
            weights = {name: weight.clone() for name, weight in drafter.state_dict().items()}
        else:
            weights = checkpoint.weights()
        drafter.to(self._device, self._dtype).tune(setup.activation_checkpointing, setup.compile)
        self._parameters = dict(drafter.named_parameters())
        self._drafter = drafter
        self._vocabulary = load_vocabulary(setup.initialisation.target, self._device, self._dtype)
        model = MicroBatchLoss(drafter, self._vocabulary, frequent_tokens=setup.frequent_tokens)
        self._optimizer = ZeroAdam(model, setup.betas, setup.weight_decay, setup.clip, setup.initialisation.rate_factor)
        self._restore(weights, checkpoint)
        self._writer = CheckpointWriter(self._parameters if self._rank == 0 else {})

    def accumulate(
        self,
        batch: MicroBatch,
        pieces: list[tuple[int, slice]],
        finite: bool,
        objective: Objective,
        totals: Denominators,
        whole_head: bool,
        *captures: Capture,
    ) -> None:
        """Add a micro-batch's gradient. Each piece of its states is given as a capture's place and rows of that."""
        if finite:
            states = self._upload([(captures[place], rows) for place, rows in pieces])
            loss, figures = self._optimizer.forward(batch, *states, objective, totals, whole_head)
            self._optimizer.backward(loss)
            self._sums = {name: self._sums.get(name, 0) + value for name, value in figures.items()}
        else:
            self._optimizer.fill_gradients(float("nan"))  # which makes every rank skip the step
        self._batches += 1

    def apply(self, batches: int, learning_rate: float) -> StepResult:
        if batches != self._batches:
            raise RuntimeError(f"rank {self._rank} trained on {self._batches} of its {batches} micro-batches")
        if batches == 0:
            self._optimizer.fill_gradients(0.0)
        applied, gradient_norm = self._optimizer.step(learning_rate)
        sums = {name: value.cpu().numpy() for name, value in self._sums.items()}
        self._sums = {}
        self._batches = 0
        return StepResult(applied, gradient_norm, sums)

    def score(self, crop: Crop, prompt_length: int, sampled: bool, capture: Capture) -> list[float] | str:
        """Return the expected counts of rounds on one of the target's answers, or why there are none."""
        try:
            answer = Answer(crop, prompt_length, sampled, *self._upload([(capture, slice(None))]))
            return expected_accepted_counts(self._drafter, self._vocabulary, answer).tolist()
        except Exception as error:  # above all a lack of memory, which must not end the run
            return f"{type(error).__name__}: {first_line(error)}"

    def begin_save(self, checkpoints: Checkpoints, state: RunState) -> None:
        """Gather the whole tensors, with every rank, and have the first write them in the background."""
        writer = self._writer
        for name, parameter in self._parameters.items():
            self._gather(parameter, None, writer.weights.get(name))
            for moment in MOMENTS:
                self._gather(parameter, moment, writer.moments.get(f"{moment}.{name}"))
        if self._rank == 0:
            writer.begin(checkpoints, state)

    def is_saved(self, wait: bool) -> bool:
        return self._writer.is_done(wait)

    @torch.no_grad()
    def _gather(self, parameter: Tensor, moment: str | None, destination: Tensor | None) -> None:
        whole = self._optimizer.gather(parameter, moment)
        if destination is not None:
            destination.copy_(whole.view_as(destination))

    def _restore(self, weights: dict[str, Tensor], checkpoint: Checkpoint | None) -> None:
        stored = checkpoint.optimizer() if checkpoint else {}
        for name, parameter in self._parameters.items():
            moments = {moment: stored[f"{moment}.{name}"] for moment in MOMENTS} if checkpoint else {}
            self._optimizer.restore(parameter, weights[name], moments)
        self._optimizer.set_updates(checkpoint.state.step - checkpoint.state.skipped_steps if checkpoint else 0)

    def _upload(self, pieces: list[tuple[Capture, slice]]) -> list[Tensor]:
        kinds = list(zip(*([states[rows] for states in capture.tensors()] for capture, rows in pieces), strict=True))
        if self._copies is None:
            return list(map(_joined, kinds))
        # The host runs a micro-batch ahead of the GPU, so this copy overlaps the previous one's work.
        with torch.cuda.stream(self._copies):
            tensors = [_joined([upload(piece, self._device) for piece in kind]) for kind in kinds]
        torch.cuda.current_stream().wait_stream(self._copies)
        for tensor in tensors:
            tensor.record_stream(torch.cuda.current_stream())
        return tensors


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces))
