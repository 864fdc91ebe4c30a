"""Send large fp32 products on a CPU through oneDNN.

PyTorch gives them to MKL, which on AMD processors takes twice as long. And with a weight that oneDNN has laid out
beforehand, verifying a few tokens costs little more than one.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEWEST_WEIGHTS = 100_000  # below this, preparing the product costs more than it saves
Product = Callable[[Tensor], Tensor]


def _gains(weight: Tensor) -> bool:
    is_large = weight.numel() >= FEWEST_WEIGHTS
    return weight.is_cpu and weight.dtype == torch.float32 and is_large and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `F.linear` does, with the same gradients."""
    if _gains(weight) and x.numel() > 0 and x.dim() > 1:
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    return F.linear(x, weight, bias)


def product_with(weight: Tensor) -> Product:
    """Return x -> x @ weight.T for a weight that stays as it is. On a CPU, this may keep a copy of the weight."""
    if _gains(weight):
        return partial(_with_laid_out, weight=torch.ops.mkldnn._reorder_linear_weight(weight.detach(), None))
    return partial(F.linear, weight=weight)


def _with_laid_out(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.numel() == 0:  # an expert that no token chose
        return x.new_empty(*x.shape[:-1], len(weight))
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _FrozenLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:  # only now, as some models read a weight themselves, and never call its module
            self.weight = nn.Parameter(torch.ops.mkldnn._reorder_linear_weight(self.weight, None), requires_grad=False)
        return _with_laid_out(x, self.weight, self.bias)


def speed_up_products(model: nn.Module, frozen: bool) -> None:
    """A `frozen` model's weights are replaced by laid-out ones, which take no more memory and cannot be read."""
    for module in model.modules():
        if type(module) is nn.Linear and type(module.weight) is nn.Parameter and _gains(module.weight):
            module.__class__ = _FrozenLinear if frozen else _Linear
