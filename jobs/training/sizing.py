"""Say when a run is far smaller than its target or its cluster calls for."""

from actors.runtime.placement import present_gpus
from jobs.cluster.layout import Layout
from jobs.config.schema import TrainSettings
from jobs.reporting.console import warn
from pipeline.drafters.config import DrafterConfig
from pipeline.target.spec import TargetSpec

LARGE_TARGET = 3e9  # parameters, counted as for a plain Transformer
FEWEST_BLOCKS = 2048  # in a step. The published recipes have up to 262,144.
CURE = "`blockdraft plan` chooses settings for your target and your GPUs, and `blockdraft build` runs with them."


def warn_of_idle_gpus(layout: Layout) -> None:
    used = sum(place.gpus for place in (*layout.capturers, *layout.trainers, *layout.evaluators))
    present = present_gpus()
    if used < present:
        warn(f"The job uses {used:g} of the cluster's {present} GPUs, and leaves the others idle. {CURE}")


def warn_of_small_settings(train: TrainSettings, config: DrafterConfig, target: TargetSpec) -> None:
    is_large = 12 * target.depth * target.hidden_size**2 >= LARGE_TARGET or (
        target.has_experts and target.hidden_size >= 2048
    )
    if is_large and train.batch_size * train.anchors < FEWEST_BLOCKS:
        warn(
            f"These are a laptop's settings ({len(config.layer_types)} layers, {train.anchors} anchors, batches of "
            f"{train.batch_size}), which will give a target of this size a weak drafter. {CURE}"
        )
