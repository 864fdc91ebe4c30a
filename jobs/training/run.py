"""Everything about a training run that is settled, and checked, before Ray starts."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jobs.cluster.layout import check_drafter, check_target
from jobs.config.earlier import DEFAULTS_VERSION
from jobs.config.schema import Settings
from jobs.evaluation.measure import check_decode_settings
from jobs.exporting.hub import check_push
from jobs.exporting.vocabulary import check_draft_vocabulary
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import CORPUS, data_sources, eval_sources, outputs_but_answers, prepare_sources
from jobs.inputs.target import open_target
from jobs.reporting.console import say, warn
from jobs.training.drafter import check_own_terms, choose_initialisation
from jobs.training.resume import run_identity, steps_to_keep
from jobs.training.sizing import warn_of_small_settings
from pipeline.blocks import Ints
from pipeline.data.prepared import Prepared, supervised_counts
from pipeline.data.sampling.plan import Part, Plan, PlanOptions
from pipeline.data.sampling.split import Split, count_trained_on, hold_out_prompts, hold_out_records, record_prompt
from pipeline.decoding.requests import Request
from pipeline.errors import require
from pipeline.serving.pair import Pair
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState
from pipeline.training.frequent_head import frequent_tokens
from pipeline.training.initialisation import Initialisation

DATA_RULES = 2  # 1 read every file of a folder, and held records out by their number
HELD_OUT = "held_out"
TRAINING_PROMPTS = "training_prompts"


@dataclass(frozen=True)
class Prompts:
    """What the drafter is measured on."""

    sets: dict[str, list[Request]]
    trained_on: int  # how many of them are in the training data too

    @property
    def requests(self) -> list[Request]:
        return [request for requests in self.sets.values() for request in requests]

    @property
    def section(self) -> str:
        """The name that their scores go by."""
        return TRAINING_PROMPTS if self.trained_on == len(self.requests) else HELD_OUT

    @property
    def description(self) -> str:
        if self.section == TRAINING_PROMPTS:
            return "training prompts"
        return f"prompts of which {self.trained_on} are trained on" if self.trained_on else "held-out prompts"


@dataclass(frozen=True)
class Run:
    initialisation: Initialisation
    token_counts: Ints  # in the answers that are trained on
    frequent_tokens: Ints | None
    plan: Plan
    steps: int
    longest_sample: int
    reader: PromptReader
    prompts: Prompts
    identity: dict[str, Any]
    data_rules: int
    defaults_version: int
    kept_steps: int | None


def checked_initialisation(settings: Settings, target: TargetSpec, began: RunState | None = None) -> Initialisation:
    """Choose the drafter, and refuse all that can be known to fail without the data."""
    initialisation = choose_initialisation(
        settings.drafter, settings.train, target, settings.seed, began.config if began else None
    )
    config = initialisation.config
    check_target(settings.target, target, config)
    check_drafter(settings.cluster, config)
    check_own_terms(settings.schedule)
    check_draft_vocabulary(settings.export.draft_vocabulary, config, target)
    if settings.eval.prompts:
        pair = Pair.of_target(config, target, settings.export.draft_vocabulary)
        check_decode_settings(settings.decode, settings.target.engine, pair)
    check_push(settings.export)
    return initialisation


def plan_run(settings: Settings, began: RunState | None = None) -> Run:
    """`began` is the state of the checkpoint that the run goes on from."""
    data_rules = began.data_rules if began else DATA_RULES
    data = settings.data
    train = settings.train
    count = settings.eval.prompts
    sources = data_sources(data, "answers.jsonl", outputs_but_answers() if data_rules > 1 else None)
    require(
        data.weights is None or len(data.weights) == len(sources),
        f"data.weights has {len(data.weights or ())} entries and data.path has {len(sources)}. Give one weight each.",
    )
    eval_path = settings.eval.path
    if eval_path is None and data.path is None:
        eval_path = str(CORPUS / "held-out.jsonl")
    given_sources = eval_sources(eval_path, data.encoding) if eval_path else []

    target = open_target(settings.target)
    initialisation = checked_initialisation(settings, target, began)
    config = initialisation.config
    warn_of_small_settings(train, config, target)
    reader = PromptReader(data, settings.decode, target, settings.seed, config.proposals, began.date if began else None)
    given_sets = reader.request_sets(given_sources, count, is_data=False) if count else {}

    if data_rules == 1:  # the run began before some of its records were known to be unusable
        data = replace(data, max_skipped=1)
    prepared = prepare_sources(data, target, sources, reader.chat.date)
    hold_out = hold_out_prompts if data_rules > 1 else hold_out_records
    split = hold_out(prepared, 0 if given_sources else count)
    prompts = (
        _given_prompts(given_sets, prepared, split) if given_sets else _own_prompts(prepared, split, count, reader)
    )

    weights = data.weights or [len(used) for used in split.used]
    parts = [Part(*part) for part in zip(prepared, split.used, weights, strict=True)]
    options = PlanOptions(
        seed=settings.seed,
        batch_size=train.batch_size,
        anchors=train.anchors,
        proposals=config.proposals,
        max_tokens=train.row_tokens,
        max_blocks=train.row_blocks,
    )
    plan = Plan(parts, options)
    kept_steps = steps_to_keep(began, prepared, target) if began else None
    steps = train.steps or kept_steps or max(1, math.ceil(train.epochs * plan.epoch_samples / train.batch_size))
    say(f"Plan: {steps:,} steps of {train.batch_size} samples, out of {plan.epoch_samples:,} samples to train on.")
    counts = supervised_counts(prepared, target.vocab_size, split.used)
    return Run(
        initialisation=initialisation,
        token_counts=counts,
        frequent_tokens=frequent_tokens(counts, train.head_coverage, target) if train.head_coverage else None,
        plan=plan,
        steps=steps,
        longest_sample=max(int(samples.lengths().max()) for samples in prepared),
        reader=reader,
        prompts=prompts,
        identity=run_identity(settings, initialisation, prepared, plan.epoch_samples, steps),
        data_rules=data_rules,
        defaults_version=began.defaults_version if began else DEFAULTS_VERSION,
        kept_steps=kept_steps,
    )


def _given_prompts(sets: dict[str, list[Request]], prepared: list[Prepared], split: Split) -> Prompts:
    prompts = [request.input_ids for requests in sets.values() for request in requests]
    trained_on = count_trained_on(prompts, prepared, split.used)
    if trained_on:
        warn(
            f"eval.path shares {trained_on} of its {len(prompts)} prompts with the training data, "
            "so its scores will flatter the drafter. Take them out of one or the other."
        )
    return Prompts(sets, trained_on)


def _own_prompts(prepared: list[Prepared], split: Split, count: int, reader: PromptReader) -> Prompts:
    if count == 0:
        return Prompts({}, trained_on=0)
    prompts = split.prompts
    if not prompts:
        warn("The data has too few prompts to hold any out, so the drafter is measured on prompts that it trains on.")
        for source in prepared:
            records = range(min(math.ceil(count / len(prepared)), source.tally.kept))
            prompts = prompts + [record_prompt(source, record).tolist() for record in records]
    trained_on = count_trained_on(prompts, prepared, split.used)
    if split.prompts and trained_on:
        warn(f"{trained_on} of the {len(prompts)} prompts that this run holds out recur in its training data.")
    requests = [reader.request(prompt[: reader.max_prompt], index) for index, prompt in enumerate(prompts)]
    return Prompts({HELD_OUT if split.prompts else TRAINING_PROMPTS: requests}, trained_on)
