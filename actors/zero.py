"""AdamW under DeepSpeed's ZeRO-1. Only this module imports DeepSpeed, or touches its or torch's private parts."""

import logging
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default allocates 2 GB
BF16 = {"bf16": {"enabled": True, "immediate_grad_update": True}, "data_types": {"grad_accum_dtype": "fp32"}}
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "managed_gradient_accumulation": False,  # ranks take different numbers of micro-batches
    "communication_data_type": "fp32",  # or the fp32 gradients are summed over ranks in bf16
    "timers": {"throughput": {"enabled": False}},  # it waits for the GPU before every micro-batch
    "zero_optimization": {"stage": 1, "reduce_bucket_size": BUCKET_ELEMENTS, "allgather_bucket_size": BUCKET_ELEMENTS},
}


def form_group(rendezvous: Path | str, rank: int, ranks: int, device: torch.device, timeout: timedelta) -> None:
    """Meet the other ranks at a file or an address."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU run first compiles for a minute
    # The gradients travel in a group that DeepSpeed makes for itself, with torch's default timeout.
    dist.distributed_c10d.default_pg_timeout = timeout
    dist.distributed_c10d.default_pg_nccl_timeout = timeout
    meeting: dict[str, Any] = {"init_method": rendezvous}
    if isinstance(rendezvous, Path):  # not as a URL, which a `#` or `?` in the folder's name would cut short
        store = dist.FileStore(str(rendezvous), ranks)
        store.set_timeout(timeout)
        meeting = {"store": store}
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, timeout=timeout, world_size=ranks, rank=rank, **meeting)


class ZeroAdam:
    """Each rank holds a share of the fp32 weights and of Adam's moments. All ranks must step and gather together."""

    def __init__(
        self,
        model: nn.Module,
        betas: tuple[float, float],
        weight_decay: float,
        clip: float,
        rate_factor: Callable[[str], float] = lambda name: 1.0,
    ) -> None:
        """`rate_factor` gives a parameter's multiple of the learning rate, by its name."""
        import deepspeed

        self._parameters = list(model.parameters())
        # DeepSpeed lays parameters end to end. Odd sizes go last, or they would misalign the matrices behind them.
        by_factor: dict[float, list[nn.Parameter]] = {}
        for name, parameter in sorted(model.named_parameters(), key=lambda named: named[1].numel() % 128 != 0):
            by_factor.setdefault(rate_factor(name), []).append(parameter)
        groups = [{"params": own, "factor": factor} for factor, own in by_factor.items()]
        self._adam = torch.optim.AdamW(groups, lr=0.0, betas=betas, weight_decay=weight_decay, fused=True)
        is_bf16 = self._parameters[0].dtype == torch.bfloat16
        config = {**CONFIG, "gradient_clipping": clip, **(BF16 if is_bf16 else {})}
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=self._adam, config=config)
        if is_bf16:
            self._engine.optimizer._update_hp_grad = self._add_gradient
            self._engine.enable_backward_allreduce = dist.get_world_size() > 1  # or it copies every gradient twice
        self.fill_gradients(0.0)
        self.step(0.0)  # Adam has no state to restore before its first step
        # In fp32, DeepSpeed links the parameters to that state when only the first group has any.
        self._engine.optimizer._hp_optimizer_states_linked = False
        self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def forward(self, *inputs: Any) -> Any:
        return self._engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient, which a step sums over the ranks."""
        self._engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks

    def fill_gradients(self, value: float) -> None:
        """Give every parameter a gradient, which ZeRO needs on every rank."""
        self.backward(torch.stack([parameter.sum() for parameter in self._parameters]).sum() * value)

    def step(self, learning_rate: float) -> tuple[bool, float]:
        """Return whether the gradient was finite, and so applied, and its norm."""
        for group in self._adam.param_groups:
            group["lr"] = learning_rate * group["factor"]
        self._engine.step()
        return self._engine.was_step_applied(), float(self._engine.get_global_grad_norm())

    def gather(self, parameter: Any, moment: str | None) -> Tensor:
        """Return all of a parameter's fp32 weight, or of one of its moments."""
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        if dist.get_world_size() == 1:  # it has the whole, which DeepSpeed would copy once more
            return parameter._hp_mapping.get_hp_fragment(moment)
        return safe_get_full_optimizer_state(parameter, moment) if moment else safe_get_full_fp32_param(parameter)

    def restore(self, parameter: Tensor, weight: Tensor, moments: Mapping[str, Tensor]) -> None:
        """Set the fp32 weight, which DeepSpeed would otherwise take from the rounded one, and Adam's moments."""
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

        parameter.data.copy_(weight)
        safe_set_full_fp32_param(parameter, weight.to(parameter.device))
        for moment, values in moments.items():
            safe_set_full_optimizer_state(parameter, values.to(parameter.device), moment)

    def set_updates(self, count: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(count)

    @torch.no_grad()
    def _add_gradient(self, parameter: Any, group: int, index: int, clear_lp_grads: bool) -> None:
        """Add a bf16 gradient in one mixed addition. DeepSpeed copies it to fp32 first, for the same bits."""
        optimizer = self._engine.optimizer
        parameter._hp_grad = optimizer.fp32_groups_gradients[group][index].view_as(parameter).add_(parameter.grad)
        optimizer.fp32_groups_has_gradients[group][index] = True
