"""Refuse what is sure to fail in a run, and warn of what would waste it, before any answer is written or tokenised."""

import math
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from actors.engines.registry import ENGINES
from actors.runtime.capacity import free_places, present_gpus
from actors.runtime.nodes import Nodes, nodes_at_hand
from jobs.cluster.fitness import check_allowed, check_nodes, check_room, warn_of_emulated_bf16
from jobs.cluster.places import check_split
from jobs.config.loading import Invocation
from jobs.config.schema import DataSettings, Settings, TrainSettings
from jobs.evaluation.gguf_arms import check_gguf_context, check_gguf_server
from jobs.evaluation.setup import Candidate, check_confidence_head, check_decode_settings, most_proposals, open_others
from jobs.exporting.hub import check_push
from jobs.exporting.vocabulary import check_draft_vocabulary
from jobs.inputs.gguf import check_gguf_is_used, exports_gguf, gguf_server, gguf_target
from jobs.inputs.prompts import Prompt, PromptReader
from jobs.inputs.sources import longest_sample, prepared_cache
from jobs.inputs.target import SPARE_POSITIONS, as_served, check_engine_settings, open_target
from jobs.reporting.console import counted, say, warn
from jobs.reporting.segment import check_tracking
from jobs.resolving.job import DataSize, Job, resolve
from jobs.resolving.layout import Layout
from jobs.training.prompts import given_sets, prompt_sources
from jobs.training.record import RunRecord
from jobs.training.resume import resumed
from pipeline.data.chat.answering import SHORTEST_ANSWER
from pipeline.data.chat.template import today
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.registry import drafter_types
from pipeline.drafters.shapes import parameter_count
from pipeline.errors import UserError, require
from pipeline.files import PRIVATE_FOLDER
from pipeline.serving.folder import find_drafter, read_drafter
from pipeline.serving.gguf import TARGET_FILE
from pipeline.serving.origin import Origin
from pipeline.serving.pair import Pair
from pipeline.target.model import check_loadable
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState
from pipeline.training.initialisation import Initialisation

LEAST_DATA = DataSize(samples=1, longest=1)  # what is refused with this is refused with any
CHECKPOINT_BYTES = 12  # for a parameter: itself and Adam's two moments, in fp32
SMALLEST_FLEX_HEAD = 16
LARGE_TARGET = 3e9  # parameters, counted as for a plain Transformer
FEWEST_BLOCKS = 2048  # in a step. The published recipes have up to 262,144.
CURE = "`blockdraft plan` chooses settings for your target and your GPUs, and `blockdraft build` runs with them."


@dataclass(frozen=True)
class Checked:
    """What the checks had to open."""

    job: Job  # a new run's is for the data that was expected
    record: RunRecord | None  # of a run that goes on
    initialisation: Initialisation
    date: str
    reader: PromptReader
    sets: dict[str, list[Prompt]]  # to measure on, unless prompts are held out
    others: dict[str, Candidate]  # the drafters of eval.against


