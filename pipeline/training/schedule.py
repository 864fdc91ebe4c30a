"""What changes from step to step: the stage, and the learning rate."""

import math
from dataclasses import MISSING, dataclass

from pipeline.errors import require
from pipeline.losses.terms import Objective
from pipeline.options import option


@dataclass(frozen=True, kw_only=True)
class Stage(Objective):
    share: float = option(MISSING, "This stage's share of the steps, relative to the other stages")
    rate: float = option(1.0, "The stage's learning rate, as a multiple of `train.learning_rate`")
    cooldown: float = option(
        0.35, "The share of this stage in which its learning rate falls to the next stage's, or to 0"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.rate <= 1e6, f"schedule: a stage's rate is {self.rate}. Set it above 0, and usually up to 1.")
        require(0 <= self.cooldown <= 1, f"schedule: a stage's cooldown is {self.cooldown}. Set it between 0 and 1.")


@dataclass(frozen=True)
class Span:
    name: str
    stage: Stage
    steps: range  # 0-based


@dataclass(frozen=True)
class Schedule:
    stages: dict[str, Stage]  # in the order they run

    def __post_init__(self) -> None:
        shares = [stage.share for stage in self.stages.values()]
        require(
            any(shares) and all(0 <= share < 1e15 for share in shares),
            f"schedule: the stages' shares are {shares}. Give positive numbers, such as 0.85 and 0.15.",
        )

    def spans(self, steps: int) -> list[Span]:
        """Return the stages that get any steps. However short the run, it opens with the first stage."""
        used = [(name, stage) for name, stage in self.stages.items() if stage.share]
        total = sum(stage.share for _, stage in used)
        spans = []
        reached = 0.0
        start = 0
        for name, stage in used:
            reached += stage.share
            stop = steps if stage is used[-1][1] else max(1, math.floor(steps * reached / total + 1e-9))
            if stop > start:
                spans.append(Span(name, stage, range(start, stop)))
                start = stop
        return spans

    def span_at(self, step: int, steps: int) -> Span:
        return next(span for span in self.spans(steps) if step in span.steps)

    def rate_by_stage(self, step: int, steps: int) -> float:
        """Hold each stage's rate, and then let it fall in a straight line."""
        span = self.span_at(step, steps)
        rate = span.stage.rate
        following = self.span_at(span.steps.stop, steps).stage.rate if span.steps.stop < steps else 0.0
        falling = span.stage.cooldown * len(span.steps)
        left = span.steps.stop - step
        return rate if left >= falling else following + (rate - following) * left / falling


def learning_rate(step: int, steps: int, peak: float, warmup_share: float, by_stage: Schedule | None = None) -> float:
    """Warm up linearly, then follow the stages' rates, or else one cosine. No step has a rate of zero."""
    warmup = math.ceil(steps * warmup_share)
    if by_stage is not None:
        return peak * by_stage.rate_by_stage(step, steps) * min(1, (step + 1) / max(1, warmup))
    if step < warmup:
        return peak * (step + 1) / warmup
    return peak * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
