"""Refuse what is sure to fail in a run, and warn of what would waste it, before any data is read."""

from actors.engines.registry import ENGINES
from actors.runtime.placement import present_gpus
from jobs.config.schema import Settings, TrainSettings
from jobs.evaluation.measure import check_decode_settings
from jobs.exporting.vocabulary import check_draft_vocabulary
from jobs.folders.paths import existing_path
from jobs.reporting.console import counted, say, warn
from jobs.resolving.layout import Layout, resolve_layout
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.registry import drafter_types
from pipeline.errors import require
from pipeline.serving.folder import find_drafter, read_drafter
from pipeline.serving.pair import Pair
from pipeline.target.spec import TargetSpec
from pipeline.training.initialisation import Initialisation

SMALLEST_FLEX_HEAD = 16
LARGE_TARGET = 3e9  # parameters, counted as for a plain Transformer
FEWEST_BLOCKS = 2048  # in a step. The published recipes have up to 262,144.
CURE = "`blockdraft plan` chooses settings for your target and your GPUs, and `blockdraft build` runs with them."


def first_weights(settings: Settings, target: TargetSpec, drafter: DrafterConfig) -> Initialisation:
    """Say where a new run's weights come from, once any that the user gives have been read."""
    train = settings.train
    if train.init_from is None:
        return Initialisation(drafter, target, settings.seed, copy_target_layers=train.copy_target_layers)
    files = find_drafter(existing_path(train.init_from), "train.init_from")
    require(
        read_drafter(files.name, target, "train.init_from", settings.drafter.proposals).draft_vocabulary is None,
        "train.init_from has a smaller vocabulary, and training needs the whole. "
        "Export its checkpoint again without export.draft_vocabulary.",
    )
    return Initialisation(drafter, target, settings.seed, files.name, init_commit=files.commit)


def check_training(settings: Settings, target: TargetSpec, drafter: DrafterConfig, gpus: int) -> None:
    mask = target.tokenizer().convert_ids_to_tokens(drafter.mask_token_id) or "which the tokenizer never produces"
    say(
        f"Drafter: {drafter.kind}, {counted(len(drafter.layer_types), 'layer')}, "
        f"{counted(drafter.proposals, 'proposal')}, "
        f"taps {list(drafter.taps)}, mask token {drafter.mask_token_id} ({mask})."
    )
    ENGINES[settings.target.engine].check_target(target, drafter)
    require(
        resolve_layout(settings, gpus).device == "cpu" or drafter.head_dim >= SMALLEST_FLEX_HEAD,
        f"The drafter has heads of {drafter.head_dim}, and flex attention on a GPU needs {SMALLEST_FLEX_HEAD} or more. "
        f"Set drafter.head_dim={SMALLEST_FLEX_HEAD}, or cluster.device=cpu.",
    )
    known = [term for model in drafter_types().values() for term in model.own_terms]
    for name in (name for stage in settings.schedule.stages.values() for name in stage.own_terms):
        require(name in known, f"schedule: no drafter has the loss '{name}'. Choose from {', '.join(known)}.")
    check_draft_vocabulary(settings.export.draft_vocabulary, drafter, target)
    if settings.eval.prompts:
        pair = Pair.of_target(drafter, target, settings.export.draft_vocabulary)
        check_decode_settings(settings.decode, settings.target.engine, pair)

    if drafter.sliding_window is not None and drafter.sliding_window < drafter.block_size:
        warn(
            f"drafter.sliding_window={drafter.sliding_window} is shorter than a block of {drafter.block_size}. Engines "
            "disagree on what such a layer sees to its right, so some will serve it differently from how it trains."
        )
    warn_of_small_settings(settings.train, drafter, target)


def warn_of_idle_gpus(layout: Layout) -> None:
    present = present_gpus()
    if layout.gpus < present:
        warn(f"The job uses {layout.gpus} of the cluster's {present} GPUs, and leaves the others idle. {CURE}")


def warn_of_small_settings(train: TrainSettings, config: DrafterConfig, target: TargetSpec) -> None:
    is_large = 12 * target.depth * target.hidden_size**2 >= LARGE_TARGET or (
        target.has_experts and target.hidden_size >= 2048
    )
    if is_large and train.batch_size * train.anchors < FEWEST_BLOCKS:
        warn(
            f"These are a laptop's settings ({len(config.layer_types)} layers, {train.anchors} anchors, batches of "
            f"{train.batch_size}), which will give a target of this size a weak drafter. {CURE}"
        )
