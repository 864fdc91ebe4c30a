"""Send a frozen model's large fp32 products through oneDNN.

On a CPU, PyTorch gives them to MKL, which on AMD processors takes twice as long.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEWEST_WEIGHTS = 100_000  # below this, preparing the product costs more than it saves


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_large = weight.numel() >= FEWEST_WEIGHTS and x.numel() > 0 and x.dim() > 1
    if (
        x.is_cpu
        and x.dtype == torch.float32
        and is_large
        and not x.requires_grad
        and torch.backends.mkldnn.is_available()
    ):
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    return F.linear(x, weight, bias)


class _FrozenLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return frozen_linear(x, self.weight, self.bias)


def speed_up_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and type(module.weight) is nn.Parameter:
            module.__class__ = _FrozenLinear
