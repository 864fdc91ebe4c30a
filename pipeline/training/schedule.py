"""What changes from step to step: the stage, and the learning rate."""

import math
from dataclasses import MISSING, dataclass

from pipeline.errors import require
from pipeline.losses.terms import Objective
from pipeline.options import option


@dataclass(frozen=True, kw_only=True)
class Stage(Objective):
    share: float = option(MISSING, "The stage's part of the steps, relative to the other stages")


@dataclass(frozen=True)
class Schedule:
    stages: dict[str, Stage]  # in the order they run

    def __post_init__(self) -> None:
        shares = [stage.share for stage in self.stages.values()]
        require(
            any(shares) and all(0 <= share < 1e15 for share in shares),
            f"schedule: the stages' shares are {shares}. Give positive numbers, such as 0.85 and 0.15.",
        )

    def stage_at(self, step: int, steps: int) -> tuple[str, Stage]:
        """Return the stage of the 0-based `step`. However short the run, it opens with the first stage."""
        used = [(name, stage) for name, stage in self.stages.items() if stage.share]
        total = sum(stage.share for _, stage in used)
        reached = 0.0
        for name, stage in used:
            reached += stage.share
            if step < max(1, math.floor(steps * reached / total + 1e-9)):
                return name, stage
        return used[-1]


def learning_rate(step: int, steps: int, peak: float, warmup_share: float) -> float:
    """Warm up linearly, then decay along a cosine. Neither the first step nor the last has a rate of zero."""
    warmup = math.ceil(steps * warmup_share)
    if step < warmup:
        return peak * (step + 1) / warmup
    return peak * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