def check_run(
    invocation: Invocation,
    gpus: int,
    state: RunState | None = None,
    data: DataSize = LEAST_DATA,
    eval_reading: DataSettings | None = None,
) -> Checked:
    """Make every check that needs no training data: of a new run, or of one that goes on from `state`.

    Those that need no target come first, as fetching it may take an hour. `eval_reading` is for eval.path,
    where that is not read as the data is.
    """
    settings = invocation.settings
    asked = prompt_sources(settings)
    check_push(settings.export, Origin.of_run(state) if state else Origin())
    check_tracking(settings.wandb)
    if state is None:
        _check_cache(prepared_cache(settings.data))
    target = as_served(open_target(settings.target), settings)

    if state is None:
        record, date = None, today()
        job = resolve(settings, target, data, gpus)
        initialisation = first_weights(settings, target, job.identity.drafter)
    else:
        settings, record = resumed(invocation, target, state)
        date = str(record.beginning.date)
        identity = record.identity
        job = resolve(settings, target, identity.data, gpus, stored=identity)
        job = replace(job, layout=replace(job.layout, dtype=state.dtype))
        initialisation = Initialisation(identity.drafter, target, settings.seed, quick_start=settings.train.quick_start)
    _describe(job)
    check_allowed(job.layout)
    with nodes_at_hand(settings.cluster.address, gpus) as nodes:
        check_job(job, nodes, is_new=state is None)
        check_nodes(job, nodes, invocation.folder)
    if state is not None and job.layout.device == "cpu" and state.dtype == "bfloat16" != settings.cluster.dtype:
        warn_of_emulated_bf16(settings.cluster, "The run keeps the dtype that it began with.")

    reading = eval_reading or settings.data
    others = open_others(settings, target) if settings.eval.prompts else {}
    _check_gguf(job, others)
    if state is None:
        _check_disk(job, invocation.folder)
    proposals = most_proposals(job.identity.drafter.proposals, others)
    reader = PromptReader(reading, settings.decode, target, settings.seed, proposals, date)
    holds_its_own = record is not None and record.data.split.prompts and not settings.eval.path
    sets = {} if holds_its_own else given_sets(settings, asked, reader)
    check_gguf_context(settings, reader.request_sets(sets))
    return Checked(job, record, initialisation, date, reader, sets, others)


def check_job(job: Job, nodes: Nodes | None = None, is_new: bool = True) -> None:
    """Make the checks that need no tokenizer, weights or network. Without `nodes`, the cluster is not judged."""
    settings = job.settings
    target = job.target
    drafter = job.identity.drafter
    check_engine_settings(settings.target)
    if target.trust_remote_code or not settings.target.trust_remote_code:  # a plan reads the config without that code
        ENGINES[settings.target.engine].check_target(target, drafter)
        if job.layout.evaluators.count:
            _check_evaluator(target)
    check_split(settings.target, target, drafter if settings.eval.prompts else None)
    require(
        job.layout.device == "cpu" or drafter.head_dim >= SMALLEST_FLEX_HEAD,
        f"The drafter has heads of {drafter.head_dim}, and flex attention on a GPU needs {SMALLEST_FLEX_HEAD} or more. "
        f"Set drafter.head_dim={SMALLEST_FLEX_HEAD}, or cluster.device=cpu.",
    )
    known = [term for model in drafter_types().values() for term in model.own_terms]
    for name in (name for stage in settings.schedule.stages.values() for name in stage.own_terms):
        require(name in known, f"schedule: no drafter has the loss '{name}'. Choose from {', '.join(known)}.")
    check_draft_vocabulary(settings.export.draft_vocabulary, drafter, target)
    if settings.eval.prompts:
        _check_measuring(settings, target, drafter)
    if is_new and ENGINES[settings.target.engine].is_server:  # our own decoder has no table of positions
        longest = longest_sample(settings.data, target)
        require(
            drafter.max_position_embeddings >= longest,
            f"drafter.max_position_embeddings is {drafter.max_position_embeddings}, and a sample may have {longest} "
            "tokens. Leave it unset, or lower data.max_length.",
        )
    if nodes is not None:
        check_room(job, nodes)


def first_weights(settings: Settings, target: TargetSpec, drafter: DrafterConfig) -> Initialisation:
    """Say where a new run's weights come from, once any that the user gives have been read."""
    train = settings.train
    new = Initialisation(drafter, target, settings.seed, quick_start=train.quick_start)
    if train.init_from is None:
        return replace(new, copy_target_layers=train.copy_target_layers)
    files = find_drafter(train.init_from, "train.init_from")
    require(
        read_drafter(files.name, target, "train.init_from", settings.drafter.proposals).draft_vocabulary is None,
        "train.init_from has a smaller vocabulary, and training needs the whole. "
        "Export its checkpoint again without export.draft_vocabulary.",
    )
    return replace(new, init_from=files.name, init_commit=files.commit)


