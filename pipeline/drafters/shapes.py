"""The shapes of a drafter's weights, found without any memory."""

import math

import torch

from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.registry import drafter_types
from pipeline.errors import UserError, first_line

_known: dict[str, list[torch.Size]] = {}


def weight_shapes(config: DrafterConfig) -> list[torch.Size]:
    """Build the drafter on the meta device, once: a plan tries it in hundreds of layouts."""
    if repr(config) not in _known:
        try:
            with torch.device("meta"):
                _known[repr(config)] = [one.shape for one in drafter_types()[type(config)](config).parameters()]
        except (RuntimeError, TypeError, ValueError) as error:
            cure = "Check its sizes in drafter.*."
            raise UserError(f"The drafter cannot be built ({first_line(error)}). {cure}") from error
    return _known[repr(config)]


def parameter_count(config: DrafterConfig) -> int:
    return sum(map(math.prod, weight_shapes(config)))
