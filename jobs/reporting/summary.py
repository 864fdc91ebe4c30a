"""A run's summary.json."""

import math
from dataclasses import dataclass, field

from jobs.reporting.clock import WholeTime
from jobs.reporting.data_use import DataUse
from jobs.reporting.metrics import StepMetrics
from jobs.reporting.serving import LoggedRequests
from pipeline.serving.figures import ByContext, Comparison, Deploy, SpeedUnderLoad, Tried
from pipeline.serving.pair import ServingBudget

BALANCED = 0.1  # the difference between the two sides' shares of waiting


@dataclass(frozen=True)
class TimeSpent:
    seconds: float
    trainer_wait_share: float
    capturer_wait_share: float
    bottleneck: str
    verdict: str


@dataclass(frozen=True)
class Measured:
    """What a run's summary repeats of its measurement. The defaults are those of a run that has none."""

    deploy: Deploy = "unclear"
    deploy_reason: str = "Nothing was measured for this export. `blockdraft eval` measures it."
    command: str | None = None
    accept_length: float | None = None
    accept_length_interval: list[float] | None = None
    prompts_trained_on: int | None = None
    speed: list[SpeedUnderLoad] = field(default_factory=list)
    tried: list[Tried] = field(default_factory=list)
    against: list[Comparison] = field(default_factory=list)
    by_context: list[ByContext] = field(default_factory=list)
    prompts_past_training: int | None = None


@dataclass(frozen=True, kw_only=True)
class RunSummary(Measured, TimeSpent):
    """The fields are the keys of a run's summary.json."""

    steps: int
    skipped_steps: int
    train_samples: int
    whole_time: WholeTime
    data: DataUse
    logged_requests: LoggedRequests
    start_up_check: str | None = None  # what it left out, and why
    serving: ServingBudget | None = None  # only on GPUs


def time_spent(steps: list[StepMetrics], on_gpus: bool, is_cached: bool) -> TimeSpent:
    """Say where the steps' time went, and which side would gain from more actors."""
    seconds = math.fsum(metrics.seconds for metrics in steps)
    trainers = math.fsum(metrics.trainer_wait for metrics in steps) / (seconds or 1)
    capturers = math.fsum(metrics.capturer_wait for metrics in steps) / (seconds or 1)
    if abs(trainers - capturers) < BALANCED:
        side = "neither"
        advice = "The target and the trainers keep pace with each other."
    elif trainers > capturers:
        side = "capture"
        advice = "The target needs more GPUs: raise cluster.capturers." if on_gpus else "The target is the slower side."
        if not is_cached:
            advice += " If samples repeat, cache.budget_gb keeps its states for the next epoch."
    else:
        side = "training"
        advice = "Training needs more GPUs: raise cluster.trainers." if on_gpus else "Training is the slower side."
    waits = f"The trainers waited for the target {trainers:.0%} of the time, and the target for them {capturers:.0%}."
    return TimeSpent(seconds, trainers, capturers, side, f"{waits} {advice}")