def _check_gguf(job: Job, others: dict[str, Candidate]) -> None:
    settings = job.settings
    check_gguf_is_used(settings, exports_gguf(settings))
    pairs = [Pair.of_target(job.identity.drafter, job.target, settings.export.draft_vocabulary)]
    if gguf_server(settings) and settings.eval.prompts:
        check_gguf_server(settings, job.layout)
        pairs += [other.pair for other in others.values()]
    if exports_gguf(settings):
        gguf_target(settings, job.target, *pairs)


def _check_evaluator(target: TargetSpec) -> None:
    try:
        check_loadable(target)
    except UserError as error:
        raise UserError(
            f"cluster.evaluator_gpus=1 scores in Transformers, which cannot load {target.path}. "
            "Leave it at 0, and the trainers score."
        ) from error


def _check_measuring(settings: Settings, target: TargetSpec, drafter: DrafterConfig) -> None:
    pair = Pair.of_target(drafter, target, settings.export.draft_vocabulary)
    if gguf_server(settings):
        check_confidence_head(settings.decode, drafter)
    else:
        check_decode_settings(settings.decode, settings.target.engine, pair)
    require(
        drafter.proposals + SPARE_POSITIONS + SHORTEST_ANSWER < target.max_position_embeddings,
        f"A block of {drafter.proposals} proposals leaves no room for a prompt in the target's "
        f"{target.max_position_embeddings} positions. Lower drafter.proposals.",
    )


def _check_cache(folder: Path) -> None:
    try:
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"The tokenised data cannot be written to {folder} ({error.strerror}). Choose another data.cache_dir."
        ) from error


def _check_disk(job: Job, folder: Path) -> None:
    """A checkpoint is removed only once the next is whole, and there may be a stopgap beside them."""
    train = job.settings.train
    count = min(math.ceil(job.identity.steps / train.checkpoint_every), train.keep_checkpoints + 1) + 1
    size = CHECKPOINT_BYTES * parameter_count(job.identity.drafter)
    gguf = gguf_target(job.settings, job.target).bytes_to_write if exports_gguf(job.settings) else 0
    beside = f" and a {TARGET_FILE} of {gguf / 1e9:,.2f} GB" if gguf else ""
    disk = shutil.disk_usage(next(above for above in (folder, *folder.parents) if above.exists()))
    require(
        count * size + gguf <= disk.free or disk.total == 0,  # as some mounted buckets say
        f"The run needs room for {counted(count, 'checkpoint')} of {size / 1e9:,.2f} GB{beside}, and {folder} has "
        f"{disk.free / 1e9:,.2f} GB free. Free some, or choose another output_dir or a smaller drafter.",
    )


def _describe(job: Job) -> None:
    target = job.target
    drafter = job.identity.drafter
    mask = target.tokenizer().convert_ids_to_tokens(drafter.mask_token_id) or "which the tokenizer never produces"
    say(
        f"Drafter: {drafter.kind}, {counted(len(drafter.layer_types), 'layer')}, "
        f"{counted(drafter.proposals, 'proposal')}, "
        f"taps {list(drafter.taps)}, mask token {drafter.mask_token_id} ({mask})."
    )
    if drafter.sliding_window is not None and drafter.sliding_window < drafter.block_size:
        warn(
            f"drafter.sliding_window={drafter.sliding_window} is shorter than a block of {drafter.block_size}. Engines "
            "disagree on what such a layer sees to its right, so some will serve it differently from how it trains."
        )
    warn_of_small_settings(job.settings.train, drafter, target)


def warn_of_idle_gpus(layout: Layout) -> None:
    """Only where nobody has chosen how many to take, and no other job uses the cluster."""
    is_chosen = layout.most_gpus is not None or layout.capturers.count + layout.trainers.count > 2
    present = present_gpus()
    if 0 < layout.gpus < present and not is_chosen and layout.gpus + free_places(1, None) >= present:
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
