"""One rank of the DeepSpeed group."""

import logging
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch import Tensor

from actors.capture import Capture
from actors.checkpoint_writer import MOMENTS, CheckpointWriter
from actors.runtime.hardware import Hardware
from pipeline.blocks import Ints, MicroBatch, upload
from pipeline.decoding.estimate import Answer, expected_accepted_counts
from pipeline.errors import first_line
from pipeline.losses.terms import Denominators, Objective
from pipeline.target.vocabulary import load_vocabulary
from pipeline.training.checkpoint import Checkpoint, Checkpoints, RunState
from pipeline.training.initialisation import Initialisation
from pipeline.training.loss import MicroBatchLoss

BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default allocates 2 GB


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


def _sum_gradients_without_casting(optimizer: Any) -> None:
    """Add each bf16 gradient in one mixed addition. DeepSpeed copies it to fp32 first, for the same bits."""

    @torch.no_grad()
    def add(parameter: Tensor, group: int, index: int, clear_lp_grads: bool) -> None:
        total = optimizer.fp32_groups_gradients[group][index].view_as(parameter)
        total.add_(parameter.grad)
        parameter._hp_grad = total  # type: ignore[attr-defined]
        optimizer.fp32_groups_has_gradients[group][index] = True

    optimizer._update_hp_grad = add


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
        os.environ.update(RANK=str(self._rank), WORLD_SIZE=str(self._ranks), LOCAL_RANK="0")
        import deepspeed

        deepspeed.utils.logger.setLevel(logging.ERROR)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU run first compiles for a minute
        self._form_group(rendezvous, timedelta(seconds=timeout))

        setup = self._setup
        drafter = setup.initialisation.drafter(fresh=checkpoint is not None)
        if checkpoint is None:
            weights = {name: weight.clone() for name, weight in drafter.state_dict().items()}
        else:
            weights = checkpoint.weights()
        drafter.to(self._device, self._dtype).tune(setup.activation_checkpointing, setup.compile)
        self._parameters = dict(drafter.named_parameters())
        # DeepSpeed lays parameters end to end. Odd sizes go last, or they would misalign the matrices behind them.
        aligned = sorted(drafter.parameters(), key=lambda parameter: parameter.numel() % 128 != 0)
        self._adam = torch.optim.AdamW(aligned, lr=0.0, betas=setup.betas, weight_decay=setup.weight_decay, fused=True)
        self._drafter = drafter
        self._vocabulary = load_vocabulary(setup.initialisation.target, self._device, self._dtype)
        model = MicroBatchLoss(drafter, self._vocabulary, frequent_tokens=setup.frequent_tokens)
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=self._adam, config=self._deepspeed_config())
        if self._dtype == torch.bfloat16:
            _sum_gradients_without_casting(self._engine.optimizer)
        self._restore(weights, checkpoint)
        self._writer = CheckpointWriter(self._parameters if self._rank == 0 else {})

    def accumulate(
        self,
        batch: MicroBatch,
        capture: Capture,
        finite: bool,
        objective: Objective,
        totals: Denominators,
        whole_head: bool = True,
    ) -> None:
        if finite:
            loss, figures = self._engine(batch, *self._upload(capture), objective, totals, whole_head)
            self._engine.backward(loss * self._ranks, scale_wrt_gas=False)  # DeepSpeed averages over ranks
            self._sums = {name: self._sums.get(name, 0) + value for name, value in figures.items()}
        else:
            self._fill_gradients(float("nan"))  # which makes every rank skip the step
        self._batches += 1

    def apply(self, batches: int, learning_rate: float) -> StepResult:
        if batches != self._batches:
            raise RuntimeError(f"rank {self._rank} trained on {self._batches} of its {batches} micro-batches")
        if batches == 0:
            self._fill_gradients(0.0)
        self._adam.param_groups[0]["lr"] = learning_rate
        self._engine.step()
        sums = self._sums
        self._sums = {}
        self._batches = 0
        figures = {name: value.cpu().numpy() for name, value in sums.items()}
        gradient_norm = float(self._engine.get_global_grad_norm())
        return StepResult(applied=self._engine.was_step_applied(), gradient_norm=gradient_norm, sums=figures)

    def score(self, input_ids: Ints, prompt_length: int, sampled: bool, capture: Capture) -> list[float] | str:
        """Return the expected counts of rounds on one of the target's answers, or why there are none."""
        try:
            answer = Answer(input_ids, prompt_length, sampled, *self._upload(capture))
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
    def _gather(self, parameter: Any, moment: str | None, destination: Tensor | None) -> None:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        if self._ranks == 1:  # it has the whole, which DeepSpeed would copy once more
            whole = parameter._hp_mapping.get_hp_fragment(moment)
        elif moment is None:
            whole = safe_get_full_fp32_param(parameter)
        else:
            whole = safe_get_full_optimizer_state(parameter, moment)
        if destination is not None:
            destination.copy_(whole.view_as(destination))

    def _form_group(self, rendezvous: Path | str, timeout: timedelta) -> None:
        backend = "gloo" if self._device.type == "cpu" else "nccl"
        # The gradients travel in a group that DeepSpeed makes for itself, with torch's default timeout.
        dist.distributed_c10d.default_pg_timeout = timeout
        dist.distributed_c10d.default_pg_nccl_timeout = timeout
        meeting: dict[str, Any] = {"init_method": rendezvous}
        if isinstance(rendezvous, Path):  # not as a URL, which a `#` or `?` in the folder's name would cut short
            store = dist.FileStore(str(rendezvous), self._ranks)
            store.set_timeout(timeout)
            meeting = {"store": store}
        dist.init_process_group(backend, timeout=timeout, world_size=self._ranks, rank=self._rank, **meeting)

    def _deepspeed_config(self) -> dict[str, Any]:
        bf16 = {"bf16": {"enabled": True, "immediate_grad_update": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        buckets = {"reduce_bucket_size": BUCKET_ELEMENTS, "allgather_bucket_size": BUCKET_ELEMENTS}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # ranks take different numbers of micro-batches
            "gradient_clipping": self._setup.clip,
            "communication_data_type": "fp32",  # or the fp32 gradients are summed over ranks in bf16
            "timers": {"throughput": {"enabled": False}},  # it waits for the GPU before every micro-batch
            "zero_optimization": {"stage": 1, **buckets},
            **(bf16 if self._dtype == torch.bfloat16 else {}),
        }

    def _restore(self, weights: dict[str, Tensor], checkpoint: Checkpoint | None) -> None:
        """Set the fp32 master weights, which DeepSpeed would otherwise take from the rounded ones, and Adam's state."""
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

        self._fill_gradients(0.0)
        self._engine.step()  # at a rate of zero: Adam has no state to set before its first step
        for name, parameter in self._parameters.items():
            parameter.data.copy_(weights[name])
            safe_set_full_fp32_param(parameter, weights[name].to(self._device))
        updates = 0
        if checkpoint is not None:
            updates = checkpoint.state.step - checkpoint.state.skipped_steps
            moments = checkpoint.optimizer()
            for name, parameter in self._parameters.items():
                for moment in MOMENTS:
                    safe_set_full_optimizer_state(parameter, moments[f"{moment}.{name}"].to(self._device), moment)
        for state in self._adam.state.values():
            state["step"].fill_(updates)

    def _fill_gradients(self, value: float) -> None:
        """Give every parameter a gradient, which ZeRO needs on every rank."""
        total = torch.stack([parameter.sum() for parameter in self._parameters.values()]).sum()
        self._engine.backward(total * value, scale_wrt_gas=False)

    def _upload(self, capture: Capture) -> list[Tensor]:
        if self._copies is None:
            return capture.tensors()
        # The host runs a micro-batch ahead of the GPU, so this copy overlaps the previous one's work.
        with torch.cuda.stream(self._copies):
            tensors = [upload(tensor, self._device) for tensor in capture.tensors()]
        torch.cuda.current_stream().wait_stream(self._copies)
        for tensor in tensors:
            tensor.record_stream(torch.cuda.current_stream())
        return tensors
