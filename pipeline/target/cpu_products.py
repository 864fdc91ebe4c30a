"""Send large products on a CPU through oneDNN.

PyTorch gives those in fp32 to MKL, which on AMD processors takes twice as long. And with a weight that oneDNN has laid
out beforehand, verifying a few tokens costs little more than one, and a step in bf16 half as much.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEWEST_WEIGHTS = 100_000  # below this, preparing the product costs more than it saves
Product = Callable[[Tensor], Tensor]


def suits_onednn(weight: Tensor, frozen: bool = False) -> bool:
    """PyTorch gives bf16 to oneDNN by itself, so there only the layout of a `frozen` weight is to gain."""
    if not (weight.is_cpu and weight.numel() >= FEWEST_WEIGHTS and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return frozen and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T, with gradients."""
    return _Differentiable.apply(x, weight) if suits_onednn(weight) else F.linear(x, weight)


def product_with(weight: Tensor) -> Product:
    """Return x -> x @ weight.T for a weight that stays as it is. On a CPU, this may keep a copy of the weight."""
    if suits_onednn(weight, frozen=True):
        return partial(_product, weight=_laid_out(weight))
    return partial(F.linear, weight=weight)


def _laid_out(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), None)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.numel() == 0:  # as for an expert that no token chose
        return x.new_zeros(*x.shape[:-1], len(weight))
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad
        by_row = (tensor.reshape(-1, tensor.shape[-1]).T for tensor in (gradient, x))
        return _product(gradient, weight.T) if for_x else None, _product(*by_row) if for_weight else None


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        product = linear(x, self.weight)
        return product if self.bias is None else product + self.bias


class _FrozenLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:  # only now, as some models read a weight themselves, and never call its module
            self.weight = nn.Parameter(_laid_out(self.weight), requires_grad=False)
        return _product(x, self.weight, self.bias)


def speed_up_products(model: nn.Module, frozen: bool) -> None:
    """A `frozen` model's weights are replaced by laid-out ones, which take no more memory and cannot be read."""
    for module in model.modules():
        if type(module) is nn.Linear and type(module.weight) is nn.Parameter and suits_onednn(module.weight, frozen):
            module.__class__ = _FrozenLinear if frozen else _Linear
